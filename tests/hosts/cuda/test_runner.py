"""The CuPy runner and the text of its kernels, on a stand-in for CuPy. No GPU takes part."""

import importlib
import sys
from functools import partial

import array_api_compat
import ml_dtypes  # noqa: F401  (it teaches NumPy the name "bfloat16")
import numpy as np
import pytest
import stand_in
from devices.lowerings import (
    OPERATIONS,
    RULES,
    TOLERANCES,
    assert_norms_span_the_range,
    assert_same_moves,
    problem,
    run,
)
from stand_in import cupy, events

import xpoptim as xo
from xpoptim._backends import BACKENDS
from xpoptim._engine import plan

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def runner():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setitem(sys.modules, "array_api_compat.cupy", stand_in.compat)
        patch.setattr(array_api_compat, "cupy", stand_in.compat, raising=False)
        for name in ("xpoptim._targets.cuda", "xpoptim._backends.cupy"):  # they have the real CuPy
            patch.delitem(sys.modules, name, raising=False)
        module = importlib.import_module("xpoptim._targets.cuda")
        patch.setitem(BACKENDS, cupy.ndarray, module.CUPY)
        yield module


@pytest.fixture(autouse=True)
def first_use(runner):
    plan.forget()
    runner._kernel.cache_clear()
    runner._verdict.cache_clear()
    events.clear()


def host(x):
    return np.array(x, "float64")


def check(opt, dtype="float64", inplace=True, data=None, order="C", path="fused: one CUDA launch"):
    start, grads = data or problem(opt)
    put = partial(cupy.array, dtype=dtype, order=order)
    paths = xo.explain(opt, {name: put(x) for name, x in start.items()}, inplace=inplace)
    assert paths.count(path) == len(start), paths
    found = run(opt, start, grads, put, host, inplace)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XPOPTIM_FUSE", "0")
        expected = run(opt, start, grads, partial(np.array, dtype=dtype), host)
    assert_same_moves(found, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", RULES)
def test_rule_matches_eager(name, dtype, inplace):
    check(RULES[name], dtype, inplace)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["AdamW", "NAdam", "LAMB", "Extremes", "Shuffle"])
def test_16_bits_match_eager(name, dtype):
    check(RULES[name], dtype)


@pytest.mark.parametrize("op", OPERATIONS)
def test_operation_matches_eager(op):
    check(OPERATIONS[op], data=problem(OPERATIONS[op], steps=3))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", ["NAdam", "LAMB"])
def test_transposed_arrays_stay_fused(name, inplace):
    check(RULES[name], inplace=inplace, order="F")


@pytest.mark.parametrize("name", ["LAMB", "Extremes"])
def test_reductions_over_many_rows_of_lanes(name, runner, monkeypatch):
    monkeypatch.setattr(runner, "_MOST_LANES", 700)
    rng = np.random.default_rng(0)
    start, grad = ({n: rng.normal(size=n) for n in (1, 9000, 33, 40001)} for _ in range(2))
    check(RULES[name], data=(start, [grad]))


@pytest.mark.parametrize("name", RULES)
def test_nan_and_infinity_spread_as_in_eager(name, monkeypatch):
    start = {"w": np.ones(5), "nan": np.ones(2), "inf": np.ones(2)}
    grad = {"w": np.arange(5.0), "nan": np.array([1, np.nan]), "inf": np.array([-np.inf, 1])}
    found = run(RULES[name], start, [grad, grad], cupy.array, host)
    monkeypatch.setenv("XPOPTIM_FUSE", "0")
    for key, expected in run(RULES[name], start, [grad, grad], np.array, host).items():
        np.testing.assert_allclose(found[key], expected, rtol=1e-10, err_msg=str(key))


def test_strided_view_runs_eagerly():
    opt, base = xo.SGD(0.5), cupy.ones(4)
    assert "eager: the parameter is a strided view" in xo.explain(opt, base[::2])
    opt.step(base[::2], cupy.ones(2), opt.init(base[::2]), inplace=True)
    assert host(base).tolist() == [0.5, 1, 0.5, 1]


@pytest.mark.parametrize(("name", "passes"), [("AdamW", 1), ("NAdam", 1), ("LAMB", 2)])
def test_one_read_for_the_probe_and_one_launch_per_tensor_and_pass(name, passes):
    opt, params = RULES[name], [cupy.ones(n) for n in (3, 4, 5)]
    state = opt.init(params)
    opt.step(params, [cupy.ones_like(x) for x in params], state, inplace=True)
    assert events["reads"] == 1
    events.clear()
    plan.forget()
    opt.replace(lr=0.5).step(params, [cupy.ones_like(x) for x in params], state, inplace=True)
    assert events == {"launches": 3 * passes}


@pytest.mark.parametrize(
    ("name", "right", "wrong", "message"),
    [
        ("AdamW", "sqrt(", "fabs(", "disagrees"),
        ("AdamW", "y2 = ", "(void) ", "disagrees"),
        ("NAdam", "if (i == 0)", "if (i < 0)", "disagrees"),
        ("LAMB", "j += lanes", "j += 2 * lanes", "disagrees"),
        ("AdamW", "sqrt(", "no_such_function(", "failed"),
    ],
)
def test_bad_kernel_warns_once_and_falls_back(name, right, wrong, message, runner, monkeypatch):
    def emit(graph, work, emit=runner.emit.emit):
        source = emit(graph, work)
        return source._replace(operation=source.operation.replace(right, wrong))

    monkeypatch.setattr(runner.emit, "emit", emit)
    start, grads = problem(None, steps=3)
    data = {"w": start["w"]}, [{"w": grad["w"]} for grad in grads]
    opt = RULES[name].replace(lr=xo.schedules.linear(0.0, 0.01, 2))  # 0 must not hide the fault
    with pytest.warns(RuntimeWarning, match=f"{name} runs eagerly.*{message}") as caught:
        check(opt, data=data, path="eager: its CUDA kernel")
    assert len(caught) == 1


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_norms_span_the_range(dtype):
    assert_norms_span_the_range(partial(cupy.array, dtype=dtype), host, dtype)
