"""The quick ways of the JAX target give what the plain ones do."""

import jax
import numpy as np
import optax
import pytest
from support import displacement_error, host, needs_newer, on, problem, train

import xpoptim as xo
from xpoptim._compat.jax import CAN_KEEP_CALLS

SHAPES = {"w": (9, 6), "conv": (2, 4, 3, 3), "b": (6,)}


def by_optax(transformation, start, grads):
    params = on("jax", start, "float32")
    state = transformation.init(params)
    for grad in on("jax", dict(enumerate(grads)), "float32").values():
        changes, state = transformation.update(grad, state, params)
        params = optax.apply_updates(params, changes)
    return params


def test_short_rows_are_stepped_as_vectors_with_no_copy():
    opt, (start, grads) = xo.AdamW(0.1, weight_decay=0.1), problem(SHAPES, steps=3)
    found, state = train(opt, "jax", start, grads, "float32", inplace=True)
    expected = by_optax(optax.adamw(0.1, weight_decay=0.1), start, grads)
    assert displacement_error(start, found, expected) < 1e-4
    if not CAN_KEEP_CALLS:
        needs_newer("jax", "inlines every call")
    text = jax.jit(opt.step, donate_argnums=(0, 2)).lower(found, found, state).compile().as_text()
    assert "f32[54]" in text
    assert "f32[72]" in text
    assert " copy(" not in text


class ByRank(xo.Rule):
    def update(self, xp, param, grad, t):
        return -grad * param.ndim, {}


def test_a_rule_that_reads_the_shape_sees_the_true_one():
    start, grads = problem(SHAPES, steps=1)
    expected = {name: x - x.ndim * grads[0][name] for name, x in start.items()}
    found = train(ByRank(), "jax", start, grads, "float32")[0]
    assert displacement_error(start, found, expected) < 1e-6


def test_a_step_on_short_rows_can_be_mapped_and_differentiated():
    w = on("jax", np.ones((3, 2)), "float32")

    def total(lr):
        opt = xo.SGD(lr)
        return (opt.step(w, 2 * w, opt.init(w))[0] ** 2).sum()

    rates = np.array([0.25, 1.0], "float32")
    found = jax.jit(jax.vmap(jax.grad(total)))(rates)
    assert host(found) == pytest.approx(-24 * (1 - 2 * rates))
