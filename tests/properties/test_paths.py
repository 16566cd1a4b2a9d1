"""The fused path gives what the eager path gives, whatever the arrays and the rule."""

import os
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from properties import strategies as draws
from support import host, on

import xpoptim as xo
from xpoptim._state.tree import flatten

pytestmark = pytest.mark.usefixtures("optimizing_xla")

STEPS = 3


@dataclass(frozen=True)
class Leaf:
    shape: tuple
    dtype: str
    layout: draws.Layout
    grad_layout: draws.Layout
    skipped_step: int
    seed: int

    def values(self, step):
        return np.asarray(np.random.default_rng([self.seed, step]).normal(size=self.shape))


@st.composite
def leaves(draw, dtypes=draws.DTYPES, shapes=draws.SHAPES):
    shape = draw(shapes)
    layout = draw(draws.layouts(len(shape)))
    grad_layout = layout if draw(st.integers(0, 3)) < 3 else draw(draws.layouts(len(shape)))
    skipped, seed = draw(st.sampled_from([-1, -1, 0, 1])), draw(st.integers(0, 99))
    return Leaf(shape, draw(dtypes), layout, grad_layout, skipped, seed)


def train(opt, tree, backend, inplace, fuse):
    """Return how far each parameter moved, and its slots, having checked that nothing else did."""
    guarded = []

    def array(leaf, layout, step):
        if backend == "jax":
            return on(backend, leaf.values(step), leaf.dtype)
        x, base = layout.view(backend, leaf.values(step), leaf.dtype)
        guarded.append((base, host(base), step == STEPS and inplace))
        return x

    def gradient(leaf, step):
        return None if step == leaf.skipped_step else array(leaf, leaf.grad_layout, step)

    params = draws.mapped(lambda leaf: array(leaf, leaf.layout, STEPS), tree)
    start = host(flatten(params).leaves)
    with mock.patch.dict(os.environ, XPOPTIM_FUSE=fuse):
        state = opt.init(params)
        for step in range(STEPS):
            grads = draws.mapped(lambda leaf, step=step: gradient(leaf, step), tree)
            params, state = opt.step(params, grads, state, inplace=inplace)
    for base, before, is_written in guarded:
        kept = before == 7 if is_written else ...
        np.testing.assert_array_equal(host(base)[kept], before[kept])
    flat, state = flatten(params), host(state)
    residuals = state.get("residuals", {})
    return {
        name: {"moved": host(x) + residuals.get(name, 0) - old, **state["slots"].get(name, {})}
        for name, x, old in zip(flat.names, flat.leaves, start, strict=True)
    }


def assert_paths_agree(opt, tree, backend, inplace):
    fused, eager = (train(opt, tree, backend, inplace, fuse) for fuse in "10")
    assert fused.keys() == eager.keys()
    dtypes = []
    draws.mapped(lambda leaf: dtypes.append(leaf.dtype), tree)
    # Values are near 1, and steps near 0.1. One float32 array is enough to round a global norm.
    tolerance = 1e-11 if set(dtypes) == {"float64"} else 2e-5
    for name, arrays in eager.items():
        for key, x in arrays.items():
            assert np.isfinite(x).all(), (name, key)
            bound = tolerance * max(1, np.abs(x).max(initial=0))
            np.testing.assert_allclose(fused[name][key], x, 0, bound, err_msg=f"{name} {key}")


KEYS = st.sampled_from(["a", "b", "z0"])
FILLED = draws.SHAPES.filter(all)  # the maximum of nothing is an error


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@draws.seeded(30)
@given(opt=draws.OPTIMIZERS, tree=draws.trees(leaves(), KEYS), inplace=st.booleans())
def test_composed_optimizers(backend, opt, tree, inplace):
    assert_paths_agree(opt, tree, backend, inplace)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@draws.seeded(25)
@given(opt=draws.FORMULAS, leaf=leaves(shapes=FILLED), inplace=st.booleans())
def test_random_formulas(backend, opt, leaf, inplace):
    probe = on(backend, np.ones(leaf.shape), "float32")
    with mock.patch.dict(os.environ, XPOPTIM_FUSE="1"):
        assert "fused" in xo.explain(opt, probe)
    assert_paths_agree(opt, leaf, backend, inplace)


@draws.seeded(6)
@given(
    opt=draws.OPTIMIZERS | draws.FORMULAS,
    leaf=leaves(st.sampled_from(["float32", "bfloat16"]), st.just((19,))),
    inplace=st.booleans(),
)
def test_jit(opt, leaf, inplace):
    assert_paths_agree(opt, leaf, "jax", inplace)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@draws.seeded(20)
@given(opt=draws.OPTIMIZERS, rows=st.lists(st.integers(0, 4), max_size=6), inplace=st.booleans())
def test_a_sparse_gradient_is_its_dense_form(backend, opt, rows, inplace):
    rng = np.random.default_rng(0)
    start, values = rng.normal(size=(5, 3)), rng.normal(size=(len(rows), 3))
    dense = np.zeros((5, 3))
    np.add.at(dense, np.array(rows, int), values)
    results = []
    for grad in (xo.RowSparse(rows, on(backend, values)), on(backend, dense)):
        p = on(backend, start)
        p, state = opt.step(p, on(backend, start), opt.init(p), inplace=inplace)
        results.append(host(flatten(opt.step(p, grad, state, inplace=inplace)).leaves))
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-11)
