"""Pin a release: `PYTHONPATH=tests python -m released FOLDER`, with that release installed."""

import json
import sys
from pathlib import Path

import conftest  # noqa: F401  (it chooses Keras's backend)
from released import runs, signatures

folder = Path(sys.argv[1])
folder.mkdir()  # what is pinned is never written again
for name, data in {
    "outcomes": {name: runs.outcome(name, folder, write=True) for name in runs.RUNS},
    "signatures": signatures.describe(),
}.items():
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in data.items())
    (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
