"""The launcher and the text of its kernels, on a stand-in for the driver. No GPU takes part."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from devices.lowerings import (
    ALONG_AXES,
    OPERATIONS,
    RULES,
    TOLERANCES,
    Margins,
    Reduce,
    assert_norms_span_the_range,
    assert_same_moves,
    problem,
    run,
    shaped,
)
from stand_in import cupy

import xpoptim as xo
from benchmarks.workloads import gpt
from xpoptim._backends import BACKENDS
from xpoptim._engine import plan
from xpoptim._engine.norms import Norms
from xpoptim._targets import cuda
from xpoptim._targets.cuda import emit, probe
from xpoptim._targets.kernel import Kernel

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("gpu")]


def host(x):
    return np.array(x, "float64")


def check(opt, dtype="float64", inplace=True, data=None, order="C", path="fused: one CUDA kernel"):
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


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["AdamW", "NAdam", "LAMB", "Extremes"])
def test_awkward_tensors_match_the_cpu_kernel(name, dtype, gpu, monkeypatch):
    """Odd sizes, an empty one, misaligned views, several blocks, and more than one launch holds."""
    gpu.version = 12000  # whose arguments are small
    if fault := os.environ.get("PLANTED"):
        plant(monkeypatch, *PLANTED[fault])
        monkeypatch.setattr(probe, "verdict", lambda *_: None)
    rng, sizes = np.random.default_rng(0), [1, 3 * emit.CHUNK + 5, 0, emit.CHUNK, *range(2, 130)]
    start, *grads = ({str(i): rng.normal(size=n) for i, n in enumerate(sizes)} for _ in range(3))

    def put(library, x):  # it ends where its allocation does, which the sanitizer watches
        return library.array([*[0] * (x.size % 3), *x], dtype)[x.size % 3 :]

    assert xo.explain(RULES[name], put(cupy, np.ones(4))).count("one CUDA kernel") == 1
    found, expected = (run(RULES[name], start, grads, partial(put, x), host) for x in (cupy, np))
    if name in ("AdamW", "NAdam"):  # sums are taken in another order
        np.testing.assert_equal(found, expected)
    assert_same_moves(found, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("name", ALONG_AXES)
def test_rules_along_axes_match_eager(name):
    check(ALONG_AXES[name], data=shaped([(emit.CHUNK + 5, 3)]))


@pytest.mark.parametrize(("shape", "order"), [((5, 19), "F"), ((3, 2, 21), "C")])
def test_values_of_every_shape_meet(shape, order):
    check(Margins(), data=shaped([shape]), order=order)


@pytest.mark.parametrize(("op", "axes"), [("sum", (-1, -3)), ("max", (-2,))])
def test_awkward_reductions_in_float32(op, axes, gpu):
    """Several layers, blocks and ranks, and more than a launch holds. Whole numbers add exactly."""
    gpu.version = 12000
    shapes = [(2, 530, 67), (3, 2, 9001), (20_001, 2, 2), (3, 4, 2, 17)]
    shapes += [(2, 3, n) for n in range(2, 50)]
    rng, opt = np.random.default_rng(0), Reduce(op=op, axes=axes)
    grads = [cupy.array(rng.integers(-99, 99, shape), "float32") for shape in shapes]
    params = [cupy.zeros_like(x) for x in grads]
    assert xo.explain(opt, params).count("one CUDA kernel") == len(shapes)
    moved, state = opt.step(params, grads, opt.init(params))
    for param, slots, grad in zip(moved, state["slots"].values(), grads, strict=True):
        total = getattr(np, op)(host(grad), axis=axes, keepdims=True)
        np.testing.assert_array_equal(host(slots["total"]), total)
        np.testing.assert_array_equal(host(param), np.broadcast_to(total, param.shape))


def test_awkward_blocks_in_float32():
    """Short blocks, lines across chunks or of more blocks than a chunk has, and bad alignment."""
    shapes = [(emit.CHUNK + 2, 1), (300, 67), (0, 3), (3, 32), (2, 16 * emit.CHUNK + 21)]
    start, (grads,) = shaped(shapes, steps=1)

    def stepped(library):
        def put(x):
            padded = library.array([*[0] * (len(x) == 3), *x.flat], "float32")
            return padded[int(len(x) == 3) :].reshape(x.shape)

        opt, params = xo.Lion(0.01), {name: put(x) for name, x in start.items()}
        state = opt.init(params, state_dtype="int8")
        opt.step(params, {name: put(x) for name, x in grads.items()}, state, inplace=True)
        return params, state["slots"]

    np.testing.assert_equal(stepped(cupy), stepped(np))


def test_a_block_folds_more_totals_than_it_has_threads():
    """Whole numbers add exactly, and each chunk has others."""
    grad = np.arange(emit.THREADS + 3).repeat(emit.CHUNK)[:-5]
    norm = xo.clip_by_global_norm([cupy.array(x, "float64") for x in (grad[:7], grad)], 1.0)[1]
    assert host(norm) == pytest.approx(np.sqrt(np.sum(grad**2)), rel=1e-15)


def test_adafactor_in_bfloat16_needs_little_memory(monkeypatch):
    opt, (w, grad) = xo.Adafactor(), (cupy.ones((1024, 384), "bfloat16") for _ in "wg")
    backend, asked = BACKENDS[cupy.ndarray], []
    state = opt.step(w, grad, opt.init(w), inplace=True)[1]
    monkeypatch.setattr(backend, "scratch", lambda n, _: asked.append(8 * n) or cupy.empty(n))
    opt.step(w, grad, state, inplace=True)
    assert 0 < sum(asked) < 0.05 * w.nbytes
    check(opt, "bfloat16", data=shaped([(37, 50)]))


def plant(monkeypatch, right, wrong):
    def planted(*arguments, real=emit.emit):
        text, functions = real(*arguments)
        assert right in text
        return text.replace(right, wrong), functions

    monkeypatch.setattr(emit, "emit", planted)


PLANTED = {
    "no barrier": ("__syncthreads();", ""),
    "one too many": ("? stop - i : LANES", "? stop - i + 1 : LANES"),
}


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [("", "passed"), ("no barrier", "AssertionError"), ("one too many", "heap-buffer-overflow")],
)
def test_that_again_under_address_sanitizer(fault, outcome):
    library = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    env = {"LD_PRELOAD": f"{library} libstdc++.so.6", "ASAN_OPTIONS": "detect_leaks=0"}
    tests = "test_awkward and " + ("LAMB and float32" if fault else "(float32 or bfloat16)")
    options = ["-qs", "-o", "addopts=", "--confcutdir", Path(__file__).parent, "-k", tests]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, __file__],
        env=os.environ | env | {"PLANTED": fault},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert bool(done.returncode) == bool(fault), done.stdout
    assert outcome in done.stdout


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


@pytest.mark.parametrize(("name", "launches"), [("AdamW", 2), ("NAdam", 2), ("LAMB", 5)])
def test_only_the_probe_reads_and_launches_do_not_grow_with_the_tensors(name, launches, gpu):
    opt, params = RULES[name], [cupy.ones(n) for n in range(1, 30)]
    state = opt.init(params)
    opt.step(params, [cupy.ones_like(x) for x in params], state, inplace=True)
    assert gpu.events["reads"]
    gpu.events.clear()
    plan.forget()
    opt.replace(lr=0.5).step(params, [cupy.ones_like(x) for x in params], state, inplace=True)
    assert gpu.events == {"launches": launches}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_adamw_on_the_tensors_of_gpt2_takes_two_launches_and_one_sweep(dtype, gpu):
    shapes = gpt(width=4, layers=12, vocabulary=9, context=8)
    opt, (params, grads) = xo.AdamW(), ([cupy.ones(x, dtype) for x in shapes] for _ in "pg")
    state = opt.step(params, grads, opt.init(params), inplace=True)[1]
    gpu.events.clear()
    opt.step(params, grads, state, inplace=True)
    assert (len(shapes), gpu.events) == (148, {"launches": 2})
    (text,) = gpu.texts.values()
    arrays = 4 + (dtype == "bfloat16")  # with its residual
    assert [text.count(x) for x in ("KERNEL(sweep", "= load<", "store(tensor")] == [
        1,
        arrays,
        arrays - 1,
    ]


@pytest.mark.parametrize(("version", "launches"), [(12010, 2 + 1), (12000, 13 + 1)])
def test_600_tensors_take_one_sweep_whatever_an_argument_holds(version, launches, gpu):
    gpu.version, opt = version, xo.AdamW(0.5, eps=0.0, weight_decay=0.0)
    params, grads = ([cupy.full(2, n + 1, "float32") for n in range(600)] for _ in "pg")
    state = opt.step(params, grads, opt.init(params), inplace=True)[1]
    gpu.events.clear()
    opt.step(params, grads, state, inplace=True)
    assert gpu.events == {"launches": launches}
    np.testing.assert_allclose(host(params)[:, 1], np.arange(600), atol=1e-4)


def test_adafactor_has_one_kernel_for_all_matrices_and_one_for_all_vectors(gpu):
    shapes = set(gpt(width=4, layers=1, vocabulary=9, context=8))
    check(xo.Adafactor(), data=shaped(sorted(shapes), steps=1))
    assert len(gpu.texts) == 2


def test_sizes_past_32_bits_reach_the_kernel(gpu, monkeypatch):
    """A mean divides by the whole size, which a shard's own does not tell."""

    class Mean(xo.Rule):
        def update(self, xp, param, grad, t):
            return xp.mean(grad) * 2.0**33, {}

    shards = SimpleNamespace(sizes=[2**33], combine=lambda table, *_: table.__imul__(2))
    monkeypatch.setattr(
        cuda, "_builder", lambda number: partial(Kernel, partial(cuda.Batch, 0), shards=shards)
    )
    w = cupy.zeros(3)
    assert host(Mean().step(w, cupy.array([1.0, 2.0, 4.0]), Mean().init(w))[0]).tolist() == [14] * 3


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_clipping_scales_inside_the_sweep_and_reads_nothing(dtype, gpu, monkeypatch):
    opt, grads = xo.Clipped(xo.SGD(1.0), 2.5), [cupy.array([3], dtype), cupy.array([0, 4], dtype)]
    for _ in range(2):  # the first time, the kernels are probed
        gpu.events.clear()
        params = [cupy.zeros_like(x) for x in grads]
        with monkeypatch.context() as patch:
            patch.setattr(Norms, "scaled", None)
            opt.step(params, grads, opt.init(params, compensate=False), inplace=True)
    assert gpu.events == {"launches": 4 + 2}
    assert [host(x).tolist() for x in params] == [[-1.5], [0, -2]]
    clipped, norm = xo.clip_by_global_norm(grads, 2.5)
    assert ([host(x).tolist() for x in clipped], host(norm)) == ([[1.5], [0, 2]], 5)


@pytest.mark.parametrize("value", [1e38, np.inf, np.nan])
def test_all_finite_is_one_pass(value, gpu):
    grads = [cupy.full(n, 1e38, "float32") for n in (0, 5, emit.CHUNK + 1)]
    xo.all_finite(grads)
    gpu.events.clear()
    grads[2][-1] = value
    verdict = xo.all_finite(grads)
    assert gpu.events == {"launches": 4}
    assert host(verdict) == np.isfinite(value)


@pytest.mark.parametrize(
    ("name", "right", "wrong", "message"),
    [
        ("AdamW", "sqrt(", "fabs(", "disagrees"),
        ("AdamW", "store(tensor.targets[1]", "(void) (tensor.targets[1]", "disagrees"),
        ("NAdam", "*static_cast<double*>(tensor.targets[3]) =", "(void)", "disagrees"),
        ("LAMB", *PLANTED["no barrier"], "disagrees"),
        ("LAMB", "chunk = me;", "chunk = me + 1;", "disagrees"),
        ("LAMB", "__syncthreads();", "if (me) __syncthreads();", "miss a barrier"),
        ("AdamW", *PLANTED["one too many"], "disagrees"),
        ("Adafactor", "layer = 0;", "layer = 1;", "disagrees"),
        ("SM3", "layer++", "layer += 2", "disagrees"),
        ("AdamW", "sqrt(", "no_such_function(", "failed"),
    ],
)
def test_bad_kernel_warns_once_and_falls_back(name, right, wrong, message, monkeypatch):
    plant(monkeypatch, right, wrong)
    start, grads = problem(None, steps=3)
    data = {"w": start["w"]}, [{"w": grad["w"]} for grad in grads]
    opt = RULES[name].replace(lr=xo.schedules.linear(0.0, 0.01, 2))  # 0 must not hide the fault
    fallback = "equal shapes, since" if name in ALONG_AXES else "eager:"
    with pytest.warns(RuntimeWarning, match=f"{name} takes a slower path.*{message}") as caught:
        check(opt, data=data, path=f"{fallback} its CUDA kernel")
    assert len(caught) == 1


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_norms_span_the_range(dtype):
    assert_norms_span_the_range(partial(cupy.array, dtype=dtype), host, dtype)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("opt", "path"),
    [
        (xo.Muon(0.01), "between kernels"),
        (xo.NorMuon(0.01), "between kernels"),
        (xo.SOAP(0.01, precondition_frequency=2), "between kernels"),
        (xo.Prodigy(d0=0.01), "fused: one CUDA kernel"),
    ],
    ids=lambda x: type(x).__name__,
)
def test_rules_that_take_several_kernels(opt, path, inplace):
    start, grads = shaped([(4, 4), (3, 3)], steps=5)
    start, *grads = (x | {"twin": x["(4, 4)"].T.copy()} for x in (start, *grads))
    check(opt, inplace=inplace, data=(start, grads), path=path)


def test_a_float32_scalar_is_written_to_the_float64_array_that_hands_it_on():
    # Its first kernel leaves a norm for the library.
    opt = xo.Muon(0.01, ns_norm="schatten", ns_dtype="float32")
    check(opt, "float32", data=shaped([(4, 4), (3, 5)], steps=3), path="between kernels")
