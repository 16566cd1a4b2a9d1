"""Fused, jitted and eager steps agree, and each parameter takes the path that it should."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support import RULES, SignMomentum, displacement_error, host, on, problem, train

import xpoptim as xo
from xpoptim._targets.cpu import machine

SHAPES = {"w": (5, 7), "v": (1, 3)}
CALL_THE_LIBRARY = (xo.Muon, xo.NorMuon, xo.SOAP)  # Shampoo's first step is its graft's


@pytest.mark.parametrize("rule", [*RULES, SignMomentum], ids=lambda rule: rule.__name__)
@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize(("dtype", "rounding"), [("float32", 2e-5), ("float64", 1e-13)])
def test_fused_equals_eager_and_pure_equals_in_place(rule, backend, dtype, rounding, monkeypatch):
    opt, (start, grads) = rule(1.0 if rule is xo.LARS else 0.1), problem(SHAPES, steps=12)
    paths = xo.explain(opt, on(backend, start, dtype))
    assert ("staged" if rule in CALL_THE_LIBRARY else "fused") in paths
    assert "eager" not in paths
    runs = {}
    for mode in "10":
        monkeypatch.setenv("XPOPTIM_FUSE", mode)
        pure, overwritten = (train(opt, backend, start, grads, dtype, i) for i in (False, True))
        np.testing.assert_equal(host(pure), host(overwritten))
        runs[mode] = pure[0]
    # Rounding of the parameter itself counts against a short displacement.
    short = 100 if rule in (xo.Adadelta, xo.LARS) else 1
    assert (
        displacement_error(host(on("numpy", start, dtype)), runs["1"], runs["0"]) < rounding * short
    )


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_in_place_returns_the_same_objects_and_pure_leaves_them_alone(backend, path):
    opt, (start, grads) = xo.NAdam(0.1), problem(steps=1)
    params, grad = on(backend, start), on(backend, grads[0])
    state = opt.init(params)
    before, slot = host([params, grad, state]), state["slots"]["w"]["exp_avg"]
    expected = host(opt.step(params, grad, state))
    np.testing.assert_equal(host([params, grad, state]), before)
    new_params, new_state = opt.step(params, grad, state, inplace=True)
    assert new_params is params
    assert new_state is state
    assert state["slots"]["w"]["exp_avg"] is slot
    np.testing.assert_equal(host([params, state]), expected)
    np.testing.assert_equal(host(grad), before[1])


def test_in_place_donates_jax_buffers():
    opt, params = xo.Adam(0.1), on("jax", {"w": np.ones(3)}, "float32")
    state, grads = opt.init(params), on("jax", {"w": np.ones(3)}, "float32")
    new, _ = opt.step(params, grads, state, inplace=True)
    assert host(new["w"]) == pytest.approx(0.9)
    assert params["w"].is_deleted()
    assert state["slots"]["w"]["exp_avg"].is_deleted()
    with pytest.raises(TypeError, match="donates its inputs"):
        opt.step(params, grads, state)


def test_new_scalars_compile_nothing():
    class Fresh(xo.AdamW):
        def update(self, *args, **slots):
            traces.append(1)
            return super().update(*args, **slots)

    for backend in ("numpy", "jax"):
        traces, w = [], on(backend, np.ones(3), "float32")
        state = Fresh().step(w, w, Fresh().init(w))[1]
        seen, compiled = len(traces), machine.compile_graph.cache_info().misses
        for step in range(1, 4):
            opt = Fresh(0.1 / step, beta2=1 - 0.1**step, weight_decay=0.3 * step)
            state = opt.step(w, w, state)[1]
        assert (len(traces), machine.compile_graph.cache_info().misses) == (seen, compiled)


class ByLengths(xo.Rule):
    """Its constants are equal for a square matrix, and differ for any other."""

    def update(self, xp, param, grad, t):
        rows, columns = param.shape
        return xp.sum(grad, axis=0, keepdims=True) / rows + columns * grad, {}


class ByLengthsAndProducts(xo.Rule):
    """It has such constants before and after the library's part."""

    def update(self, xp, param, grad, t):
        rows, columns = param.shape
        return (grad / columns) @ grad.mT @ grad / rows + grad * columns, {}


@pytest.mark.parametrize(
    "opt",
    [xo.Adafactor(), xo.SOAP(), xo.Muon(), ByLengths(), ByLengthsAndProducts()],
    ids=lambda x: type(x).__name__,
)
def test_new_shapes_compile_nothing_and_each_keeps_its_own_lengths(opt, monkeypatch):
    train(opt, "numpy", *problem({"w": (5, 7)}, steps=2), "float64")
    compiled = machine.compile_graph.cache_info().misses
    start, grads = problem({"a": (4, 9), "b": (6, 6), "c": (3, 11)}, steps=2)
    found = train(opt, "numpy", start, grads, "float64")
    assert machine.compile_graph.cache_info().misses == compiled
    monkeypatch.setenv("XPOPTIM_FUSE", "0")
    expected = train(opt, "numpy", start, grads, "float64")
    assert displacement_error(start, found[0], expected[0]) < 1e-6


class Rolled(xo.Rule):
    def update(self, xp, param, grad, t):
        return -2 * xp.roll(grad, 1), {}


class ReadsValues(xo.Rule):
    def update(self, xp, param, grad, t):
        return -grad * float(xp.sum(grad)) / 4 * (2 if t > 0 else 0), {}


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
@pytest.mark.parametrize(("opt", "reason"), [(Rolled(), "roll"), (ReadsValues(), "value")])
def test_a_rule_that_cannot_be_traced_still_runs(opt, reason, backend, inplace):
    w, grad = (on(backend, np.ones((2, 2)), "float32") for _ in range(2))
    if (backend, reason) != ("jax", "roll"):
        assert "eager" in xo.explain(opt, w)
        assert reason in xo.explain(opt, w)
    assert host(opt.step(w, grad, opt.init(w), inplace=inplace)[0]) == pytest.approx(-1)


def test_explain_names_each_parameter_and_takes_no_step():
    weight = torch.nn.Parameter(torch.ones(3))
    params = {"a": weight, "b": torch.ones(6)[::2], "c": torch.ones(1), "d": torch.ones(1)}
    opt = xo.Groups({"c": None}, default=xo.Adam())
    lines = xo.explain(opt, params, params | {"d": None}).splitlines()
    assert [line.split()[2] for line in lines] == ["fused:", "eager:", "frozen", "skipped:"]
    assert "autograd graph" in xo.explain(xo.Adam(), weight, inplace=False)
    assert weight.tolist() == [1, 1, 1]


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_transposed_parameter_is_fused_if_its_gradient_agrees(backend):
    values = np.arange(1.0, 13.0).reshape(3, 4)
    w, opt = on(backend, values).T, xo.SGD(0.5, momentum=0.9)
    for grad, path in [(on(backend, values).T, "fused"), (on(backend, values.T.copy()), "eager")]:
        assert path in xo.explain(opt, w, grad)
        np.testing.assert_equal(host(opt.step(w, grad, opt.init(w))[0]), values.T / 2)


def test_channels_last_stays_fused():
    w = torch.arange(120.0).reshape(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    opt = xo.SGD(0.5, momentum=0.9)
    assert "fused" in xo.explain(opt, w)
    new = opt.step(w, w, opt.init(w))[0]
    assert new.stride() == w.stride()
    assert torch.equal(new, w / 2)


def test_import_is_light_and_llvmlite_is_optional():
    script = """
import sys
import xpoptim as xo
assert not {"torch", "jax", "llvmlite", "cupy", "ml_dtypes", "rich"} & set(sys.modules)
sys.modules["llvmlite"] = None
import numpy as np
opt, w = xo.SGD(0.25), np.ones(2)
print(xo.explain(opt, w), opt.step(w, w, opt.init(w))[0])
assert "ml_dtypes" not in sys.modules
print(xo.Adam().init(w, state_dtype="bfloat16")["slots"][""]["exp_avg"].dtype)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "eager: llvmlite cannot be loaded" in done.stdout, done.stderr
    assert "bfloat16" in done.stdout, done.stderr
    assert "[0.75 0.75]" in done.stdout
