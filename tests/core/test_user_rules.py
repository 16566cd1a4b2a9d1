"""What `update` may rely on, on every path."""

from __future__ import annotations

import math
from typing import Annotated

import jax
import numpy as np
import pytest
import torch
from support import SignMomentum, host, on

import xpoptim as xo
from xpoptim.adapters import tensorlayer
from xpoptim.adapters import torch as adapters_torch

BACKENDS = ["numpy", "torch", "jax", "strict", "strict:no_float64", "dask"]
X = np.linspace(-2.25, 2.25, 19)

# Each is written once, and evaluated by plain NumPy for the expected value.
FORMULAS = {
    "arithmetic": lambda xp, x, s, t: -(s - x) / (t + x * x) + 2 / (3 + x) + abs(x) ** 1.5,
    "powers": lambda xp, x, s, t: abs(x) ** s + (x * x) ** (s / 0.6) + s**x + xp.square(x),
    "scalars": lambda xp, x, s, t: x * xp.sqrt(1 - s**t) + xp.exp(-s) + xp.minimum(s, 1 / t),
    "where": lambda xp, x, s, t: xp.where(t > 5, x, -x) + xp.where((x > s) & ~(t == 2), s, 1.0),
    "logic": lambda xp, x, s, t: xp.astype((x <= -1) | (x >= 1) ^ xp.isfinite(x), x.dtype),
    "bounds": lambda xp, x, s, t: xp.clip(x, -s, 1.0) + xp.maximum(x, s) - xp.minimum(0.5, x),
    "curves": lambda xp, x, s, t: xp.tanh(x) + xp.sin(x) * xp.cos(x) + xp.expm1(x) + xp.exp(x),
    "logs": lambda xp, x, s, t: xp.log1p(x * x) + xp.log(3 + x) + xp.log2(t + s) + xp.log10(3 - x),
    "rounding": lambda xp, x, s, t: xp.floor(x) + 3 * xp.ceil(x) + 7 * xp.round(x) + xp.trunc(x),
    "signs": lambda xp, x, s, t: xp.sign(x) + xp.copysign(s, x + 0.1) + x % 1.0 + t % 2,
    "sums": lambda xp, x, s, t: x * xp.sum(x * x) + xp.mean(abs(x)) + xp.max(x) * xp.min(x + s),
    "nested sums": lambda xp, x, s, t: x / xp.linalg.vector_norm(x - xp.max(x) * xp.mean(x + 1)),
    "creation": lambda xp, x, s, t: xp.full_like(x, s) + xp.ones_like(x) + xp.zeros(x.shape) * t,
}


class Formula(xo.Rule):
    name: str
    s: xo.Scalar = 0.3

    def update(self, xp, param, grad, t):
        change = FORMULAS[self.name](xp, grad, self.s, t)
        assert change.dtype == param.dtype, "a scalar widened the parameter"
        return change, {}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_functions_and_scalars(name, backend, path):
    opt, w = Formula(name=name), on(backend, np.zeros_like(X), "float32")
    if backend in ("numpy", "torch"):
        assert path in xo.explain(opt, w)
    found = opt.step(w, on(backend, X, "float32"), opt.init(w))[0]
    expected = FORMULAS[name](np, X, np.float64(0.3), np.float64(1))
    np.testing.assert_allclose(host(found), expected, rtol=2e-6, atol=2e-6)


class Complement(xo.Rule):
    beta: xo.Scalar = 0.999999

    def update(self, xp, param, grad, t):
        return grad * (1 - self.beta) + param * xo.bias_correction(xp, self.beta, t + 1), {}


@pytest.mark.parametrize("backend", [*BACKENDS, "jax under jit"])
def test_one_minus_beta_keeps_its_digits_in_float32(backend, path):
    opt = Complement()
    w, grad = (on(backend.split()[0], x, "float32") for x in ([0, 1e6], [1e6, 0]))
    step = jax.jit(opt.step) if "jit" in backend else opt.step
    assert host(step(w, grad, opt.init(w))[0]) == pytest.approx([1, 1e6 + 2], rel=2e-7)


def test_many_scalars_under_jit():
    class Series(xo.Rule):
        r: xo.Scalar = 0.5

        def update(self, xp, param, grad, t):
            return sum(grad * self.r**k for k in range(40)), {}

    w = on("jax", [0.0], "float32")
    for r in (0.5, 0.75):
        found = Series(r=r).step(w, w + 1, Series().init(w))[0]
        assert host(found) == pytest.approx((1 - r**40) / (1 - r), rel=1e-6)


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_a_rule_may_branch_on_shapes(backend):
    class ByShape(xo.Rule):
        def update(self, xp, param, grad, t):
            return grad * (math.prod(param.shape) if param.ndim > 1 else -1), {}

    params = on(backend, [np.ones((2, 3)), np.ones(4), np.ones((2, 1))], "float32")
    new = ByShape().step(params, params, ByShape().init(params))[0]
    assert [float(x.max()) for x in host(new)] == [7, 0, 3]


@pytest.mark.parametrize("backend", ["numpy", "torch", "strict"])
def test_a_slot_never_aliases_an_input(backend, path, inplace):
    class Remember(xo.Rule):
        def slots(self, xp, param):
            return {"before": param, "grad": param}

        def update(self, xp, param, grad_, t, before, grad):
            return grad_, {"before": param, "grad": grad_}

    w, grad = on(backend, [1.0]), on(backend, [2.0])
    new, state = Remember().step(w, grad, Remember().init(w), inplace=inplace)
    assert host(new) == 3
    w[...] = grad[...] = -9.0
    assert host(state["slots"][""]) == {"before": 1, "grad": 2}


def test_a_wrapper_is_a_rule_with_an_inner_rule(path):
    class Scaled(xo.Rule):
        inner: xo.Rule
        factor: xo.Scalar = 2.0

        def slots(self, xp, param):
            return self.inner.slots(xp, param)

        def update(self, xp, param, grad, t, **slots):
            change, slots = self.inner.update(xp, param, grad, t, **slots)
            return self.factor * change, slots

    opt, w = Scaled(inner=SignMomentum(1.0)).replace(lr=lambda step: 0.25), np.ones(2)
    assert path in xo.explain(opt, w)
    assert opt.step(w, w, opt.init(w))[0].tolist() == [0.5, 0.5]


def test_none_and_a_literal_zero_switch_a_term_off():
    w = np.ones(1)
    for off in (None, 0, 0.0):
        assert xo.SGD(momentum=off).init(w)["slots"][""] == {}
    for on_ in (0.9, np.array(0.0), xo.schedules.constant(0)):
        assert "momentum_buffer" in xo.SGD(momentum=on_).init(w)["slots"][""]


def test_a_rule_can_state_an_interval():
    class Bounded(xo.Rule):
        beta: Annotated[xo.Scalar, "(0, 1]"] = 1.0

    with pytest.raises(ValueError, match=r"Bounded: beta must be in \(0, 1\], found 0.0"):
        Bounded(beta=0)


def _overwrites(self, xp, param, grad, t, m):
    m *= 2
    return grad, {"m": m}


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (_overwrites, "must not modify its arguments"),
        (lambda self, xp, param, grad, t, m: grad, r"must return \(change, dict of slots\)"),
        (lambda self, xp, param, grad, t, m: (grad, {}), r"slots \[\], expected \['m'\]"),
        (lambda self, xp, param, grad, t, m: (grad, {"m": xp.sum(m)}), r"slot 'm' of shape \(\)"),
        (lambda self, xp, param, grad, t, m: (grad[:1], {"m": m}), r"change of shape \(1,\)"),
    ],
)
@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_a_broken_rule_is_named_and_nothing_is_written(update, message, backend, path):
    opt = xo.Groups({"0": xo.SGD(1.0)}, default=type("Bad", (SignMomentum,), {"update": update})())
    params, grads = (on(backend, [np.ones(2), np.ones(2)], "float32") for _ in range(2))
    state = opt.init(params)
    with pytest.raises((TypeError, ValueError), match=f"Bad.update.*{message}"):
        opt.step(params, grads, state, inplace=True)
    np.testing.assert_equal(host(params), np.ones((2, 2)))
    assert int(state["step"]) == 0


class Projected(xo.SGD):
    """Keeps its weights at or above zero, by a step of its own."""

    def step(self, params, grads, state, *, inplace=False):
        params, state = super().step(params, grads, state)
        return {name: x * (x > 0) for name, x in params.items()}, state


def test_a_rule_s_own_step_is_never_skipped():
    opt, w, grad = Projected(1.0), np.ones(2), np.array([0.25, 3.0])
    clipped = xo.Clipped(opt, 10.0)
    new = clipped.step({"w": w}, {"w": grad}, clipped.init({"w": w}))[0]
    assert new["w"].tolist() == [0.75, 0.0]

    param = torch.nn.Parameter(torch.tensor(w))
    param.grad = torch.tensor(grad)
    adapters_torch.wrap(opt, [param]).step()
    assert param.tolist() == [0.75, 0.0]

    tensorlayer.wrap(opt).apply_gradients([(grad, w)])
    assert w.tolist() == [0.75, 0.0]

    for holder in (lambda: xo.Groups(default=opt), lambda: xo.Groups(lambda *_: opt)):
        with pytest.raises(TypeError, match="its own step"):
            holder().init(w)
    with pytest.raises(TypeError, match="skip the step of Projected"):
        xo.LARS(inner=opt).init(w)
