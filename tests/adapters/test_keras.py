"""The named optimizers and `wrap` in Keras. `test_keras_torch.py` runs this again on torch."""

import inspect
import warnings

import keras
import numpy as np
import optax
import pytest
import torch
from live import (
    keras_float64,  # noqa: F401
    keras_options,
    mixed_problem,
    run_keras,
    run_optax,
    variables_of,
)
from support import SignMomentum, displacement_error, host, on, peer

import xpoptim as xo
import xpoptim.adapters.keras as ours

pytestmark = pytest.mark.usefixtures("keras_float64")

NAMES = xo.like.keras.__all__
START, GRADS = mixed_problem(10)
X = np.random.default_rng(0).normal(size=(16, 3))
Y = np.sin(X[:, :2])


def model_with(optimizer, layer="fc"):
    dense = keras.layers.Dense(2, name=layer, kernel_initializer="ones", bias_initializer="ones")
    inputs = keras.Input((3,))
    model = keras.Model(inputs, dense(inputs))
    model.compile(optimizer, "mse")
    return model


def fit(model, epochs=2, **options):
    model.fit(X, Y, batch_size=4, epochs=epochs, shuffle=False, verbose=0, **options)
    return {variable.name: variable.numpy() for variable in model.trainable_variables}


def error(found, expected):
    return displacement_error({name: np.ones_like(x) for name, x in found.items()}, found, expected)


def wrapped_adamw(learning_rate, weight_decay=0.004, **options):
    return ours.wrap(xo.like.keras.AdamW(learning_rate, weight_decay), **options)


either = pytest.mark.parametrize("adamw", [ours.AdamW, wrapped_adamw], ids=["named", "wrap"])


class Holder:
    """As much of a model as `adopt` reads."""

    def __init__(self, optimizer):
        self.optimizer = optimizer


@pytest.mark.parametrize("name", NAMES)
def test_a_named_optimizer_keeps_kerass_variables_and_adopt_goes_on_from_them(name):
    arguments = keras_options(name) | {"loss_scale_factor": None}
    native, named = peer(keras.optimizers, name)(**arguments), getattr(ours, name)(**arguments)
    assert isinstance(named, getattr(keras.optimizers, name))
    assert list(inspect.signature(type(named)).parameters)[:-1] == list(
        inspect.signature(getattr(xo.like.keras, name)).parameters
    )
    for optimizer in (native, named):
        optimizer.exclude_from_weight_decay(var_names=["b"])
    if name == "ScheduleFreeAdamW" and keras.config.backend() == "torch":
        # Keras's own holds on to the old z, which on torch alone its next line overwrites.
        native.assign_sub = lambda z, x: setattr(
            z, "_value", torch.nn.Parameter(z.value - x, False)
        )
    variables = variables_of(START)
    halfway = run_keras(native, variables, GRADS[:5])
    found = run_keras(named, variables_of(START), GRADS[:5])
    assert displacement_error(START, found, halfway) < 1e-9
    for mine, theirs in zip(named.variables, native.variables, strict=True):
        # Keras also stores the product of Adafactor's factors, and never reads it.
        if not (name == "Adafactor" and mine.ndim == 2):
            np.testing.assert_allclose(mine.numpy(), theirs.numpy(), rtol=1e-9, strict=True)

    opt, params, state = ours.adopt(Holder(native))
    expected = run_keras(native, variables, GRADS[5:])
    params = host(params)
    state = {key: host(x) if key == "slots" else np.array(x) for key, x in state.items()}
    for grad in GRADS[5:]:
        params, state = opt.step(params, grad, state)
    assert displacement_error(halfway, params, expected) < 1e-9


def everything(adamw):
    """Decay, clipping, averaging and accumulation, under a callback that sets the rate."""
    options = {"use_ema": True, "ema_momentum": 0.5, "gradient_accumulation_steps": 2}
    optimizer = adamw(0.1, weight_decay=0.5, global_clipnorm=1.0, **options)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr / 2)
    return fit(model_with(optimizer), 3, callbacks=[halve])


def loss_scaled(adamw):
    inner = adamw(0.1)
    return fit(model_with(keras.optimizers.LossScaleOptimizer(inner, dynamic_growth_steps=3)))


@pytest.mark.parametrize("run", [everything, loss_scaled])
def test_fit(run):
    expected = run(keras.optimizers.AdamW)
    for adamw in (ours.AdamW, wrapped_adamw):
        assert error(run(adamw), expected) < 1e-9


def test_under_accumulation_a_keras_schedule_counts_batches_and_ours_updates():
    def moved(optimizer):
        grads = [{"w": np.ones(1)}] * 4
        return -run_keras(optimizer, variables_of({"w": np.zeros(1)}), grads)["w"][0]

    options, rates = {"gradient_accumulation_steps": 2}, [1.0, 2.0, 4.0, 8.0]
    theirs = keras.optimizers.schedules.PiecewiseConstantDecay([0, 1, 2], rates)
    assert (
        moved(ours.SGD(theirs, **options)) == moved(keras.optimizers.SGD(theirs, **options)) == 10
    )
    assert moved(ours.wrap(xo.SGD(xo.schedules.table(rates)), **options)) == 3


def test_a_foreign_dialect_matches_its_own_framework():
    arguments = {"learning_rate": 0.1, "weight_decay": 0.1, "mask": {"w": 1, "v": 0, "b": 1}}
    found = run_keras(ours.wrap(xo.like.optax.lamb(**arguments)), variables_of(START), GRADS)
    assert (
        displacement_error(START, found, run_optax(optax.lamb(**arguments), START, GRADS)[0]) < 1e-9
    )


def test_the_learning_rate_scales_every_group():
    opt = xo.Groups({"w": xo.SGD(0.5), "v": None}, default=xo.SGD(1.0))
    optimizer = ours.wrap(opt)
    assert optimizer.learning_rate.numpy() == 1.0
    optimizer.learning_rate = 4.0
    ones = dict.fromkeys("wvb", np.ones(()))
    assert run_keras(optimizer, variables_of(ones), [ones]) == {"w": -1.0, "v": 1.0, "b": -3.0}
    assert ours.adopt(Holder(optimizer))[0] == xo.Groups(
        {"w": xo.SGD(2.0), "v": None}, default=xo.SGD(4.0)
    )


def test_a_schedule_is_shown_but_cannot_be_set():
    optimizer, one = ours.wrap(xo.SGD(xo.schedules.table([1.0, 0.5]))), {"w": np.ones(1)}
    run_keras(optimizer, variables_of(one), [one])
    assert float(optimizer.learning_rate) == 0.5
    with pytest.raises(TypeError, match="schedule of its own"):
        optimizer.learning_rate = 0.1


class Halving(xo.Optimizer):
    """A whole-model method, with a state of its own design."""

    lr: xo.Scalar = 1.0
    in_python: bool = False

    def init(self, params, **options):
        return {"scale": 1.0 if self.in_python else keras.ops.ones(())}

    def step(self, params, grads, state, *, inplace=False):
        scale = state["scale"] / 2
        return {n: p - self.lr * scale * grads[n] for n, p in params.items()}, {"scale": scale}


def test_a_whole_model_method_needs_its_state_in_arrays():
    one = {"w": np.ones(())}
    assert run_keras(ours.wrap(Halving()), variables_of(one), [one, one]) == {"w": 0.25}
    with pytest.raises(TypeError, match="only arrays"):
        ours.wrap(Halving(in_python=True)).build(variables_of(one))


SAVED = {
    "named": lambda: ours.Nadam(
        keras.optimizers.schedules.CosineDecay(0.1, 20), beta_1=0.7, weight_decay=0.5
    ),
    "wrap": lambda: ours.wrap(
        xo.Groups({"*.kernel": xo.LAMB(xo.schedules.cosine(0.1, 20))}, default=xo.AdamW(0.1)),
        clipvalue=0.5,
    ),
    "user": lambda: ours.wrap(SignMomentum(0.05)),
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_saved_model_resumes_bit_for_bit(kind, tmp_path):
    optimizer, path = SAVED[kind](), tmp_path / "model.keras"
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model = model_with(optimizer)
    before = model.evaluate(X, Y, verbose=0) if kind == "user" else None
    halfway = fit(model, 1)
    model.save(path)
    expected, custom = fit(model, 1), {}
    if kind == "user":
        assert model.evaluate(X, Y, verbose=0) < before / 2
        with pytest.raises(ValueError, match="custom_objects"):
            keras.saving.load_model(path)
        custom = {"xpoptim": SignMomentum(0.05)}
    loaded = keras.saving.load_model(path, custom_objects=custom)
    assert type(loaded.optimizer) is type(optimizer)
    assert displacement_error(halfway, fit(loaded, 1), expected) == 0


def test_kerass_schedules_are_saved_with_a_wrapped_optimizer(tmp_path):
    slow, fast = (keras.optimizers.schedules.CosineDecay(rate, 8) for rate in (0.01, 0.1))
    opt = xo.Groups({"*.bias": xo.like.keras.SGD(fast)}, default=xo.like.keras.Adam(slow))
    model = model_with(ours.wrap(opt))
    halfway = fit(model, 1)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert displacement_error(halfway, fit(loaded, 1), fit(model, 1)) == 0


def test_assigning_iterations_moves_a_wrapped_schedule():
    def run(make):
        optimizer = make(keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5))
        optimizer.iterations.assign(4)
        return run_keras(optimizer, variables_of(START), GRADS[:2])

    found = run(lambda schedule: ours.wrap(xo.like.keras.SGD(schedule)))
    assert displacement_error(START, found, run(keras.optimizers.SGD)) < 1e-9


def test_what_would_be_ignored_or_applied_twice_raises():
    with pytest.raises(TypeError, match="update_step"):
        type("Mine", (ours.Adam,), {"update_step": lambda *_: None})
    with pytest.raises(TypeError, match="weight_decay"):
        ours.wrap(xo.AdamW()).weight_decay = 0.1


def test_adopt_leaves_a_model_that_is_not_built_alone():
    model = keras.Sequential([keras.layers.Dense(2)])
    model.compile(keras.optimizers.Adam(), "mse")
    with pytest.raises(ValueError, match="build the model"):
        ours.adopt(model)
    assert not model.optimizer.built


def test_saved_counts_follow_their_variables_under_new_names():
    def built(names):
        optimizer, variables = (
            ours.wrap(xo.Adam(0.1)),
            variables_of(dict.fromkeys(names, np.ones(1))),
        )
        optimizer.build(variables)
        return optimizer, variables

    (old, variables), (new, renamed) = built("abc"), built("yzx")
    for _ in range(3):
        old.apply([np.ones(1)], variables[:1])
    new.set_weights([variable.numpy() for variable in old.variables])
    new.apply([np.ones(1)] * 3, renamed)
    # Under a steady gradient, Adam steps by its rate only if its count fits its moments.
    np.testing.assert_allclose([variable.numpy() for variable in renamed], 0.9, rtol=1e-7)


def test_a_momentum_is_not_loaded_as_squares(tmp_path):
    fit(native := model_with(keras.optimizers.SGD(0.1, 0.9)), 1)
    native.save_weights(tmp_path / "run.weights.h5")
    fit(model := model_with(ours.RMSprop()), 1)
    with pytest.raises(ValueError, match="has negative values"):
        model.load_weights(tmp_path / "run.weights.h5")


def test_a_run_comes_in_from_fit_and_goes_back_through_wrap(tmp_path):
    native = model_with(keras.optimizers.SGD(0.1, 0.9, clipnorm=1.0))
    halfway = fit(native, 1)
    opt, params, state = ours.adopt(native)
    assert list(params) == ["fc.kernel", "fc.bias"]
    state = state | {"slots": on("numpy", host(state["slots"]))}
    model = model_with(ours.wrap(opt, state=state))
    model.set_weights(list(host(params).values()))
    model.save(tmp_path / "unbuilt.keras")
    model = keras.models.load_model(tmp_path / "unbuilt.keras")
    assert displacement_error(halfway, fit(model, 1), fit(native, 1)) < 1e-9
    assert model.optimizer.iterations.numpy() == 8
    with pytest.raises(ValueError, match=r"no slots for parameter 'other\.kernel'"):
        fit(model_with(ours.wrap(opt, state=state), "other"))


class Custom(keras.optimizers.Adam):
    pass


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda: None, "compiled model"),
        (Custom, "no rule for"),
        (lambda: keras.optimizers.Adam(use_ema=True), "use_ema"),
        (lambda: ours.Adam(gradient_accumulation_steps=2), "gradient_accumulation_steps"),
        (lambda: ours.wrap(SignMomentum(), clipnorm=1.0), "clipping"),
    ],
)
def test_adopt_refuses_what_is_not_exact(optimizer, message):
    with pytest.raises(ValueError, match=message):
        ours.adopt(model_with(optimizer()))


def test_adopt_refuses_a_constraint():
    model = model_with("adam")
    model.trainable_variables[0].constraint = keras.constraints.NonNeg()
    with pytest.raises(ValueError, match="constraint"):
        ours.adopt(model)


@pytest.mark.parametrize(
    ("optimizer", "dtype", "slots", "grad", "steps", "expected"),
    [
        (lambda: ours.Adam(0.1), "float16", {"float32"}, 0.0, 1, 1.0),
        (lambda: ours.Adam(0.01), "float16", {"float32"}, 1e-3, 20, 0.8),
        (lambda: ours.Adam(0.1), "float16", {"float32"}, 1e4, 3, 0.7),
        (lambda: ours.Adam(0.5), "bfloat16", {"bfloat16"}, 1.0, 1, 0.5),
        (lambda: ours.wrap(xo.SGD(1e-3)), "bfloat16", {"float32"}, 1.0, 100, 0.9),
        (lambda: ours.wrap(xo.SGD(1e-3), compensate=False), "bfloat16", set(), 1.0, 100, 1.0),
        (
            lambda: ours.wrap(xo.Adam(0.5), state_dtype="bfloat16", compensate=False),
            *("bfloat16", {"bfloat16"}, 1.0, 1, 0.5),
        ),
    ],
)
def test_16_bit_variables(optimizer, dtype, slots, grad, steps, expected):
    optimizer, variable = optimizer(), keras.Variable(np.ones(2), dtype=dtype, name="w")
    found = run_keras(optimizer, [variable], [{"w": np.full(2, grad)}] * steps)["w"]
    np.testing.assert_allclose(found.astype("float32"), expected, atol=5e-3)
    assert {v.dtype for v in optimizer.variables if v.shape == (2,)} == slots


def test_a_late_gradient_under_wrap():
    optimizer = ours.wrap(xo.Adam(0.1))
    variables = variables_of(dict.fromkeys("ab", np.ones(1)))
    with warnings.catch_warnings(action="ignore"):  # Keras warns of each None
        for late in [None] * 10 + [np.ones(1)]:
            optimizer.apply([np.ones(1), late], variables)
    np.testing.assert_allclose(variables[1].numpy(), 0.9, rtol=1e-7)


@either
def test_stateless_apply_writes_nothing(adamw):
    optimizer, variables = adamw(0.5), variables_of({"w": np.ones(2)})
    optimizer.build(variables)
    held = [variable.value for variable in optimizer.variables]
    before = host([*held, variables[0].value])
    new = optimizer.stateless_apply(held, [keras.ops.ones(2)], [variables[0].value])[0]
    np.testing.assert_allclose(host(new[0]), 0.498, rtol=1e-4)
    np.testing.assert_equal([v.numpy() for v in optimizer.variables + variables], before)


ONE = np.ones((2, 3))
BAD = {
    "has shape": lambda o, a, b: o.apply([ONE, np.ones(3)], [a, b]),
    "1 gradients for 2": lambda o, a, b: o.apply([ONE], [a, b]),
    "listed twice": lambda o, a, b: o.apply([ONE, ONE], [a, a]),
    "exhausted": lambda o, a, b: o.apply_gradients(iter([])),
    "Pairs are": lambda o, a, b: o.apply_gradients([(ONE, a), (b, ONE)]),
    "complex": lambda o, a, b: o.apply([ONE, on(keras.config.backend(), 1j * ONE)], [a, b]),
    "learning_rate": lambda o, a, b: setattr(o, "learning_rate", float("nan")),
    "another model": lambda o, a, b: o.set_weights([np.array(7)]),
    "found 3 values": lambda o, a, b: o.load_own_variables(dict.fromkeys("012", ONE)),
    r"found \(1,\)": lambda o, a, b: o.set_weights(
        [v.numpy() + 1 for v in o.variables[:-1]] + [np.ones(1)]
    ),
}


@either
@pytest.mark.parametrize("message", BAD)
def test_bad_input_changes_nothing(adamw, message):
    optimizer, variables = adamw(0.1), variables_of({"a": ONE, "b": ONE})
    optimizer.build(variables)
    before = [variable.numpy().copy() for variable in optimizer.variables + variables]
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message](optimizer, *variables)
    np.testing.assert_equal([v.numpy() for v in optimizer.variables + variables], before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ours.Adam(-0.1), "learning_rate"),
        (lambda: ours.Adam(beta_2=1.0), "beta2"),
        (lambda: ours.Adam(beta1=0.9), "'beta_1'"),
        (lambda: ours.wrap(keras.optimizers.Adam()), "xpoptim optimizer"),
        (lambda: ours.wrap(xo.Adam(), weight_decay=0.1), "no argument 'weight_decay'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_another_backend_is_refused(monkeypatch):
    monkeypatch.setattr(keras.config, "backend", lambda: "openvino")
    with pytest.raises(ValueError, match="found openvino"):
        ours.Adam()
