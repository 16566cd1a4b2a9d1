"""Run mypy on the source as it is installed, and report paths as they are in the checkout.

mypy cannot follow the mapping of `adapters/` and `conformance/` into the package, so it checks a
staged copy. Arguments narrow the report to paths that start with them.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main(prefixes: list[str]) -> int:
    with tempfile.TemporaryDirectory() as stage:
        package = Path(stage, "xpoptim")
        shutil.copytree(ROOT / "src/xpoptim", package)
        for name in ("adapters", "conformance"):
            shutil.copytree(ROOT / name, package / name)
        options = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"]
        command = [sys.executable, "-m", "mypy", *options, "xpoptim"]
        done = subprocess.run(command, cwd=stage, stdout=subprocess.PIPE, text=True)
    report = re.sub(r"(?m)^xpoptim/(?=adapters/|conformance/)", "", done.stdout)
    for line in re.sub(r"(?m)^xpoptim/", "src/xpoptim/", report).splitlines():
        if not prefixes or line.startswith(tuple(prefixes)):
            print(line)
    return done.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
