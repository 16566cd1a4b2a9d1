"""Bad input raises a clear error and changes nothing.

The bad item is the last parameter, "z". A good step comes first, so that a plan is cached.
"""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import SignMomentum, host, on

import xpoptim as xo


def ones(backend, *shape, dtype="float32"):
    return on(backend, np.ones(shape), dtype)


def warm(backend, inplace, opt=None, shape=(2, 3)):
    opt = opt or xo.Adam(0.1)
    params, grads = ({"a": ones(backend, 19), "z": ones(backend, *shape)} for _ in "pg")
    params, state = opt.step(params, grads, opt.init(params), inplace=inplace)
    return SimpleNamespace(
        backend=backend, inplace=inplace, opt=opt, params=params, grads=grads, state=state
    )


@contextmanager
def refused(run, message):
    """Let the body spoil the run. A step must then raise, twice, and leave the arrays alone."""
    arrays = [dict(run.params), {**run.state, "slots": {"a": dict(run.state["slots"]["a"])}}]
    before = host(arrays)
    yield
    for _ in range(2):
        with pytest.raises((ValueError, TypeError), match=message):
            run.opt.step(run.params, run.grads, run.state, inplace=run.inplace)
    np.testing.assert_equal(host(arrays), before)


@pytest.fixture
def run(backend, inplace):
    return warm(backend, inplace)


@pytest.mark.parametrize("opt", [xo.Adam(0.1), xo.Clipped(xo.Adam(0.1), 1.0)], ids=repr)
@pytest.mark.parametrize(
    ("shape", "found"), [((2, 3), (3,)), ((3,), (3, 1)), ((2, 3), (3, 2)), ((3,), ())]
)
def test_a_gradient_of_another_shape(backend, inplace, opt, shape, found):
    run = warm(backend, inplace, opt, shape)
    with refused(run, "gradient of parameter 'z' has shape"):
        run.grads["z"] = ones(backend, *found)


def test_a_gradient_of_another_shape_slipped_in_through_data(path, inplace):
    run = warm("torch", inplace)
    run.params["z"].grad = run.grads["z"]
    with refused(run, r"'z' has shape \(3,\), expected \(2, 3\)"):
        run.params["z"].grad.data = torch.ones(3)


def sparse(run, indices, shape=(1, 3), dtype="int32"):
    return xo.RowSparse(on(run.backend, indices, dtype), ones(run.backend, *shape))


def foreign(run, *shape):
    return ones("jax" if run.backend == "torch" else "torch", *shape)


def slots(run):
    return run.state["slots"]["z"]


SPOILERS = {
    "no entry for parameter 'z'": lambda r: r.grads.pop("z"),
    "'extra', but there is no such": lambda r: r.grads.update(extra=r.grads["z"]),
    "'Z'.*Did you mean 'z'": lambda r: r.grads.update(Z=r.grads.pop("z")),
    "two paths.*'z.w'": lambda r: r.params.update({"z": {"w": r.params["z"]}, "z.w": 1}),
    "two paths.*'0'": lambda r: r.grads.update({0: None, "0": None}),
    "'z' is int32": lambda r: r.params.update(z=ones(r.backend, 2, 3, dtype="int32")),
    "'z' is bool": lambda r: r.params.update(z=ones(r.backend, 2, 3, dtype="bool")),
    "gradient of parameter 'z' is float32, expected complex": lambda r: r.params.update(
        z=ones(r.backend, 2, 3, dtype="complex64")
    ),
    "'z' has a gradient but is a float": lambda r: r.params.update(z=1.0),
    "gradient of parameter 'z' is complex64": lambda r: r.grads.update(
        z=ones(r.backend, 2, 3, dtype="complex64")
    ),
    "gradient of parameter 'z' must be an array": lambda r: r.grads.update(z=1.0),
    r"gradient of parameter 'z' is a \w+ array": lambda r: r.grads.update(z=foreign(r, 2, 3)),
    r"'exp_avg' of parameter 'z' is a \w+ array": lambda r: slots(r).update(
        exp_avg=foreign(r, 2, 3)
    ),
    "'exp_avg' of parameter 'z' has shape": lambda r: slots(r).update(exp_avg=ones(r.backend, 3)),
    "'exp_avg' of parameter 'z' is int32": lambda r: slots(r).update(
        exp_avg=ones(r.backend, 2, 3, dtype="int32")
    ),
    "'exp_avg' of parameter 'z' must be an array": lambda r: slots(r).update(exp_avg=None),
    r"no slot 'exp_avg_sq'.*init\(params, state=": lambda r: slots(r).pop("exp_avg_sq"),
    "no slots for parameter 'z'": lambda r: r.state["slots"].pop("z"),
    "no slot 'm'.*SignMomentum": lambda r: setattr(r, "opt", SignMomentum()),
    "counts.*shape": lambda r: r.state.update(counts=ones(r.backend, 1, dtype="int32")),
    "step.*int32": lambda r: r.state.update(step=ones(r.backend)),
    "state has no 'step'": lambda r: setattr(r, "state", r.grads),
    "row 2, expected 0 to 1": lambda r: r.grads.update(z=sparse(r, [2])),
    "row -1, expected 0 to 1": lambda r: r.grads.update(z=sparse(r, [-1])),
    "row 4294967296": lambda r: r.grads.update(
        z=xo.RowSparse(np.array([2**32]), ones(r.backend, 1, 3))
    ),
    "rows of shape": lambda r: r.grads.update(z=sparse(r, [0], (1, 1))),
    "indices of shape": lambda r: r.grads.update(z=sparse(r, [0, 1])),
    "array of integers": lambda r: r.grads.update(z=sparse(r, [0], dtype="float32")),
}


@pytest.mark.parametrize(("message", "spoil"), SPOILERS.items(), ids=list(SPOILERS))
def test_bad_arrays(run, message, spoil):
    with refused(run, message):
        spoil(run)


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_init_refuses_what_is_not_a_float(backend, dtype):
    with pytest.raises(TypeError, match=f"'z' is {dtype}"):
        xo.Adam().init({"a": ones(backend, 2), "z": ones(backend, 2, dtype=dtype)})


def test_a_gradient_on_another_device(path, inplace):
    run = warm("torch", inplace)
    with refused(run, "'z' is on meta, expected cpu"):
        run.grads["z"] = torch.ones(2, 3, device="meta")
    run = warm("strict", inplace)
    with refused(run, "'z' is on.*device1"):
        run.grads["z"] = ones("strict:device1", 2, 3)


def test_a_read_only_array(path):
    for pick in (lambda r: r.params["z"], lambda r: slots(r)["exp_avg"], lambda r: r.state["step"]):
        run = warm("numpy", True)
        with refused(run, "read-only"):
            pick(run).flags.writeable = False


def test_a_numpy_scalar(path):
    run = warm("numpy", True, shape=())
    with refused(run, "'z' is a NumPy scalar"):
        run.params["z"] = np.float32(1)


def repeated(run):
    row = ones(run.backend, 3)
    if run.backend == "torch":
        return row.expand(2, 3)
    return np.lib.stride_tricks.as_strided(row, (2, 3), (0, 4))


def inside(x, start=13):
    return x[start : start + 6].reshape(2, 3)


OVERLAPS = {
    "elements of parameter 'z'": lambda r: r.params.update(z=repeated(r)),
    "elements of slot 'exp_avg'": lambda r: slots(r).update(exp_avg=repeated(r)),
    "'a' and parameter 'z'": lambda r: r.params.update(z=inside(r.params["a"])),
    "'a' and the gradient of parameter 'z'": lambda r: r.grads.update(z=inside(r.params["a"])),
    "'z' and the gradient of parameter 'a'": lambda r: r.params.update(z=inside(r.grads["a"])),
    "'a' and slot 'exp_avg' of": lambda r: slots(r).update(exp_avg=inside(r.params["a"])),
}


@pytest.mark.parametrize(("message", "spoil"), OVERLAPS.items(), ids=list(OVERLAPS))
def test_overlapping_views(mutable, message, spoil):
    run = warm(mutable, True)
    with refused(run, f"{message}.* share memory"):
        spoil(run)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda r: r.params.update(z=r.params["a"]),
        lambda r: r.grads.update(z=r.params["a"]),
        lambda r: r.grads.update(z=r.params["z"]),
        lambda r: slots(r).update(exp_avg=slots(r)["exp_avg_sq"]),
    ],
    ids=["two parameters", "another's gradient", "its own gradient", "two slots"],
)
def test_one_array_listed_twice(backend, spoil):
    run = warm(backend, True, shape=(19,))
    with refused(run, "'z'.*(share memory|are the same array)"):
        spoil(run)


def test_a_tensor_and_an_array_over_the_same_memory(path):
    opt, array = xo.SGD(0.5), np.ones(3)
    params = [array, torch.from_numpy(array)]
    with pytest.raises(ValueError, match="share memory"):
        opt.step(params, [np.ones(3), torch.ones(3)], opt.init(params), inplace=True)
    assert (array == 1).all()


def test_views_that_interleave_and_a_shared_gradient_are_fine(mutable):
    opt, base, g = xo.SGD(0.5), ones(mutable, 6), ones(mutable, 3)
    params = [base[::2], base[1::2]]
    opt.step(params, [g, g], opt.init(params), inplace=True)
    assert (host(base) == 0.5).all()


BAD_VALUES = [
    ("lr", math.nan),
    ("lr", math.inf),
    ("lr", -0.1),
    ("beta1", 1.0),
    ("beta2", 1),
    ("beta2", -0.1),
    ("eps", -1e-8),
    ("weight_decay", -1.0),
    ("lr", "0.1"),
    ("lr", None),
    ("lr", 1j),
    ("lr", True),
    ("lr", np.ones(2)),
    ("lr", np.array(-1.0)),
    ("lr", torch.tensor(math.nan)),
    ("lr", 10**400),
]


@pytest.mark.parametrize(("field", "value"), BAD_VALUES, ids=lambda x: f"{x!r:.20}")
def test_a_bad_hyperparameter_however_it_is_set(field, value):
    nested = xo.Clipped(xo.Groups({"*": xo.Adam()}), 1.0)
    for make in (xo.Adam, xo.Adam().replace, nested.replace):
        with pytest.raises((ValueError, TypeError), match=f"Adam: {field} (must|is too large)"):
            make(**{field: value})


@pytest.mark.parametrize(("field", "value"), BAD_VALUES[:7])
def test_a_bad_value_from_a_schedule(run, field, value):
    with refused(run, f"{field} must be in .* from its schedule at step 1"):
        run.opt = xo.Groups({"z": xo.Adam(**{field: lambda step: value})}, default=run.opt)


def test_an_array_hyperparameter_that_turns_bad(mutable, inplace):
    lr = on(mutable, 0.1)
    run = warm(mutable, inplace, xo.Adam(lr))
    with refused(run, "lr must be in"):
        lr[...] = math.nan


@pytest.mark.parametrize(
    ("wrong", "right"),
    [("weight_deacy", "weight_decay"), ("learning_rate", "lr"), ("beta_1", "beta1")],
)
def test_a_misspelt_argument(wrong, right):
    for make in (xo.Adam, xo.Adam().replace, xo.Groups({"*": xo.Adam()}).replace):
        with pytest.raises(TypeError, match=f"Did you mean '{right}'"):
            make(**{wrong: 0.1})


def test_a_zero_lr_is_fine(run):
    before = host(run.params)
    params, state = run.opt.replace(lr=0).step(run.params, run.grads, run.state, inplace=True)
    np.testing.assert_equal(host(params), before)
    assert host(state["step"]) == 2


class FailsOnMatrices(xo.Adam):
    def update(self, xp, param, grad, t, **slots):
        if param.ndim == 2:
            raise ValueError("no matrices")
        return super().update(xp, param, grad, t, **slots)


def test_a_rule_that_raises_on_the_last_parameter(run):
    with refused(run, "no matrices"):
        run.opt = FailsOnMatrices(0.1)


def test_a_state_that_was_donated(monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", "1")
    run = warm("jax", True)
    run.opt.step(run.params, run.grads, run.state, inplace=True)
    with pytest.raises(TypeError, match="go on with what it returned"):
        run.opt.step(run.params, run.grads, run.state, inplace=True)
