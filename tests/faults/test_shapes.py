"""Sizes, layouts and missing or sparse gradients that fast paths get wrong."""

import os

import jax
import numpy as np
import pytest
import torch
from support import displacement_error, host, on

import xpoptim as xo
from xpoptim._targets.cpu import machine

SHAPE = (2, 4, 3, 5)


def reverse(x):
    return x.permute(3, 2, 1, 0) if isinstance(x, torch.Tensor) else x.T


def channels_last(x):
    return x.permute(0, 3, 1, 2) if isinstance(x, torch.Tensor) else x.transpose(0, 3, 1, 2)


# Each gives a view of shape SHAPE into a flat array of 300 elements.
LAYOUTS = {
    "contiguous": lambda base: base[7:127].reshape(SHAPE),
    "transposed": lambda base: reverse(base[7:127].reshape(SHAPE[::-1])),
    "channels last": lambda base: channels_last(base[7:127].reshape(2, 3, 5, 4)),
    "every other": lambda base: base[7:247].reshape(4, 4, 3, 5)[::2],
    "cropped": lambda base: base[7:175].reshape(2, 4, 3, 7)[..., 1:6],
}


def stride_zero(base):
    xp = torch if isinstance(base, torch.Tensor) else np
    return xp.broadcast_to(base[:5], SHAPE)


@pytest.mark.parametrize("of_slots", ["made by init", "contiguous", "transposed", "every other"])
@pytest.mark.parametrize("of_grad", [*LAYOUTS, "stride 0"])
@pytest.mark.parametrize("of_param", LAYOUTS)
def test_layouts(mutable, of_param, of_grad, of_slots):
    rng, opt = np.random.default_rng(0), xo.Adam(0.1)
    start, values, moment = rng.normal(size=(3, 300))
    base = on(mutable, start)
    p, g = LAYOUTS[of_param](base), LAYOUTS.get(of_grad, stride_zero)(on(mutable, values))
    state = opt.init(p)
    slots = state["slots"][""]
    if of_slots in LAYOUTS:
        slots["exp_avg"] = LAYOUTS[of_slots](on(mutable, moment))
    m = 0.9 * host(slots["exp_avg"]) + 0.1 * host(g)
    right = start.copy()
    LAYOUTS[of_param](right)[...] -= 0.1 * (m / 0.1) / (abs(host(g)) + 1e-8)

    pure = opt.step(p, g, state)[0]
    np.testing.assert_allclose(host(pure), LAYOUTS[of_param](right), rtol=1e-10)
    np.testing.assert_array_equal(host(base), start)
    assert opt.step(p, g, state, inplace=True)[0] is p
    np.testing.assert_allclose(host(base), right, rtol=1e-10)
    np.testing.assert_allclose(host(slots["exp_avg"]), m, rtol=1e-10)


def test_numpy_s_own_layouts(path):
    unaligned = np.zeros(8 * 19 + 1, "uint8")[1:].view("float64")
    matrix = np.ones((19, 19)).view(np.matrix)
    params = [np.ones(19)[::-1], np.ones(19, ">f8"), unaligned, matrix]
    opt, grads = xo.Adam(0.1), [np.resize([1.0, -1.0], p.shape).view(type(p)) for p in params]
    right = [host(p) - 0.1 * host(g) for p, g in zip(params, grads, strict=True)]
    opt.step(params, grads, opt.init(params), inplace=True)
    for p, expected in zip(params, right, strict=True):
        np.testing.assert_allclose(host(p), expected, atol=1e-8)


def test_lazily_negated_tensors(path):
    opt, (p, g) = xo.SGD(0.5), (torch._neg_view(torch.full((19,), -1.0)) for _ in "pg")
    opt.step(p, torch.ones(19), opt.init(p), inplace=True)
    plain = torch.ones(19)
    opt.step(plain, g, opt.init(plain), inplace=True)
    assert p.tolist() == plain.tolist() == [0.5] * 19


@pytest.mark.parametrize("compensate", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_every_vector_tail_and_its_guards(mutable, dtype, compensate):
    opt, base = xo.SGD(0.5), on(mutable, np.ones((131, 170)), dtype)
    params = [base[n, 19 : 19 + n] for n in range(131)]
    grads = [on(mutable, np.ones(n), dtype) for n in range(131)]
    opt.step(params, grads, opt.init(params, compensate=compensate), inplace=True)
    right = np.ones((131, 170))
    for n in range(131):
        right[n, 19 : 19 + n] = 0.5
    np.testing.assert_array_equal(host(base), right)


@pytest.mark.parametrize("opt", [xo.Adam(0.1), xo.LAMB(0.1)], ids=repr)
def test_0d_and_empty_parameters(backend, inplace, opt):
    shapes = {"a": (0,), "b": (), "c": (19,), "d": (3, 0)}
    params, grads = (on(backend, {k: np.ones(s, "f") for k, s in shapes.items()}) for _ in "pg")
    params = opt.step(params, grads, opt.init(params), inplace=inplace)[0]
    for name, shape in shapes.items():
        np.testing.assert_allclose(host(params[name]), np.full(shape, 0.9), rtol=1e-6, strict=True)


@pytest.mark.parametrize("nothing", [{}, [], {"note": "text"}, None], ids=repr)
def test_no_parameters(path, inplace, nothing):
    opt = xo.Clipped(xo.Adam(), 1.0)
    params, state = opt.step(nothing, nothing, opt.init(nothing), inplace=inplace)
    assert (params, state["step"], state["slots"]) == (nothing, 1, {})


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12e9, reason="needs 9 GB"
)
def test_more_elements_than_an_int32_can_count(monkeypatch):
    """On the kernel, which has indices of its own. The eager path would need 30 GB."""
    monkeypatch.setenv("XPOPTIM_FUSE", "1")
    opt, size = xo.SGD(0.5), 2**31 + 40
    p, g = np.zeros(size, "float16"), np.zeros(size, "float16")
    marked = [0, 2**30, 2**31 - 1, 2**31, size - 1]
    g[marked] = 1
    opt.step(p, g, opt.init(p, compensate=False), inplace=True)
    assert p[marked].tolist() == [-0.5] * 5
    assert np.count_nonzero(p[:99]) + np.count_nonzero(p[-99:]) == 4


def test_a_late_gradient_takes_a_first_step(backend, inplace):
    opt, g = xo.AdamW(0.1, weight_decay=0.5), on(backend, [1.0] * 19, "float32")
    params = {name: on(backend, [1.0] * 19, "float32") for name in ("early", "late")}
    state = opt.init(params)
    for late in [None] * 10 + [g]:
        params, state = opt.step(params, {"early": g, "late": late}, state, inplace=inplace)
    np.testing.assert_allclose(host(params["late"]), 1 - 0.1 - 0.1 * 0.5, rtol=1e-6)


def test_gradients_match_by_name(backend, inplace):
    opt, params = xo.SGD(1.0), on(backend, {"a": np.zeros(19), "b": np.zeros(19)}, "float32")
    grads = on(backend, {"b": np.full(19, 2), "a": np.ones(19)}, "float32")
    moved = host(opt.step(params, grads, opt.init(params), inplace=inplace)[0])
    assert (moved["a"][0], moved["b"][0]) == (-1, -2)


def rows(backend, indices, values):
    return xo.RowSparse(on(backend, indices, "int32"), on(backend, values, "float32"))


def test_repeated_rows_add_up_before_they_are_squared(backend, inplace):
    opt, p = xo.Adagrad(0.1), on(backend, [1.0] * 3, "float32")
    p, state = opt.step(p, rows(backend, [1, 1], [1, 2]), opt.init(p), inplace=inplace)
    assert host(state["slots"][""]["sum"]).tolist() == [0, 9, 0]
    np.testing.assert_allclose(host(p), [1, 0.9, 1], rtol=1e-6)


@pytest.mark.parametrize("later", [[0], []], ids=["another row", "no row"])
@pytest.mark.parametrize(("lazy", "right"), [(False, 0.81), (True, 0.9)])
def test_momentum_carries_an_unlisted_row_unless_lazy(backend, inplace, lazy, right, later):
    opt, p = xo.SGD(0.1, momentum=0.9, lazy=lazy), on(backend, [1.0] * 3, "float32")
    p, state = opt.step(p, rows(backend, [1], [1]), opt.init(p), inplace=inplace)
    p, state = opt.step(p, rows(backend, later, [1] * len(later)), state, inplace=inplace)
    np.testing.assert_allclose(host(p)[1:], [right, 1], rtol=1e-6)


@pytest.mark.parametrize(
    "opt",
    [xo.SGD(0.1, momentum=0.9, nesterov=True, weight_decay=0.1), xo.Clipped(xo.NAdam(), 0.1)],
    ids=repr,
)
def test_gradients_are_never_written(backend, inplace, opt):
    p, g = (on(backend, [1.0] * 19, "float32") for _ in "pg")
    state = opt.init(p)
    for _ in range(2):
        p, state = opt.step(p, g, state, inplace=inplace)
    assert (host(g) == 1).all()
    assert (host(p) < 1).all()


@pytest.mark.parametrize("sparse", [False, True])
def test_a_step_between_forward_and_backward_is_noticed(path, sparse):
    opt, p = xo.SGD(0.1), torch.nn.Parameter(torch.ones(3))
    loss = (p * p).sum()
    opt.step(p, rows("torch", [1], [1]) if sparse else torch.ones(3), opt.init(p), inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("opt", [xo.Adam(0.1), xo.Rprop(), xo.ASGD()], ids=repr)
def test_what_a_pure_step_returns_shares_nothing_with_its_inputs(backend, opt):
    p, g = (on(backend, [1.0] * 19, "float32") for _ in "pg")
    first = opt.step(p, g, opt.init(p))
    before = host([first, g])
    second = opt.step(first[0], g, first[1])
    opt.step(second[0], g * 2, second[1], inplace=True)
    np.testing.assert_equal(host([first, g]), before)


def test_a_new_lr_compiles_nothing(backend, inplace):
    compilations = []

    def note(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compilations.append(event)

    opt, (p, g) = xo.Adam(0.5), (on(backend, [1.0] * 19, "float32") for _ in "pg")
    p, state = opt.step(p, g, opt.init(p), inplace=inplace)
    kernels = machine.compile_graph.cache_info().misses
    rates = [0.25, 0, 1, np.float64(0.125), np.array(0.3), lambda step: 0.7]
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        for lr in rates:
            p, state = opt.replace(lr=lr).step(p, g, state, inplace=inplace)
        assert (compilations, machine.compile_graph.cache_info().misses) == ([], kernels)
        jax.jit(lambda x: x + 1)(1.0)
        assert compilations  # so the listener does hear one
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    start, right = {"p": np.ones(19)}, {"p": np.full(19, 1 - 2.875)}
    assert displacement_error(start, {"p": p}, right) < 1e-6
