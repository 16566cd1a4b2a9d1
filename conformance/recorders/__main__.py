"""Record every case again from the real frameworks, each in an environment built from its pins."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Each environment's Python version, and the recorders that run in it.
ENVIRONMENTS = {
    "torch-optax-keras": ("3.11", ("torch", "optax", "keras")),
    "references": (
        "3.11",
        ("schedulefree", "prodigyopt", "heavyball", "pytorch_optimizer", "timm"),
    ),
    "mindspore-tvm": ("3.11", ("mindspore", "mindspore_nn", "tvm")),
    "mlx": ("3.11", ("mlx",)),
    "mxnet-caffe2": ("3.8", ("mxnet", "caffe2")),
    "tensorlayer": ("3.8", ("tensorlayer", "tensorlayerx")),
}
RECORDERS = [name for _, names in ENVIRONMENTS.values() for name in names]


def _has_version(python: str, version: str) -> bool:
    if shutil.which(python) is None:
        return False
    answer = subprocess.run([python, "--version"], capture_output=True, text=True)
    return answer.stdout.startswith(f"Python {version}.")


def _interpreter(version: str, given: list[str]) -> str:
    for python in (*given, f"python{version}", sys.executable):
        if _has_version(python, version):
            return python
    raise SystemExit(f"found no Python {version}: put python{version} on PATH, or pass --python")


def _build(folder: Path, python: str, pins: Path) -> None:
    """Make `folder` an environment with `pins` installed, unless it is one already."""
    installed = folder / "installed.txt"
    if installed.exists() and installed.read_text() == pins.read_text():
        return
    print(f"building {folder}", flush=True)
    subprocess.run([python, "-m", "venv", "--clear", folder], check=True)
    install = ["-m", "pip", "install", "--quiet", "--no-compile", "-r"]
    subprocess.run([folder / "bin/python", *install, pins], check=True)
    shutil.copy(pins, installed)


def _record(environment: Path, name: str, output: Path) -> bool:
    # The frameworks write into the working folder and the home, so both are temporary. The copy
    # of this package there has no parent, and so does not import xpoptim.
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(HERE, Path(scratch, "recorders"))
        done = subprocess.run(
            [environment / "bin/python", "-m", f"recorders.{name}", output],
            cwd=scratch,
            env={**os.environ, "HOME": scratch, "PYTHONPATH": ""},
            stderr=subprocess.PIPE,
            text=True,
        )
    if done.returncode:
        print(f"{done.stderr}\n{name} failed", file=sys.stderr)
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="recorders", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"only these, of: {', '.join(RECORDERS)}")
    add("--python", action="append", default=[], help="a Python 3.8 or 3.11 that is not on PATH")
    add("--environments", type=Path, default=".venv-recorders", help="where to keep them")
    add("--output", type=Path, default=HERE.parent / "recordings", help="where to write")
    options = parser.parse_args()
    wanted = set(options.names or RECORDERS)
    if unknown := wanted.difference(RECORDERS):
        parser.error(f"there is no recorder {min(unknown)!r}: choose from {', '.join(RECORDERS)}")

    # Find every interpreter first, since building takes minutes.
    plan = [
        (environment, _interpreter(version, options.python), [n for n in names if n in wanted])
        for environment, (version, names) in ENVIRONMENTS.items()
        if wanted.intersection(names)
    ]
    options.output.mkdir(parents=True, exist_ok=True)
    succeeded = []
    for environment, python, names in plan:
        folder = options.environments.resolve() / environment
        _build(folder, python, HERE / "requirements" / f"{environment}.txt")
        succeeded += [_record(folder, name, options.output.resolve()) for name in names]
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    sys.exit(main())
