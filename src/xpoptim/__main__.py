"""`python -m xpoptim`."""

import sys

from xpoptim._cli import main

if __name__ == "__main__":
    sys.exit(main())
