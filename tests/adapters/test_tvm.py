import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import displacement_error, host, on, problem

import xpoptim as xo
from xpoptim.adapters import tvm


def sgd(w, g, t, slots):
    return w - 0.1 * (g + 0.2 * w), []


def momentum(mu, nesterov):
    def formula(w, g, t, slots):
        g = g + 0.2 * w
        v = mu * slots[0] + 0.7 * g
        return w - 0.1 * (g + mu * v if nesterov else v), [v]

    return formula


def adam(w, g, t, slots):
    g = g + 0.2 * w
    m, v = 0.8 * slots[0] + 0.2 * g, 0.9 * slots[1] + 0.1 * g * g
    return w - 0.1 * m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.9**t)) + 0.01), [m, v]


CASES = {
    "SGD": (lambda: tvm.SGD(0.1, 0.2), sgd, ()),
    "momentum": (lambda: tvm.MomentumSGD(0.1, 0.9, 0.3, 0.2), momentum(0.9, False), ()),
    "momentum 0": (lambda: tvm.MomentumSGD(0.1, 0, 0.3, 0.2), momentum(0, False), ()),
    "nesterov": (lambda: tvm.MomentumSGD(0.1, 0.9, 0.3, 0.2, True), momentum(0.9, True), ()),
    "Adam": (lambda: tvm.Adam(0.1, (0.8, 0.9), 0.01, 0.2), adam, (0.8, 0.9)),
}


@pytest.mark.parametrize("backend", ["numpy", "torch", "strict:device1", "jax", "jax:jit"])
@pytest.mark.parametrize("case", CASES)
def test_numbers_and_layout_are_tvms(case, backend, x64):
    make, formula, betas = CASES[case]
    start, grads = problem(steps=5)
    params = tuple(on(backend, start).values())
    optimizer = make().init(list(params))
    function, state, first = optimizer.get_function(), optimizer.state, params
    function = jax.jit(function) if backend == "jax:jit" else function
    initial, expected = host(state), {name: (w, [0, 0]) for name, w in start.items()}
    for t, grad in enumerate(grads, 1):
        params, state = function(params, tuple(on(backend, grad).values()), state)
        expected = {n: formula(w, grad[n], t, slots) for n, (w, slots) in expected.items()}
    weights, slots = zip(*expected.values(), strict=True)
    layout = [5, *(beta**5 for beta in betas), *(x for xs in zip(*slots, strict=True) for x in xs)]
    for found, wanted in zip([*params, *state], [*weights, *layout], strict=True):
        np.testing.assert_allclose(host(found), wanted, rtol=1e-11)
    assert isinstance(state, tuple)
    assert str(state[0].dtype).endswith("int64")
    np.testing.assert_equal(host([first, optimizer.state]), [list(start.values()), initial])


@pytest.mark.parametrize(
    ("make", "dtype", "expected"),
    [
        (lambda: tvm.Adam(0.1), "float32", 0.7),
        (lambda: tvm.Adam(0.1, compensate=False), "bfloat16", 178 / 256),  # by 230 and 204
        (lambda: tvm.wrap(xo.Adam(0.1)), "float32", 0.7),
        (lambda: tvm.wrap(xo.Adam(0.1)), "bfloat16", 179 / 256),  # the nearest to 0.7
    ],
)
def test_one_array_under_scan(make, dtype, expected):
    w = jnp.ones(2, dtype)
    optimizer = make().init(w)

    def body(carry, grad):
        return optimizer.get_function()(carry[0], grad, carry[1]), None

    (w, state), _ = jax.lax.scan(body, (w, optimizer.state), jnp.ones((3, 2), dtype))
    np.testing.assert_allclose(host(w), expected, atol=1e-6)
    assert int(state[0]) == 3


def test_wrap_tracks_torch_and_skips_none():
    start, grads = problem(steps=5)
    params, theirs = list(start.values()), on("torch", start)
    optimizer, reference = tvm.wrap(xo.AdamW()).init(params), torch.optim.AdamW(theirs.values())
    state = optimizer.state
    for grad in [grads[0] | {"b": None}, *grads]:
        params, state = optimizer.get_function()(params, list(grad.values()), state)
        theirs["w"].grad, theirs["b"].grad = on("torch", grad).values()
        reference.step()
    assert displacement_error(start, dict(zip(start, params, strict=True)), theirs) < 1e-10
    assert state[0] == 6


@pytest.mark.parametrize(("dtype", "slot"), [("bfloat16", "bfloat16"), ("float16", "float32")])
def test_16_bit_state(dtype, slot):
    w = on("numpy", np.ones(2), dtype)
    optimizer = tvm.Adam(0.5).init(w)
    w, state = optimizer.get_function()(
        w, on("numpy", np.array([1.0, 0.0]), dtype), optimizer.state
    )
    assert (host(w).tolist(), w.dtype.name) == ([0.5, 1.0], dtype)
    assert [x.dtype.name for x in state] == ["int64"] + [slot] * 4


def test_a_step_reads_nothing_from_a_device():
    w = torch.ones(2, device="meta")
    optimizer = tvm.Adam(0.1).init(w)
    w, state = optimizer.get_function()(w, w, optimizer.state)
    assert all(x.is_meta for x in (w, *state[1:]))


W = np.ones(2)


def call(params=(W,), grads=(W,), edit=lambda state: state):
    optimizer = tvm.Adam(0.1).init(W)
    optimizer.get_function()(params, grads, edit(optimizer.state))


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: tvm.SGD(0.1).get_function(), RuntimeError, "call init"),
        (lambda: tvm.SGD(0.1).init([W, W]), ValueError, "twice"),
        (lambda: tvm.SGD(0.1).init([W, np.ones(2, int)]), ValueError, "floating dtype"),
        (lambda: tvm.SGD(0.1).init([W, np.ones(2, "float32")]), ValueError, "one dtype"),
        (lambda: tvm.SGD(0.1).init([]), ValueError, "empty"),
        (lambda: tvm.SGD(0.1).init([W, "w"]), TypeError, "must be an array"),
        (lambda: tvm.SGD(), TypeError, "lr"),
        (lambda: tvm.SGD(-0.1), ValueError, "lr must be in"),
        (lambda: call(params=(W, W)), ValueError, "params must hold 1"),
        (lambda: call(params=(np.ones(3),)), ValueError, "has shape"),
        (lambda: call(grads=()), ValueError, "gradients must hold 1"),
        (lambda: call(grads=(np.ones(1),)), ValueError, "has shape"),
        (lambda: call(grads=(None,)), TypeError, "one count"),
        (lambda: call(edit=lambda s: s[:-1]), ValueError, "optim_states must hold 5"),
        (lambda: call(edit=lambda s: (*s[:-1], np.ones(3))), ValueError, "another model"),
    ],
)
def test_bad_input(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()
