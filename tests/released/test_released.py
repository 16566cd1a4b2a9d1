"""What a release stored still opens and goes on as it did there, and its calls still work."""

import json
from pathlib import Path

import numpy as np
import pytest
from released import runs, signatures

RELEASE = Path(__file__).with_name("b1eb281")
OUTCOMES = json.loads((RELEASE / "outcomes.json").read_text())


def assert_reaches(found, name):
    assert found.keys() == OUTCOMES[name].keys()
    for key, expected in OUTCOMES[name].items():
        np.testing.assert_allclose(found[key], expected, rtol=2e-6, atol=2e-7, err_msg=key)


@pytest.mark.parametrize("name", OUTCOMES)
def test_a_stored_run_goes_on_as_it_did(name):
    assert_reaches(runs.outcome(name, RELEASE), name)


@pytest.mark.parametrize("name", OUTCOMES)
def test_the_same_program_stores_and_resumes_today(name, tmp_path):
    assert_reaches(runs.outcome(name, tmp_path, write=True), name)


def breaks(old, new):
    """List what a call that fitted the arguments `old` would miss in `new`."""
    new = [a.partition("=")[0] if a.partition("=")[0] in old else a for a in new]  # a new default
    by_position = [argument for argument in old if " positional" in argument]
    added = [argument for argument in new if argument not in old]
    return [
        *(argument for argument in old if argument not in new),
        *(a for a, b in zip(by_position, new, strict=False) if a != b),
        *(argument for argument in added if "=" not in argument and " var_" not in argument),
    ]


def test_every_released_call_still_fits():
    released, today = json.loads((RELEASE / "signatures.json").read_text()), signatures.describe()
    assert released.keys() <= today.keys()
    found = {name: breaks(old or [], today[name] or []) for name, old in released.items()}
    assert {name: broken for name, broken in found.items() if broken} == {}


def test_a_break_is_told_from_an_addition():
    def described(function):
        return breaks(
            signatures.arguments(lambda a, b=1, *, c=2: 0), signatures.arguments(function)
        )

    assert not described(lambda a, b=1, d=0, *, e=3, c=2: 0)
    assert described(lambda a, d=0, b=1, *, c=2: 0)
    assert described(lambda a, b=1, *, c=3: 0)
    assert described(lambda a, b=1, *, c=2, d: 0)
    assert described(lambda a, b=1: 0)
