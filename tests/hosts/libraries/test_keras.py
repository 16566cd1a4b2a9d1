"""`model.fit` on Keras's TensorFlow backend, against Keras's own optimizers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import xpoptim as xo
from xpoptim.adapters import keras as ours

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 4)).astype("float32")
Y = np.tanh(X @ RNG.normal(size=(4, 2))).astype("float32")
IDS = RNG.integers(0, 5, (20, 3))


def network(optimizer, **options):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "tanh"), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(optimizer, "mse", **options)
    return model


def values(model):
    return np.concatenate([x.ravel() for x in model.get_weights()])


def fitted(model, x=X):
    start = values(model)
    model.fit(x, Y, batch_size=8, epochs=3, shuffle=False, verbose=0)
    return values(model) - start


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", xo.like.keras.__all__)
def test_each_class_tracks_kerass_own(name):
    options = {"learning_rate": 1.0 if name == "Adadelta" else 0.02, "weight_decay": 0.1}
    made = [getattr(module, name)(**options) for module in (ours, keras.optimizers)]
    if name == "ScheduleFreeAdamW":  # Keras's own is right only on JAX, where it was recorded
        made[1] = ours.wrap(xo.like.keras.ScheduleFreeAdamW(**options))
    assert error(*(fitted(network(optimizer)) for optimizer in made)) < 1e-4


@pytest.mark.parametrize(
    ("options", "compiling"),
    [
        ({}, {"jit_compile": True}),
        ({}, {"run_eagerly": True}),
        ({"global_clipnorm": 0.1, "use_ema": True}, {}),
        ({"gradient_accumulation_steps": 2}, {}),
    ],
    ids=str,
)
def test_named_and_wrapped_under_kerass_options(options, compiling):
    expected = fitted(network(keras.optimizers.Adam(0.02, **options), **compiling))
    for optimizer in (ours.Adam(0.02, **options), ours.wrap(xo.like.keras.Adam(0.02), **options)):
        assert error(fitted(network(optimizer, **compiling)), expected) < 1e-4


@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
def test_an_embedding_gets_the_sum_of_its_repeated_rows(name):
    def trained(optimizer, first):
        layers = [keras.Input((3,), dtype="int32"), *first, keras.layers.Flatten()]
        model = keras.Sequential([*layers, keras.layers.Dense(2)])
        rng = np.random.default_rng(1)
        model.set_weights([rng.normal(size=x.shape) for x in model.get_weights()])
        model.compile(optimizer, "mse")
        return fitted(model, IDS)

    one_hot = keras.layers.Lambda(lambda x: keras.ops.one_hot(x, 7))
    dense = [one_hot, keras.layers.Dense(2, use_bias=False)]
    found = trained(getattr(ours, name)(0.05), [keras.layers.Embedding(7, 2)])
    assert error(found, trained(getattr(keras.optimizers, name)(0.05), dense)) < 1e-4


@pytest.mark.parametrize("make", [ours.Nadam, lambda: ours.wrap(xo.ScheduleFreeAdamW())])
def test_a_saved_model_resumes_exactly(make, tmp_path):
    fitted(model := network(make()))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(fitted(loaded), fitted(model))


def test_adopt_goes_on_from_kerass_own():
    fitted(model := network(keras.optimizers.Adam(0.02)))
    fitted(moved := network(keras.optimizers.Adam(0.02)))
    opt, params, state = ours.adopt(moved)
    assert all(isinstance(x, tf.Tensor) for x in params.values())
    moved.compile(ours.wrap(opt, state=state), "mse")
    assert error(fitted(moved), fitted(model)) < 1e-4


@pytest.mark.parametrize("make", [ours.Adam, lambda lr: ours.wrap(xo.like.keras.Adam(lr))])
def test_mirrored_replicas(make, strategy):
    with strategy.scope():
        models = network(make(0.02)), network(keras.optimizers.Adam(0.02))
    assert error(*map(fitted, models)) < 1e-4


def test_a_model_that_is_built_by_fit():
    model = keras.Sequential([keras.layers.Dense(2)])
    model.compile(ours.wrap(xo.AdamW(0.1)), "mse")
    losses = model.fit(X, Y, batch_size=8, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < 0.5 * losses[0]
    model = keras.Sequential([keras.layers.Dense(2)])
    model.compile(ours.wrap(xo.Prodigy()), "mse")
    with pytest.raises(ValueError, match="build the model first"):
        model.fit(X, Y, verbose=0)
