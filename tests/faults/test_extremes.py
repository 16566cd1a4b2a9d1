"""Values near the ends of a dtype's range, and zeros, give the right step."""

import itertools
import math

import autograd
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from support import host, on

import xpoptim as xo
from xpoptim._compat.jax import enable_x64
from xpoptim.adapters import optax as ours

pytestmark = pytest.mark.usefixtures("optimizing_xla")

EXTREMES = [
    *(("float32", scale) for scale in (1e20, 1e36, 1e-25, 1e-36)),
    *(("float64", scale) for scale in (1e160, 1e300, 1e-170, 1e-300)),
]


def stepped(opt, backend, w, *grads, dtype="float32"):
    w = on(backend, w, dtype)
    state = opt.init(w)
    for grad in grads:
        w, state = opt.step(w, on(backend, grad, dtype), state)
    return host(w)


class Unit(xo.Rule):
    axis: int | None = None

    def update(self, xp, param, grad, t):
        return grad / xp.linalg.vector_norm(grad, axis=self.axis), {}


@pytest.mark.parametrize(("dtype", "scale"), EXTREMES)
def test_norms_at_the_ends_of_the_range(backend, dtype, scale):
    grad = np.array([3.0, 4.0]) * scale
    with enable_x64(dtype == "float64"):
        for opt, length in [
            (Unit(), 1),
            (Unit(axis=0), 1),
            (xo.SGD(1.0, maximize=True, clip_norm=min(scale, 1)), min(scale, 1)),
            (xo.Clipped(xo.SGD(1.0, maximize=True), min(scale, 1)), min(scale, 1)),
        ]:
            found = stepped(opt, backend, [0, 0], grad, dtype=dtype)
            assert found / length == pytest.approx([0.6, 0.8], rel=1e-6), opt
        norm = xo.clip_by_global_norm(on(backend, [grad[:1], grad[1:]], dtype), 1.0)[1]
    assert host(norm) / scale == pytest.approx(5, rel=1e-6)


@pytest.mark.parametrize("scale", [1e20, 1e-25])
def test_a_global_norm_that_the_host_cannot_read_or_a_kernel_cannot_take(scale):
    grad = np.array([3, 0, 4, 0], "float32") * np.float32(scale)
    opt = xo.Clipped(xo.SGD(1.0), min(scale, 1))
    w = jax.jit(opt.step)(jnp.zeros(4), jnp.array(grad), opt.init(jnp.zeros(4)))[0]
    assert host(w) / min(scale, 1) == pytest.approx([-0.6, 0, -0.8, 0], rel=1e-6)
    for x in (grad[::2], torch.tensor(grad, requires_grad=True), on("strict:device1", grad)):
        assert host(xo.clip_by_global_norm(x, 1.0)[1]) / scale == pytest.approx(5, rel=1e-6)


@pytest.mark.parametrize("opt", [xo.LAMB(0.1), xo.LARS(10.0), xo.Muon(0.1)], ids=repr)
def test_a_rule_that_normalises_takes_the_same_step_for_a_huge_gradient(backend, opt):
    w, grad = np.array([[4.0, 3.0], [1.0, -2.0]]), np.array([[3.0, 1.0], [0.5, -4.0]])
    usual, huge = (stepped(opt, backend, w, g, g) - w for g in (grad, grad * 1e21))
    assert usual.all()
    np.testing.assert_allclose(huge, usual, rtol=1e-4)


@pytest.mark.parametrize(
    ("opt", "direction"),
    [(xo.LAMB(0.1), [0.5**0.5] * 2), (xo.LARS(1.0, trust_coefficient=0.1), [0.6, 0.8])],
)
def test_huge_weights_move_by_a_share_of_their_norm(backend, opt, direction):
    found = stepped(opt, backend, [4e20, 3e20], [3, 4]) / 1e20
    assert found == pytest.approx([4, 3] - 0.5 * np.array(direction), rel=1e-5)


@pytest.mark.parametrize("opt", [xo.LAMB(0.1), xo.LARS(2.0), xo.LARS(guard_zero_norms=False)])
def test_a_direction_that_fades_into_subnormals_gives_no_infinite_ratio(backend, opt):
    found = stepped(opt, backend, [400, 300], [3e-44, 4e-44])
    assert found == pytest.approx([400, 300], rel=0.2)


def test_muon_normalises_a_tiny_gradient(backend):
    opt, grad = xo.Muon(1.0, weight_decay=0, eps=1e-30), np.array([[3.0, 1.0], [0.0, 4.0]])
    found = stepped(opt, backend, np.zeros((2, 2)), grad * 1e-24)
    assert found.ravel() == pytest.approx([-0.737, -0.281, -0.027, -1.044], abs=1e-3)
    assert (stepped(opt.replace(eps=0.0), backend, grad, 0 * grad) == grad).all()


@pytest.mark.parametrize("value", [0.0, 1e-30])
@pytest.mark.parametrize("library", ["jax", "torch", "autograd"])
@pytest.mark.parametrize("how", ["function", "Clipped", "clip_norm"])
def test_clipping_a_vanishing_gradient_has_the_identity_for_its_derivative(library, how, value):
    def clipped(grad):
        if how == "function":
            return xo.clip_by_global_norm(grad, 1.0)[0]
        opt = xo.Clipped(xo.SGD(1.0), 1.0) if how == "Clipped" else xo.SGD(1.0, clip_norm=1.0)
        w = on(library.replace("autograd", "numpy"), [0, 0], "float32")
        return -opt.step(w, grad, opt.init(w))[0]

    at = on(library.replace("autograd", "numpy"), [value] * 2, "float32")
    jacobian = {"jax": jax.jacrev, "torch": torch.func.jacrev, "autograd": autograd.jacobian}
    np.testing.assert_array_equal(host(jacobian[library](clipped)(at)), np.eye(2))


def test_adafactor_where_a_dead_row_meets_a_dead_column(backend):
    opt = xo.like.optax.adafactor(0.01, min_dim_size_to_factor=2)
    found = stepped(opt, backend, np.ones((2, 2)), [[1, 0], [0, 0]])
    assert found.ravel() == pytest.approx([0.99, 1, 1, 1], rel=1e-6)


@pytest.mark.parametrize("shape", [(3,), (3, 2)])
@pytest.mark.parametrize("options", [{"eps1": 1e-30}, {"eps_mode": "add"}])
def test_adafactor_rests_without_a_gradient(backend, shape, options):
    assert (stepped(xo.Adafactor(**options), backend, np.ones(shape), np.zeros(shape)) == 1).all()


def test_adafactor_before_its_offset_averages_nothing(backend):
    """With β = 0, each step is lr · rms(w) against the gradient's sign."""
    found = stepped(xo.Adafactor(step_offset=3), backend, [1.0], [5.0], [0.01], [7.0])
    assert found == pytest.approx(0.99**3, rel=1e-6)


def test_adafactor_trains_a_relu_network_as_optax_does():
    rng, sizes = np.random.default_rng(0), [64, 128, 128, 10]
    x = rng.random((32, 64), "float32") * (np.arange(64) % 8 > 0)  # some pixels are always blank
    labels = rng.integers(10, size=32)
    start = [
        (jnp.array(rng.normal(0, math.sqrt(2 / n), (n, m)), "float32"), jnp.zeros(m))
        for n, m in itertools.pairwise(sizes)
    ]

    def loss(params, h=x):
        for w, b in params:
            h = jax.nn.relu(logits := h @ w + b)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def losses(tx):
        @jax.jit
        def step(params, state):
            value, grads = jax.value_and_grad(loss)(params)
            updates, state = tx.update(grads, state, params)
            return value, optax.apply_updates(params, updates), state

        run = (None, start, tx.init(start))
        return [float((run := step(*run[1:]))[0]) for _ in range(10)]

    dead = np.asarray(jax.grad(loss)(start)[1][0]) == 0
    assert dead.all(axis=0).any()
    assert dead.all(axis=1).any()
    assert losses(ours.adafactor(0.01)) == pytest.approx(losses(optax.adafactor(0.01)), rel=1e-4)


def test_rprop_sees_the_signs_of_tiny_gradients(backend):
    found = stepped(xo.Rprop(1.0), backend, [0, 0], [1e-30, 1e-30], [1e-30, -1e-30])
    assert found == pytest.approx([-1 - 1.2, -1])


def test_adadelta_steps_for_a_huge_gradient(backend):
    assert stepped(xo.Adadelta(), backend, [0], [1e18]) == pytest.approx(-math.sqrt(1e-6 / 0.1))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("opt", [xo.Adafactor(), xo.FTRL(), xo.RMSprop(centered=True), xo.LAMB()])
def test_a_gradient_that_is_not_finite_is_not_clipped_out_of_sight(backend, opt, bad):
    assert np.isnan(stepped(opt, backend, [1, 1], [bad, 1])[0])


@pytest.mark.parametrize("mode", ["autocast", "medium"])
def test_muon_iterates_in_float32_whatever_torch_is_set_to(mode):
    seen = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "matmul" in function.__name__:
                seen.append(torch.backends.mkldnn.matmul.fp32_precision)
            return function(*args, **kwargs or {})

    opt, grad = xo.Muon(0.1), np.random.default_rng(0).normal(size=(64, 64))
    expected = stepped(opt, "numpy", 0 * grad, grad, dtype="float64")
    torch.set_float32_matmul_precision("medium" if mode == "medium" else "highest")
    try:
        with torch.autocast("cpu", enabled=mode == "autocast"), Watcher():
            found = stepped(opt, "torch", 0 * grad, grad)
        kept = torch.get_float32_matmul_precision(), torch.backends.mkldnn.matmul.fp32_precision
    finally:
        torch.set_float32_matmul_precision("highest")
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)
    assert set(seen) == {"ieee"}  # only some CPUs would show it in the numbers
    assert kept == (("medium", "bf16") if mode == "medium" else ("highest", "ieee"))


def test_muon_asks_jax_for_full_precision():
    opt, w = xo.Muon(), jnp.ones((2, 3))
    with jax.default_matmul_precision("bfloat16"):
        text = jax.jit(opt.step).lower(w, w, opt.init(w)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("[HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.parametrize("way", ["Clipped", "clip_by_global_norm"])
def test_sparse_rows_cancel_before_they_are_clipped(backend, way):
    opt, w = xo.Adagrad(0.1), on(backend, [0, 0], "float32")
    grad = xo.RowSparse(on(backend, [1, 0, 0, 0], "int32"), on(backend, [7, 3, -1, -2], "float32"))
    if way == "Clipped":
        opt = xo.Clipped(opt, 1.0)
    else:
        grad = xo.clip_by_global_norm(grad, 1.0)[0]
    assert host(opt.step(w, grad, opt.init(w))[0]) == pytest.approx([0, -0.1])


@pytest.mark.parametrize(("state_dtype", "right"), [(None, 1 - 0.999**2000), ("bfloat16", 0.25)])
def test_without_random_rounding_a_slow_average_needs_float32_slots(state_dtype, right):
    opt, (w, grad) = xo.Adam(), (on("numpy", [1.0], "bfloat16") for _ in "wg")
    state = opt.init(w, state_dtype=state_dtype, compensate=False)
    for _ in range(2000):
        opt.step(w, grad, state, inplace=True)
    assert host(state["slots"][""]["exp_avg_sq"]) == pytest.approx(right, rel=1e-4)
