"""Pin a release, with that release installed and `PYTHONPATH=tests`.

`python -m released FOLDER CHECKOUT` records its runs and signatures, and the examples in the docs
of its checkout. Then, each in its own environment, `python -m released FOLDER --host tensorflow`
and `--host mindspore` add their runs.
"""

import argparse
import importlib
import json
from pathlib import Path

from released import files, pages


def write_json(data, path):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in data.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def pin_runs(module, folder):
    runs = importlib.import_module(f"released.{module}").RUNS
    folder.mkdir()  # what is pinned is never written again
    found = {name: files.outcome(run, folder / name, write=True) for name, run in runs.items()}
    write_json(found, folder / "outcomes.json")


def pin_release(folder, checkout):
    importlib.import_module("conftest")  # it chooses Keras's backend
    from released import signatures

    pin_runs("runs", folder)
    write_json(signatures.describe(), folder / "signatures.json")
    files.store(signatures.functions_and_classes(), folder / "names.pickle")
    (folder / "docs").mkdir()
    for name, script in pages.scripts_in(checkout).items():
        (folder / "docs" / f"{name}.py").write_text(script)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
source = parser.add_mutually_exclusive_group(required=True)
source.add_argument("checkout", type=Path, nargs="?")
source.add_argument("--host", choices=["tensorflow", "mindspore"])
arguments = parser.parse_args()
if arguments.host:
    pin_runs(f"in_{arguments.host}", arguments.folder / arguments.host)
else:
    pin_release(arguments.folder, arguments.checkout)
