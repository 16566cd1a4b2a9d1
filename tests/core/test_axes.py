"""Reductions along axes, and slots that broadcast, in the CPU kernel."""

import tracemalloc
from functools import partial
from itertools import permutations

import numpy as np
import pytest
import torch
from devices.lowerings import (
    ALONG_AXES,
    TOLERANCES,
    Margins,
    Reduce,
    assert_same_moves,
    run,
    shaped,
)
from support import host, on

import xpoptim as xo
from xpoptim._targets.cpu import threads

FUSED = "fused: one compiled CPU kernel"


def check(opt, shapes, put=np.array, tolerance=TOLERANCES["float64"], inplace=True):
    start, grads = shaped(shapes)
    paths = xo.explain(opt, {name: put(x) for name, x in start.items()}, inplace=inplace)
    assert paths.count(FUSED) == len(start), paths
    found = run(opt, start, grads, put, host, inplace)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XPOPTIM_FUSE", "0")
        assert_same_moves(found, run(opt, start, grads, put, host), tolerance)


def reduced(opt, grads):
    params = [np.zeros_like(x) for x in grads]
    assert xo.explain(opt, params).count(FUSED) == len(params)
    moved, state = opt.step(params, grads, opt.init(params))
    totals = [slots["total"] for slots in state["slots"].values()]
    for param, total in zip(moved, totals, strict=True):
        np.testing.assert_array_equal(param, np.broadcast_to(total, param.shape))
    return totals


@pytest.mark.parametrize("axes", [(-1,), (-2,), (-3,), (-1, -3), (-1, -2), (-2, -3)], ids=str)
@pytest.mark.parametrize("op", ["sum", "max"])
def test_tensors_of_many_chunks_and_any_rank_share_a_kernel(op, axes):
    """Whole numbers add up exactly in any order."""
    rng = np.random.default_rng(0)
    shapes = [(2, 3, 5), (2, 530, 67), (1100, 3, 21), (3, 2, 40_001), (40_001, 2, 2), (3, 4, 2, 17)]
    grads = [rng.integers(-99, 99, shape).astype("float32") for shape in shapes]
    for found, grad in zip(reduced(Reduce(op=op, axes=axes), grads), grads, strict=True):
        np.testing.assert_array_equal(found, getattr(np, op)(grad, axis=axes, keepdims=True))


@pytest.mark.parametrize("axis", [0, 1])
def test_sums_are_taken_in_float64(axis):
    grad = np.ones((600, 2100), "float32")
    np.moveaxis(grad, axis, 0)[[0, -1]] = [[2.0**40], [-(2.0**40)]]
    assert (reduced(Reduce(axes=(axis,)), [grad])[0] == grad.shape[axis] - 2).all()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("op", ["sum", "max", "min"])
def test_nan_and_infinity_stay_in_their_own_lines(op, axis):
    grad = np.ones((600, 70))
    grad[3, 5], grad[599, 69], grad[400, 20], grad[7, 66] = np.nan, np.nan, np.inf, -np.inf
    expected = getattr(np, op)(grad, axis=axis, keepdims=True)
    np.testing.assert_array_equal(reduced(Reduce(op=op, axes=(axis,)), [grad])[0], expected)


@pytest.mark.parametrize("inplace", [False, True])
def test_values_of_every_shape_meet(inplace):
    check(
        Margins(), [(5, 19), (530, 70), (40_001, 2), (3, 2, 21), (4, 1, 9), (1, 6)], inplace=inplace
    )


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("name", ALONG_AXES)
def test_rules_match_eager(name, dtype):
    put = partial(on, "torch", dtype=dtype)
    check(ALONG_AXES[name], [(37, 50), (4, 3, 2, 18)], put, TOLERANCES[dtype])


def test_a_transposed_matrix_shares_no_kernel_with_one_in_row_major_order():
    def put(x):
        return np.array(x, order="F" if len(x) == 5 else "C")

    check(Reduce(op="max"), [(5, 19), (19, 5)], put)


def test_channels_last():
    def put(x):
        return torch.tensor(x).contiguous(memory_format=torch.channels_last)

    check(xo.SM3(), [(6, 17, 3, 2), (6, 17, 1, 1)], put)


def test_a_slot_in_another_order_runs_eagerly():
    opt, grad = Reduce(), np.arange(24.0).reshape(2, 3, 4)
    state = opt.init(grad)
    state["slots"][""]["total"] = total = np.zeros((1, 3, 4), order="F")
    assert "is in another memory order" in xo.explain(opt, 0 * grad, grad, state)
    opt.step(0 * grad, grad, state, inplace=True)
    np.testing.assert_array_equal(total[0], grad[0] + grad[1])


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_a_slot_of_lower_rank_beside_a_parameter_in_any_order(order):
    class Tally(xo.Rule):
        def slots(self, xp, param):
            return {"total": xp.zeros(param.shape[1:])}

        def update(self, xp, param, grad, t, total):
            return total + grad, {"total": total + xp.sum(grad, axis=0)}

    start, grads = shaped([(2, 3, 4)])
    (first,), (second,) = (grad.values() for grad in grads)
    moved = run(
        Tally(),
        start,
        grads,
        lambda x: x.transpose(order).copy().transpose(np.argsort(order)),
        host,
    )
    np.testing.assert_allclose(moved["(2, 3, 4)", ""], first + second + first.sum(axis=0))
    np.testing.assert_allclose(moved["(2, 3, 4)", "total"], (first + second).sum(axis=0))


def test_results_do_not_depend_on_the_thread_count(monkeypatch):
    (start, grads), runs = shaped([(1030, 2100)], steps=1), []
    for count in (1, 4):
        monkeypatch.setattr(threads, "available", lambda count=count: count)
        runs.append(run(xo.Adafactor(), start, grads, np.array, host))
    np.testing.assert_equal(*runs)


@pytest.mark.parametrize("shape", [(8000, 384), (384, 8000), (2048, 2048)], ids=str)
def test_adafactor_reads_a_matrix_three_times_and_needs_little_memory(shape):
    opt, (w, grad) = xo.Adafactor(), (on("numpy", np.ones(shape), "bfloat16") for _ in "wg")
    state = opt.init(w)
    assert "3 passes over memory" in xo.explain(opt, w, inplace=True)  # and it is compiled
    tracemalloc.start()
    opt.step(w, grad, state, inplace=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.05 * w.nbytes
