"""The examples for optax and Keras run."""

import re
import runpy
from pathlib import Path

import pytest
from support import needs_newer

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("host", ["optax", "keras"])
def test_an_example_learns_the_digits(host, capsys):
    if host == "optax":
        needs_newer("jax", "goes with a Flax whose optimizer takes other arguments")
    runpy.run_path(str(ROOT / "examples" / f"{host}_digits.py"))
    assert float(re.search(r"([\d.]+)%", capsys.readouterr().out)[1]) > 95
