"""Run gpu.pyz with `--device cpu` where only a GPU machine's own libraries are installed.

That environment is made of links to some of this one's packages. It has no xpoptim, no pip and no
development tools, so an import that the kit does not carry fails here as it would there.
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

MACHINE = ("torch", "jax", "numpy", "ml_dtypes", "llvmlite")
ABSENT = ("xpoptim", "array_api_compat", "rich", "matplotlib", "pip")
SECONDS = "1200"  # room for a busy machine. It ends sooner, when every row has run.


def link(name: str, site: Path) -> None:
    """Link a package and all that it requires."""
    package = metadata.distribution(name)
    for top in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(str(package.locate_file(top)))
    for required in map(Requirement, package.requires or ()):
        if required.marker is None or required.marker.evaluate({"extra": ""}):
            link(required.name, site)


def main(kit: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True)
        site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        for name in MACHINE:
            link(name, site)
        python = [Path(folder, "bin/python"), "-I"]  # which ignores PYTHONPATH and the user's site
        found = f"list(filter(importlib.util.find_spec, {ABSENT}))"
        check = f"import importlib.util, sys; sys.exit({found} or 0)"
        subprocess.run([*python, "-c", check], cwd=folder, check=True)

        options = ["--out", "out", "--device", "cpu", "--seconds", SECONDS]
        done = subprocess.run([*python, kit.resolve(), *options], cwd=folder)
        lines = Path(folder, "out/results.jsonl").read_text().splitlines()
        # A row that was skipped or never reached could hide an import.
        if done.returncode or {json.loads(line)["status"] for line in lines} != {"passed"}:
            print(Path(folder, "out/log.txt").read_text())
            sys.exit("The rehearsal failed: every row must pass.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
