"""The CPU kernels on other CPUs, on any number of threads, and at every 16-bit value."""

import platform
import tracemalloc

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from devices.lowerings import STAGED
from support import BFLOAT16, RULES, displacement_error, host, on, problem, train

import xpoptim as xo
from xpoptim._engine import plan
from xpoptim._ir.formula import trace_formula
from xpoptim._targets.cpu import machine, threads

TRACED = [rule for rule in RULES if rule.__name__ not in STAGED]
SWITCHED_OFF = {
    "this CPU": (),
    "no AVX-512": ("avx512", "avx10"),
    "no AVX2": ("avx512", "avx10", "avx2"),
    "no F16C": ("avx512", "avx10", "f16c"),
    "SSE2 only": ("avx", "f16c", "fma", "sse3", "ssse3", "sse4"),
}


@pytest.fixture(params=SWITCHED_OFF if platform.machine() in ("x86_64", "AMD64") else ["this CPU"])
def cpu(request, monkeypatch):
    real, off = machine.this_cpu(), SWITCHED_OFF[request.param]
    features = [f"-{f[1:]}" if f[1:].startswith(off) else f for f in real.features.split(",")]
    monkeypatch.setattr(machine, "this_cpu", lambda: real._replace(features=",".join(features)))
    plan.forget()
    yield
    plan.forget()


@pytest.mark.parametrize("rule", [xo.AdamW, xo.LAMB, xo.FTRL, xo.Lion, xo.Adafactor])
def test_rules_on_each_instruction_set(rule, cpu, monkeypatch):
    opt, (start, grads) = rule(0.1), problem({"w": (5, 20), "b": (19,)}, steps=5)
    fused = train(opt, "numpy", start, grads, "float32")[0]
    monkeypatch.setenv("XPOPTIM_FUSE", "0")
    assert displacement_error(start, fused, train(opt, "numpy", start, grads, "float32")[0]) < 1e-5


class Convert(xo.Rule):
    """Stores the gradient in a slot of another dtype."""

    def slots(self, xp, param):
        return {"copy": xp.zeros_like(param)}

    def update(self, xp, param, grad, t, copy):
        return xp.zeros_like(param), {"copy": grad}


def converted(values, dtype):
    opt, w = Convert(), np.zeros(values.shape, "float32")
    state = opt.init(w)
    state["slots"][""]["copy"] = w.astype(dtype)  # as a stored run may have it, with no seed
    assert "fused" in xo.explain(opt, w, values, state)
    return opt.step(w, values, state)[1]["slots"][""]["copy"]


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16], ids=str)
@np.errstate(all="ignore")
def test_16_bit_conversions_are_exact(dtype, cpu):
    every = np.arange(2**16, dtype="uint16").view(dtype)
    wide = every.astype("float32")
    np.testing.assert_equal(converted(every, "float32"), wide)
    ties = ((wide[:-1].astype("float64") + wide[1:]) / 2).astype("float32")
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    extremes = np.array([65519.9, 65520, 1e5, 3.4e38, 1e-45], "float32")
    hard = np.concatenate([wide, ties, *near, extremes, -extremes])
    np.testing.assert_equal(
        converted(hard, dtype).astype("float32"), hard.astype(dtype).astype("float32")
    )


@pytest.mark.parametrize("rule", TRACED, ids=lambda rule: rule.__name__)
def test_compiles_for_aarch64(rule):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    opt, arm = rule(), machine.Cpu("aarch64-unknown-linux-gnu", "generic", "+neon")
    w = np.ones((2, 3), "float16")
    slots = opt.init(w)["slots"][""]
    specs = tuple((x.dtype.name, x.shape) for x in (w, w, *slots.values()))
    graph = trace_formula(opt._template.at(0), tuple(slots), specs)
    assembly = arm.machine().emit_assembly(machine.module_for(graph, arm))
    assert ".4s" in assembly  # NEON's four float32 lanes
    assert "hfsf" not in assembly  # no call to a run-time library for float16


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_results_do_not_depend_on_the_thread_count(backend, monkeypatch):
    start, grads = problem({"big": (1_200_003,), "small": (7,)}, steps=2)
    before, runs = torch.get_num_threads(), []
    try:
        for count in (1, 4):
            monkeypatch.setattr(threads, "available", lambda count=count: count)
            torch.set_num_threads(count)
            runs.append(host(train(xo.LAMB(0.1), backend, start, grads, "float32", True)))
    finally:
        torch.set_num_threads(before)
    np.testing.assert_equal(*runs)
    monkeypatch.setenv("XPOPTIM_FUSE", "0")
    expected = train(xo.LAMB(0.1), "numpy", start, grads)[0]
    assert displacement_error(start, runs[0][0], expected) < 1e-5


def test_thread_count_follows_the_environment(monkeypatch):
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: range(6), raising=False)
    for asked, expected in [("", 6), ("3", 3), ("2,1", 2), ("64", 6), ("0", 6), ("many", 6)]:
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
        assert threads.available() == expected


@pytest.mark.parametrize("opt", [xo.AdamW(), xo.LAMB(), xo.Clipped(xo.AdamW(), 1.0)], ids=repr)
def test_a_step_allocates_only_its_results(opt, inplace):
    w, grad = (on("numpy", np.ones(2_000_000), "float32") for _ in range(2))
    state = opt.init(w)
    opt.step(w, grad, state, inplace=inplace)
    tracemalloc.start()
    opt.step(w, grad, state, inplace=inplace)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak / w.nbytes < (0 if inplace else 3) + 0.05
