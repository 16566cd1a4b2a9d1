"""A resumed run is the unbroken run, with the optimizer read from the file too.

The conformance suite resumes every rule on every backend, path and dtype.
"""

import numpy as np
import pytest
from checkpoint.files import bits
from support import RULES, displacement_error, on, problem, train, visible_steps

import xpoptim as xo

START, GRADS = problem({"w": (5, 4)}, steps=12)
LR = xo.schedules.warmup(xo.schedules.cosine(0.05, 12), 3, start=0.01)
HALVES = ["float16", "bfloat16"]


def scheduled(rule):
    momentum = {"momentum": 0.9} if rule in (xo.SGD, xo.RMSprop) else {}
    return rule(LR, **momentum, **visible_steps(rule))


def go_on(opt, params, state, backend, grads, dtype, inplace=False):
    for grad in grads:
        params, state = opt.step(params, on(backend, grad, dtype), state, inplace=inplace)
    return params, state


def assert_resumes(file, opt, backend, dtype, inplace=False):
    xo.save(file, opt, *train(opt, backend, START, GRADS[:5], dtype, inplace))
    run = xo.load(file, like=on(backend, START, dtype))
    resumed = go_on(*run, backend, GRADS[5:], dtype, inplace)
    unbroken = train(opt, backend, START, GRADS, dtype, inplace)
    assert run[0] == opt
    assert bits(resumed) == bits(unbroken)
    assert bits(resumed[0]) != bits(xo.load(file)[1])


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_is_bit_equal(file, rule):
    assert_resumes(file, scheduled(rule), "numpy", "bfloat16", inplace=True)


@pytest.mark.parametrize("dtype", [*HALVES, "float32", "float64"])
@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_bit_equal(file, backend, dtype, path):
    assert_resumes(file, scheduled(xo.NAdam), backend, dtype, inplace=True)


def test_bit_equal_on_jax(file):
    assert_resumes(file, scheduled(xo.NAdam), "jax", "float32")


@pytest.mark.parametrize("dtype", HALVES)
def test_bit_equal_on_jax_in_16_bits_with_donation(file, dtype):
    assert_resumes(file, scheduled(xo.NAdam), "jax", dtype, inplace=True)


def test_bit_equal_on_jax_in_float64(file, x64):
    assert_resumes(file, scheduled(xo.NAdam), "jax", "float64")


@pytest.mark.parametrize("backend", ["strict", "strict:device1", "dask"])
def test_bit_equal_on_other_libraries(file, backend):
    assert_resumes(file, scheduled(xo.SGD), backend, "float32")


@pytest.mark.parametrize("rule", RULES)
def test_from_torch_to_jax_to_numpy(file, rule):
    opt = scheduled(rule)
    run = (opt, *train(opt, "torch", START, GRADS[:4], "float32"))
    for backend, grads in (("jax", GRADS[4:8]), ("numpy", GRADS[8:])):
        like = on(backend, START, "float32")
        xo.save(file, *run)
        loaded = xo.load(file, like=like)
        assert bits(loaded[1:]) == bits(run[1:])
        assert type(loaded[1]["w"]) is type(like["w"])
        run = (loaded[0], *go_on(*loaded, backend, grads, "float32"))
    unbroken = train(opt, "torch", START, GRADS, "float32")[0]
    # A step is about 1e-2 of a weight, and LARS's 1e-3, so one rounding is worth 1e-5 and 1e-4.
    assert displacement_error(START, run[1], unbroken) < (1e-4 if rule is xo.LARS else 1e-5)


def test_counts_follow_names_when_their_order_changes(file):
    """Adam's first step moves by lr only if its bias correction is for a first step."""
    opt, params = xo.Adam(0.1), {"a": np.ones(1), "b": np.ones(1)}
    state = opt.init(params)
    for _ in range(10):
        params, state = opt.step(params, {"a": np.ones(1), "b": None}, state)
    xo.save(file, opt, params, state)
    opt, params, state = xo.load(file, rename={"a": "z"})
    params, _ = opt.step(params, {"z": np.ones(1), "b": np.ones(1)}, state)
    np.testing.assert_allclose([params["z"], params["b"]], [[-0.1], [0.9]], atol=1e-7)


def test_a_transposed_parameter_resumes_on_the_same_path(file):
    for backend in ("numpy", "torch"):
        opt, params = xo.LAMB(), {"w": on(backend, START["w"], "float32").T}
        xo.save(file, opt, params, opt.init(params))
        opt, loaded, state = xo.load(file, like=params)
        assert "fused" in xo.explain(opt, loaded, params, state)
