"""8-bit state and stochastic rounding on TensorFlow, MLX and Paddle, against NumPy."""

import keras
import mlx.core as mx
import numpy as np
import paddle
import pytest
import tensorflow as tf
from test_tensorflow import every_mode

import xpoptim as xo
from xpoptim._backends import backend_of
from xpoptim.adapters import keras as ours
from xpoptim.adapters import tensorlayer as tl

OPT, RNG = xo.AdamW(0.01), np.random.default_rng(0)
START, *GRADS = RNG.normal(size=(4, 70, 67)).astype("float16")
ROWS = np.array([5, 69, 2], "int32")
both_modes = pytest.mark.parametrize("compensate", ["stochastic", "int8"])


def trained(put, compensate, grads=GRADS, opt=OPT):
    params = {"w:0": put(START)}  # as TensorFlow names it
    state = opt.init(params, state_dtype="int8", compensate=compensate)
    for grad in grads:
        params, state = opt.step(params, {"w:0": grad if put is np.array else put(grad)}, state)
    return backend_of(params["w:0"]).fetch(params["w:0"])


def assert_agrees(found, expected):
    """Other random bits, or none, would leave half of them different."""
    assert np.mean(found == expected) > 0.99


@both_modes
@pytest.mark.parametrize("put", [mx.array, paddle.to_tensor, tf.constant])
def test_steps(put, compensate):
    assert_agrees(trained(put, compensate), trained(np.array, compensate))


@both_modes
@every_mode
def test_apply_gradients(compiled, compensate):
    w, optimizer = (
        tf.Variable(START, name="w"),
        tl.wrap(OPT, state_dtype="int8", compensate=compensate),
    )
    step = compiled(lambda grad: optimizer.apply_gradients([(grad, w)]))
    for grad in GRADS:
        step(tf.constant(grad))
        optimizer.load_state_dict({"w": w}, state := optimizer.state_dict({"w": w}))
    assert state["slots"]["w"]["exp_avg-int8"].dtype == np.int8
    assert_agrees(w.numpy(), trained(np.array, compensate))


def test_sparse_rows_of_an_unknown_number():
    opt, w = xo.Adagrad(0.1), tf.Variable(START, name="w")
    optimizer = tl.wrap(opt, state_dtype="int8", compensate="stochastic")

    @tf.function(
        input_signature=[tf.TensorSpec([None], "int32"), tf.TensorSpec([None, 67], "float16")]
    )
    def step(rows, values):
        optimizer.apply_gradients([(tf.IndexedSlices(values, rows), w)])

    for grad in GRADS:
        step(ROWS, grad[ROWS])
    sparse = [xo.RowSparse(ROWS, grad[ROWS]) for grad in GRADS]
    assert_agrees(w.numpy()[ROWS], trained(np.array, "stochastic", sparse, opt)[ROWS])


def test_a_keras_model_resumes_bit_for_bit(tmp_path):
    x, y = RNG.normal(size=(2, 16, 64)).astype("float32")
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, dtype="bfloat16")])
    model.compile(ours.wrap(OPT, state_dtype="int8", compensate="stochastic"), "mse")
    losses = model.fit(x, y, epochs=5, shuffle=False, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    model.save(tmp_path / "model.keras")
    models = [model, keras.saving.load_model(tmp_path / "model.keras")]
    for one in models:
        one.fit(x, y, epochs=2, shuffle=False, verbose=0)
    np.testing.assert_equal(*(one.get_weights() for one in models))
