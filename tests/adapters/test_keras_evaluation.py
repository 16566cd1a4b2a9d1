"""Evaluation weights in Keras. `test_keras_torch.py` runs this again on torch."""

import keras
import numpy as np
import pytest
from live import keras_float64  # noqa: F401
from support import displacement_error

import xpoptim as xo
import xpoptim.adapters.keras as ours

pytestmark = pytest.mark.usefixtures("keras_float64")
X = np.random.default_rng(0).normal(size=(16, 3))
Y = np.sin(X[:, :2])


def model_with(optimizer):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, kernel_initializer="zeros")])
    model.compile(optimizer, "mse")
    return model


def fit(model, epochs=2, **options):
    model.fit(X, Y, batch_size=4, epochs=epochs, shuffle=False, verbose=0, **options)
    return {variable.name: variable.numpy() for variable in model.trainable_variables}


def error(found, expected):
    return displacement_error(dict.fromkeys(found, 0.0), found, expected)


def test_fit_ends_with_the_average_as_under_use_ema():
    native = keras.optimizers.SGD(0.125, use_ema=True, ema_momentum=0.75)
    found = fit(model_with(ours.wrap(xo.EMA(xo.SGD(0.125), 0.75, debias=False))))
    assert error(found, fit(model_with(native))) < 1e-9


def test_validation_sees_the_average_and_training_goes_on_exactly():
    opt = xo.ScheduleFreeSGD(0.125)
    model = model_with(optimizer := ours.wrap(opt))
    swap = keras.callbacks.LambdaCallback(
        on_test_begin=lambda _: optimizer.eval(), on_test_end=lambda _: optimizer.train()
    )
    fit(model, 1, validation_data=(X, Y), callbacks=[swap])
    optimizer.train()
    found = fit(model, 2, validation_data=(X, Y), callbacks=[swap])
    assert error(found, fit(model_with(ours.wrap(opt)), 3)) < 1e-12
    loss = np.mean((X @ found["kernel"] + found["bias"] - Y) ** 2)
    assert model.history.history["val_loss"][-1] == pytest.approx(loss, rel=1e-5)
    optimizer.finalize_variable_values(model.trainable_variables)
    np.testing.assert_array_equal(model.trainable_variables[0].numpy(), found["kernel"])


def test_update_step_refuses_a_rule_that_needs_the_whole_model():
    model = model_with(optimizer := ours.wrap(xo.Prodigy()))
    optimizer.build(model.trainable_variables)
    bias = model.trainable_variables[1]
    with pytest.raises(ValueError, match="one array at a time"):
        optimizer.update_step(keras.ops.ones_like(bias.value), bias, 1.0)
    assert not bias.numpy().any()
