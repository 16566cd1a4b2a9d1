"""Global clipping, the finiteness check and sparse gradients."""

import jax
import numpy as np
import pytest
import torch
from support import RULES, displacement_error, host, on, problem

import xpoptim as xo

BACKENDS = ["numpy", "torch", "jax", "strict:device1", "dask"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("limit", [np.zeros(()), 1.5, 100.0, np.inf])  # a literal 0 is off
def test_clipping_matches_torch(backend, limit, path):
    values = problem(steps=1)[1][0]
    params = on("torch", values)
    for name, param in params.items():
        param.grad = torch.tensor(values[name])
    expected = torch.nn.utils.clip_grad_norm_(params.values(), limit)
    grads = on(backend, values, "float32") | {"skipped": None}
    clipped, norm = xo.clip_by_global_norm(grads, limit)
    assert (host(norm), norm.shape) == (pytest.approx(float(expected), rel=1e-6), ())
    assert clipped.pop("skipped") is None
    for name, found in clipped.items():
        np.testing.assert_allclose(host(found), host(params[name].grad), rtol=1e-6)
        np.testing.assert_allclose(host(grads[name]), values[name], rtol=1e-7)


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_clipping_edge_cases(backend, path):
    clipped, norm = xo.clip_by_global_norm(on(backend, [300] * 4, "float16"), 2.0)
    assert (host(norm), host(clipped).tolist()) == (600, [1] * 4)
    assert "float16" in str(clipped.dtype)
    assert host(xo.clip_by_global_norm(on(backend, [0], "float32"), 1.0)) == [0, 0]
    assert np.isnan(host(xo.clip_by_global_norm(on(backend, [np.nan, 1], "float32"), 1.0)[0])).all()


def test_a_negative_limit_is_refused():
    with pytest.raises(ValueError, match="max_norm must be in"):
        xo.clip_by_global_norm(np.ones(1), -1)


def test_clipped_follows_a_schedule_and_leaves_gradients_alone(inplace, path):
    opt = xo.Clipped(xo.SGD(1.0), xo.schedules.table([5, 0.5]))
    w, grad = np.zeros(2), np.array([6.0, 8.0])
    state = opt.init(w)
    for _ in range(2):
        w, state = opt.step(w, grad, state, inplace=inplace)
    assert w == pytest.approx([-3.3, -4.4])
    assert grad.tolist() == [6, 8]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("value", "finite"), [(3e38, 1), (np.inf, 0), (np.nan, 0)])
def test_all_finite(backend, value, finite):
    grads = [on(backend, [1.0], "float32"), None, on(backend, [1.0, value], "float32")]
    assert host(xo.all_finite(grads)) == finite


ROWS, VALUES = [3, 0, 3, 3], np.arange(1.0, 9.0).reshape(4, 2)
DENSE = np.array([[3, 4], [0, 0], [0, 0], [13, 16], [0, 0]], float)


def sparse(backend, **options):
    return xo.RowSparse(on(backend, ROWS, "int32"), on(backend, VALUES), **options)


def two_steps(opt, backend, grad, inplace):
    """The first step, dense, gives every row a history."""
    w = on(backend, np.arange(10.0).reshape(5, 2))
    w, state = opt.step(w, on(backend, np.cos(np.arange(10.0)).reshape(5, 2)), opt.init(w))
    return host(w), opt.step(w, grad, state, inplace=inplace)[0]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
@pytest.mark.parametrize("backend", ["numpy", "torch", "strict"])
def test_sparse_equals_dense_and_lazy_masks_it(rule, backend, inplace):
    opt = rule(0.1)
    before, expected = two_steps(opt, "numpy", DENSE, False)
    found = two_steps(opt, backend, sparse(backend), inplace)[1]
    assert displacement_error({0: before}, {0: found}, {0: expected}) < 1e-10
    expected[[1, 2, 4]] = before[[1, 2, 4]]
    for lazy in (
        (opt.replace(lazy=True), backend, sparse(backend)),
        (opt, backend, sparse(backend, lazy=True)),
    ):
        assert (
            displacement_error({0: before}, {0: two_steps(*lazy, inplace)[1]}, {0: expected})
            < 1e-10
        )


@pytest.mark.parametrize("opt", [xo.Adagrad(0.1), xo.Clipped(xo.Adam(0.1), 1.0)], ids=repr)
@pytest.mark.parametrize("backend", ["jax", "dask"])
def test_sparse_on_immutable_arrays(opt, backend, inplace, x64):
    expected = two_steps(opt, "numpy", DENSE, False)[1]
    np.testing.assert_allclose(host(two_steps(opt, backend, sparse(backend), inplace)[1]), expected)


def test_sparse_under_jit(x64):
    opt, w = xo.SGD(1.0), on("jax", np.zeros((5, 2)))
    np.testing.assert_equal(host(jax.jit(opt.step)(w, sparse("jax"), opt.init(w))[0]), -DENSE)


def test_torch_sparse_gradients():
    table, opt = (
        torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), False, sparse=True),
        xo.SGD(1.0),
    )
    table(torch.tensor([2, 2, 0])).sum().backward()
    opt.step(table.weight, table.weight.grad, opt.init(table.weight), inplace=True)
    assert table.weight.ravel().tolist() == [-1, 0, -2]


@pytest.mark.parametrize(
    ("opt", "by_rows"),
    [
        (xo.SGD(), True),
        (xo.Adagrad(initial_accumulator_value=0.1, grad_scale=0.5), True),
        (xo.Adam(lazy=True), True),
        (xo.Adagrad(weight_decay=0.1), False),
        (xo.SGD(momentum=0.9), False),
        (xo.Adam(), False),
    ],
    ids=repr,
)
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_only_rows_are_touched_where_the_rest_cannot_change(opt, by_rows, dtype):
    w = on("numpy", np.ones((5, 2)), dtype)
    assert ("rows:" in xo.explain(opt, w, sparse("numpy"))) is by_rows


@pytest.mark.parametrize(
    ("indices", "values", "message"),
    [
        ([5], np.ones((1, 2)), "row 5, expected 0 to 4"),
        ([-1], np.ones((1, 2)), "row -1"),
        ([0.0], np.ones((1, 2)), "array of integers"),
        ([0, 1], np.ones((1, 2)), "shape"),
        ([0], np.ones((1, 1)), r"rows of shape \(1,\)"),
        ([0], torch.ones(1, 2), "is a torch array, expected NumPy"),
    ],
)
def test_bad_sparse_gradients(indices, values, message):
    opt, w = xo.SGD(), np.ones((5, 2))
    with pytest.raises((TypeError, ValueError), match=message):
        opt.step(w, xo.RowSparse(np.array(indices), values), opt.init(w), inplace=True)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_no_rows_at_all(backend, inplace):
    grad = xo.RowSparse(on(backend, [], "int64"), on(backend, np.ones((0, 2))))
    before, after = two_steps(xo.Adagrad(), backend, grad, inplace)
    np.testing.assert_equal(host(after), before)
