"""Storing a run in a file and going on from it. This imports no framework until a file needs one.

A run is a generator. It yields what there is to store after some steps, is sent back what was
loaded, and yields the weights that it then reaches, as NumPy arrays by name.
"""

import json
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

HERE = Path(__file__).parent
RELEASES = ("b1eb281", "8f5c272")  # oldest first


class Writer(NamedTuple):
    """What a run yields to write its own file. It is sent back the path."""

    write: Callable[[Path], object]


def store(value, path: Path):
    if isinstance(value, Writer):
        value.write(path)
    elif path.suffix == ".keras":
        value.save(path)
    elif path.suffix == ".pt":
        import torch

        torch.save(value, path)
    elif path.suffix == ".cloudpickle":
        import cloudpickle

        path.write_bytes(cloudpickle.dumps(value, protocol=4))
    else:
        path.write_bytes(pickle.dumps(value, protocol=4))


def load(path: Path):
    if path.suffix == ".keras":
        import keras

        return keras.saving.load_model(path)
    if path.suffix == ".pt":
        import torch

        return torch.load(path)
    return pickle.loads(path.read_bytes())


def outcome(start, path: Path, write=False):
    """Return the weights that the run `start()` reaches from its file."""
    run = start()
    reached = next(run)
    if write:
        store(reached, path)
    weights = run.send(path if isinstance(reached, Writer) else load(path))
    return {key: _sample(x).tolist() for key, x in weights.items()}


def _sample(x):
    """Keep the record of a large array small. The stride meets every place in a block of 16."""
    return x if x.size < 100 else x.ravel()[::31]


def outcomes_in(folder: Path):
    return json.loads((folder / "outcomes.json").read_text())


def assert_reaches(found, expected):
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=2e-6, atol=2e-7, err_msg=key)
