"""Pack xpoptim, the GPU kit and their pure-Python dependencies into one file for Python to run."""

import runpy
import shutil
import subprocess
import sys
import tempfile
import zipapp
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

FOLDERS = {
    "src/xpoptim": "xpoptim",
    "adapters": "xpoptim/adapters",
    "conformance": "xpoptim/conformance",
    "benchmarks": "benchmarks",
    "examples": "examples",
}

# Their oldest releases, as in setup.py. Nothing that xpoptim uses of them needs another package.
PACKAGES = {"array-api-compat": "1.16", "rich": "13"}

release = runpy.run_path(str(ROOT / "src/xpoptim/_compat/versions.py"))["release"]


def add_package(name: str, oldest: str, folder: Path) -> None:
    """Copy this Python's own, so that no network is needed, or else have pip fetch it."""
    own = next(iter(metadata.distributions(name=name)), None)
    if own is None or not own.files or release(own.version) < release(oldest):
        options = ["--quiet", "--no-deps", "--no-compile", "--target", str(folder)]
        command = [sys.executable, "-m", "pip", "install", *options, f"{name}>={oldest}"]
        if subprocess.run(command).returncode:
            sys.exit(f"{sys.executable} has no {name}>={oldest}, and pip could not fetch it.")
        return
    for file in own.files:
        if file.suffix != ".pyc" and ".." not in file.parts:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), folder / file)


def main(target: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        unused = shutil.ignore_patterns("__pycache__")
        for source, place in FOLDERS.items():
            shutil.copytree(ROOT / source, folder / place, ignore=unused)
        (folder / "examples/__init__.py").touch()  # or any installed `examples` would come first
        shutil.copy(ROOT / "LICENSE", folder)
        shutil.copy(ROOT / "tools/gpu_kit_main.py", folder / "__main__.py")
        for name, oldest in PACKAGES.items():
            add_package(name, oldest, folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        zipapp.create_archive(folder, target, "/usr/bin/env python3", compressed=True)
    print(f"Wrote {target}, {target.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
