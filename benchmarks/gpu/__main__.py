"""`python -m benchmarks.gpu`, where xpoptim is installed."""

import sys

from benchmarks.gpu.command import main

if __name__ == "__main__":
    sys.exit(main())
