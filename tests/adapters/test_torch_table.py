"""Every valid CPU input of torch's own table of optimizers, against torch."""

import copy

import pytest
import torch
from torch.testing._internal.common_optimizers import optim_db
from torch_support import drive, error, float64, weights  # noqa: F401

import xpoptim as xo
import xpoptim.adapters.torch as optim

OURS = [entry for entry in optim_db if entry.optim_cls.__name__ in xo.like.torch.__all__]
INPUTS = [
    pytest.param(entry, given.kwargs, dtype, id=f"{entry.optim_cls.__name__}-{given.desc}-{dtype}")
    for entry in OURS
    for dtype in [torch.float64, *[torch.complex128] * entry.supports_complex]
    for given in entry.optim_inputs_func(device="cpu", dtype=dtype)
]


def test_the_table_covers_every_class():
    names = {entry.optim_cls.__name__ for entry in OURS}
    assert names == {name for name in xo.like.torch.__all__ if hasattr(torch.optim, name)}


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("entry", "options", "dtype"), INPUTS)
def test_steps_and_state_are_torch_s(entry, options, dtype):
    runs = []
    for kind in getattr(optim, entry.optim_cls.__name__), entry.optim_cls:
        optimizer = kind(params := weights(dtype), **copy.deepcopy(options))
        runs.append((drive(optimizer, params, 8), optimizer.state_dict()))
    (found, ours), (expected, theirs) = runs
    # Muon iterates in bfloat16, in which the order of two operations shows.
    assert error(found, expected, weights(dtype)) < (5e-2 if "Muon" in kind.__name__ else 1e-9)
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=1e-9, atol=1e-12)
    for mine, group in zip(ours["param_groups"], theirs["param_groups"], strict=True):
        assert group.items() <= mine.items()  # an older torch has fewer keys
