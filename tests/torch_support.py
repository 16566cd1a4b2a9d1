"""What the tests of the torch adapter share: a small problem, and ways to step through it."""

import copy

import pytest
import torch

import xpoptim.adapters.torch as optim

# Arguments that switch on every slot. torch's Muon iterates in bfloat16, so it is tested apart.
TWINS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1},
    "Adam": {"lr": 0.05, "amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"lr": 0.05},
    "NAdam": {"lr": 0.05},
    "Adamax": {"lr": 0.05},
    "RAdam": {"lr": 0.05},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "Adadelta": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {},
    "ASGD": {"t0": 2},
    "Adafactor": {"weight_decay": 0.1},
}
NAMED = [name for name in optim.__all__ if name[0].isupper()]


@pytest.fixture
def float64():
    """torch keeps its 0-d state in the default dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


def weights(dtype=torch.float64, shapes=((3, 4), (2, 5))):
    generator = torch.Generator().manual_seed(0)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    values = (torch.randn(shape, generator=generator, dtype=wide) for shape in shapes)
    return [torch.nn.Parameter(x.to(dtype)) for x in values]


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)
    return torch.nn.Sequential(*layers).double()


def give_gradients(params, step, scale=1.0):
    generator = torch.Generator().manual_seed(1 + step)
    for param in params:
        wide = torch.complex128 if param.is_complex() else torch.float64
        grad = 0.3 + torch.randn(param.shape, generator=generator, dtype=wide)
        param.grad = (scale * grad).to(param.dtype)


def drive(optimizer, params, steps, scheduler=None, scale=1.0):
    """Take the steps with these numbers, or that many from 0. A step's gradients are fixed."""
    params = list(params)
    for step in range(steps) if isinstance(steps, int) else steps:
        give_gradients(params, step, scale)
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return params


def error(found, expected, start):
    """Return the worst distance among parameters, relative to how far `expected` moved."""
    with torch.no_grad():
        triples = zip(found, expected, start, strict=True)
        return float(torch.stack([(f - e).norm() / (e - s).norm() for f, e, s in triples]).max())


def assert_as_torch(script, make=weights, tolerance=1e-9):
    """Run `script(module, params)` with this adapter and with torch.optim, and compare."""
    ours, theirs = make(), make()
    script(optim, ours)
    script(torch.optim, theirs)
    assert error(ours, theirs, make()) < tolerance


def snapshot(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return copy.deepcopy([params, optimizer.state_dict()])


def assert_same(found, expected):
    """Compare nests bit for bit, dtypes included."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    else:
        assert found == expected
