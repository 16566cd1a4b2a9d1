"""Moving a run between optax's own optimizers, the named ones, the core and `wrap`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from live import falling, mixed_problem, named_optax, native_optax, optax_options, run_optax
from support import displacement_error, on, train, update_nnx

import xpoptim as xo
import xpoptim.adapters.optax as ours

like = xo.like.optax
START, GRADS = mixed_problem(20)
FIRST, SECOND = GRADS[:10], GRADS[10:]


@pytest.mark.parametrize("name", like.__all__)
def test_a_named_optimizer_keeps_optaxs_state_and_adopt_goes_on_from_it(name, x64):
    arguments, tolerance = optax_options(name), 1e-7 if name == "adafactor" else 1e-9
    native, named = native_optax(name)(**arguments), named_optax(name)(**arguments)
    halfway, native_state = run_optax(native, START, FIRST)
    found, named_state = run_optax(named, START, FIRST)
    assert displacement_error(START, found, halfway) < tolerance
    # optax's Adafactor takes the digits of its float32 decay rate into its state.
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=10 * tolerance, strict=True),
        named_state,
        native_state,
    )

    opt, params, state = ours.adopt(getattr(like, name)(**arguments), halfway, native_state)
    params, state = jax.tree.map(np.array, (params, state))
    for grad in SECOND:
        params, state = opt.step(params, grad, state)
    expected = run_optax(native, halfway, SECOND, native_state)[0]
    assert displacement_error(halfway, params, expected) < tolerance


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_run_goes_out_through_wrap_and_comes_back(backend, x64):
    opt = like.adam(falling)
    params, state = train(opt, backend, START, GRADS[:5])
    tx = ours.wrap(opt, state=state)
    params, opt_state = run_optax(tx, jax.tree.map(np.asarray, params), GRADS[5:15])
    opt, params, state = ours.adopt(tx, params, (optax.EmptyState(), opt_state))
    for grad in GRADS[15:]:
        params, state = opt.step(params, on("jax", grad), state)
    expected = run_optax(optax.adam(falling), START, GRADS)[0]
    assert displacement_error(START, params, expected) < 1e-9


W = {"w": np.ones((2, 3), "float32")}


def after(tx, steps=1):
    state = tx.init(W)
    for _ in range(steps):
        state = tx.update(W, state, W)[1]
    return state


@pytest.mark.parametrize(
    ("tx", "steps", "opt"),
    [
        (optax.chain(optax.clip(1.0), optax.adam(0.1)), 2, ours.adam(0.1)),
        (optax.MultiSteps(optax.adam(0.1), 2), 4, like.adam(0.1)),
        (optax.inject_hyperparams(optax.sgd)(falling, 0.9), 2, like.sgd(falling, 0.9)),
        (optax.inject_hyperparams(optax.adam)(0.1), 2, like.adam(0.1)),
        (optax.inject_hyperparams(optax.sgd)(0.1, 0.0), 2, like.sgd(0.1, 0.0)),
        (optax.inject_hyperparams(optax.lamb)(0.1), 2, like.lamb(0.1)),
    ],
)
def test_adopt_looks_inside_wrappers(tx, steps, opt):
    assert ours.adopt(opt, W, after(tx, steps))[2]["step"] == 2


@pytest.mark.parametrize(
    ("tx", "opt", "message"),
    [
        (optax.amsgrad(0.1), xo.Adam(amsgrad=True), "no exact equivalent"),
        (optax.adamax(0.1), xo.like.keras.Adamax(), "no exact equivalent"),
        (optax.sgd(0.1, 0.9), xo.like.keras.SGD(momentum=0.9), "no exact equivalent"),
        (optax.rmsprop(0.1, momentum=0.9), xo.RMSprop(momentum=0.9), "no exact equivalent"),
        (optax.adam(0.1), xo.Lion(), "no exact equivalent"),
        (optax.nadam(0.1), xo.NAdam(), "no slot 'mu_product'"),
        (optax.sgd(0.1, 0.9), like.sgd(0.1), "would lose"),
        (optax.sgd(0.1), like.sgd(falling), "no count of steps"),
        (optax.adafactor(0.1), like.adafactor(0.1, 2), "has shape"),
        (optax.MultiSteps(optax.adam(0.1), 2), like.adam(0.1), "has not applied"),
        (optax.inject_hyperparams(optax.adam)(0.5), like.adam(0.1), "injected learning rate"),
        (optax.inject_hyperparams(optax.adam)(0.1, 0.5), like.adam(0.1), "injected b1"),
        (optax.inject_hyperparams(optax.lamb)(0.1, weight_decay=0.1), like.lamb(0.1), "decay"),
        (optax.adam(falling), like.adam(0.1), "follows a schedule"),
        (optax.adam(0.1), xo.Groups({"w": None}), "'w', which opt freezes"),
        (ours.wrap(xo.Adam()), xo.Groups({"w": None}), "'w', which opt freezes"),
        (optax.chain(optax.adam(0.1), optax.adam(0.1)), like.adam(0.1), "two 'exp_avg'"),
        (optax.chain(optax.adam(0.1), optax.zero_nans()), like.adam(0.1), "ZeroNansState"),
    ],
)
def test_adopt_refuses_what_is_not_exact(tx, opt, message):
    with pytest.raises(ValueError, match=message):
        ours.adopt(opt, W, after(tx))


def test_adopt_refuses_a_part_of_the_model():
    with pytest.raises(ValueError, match="'v', which params does not have"):
        ours.adopt(like.adam(0.1), W, optax.adam(0.1).init(W | {"v": W["w"]}))


def test_adopt_widens_float16_slots():
    params, grads = jnp.ones(2, "float16"), jnp.full(2, 1e-3, "float16")
    opt, params, state = ours.adopt(like.adam(0.01), params, optax.adam(0.01).init(params))
    for _ in range(20):
        params, state = opt.step(params, grads, state)
    np.testing.assert_allclose(params, 0.8, atol=0.01)


@pytest.mark.parametrize("tx", [optax.adam(0.1), ours.wrap(like.adam(0.1))])
def test_adopt_takes_the_state_of_an_nnx_optimizer(tx):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer, gradient = (
        nnx.Optimizer(model, tx, wrt=nnx.Param),
        nnx.grad(lambda m: m(W["w"].T).var()),
    )
    update_nnx(optimizer, model, gradient(model))
    opt, params, state = ours.adopt(like.adam(0.1), nnx.state(model), optimizer.opt_state)
    found = nnx.to_pure_dict(opt.step(params, gradient(model), state)[0])["kernel"]
    update_nnx(optimizer, model, gradient(model))
    np.testing.assert_allclose(found, model.kernel[...], atol=1e-5)


def test_adopt_cannot_read_optaxs_closures():
    with pytest.raises(TypeError, match=r"xpoptim\.like\.optax"):
        ours.adopt(optax.adam(0.1), W, optax.adam(0.1).init(W))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (xo.Adam().init({"v": W["w"]}), "no slots for parameter 'w'"),
        (xo.Adam().init({"w": W["w"].T}), "has shape"),
        (xo.Lion().init(W), "no slot 'exp_avg_sq'"),
        (xo.Adam(amsgrad=True).init(W), "would lose"),
        (xo.Adam().init({"w": np.ones((2, 3))}), "would round to float32"),
        (xo.Adam().init(W) | {"residuals": {"w": W["w"] / 1e4}}, "rounding error"),
    ],
)
def test_wrap_refuses_a_state_that_does_not_fit(state, message):
    with pytest.raises(ValueError, match=message):
        ours.wrap(xo.Adam(), state=state).init(W)


def test_wrap_leaves_the_given_state_alone():
    params = {"w": jnp.ones(2)}
    state = xo.Adam().init(params)
    tx = ours.wrap(xo.Adam(), state=state)
    jax.jit(tx.update, donate_argnums=1)(params, tx.init(params))
    assert not any(x.any() for x in jax.tree.leaves(state))
