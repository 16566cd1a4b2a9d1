import pytest
from checkpoint.files import small_run

import xpoptim as xo


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture
def saved(file):
    """The path of a checkpoint of `small_run()`."""
    xo.save(file, *small_run())
    return file
