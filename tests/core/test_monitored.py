"""`Monitored` against NumPy's norms of what went into a step and what came out."""

import jax
import numpy as np
import pytest
from support import RULES, host, on, problem, visible_steps

import xpoptim as xo


def check(inner, backend, shapes, dtype=None, inplace=False, rtol=1e-9, **storage):
    start, grads = problem(shapes, steps=3)
    opt, params, plain = xo.Monitored(inner), on(backend, start, dtype), on(backend, start, dtype)
    state, plain_state = opt.init(params, **storage), inner.init(plain, **storage)
    assert xo.stats(opt, state) == {"grad_norm": {}, "update_norm": {}, "param_norm": {}}
    for grad in grads:
        before, grad = host(params), on(backend, grad, dtype)
        params, state = opt.step(params, grad, state, inplace=inplace)
        plain, plain_state = inner.step(plain, grad, plain_state)
    after, found = host(params), xo.stats(opt, state)
    for name in shapes:
        np.testing.assert_allclose(after[name], host(plain[name]), rtol)
        arrays = host(grad[name]), after[name] - before[name], after[name]
        expected = list(map(np.linalg.norm, arrays))
        np.testing.assert_allclose([norms[name] for norms in found.values()], expected, rtol)


@pytest.mark.parametrize("rule", RULES)
def test_every_rule(rule):
    check(rule(**visible_steps(rule)).replace(weight_decay=0.1), "numpy", {"w": (5, 19)})


@pytest.mark.parametrize(
    ("backend", "fuse"), [("torch", "1"), ("torch", "foreach"), ("torch", "0"), ("jax", "1")]
)
def test_the_gradient_is_as_it_was_before_a_clip_inside(backend, fuse, inplace, x64, monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", fuse)
    shapes = {"large": (301, 403), "scalar": (), "empty": (0, 2)}
    check(xo.Clipped(xo.EMA(xo.AdamW(0.1)), 0.5), backend, shapes, inplace=inplace)


def test_around_a_clip_outside_it_is_clipped():
    opt, w = xo.Clipped(xo.Monitored(xo.SGD()), 1.0), np.array([3.0, 4.0])
    assert xo.stats(opt, opt.step(w, w, opt.init(w))[1])["grad_norm"] == {"": pytest.approx(1)}


def test_a_short_block_of_8_bits_adds_only_its_own_elements():
    shapes = {"rows": (20, 259), "flat": (4099,)}
    check(xo.AdamW(0.1), "numpy", shapes, "float32", True, 1e-5, state_dtype="int8")


def test_takes_no_pass_of_its_own():
    assert xo.explain(xo.Monitored(xo.AdamW()), np.ones(3)).endswith("1 pass over memory")
    assert xo.explain(xo.Monitored(xo.LAMB()), np.ones(3)).endswith("2 passes over memory")


def test_stats_can_be_returned_from_jit():
    opt, w = xo.Guarded(xo.Monitored(xo.SGD())), jax.numpy.array([3.0, 4.0])
    found = jax.jit(lambda state: xo.stats(opt, opt.step(w, w, state)[1]))(opt.init(w))
    assert (found["skipped"], found["grad_norm"][""]) == (0, 5)
