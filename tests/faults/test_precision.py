"""Inputs on which optimizers lose precision without a word.

Unless a row says otherwise, p = 1 and g = 1. Under a constant gradient, Adam moves by lr a step.
"""

import math

import numpy as np
import pytest
import torch
from support import host, on

import xpoptim as xo

pytestmark = pytest.mark.usefixtures("optimizing_xla")

TOP = 2**31 - 1
HALF_ULP = {"float16": 2.0**-12, "bfloat16": 2.0**-9}  # of a number from 0.5 to 1


def run(opt, backend, dtype, grad=1.0, steps=1, inplace=True, start=1.0):
    p, g = on(backend, [start] * 19, dtype), on(backend, [grad] * 19, dtype)
    state = opt.init(p)
    for _ in range(steps):
        p, state = opt.step(p, g, state, inplace=inplace)
    assert p.dtype == g.dtype
    return host(p), host(state["slots"][""])


@pytest.mark.parametrize(
    ("opt", "dtype", "grad", "steps", "right"),
    [
        (xo.Adam(0.1), "float16", 0.0, 1, 1.0),
        (xo.Adam(0.01), "float16", 1e-3, 20, 0.8),
        (xo.Adam(0.1), "float16", 1e4, 3, 0.7),
        (xo.Adam(0.5), "bfloat16", 1.0, 1, 0.5),
        (xo.Adam().replace(lr=0.5), "bfloat16", 1.0, 1, 0.5),
        (xo.Adam(lambda step: 0.5), "bfloat16", 1.0, 1, 0.5),
        (xo.SGD(1e-3), "bfloat16", 1.0, 100, 0.9),
        (xo.Clipped(xo.SGD(0.1), math.sqrt(19)), "float16", 300.0, 1, 0.9),
    ],
)
def test_16_bits_give_the_nearest_number(backend, inplace, opt, dtype, grad, steps, right):
    found = run(opt, backend, dtype, grad, steps, inplace)[0]
    np.testing.assert_allclose(found, right, rtol=0, atol=HALF_ULP[dtype])


def test_decay_too_small_for_bfloat16_adds_up(backend):
    found = run(xo.AdamW(1e-3, weight_decay=0.1), backend, "bfloat16", 0.0, 1000)[0]
    np.testing.assert_allclose(found, (1 - 1e-4) ** 1000, rtol=0, atol=HALF_ULP["bfloat16"])


def test_an_injected_bfloat16_lr_does_not_drag_the_betas_down(backend):
    assert (run(xo.Adam(on(backend, 0.5, "bfloat16")), backend, "bfloat16")[0] == 0.5).all()


@pytest.mark.parametrize("rule", [xo.Adam, xo.AdamW])
def test_bias_correction_near_one(backend, inplace, rule):
    opt = rule(0.1, beta2=0.999999, weight_decay=0)
    np.testing.assert_allclose(run(opt, backend, "float32", inplace=inplace)[0], 0.9, atol=1e-6)


def test_counts_are_integers_whatever_the_default_dtype(path):
    opt, p = xo.Adam(0.1), torch.ones(2)
    torch.set_default_dtype(torch.bfloat16)
    try:
        state = opt.init(p)
        for _ in range(300):  # bfloat16 cannot count past 256
            opt.step(p, torch.ones_like(p), state, inplace=True)
    finally:
        torch.set_default_dtype(torch.float32)
    assert state["step"].item() == state["counts"].item() == 300
    np.testing.assert_allclose(host(p), 1 - 300 * 0.1, rtol=1e-5)


@pytest.mark.parametrize(("start", "end"), [(2**24, 2**24 + 3), (TOP - 1, TOP)])
def test_large_counts_are_exact_and_stick_at_the_top(backend, inplace, start, end):
    opt = xo.Adam(xo.schedules.linear(1.0, 0.1, 10))
    p, g = (on(backend, [1.0] * 19, "float32") for _ in "pg")
    state = opt.init(p)
    state |= {"step": on(backend, start, "int32"), "counts": on(backend, [start], "int32")}
    for _ in range(3):
        p, state = opt.step(p, g, state, inplace=inplace)
    assert host(state["step"]) == host(state["counts"]) == end
    # This late there is no bias correction left, and the schedule has ended.
    moved = sum(0.1 * (1 - 0.9**t) / math.sqrt(1 - 0.999**t) for t in (1, 2, 3))
    np.testing.assert_allclose(1 - host(p), moved, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_a_gradient_of_another_dtype_is_cast_first(backend, inplace, dtype, x64):
    opt, results = xo.Adam(np.float64(0.1)), []
    grad = on(backend, np.linspace(-3, 300, 19), dtype)
    for given in (grad, on(backend, host(grad), "float32")):
        p = on(backend, [1.0] * 19, "float32")
        p, state = opt.step(p, given, opt.init(p), inplace=inplace)
        assert {str(x.dtype)[-7:] for x in (p, *state["slots"][""].values())} == {"float32"}
        results.append(host([p, state["slots"]]))
    np.testing.assert_equal(*results)
    np.testing.assert_allclose(results[0][0], 1 - 0.1 * np.sign(host(grad)), rtol=1e-6)


def test_an_integer_gradient(backend):
    opt, p = xo.SGD(0.25), on(backend, [1.0] * 19, "float32")
    assert (host(opt.step(p, on(backend, [3] * 19, "int32"), opt.init(p))[0]) == 0.25).all()


@pytest.mark.parametrize("dtype", HALF_ULP)
def test_a_weight_that_the_user_overwrites_leaves_no_residual_behind(backend, inplace, dtype):
    opt, (p, g) = xo.SGD(0.3), (on(backend, [x] * 19, dtype) for x in (1000.0, 1.0))
    p, state = opt.step(p, g, opt.init(p), inplace=inplace)
    assert host(state["residuals"][""]).all()
    assert (host(opt.step(p * 0, g * 0, state, inplace=inplace)[0]) == 0).all()


@pytest.mark.parametrize("dtype", HALF_ULP)
def test_an_infinite_weight_stays_infinite(backend, dtype):
    assert (run(xo.SGD(0.1), backend, dtype, 0.0, steps=3, start=-math.inf)[0] == -math.inf).all()


@pytest.mark.parametrize(
    ("opt", "start", "grad", "right"),
    [
        (xo.LAMB(0.1, eps=0.0), 0.0, 1.0, -0.1),
        (xo.LAMB(0.1), 1.0, 0.0, 1.0),
        (xo.LAMB(0.1), 0.0, 0.0, 0.0),
        (xo.LARS(0.1), 0.0, 1.0, -0.1),
        (xo.LARS(0.1), 1.0, 0.0, 1.0),
        (xo.LARS(0.1), 0.0, 0.0, 0.0),
    ],
)
def test_a_zero_norm_gives_a_trust_ratio_of_one(backend, opt, start, grad, right):
    np.testing.assert_allclose(run(opt, backend, "float32", grad, start=start)[0], right, rtol=1e-6)


@pytest.mark.parametrize(
    ("backend", "fuse"), [("numpy", "0"), ("numpy", "1"), ("torch", "0"), ("jax", "1")]
)
def test_norms_of_fifty_million_elements(backend, fuse, monkeypatch):
    """With equal elements, LAMB's step is lr·p whatever the gradient, if both norms are right."""
    monkeypatch.setenv("XPOPTIM_FUSE", fuse)  # each case is a different implementation of the sum
    opt = xo.LAMB(0.5)
    p, g = (on(backend, np.broadcast_to(np.float32(x), 50_000_000)) for x in (0.1, 0.3))
    p = opt.step(p, g, opt.init(p), inplace=True)[0]
    np.testing.assert_allclose([float(p.min()), float(p.max())], 0.05, rtol=1e-6)


def test_ftrl_pauses_at_a_zero_lr(backend, inplace):
    opt, (p, g) = xo.FTRL(0.1), (on(backend, [1.0] * 19, "float32") for _ in "pg")
    p, state = opt.step(p, g, opt.init(p), inplace=inplace)
    before = host([p, state["slots"]])
    p, state = opt.replace(lr=0.0).step(p, g, state, inplace=inplace)
    np.testing.assert_equal(host([p, state["slots"]]), before)
    p, state = opt.step(p, g, state, inplace=inplace)
    np.testing.assert_array_equal(host(p), run(opt, backend, "float32", steps=2)[0])


def test_ftrl_from_an_empty_accumulator(backend):
    p, slots = run(xo.FTRL(0.1, initial_accumulator_value=0.0), backend, "float32", 0.0)
    assert np.isfinite([p, *slots.values()]).all()
    opt = xo.FTRL(0.1, initial_accumulator_value=0.0, l2_shrinkage=0.5)
    np.testing.assert_allclose(run(opt, backend, "float32", 0.1)[1]["accumulator"], 0.01, rtol=1e-6)


def test_ftrl_sends_a_weight_to_zero_on_a_zero_first_gradient(backend):
    assert (run(xo.FTRL(0.1), backend, "float32", 0.0)[0] == 0).all()


@pytest.mark.parametrize("opt", [xo.SGD(), xo.Adam(), xo.Lion(), xo.LAMB()], ids=repr)
def test_a_nan_gradient_propagates(backend, opt):
    assert np.isnan(run(opt, backend, "float32", math.nan)[0]).all()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_all_finite_is_the_guard(backend, bad):
    good = on(backend, [1.0, 6e4], "float16")
    assert xo.all_finite([good, good, None])
    assert not xo.all_finite([good, on(backend, [1.0, bad], "float16")])


def test_clipping_a_gradient_whose_square_overflows(backend):
    found = run(xo.Clipped(xo.SGD(0.1), math.sqrt(19)), backend, "float32", 1e20)[0]
    np.testing.assert_allclose(found, 0.9, rtol=1e-6)
