"""Keras's `fit` scores, selects and saves the weights to evaluate, and resumes from the others.

`adapters/test_keras_torch.py` and `hosts/libraries/test_keras_laws.py` run this on other backends.
"""

import keras
import numpy as np
import pytest

import xpoptim as xo
import xpoptim.adapters.keras as ours

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 3)).astype("f"), RNG.normal(size=(12, 1)).astype("f")
BATCHES = [(X[i : i + 4], Y[i : i + 4]) for i in (0, 4, 8)]
FREE, AVERAGED = xo.ScheduleFreeSGD(0.25), xo.EMA(xo.SGD(0.25), decay=0.75)
HOSTED = {
    "Schedule-Free": (FREE, lambda: ours.wrap(FREE)),
    "EMA under loss scaling": (
        AVERAGED,
        lambda: keras.optimizers.LossScaleOptimizer(ours.wrap(AVERAGED)),
    ),
}
if "ScheduleFreeAdamW" in ours.__all__:
    HOSTED["named"] = xo.like.keras.ScheduleFreeAdamW(0.25), lambda: ours.ScheduleFreeAdamW(0.25)


def compiled(optimizer):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((3,)), dense])
    model.compile(optimizer, "mse")
    return model


def fit(model, epochs, **options):
    options |= {"batch_size": 4, "epochs": epochs, "shuffle": False, "verbose": 0}
    return model.fit(X, Y, **options).history


def kernel(model):
    return model.get_weights()[0]


def loss(w):
    return pytest.approx(np.mean((X @ w - Y) ** 2), rel=1e-5)


def by_hand(opt, steps):
    """Return the weights to train and to evaluate after each step, from a loop in NumPy."""
    w = np.zeros((3, 1))
    state, trained, shipped = opt.init(w), [w], [w]
    for x, y in (BATCHES * steps)[:steps]:
        w, state = opt.step(w, 2 * x.T @ (x @ w - y) / len(x), state)
        trained.append(w)
        shipped.append(opt.eval_params(w, state))
    return trained, shipped


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("opt", "make"), HOSTED.values(), ids=HOSTED)
def test_fit_scores_and_saves_the_same_weights_and_resumes_exactly(opt, make, tmp_path):
    model, (_, shipped) = compiled(make()), by_hand(opt, 9)
    callbacks = [
        keras.callbacks.ModelCheckpoint(f"{tmp_path}/{{epoch}}.keras"),
        keras.callbacks.ModelCheckpoint(f"{tmp_path}/batch.keras", save_freq=5),
    ]
    history = fit(model, 2, validation_data=(X, Y), callbacks=callbacks)
    assert history["val_loss"] == [loss(shipped[3]), loss(shipped[6])]
    assert model.evaluate(X, Y, verbose=0) == loss(shipped[6])
    assert_close(
        kernel(keras.saving.load_model(tmp_path / "batch.keras", compile=False)), shipped[5]
    )

    model.save(tmp_path / "after.keras")
    fit(model, 1)
    assert_close(kernel(model), shipped[9])
    for name, epochs, step in (("1", 2, 3), ("after", 1, 6)):
        loaded = keras.saving.load_model(tmp_path / f"{name}.keras")
        assert_close(kernel(loaded), shipped[step])
        fit(loaded, epochs)
        np.testing.assert_array_equal(kernel(loaded), kernel(model))


def test_early_stopping_restores_the_weights_that_scored_best():
    model, (_, shipped) = compiled(ours.wrap(FREE)), by_hand(FREE, 3)
    stop = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
    target = (X @ shipped[3]).astype("f")  # so the first epoch is the best
    history = fit(model, 5, validation_data=(X, target), callbacks=[stop])
    assert len(history["val_loss"]) == 2
    assert_close(kernel(model), shipped[3])
    assert model.evaluate(X, Y, verbose=0) == loss(shipped[3])


def test_single_batches_adopt_and_given_weights():
    model, (trained, shipped) = compiled(ours.wrap(FREE)), by_hand(FREE, 5)
    fit(model, 1, callbacks=keras.callbacks.CallbackList(add_history=True, model=model))
    assert_close(*ours.adopt(model)[1].values(), trained[3])
    assert_close(kernel(model), shipped[3])
    for step in (4, 5):
        model.train_on_batch(*BATCHES[step - 4])
        assert_close(model.predict_on_batch(X), X @ shipped[step])
        assert_close(kernel(model), trained[step])
    model.set_weights([given := np.ones((3, 1), "f")])
    assert_close(model.predict_on_batch(X), X @ given)


def test_an_adopted_run_goes_on_from_its_training_weights():
    model = compiled(ours.wrap(FREE))
    fit(model, 1)
    opt, _, state = ours.adopt(model)
    model.compile(ours.wrap(opt, state=state), "mse")
    fit(model, 1)
    assert_close(kernel(model), by_hand(FREE, 6)[1][6])


def test_a_file_is_not_loaded_under_another_window(tmp_path):
    saved, same, other = (compiled(ours.wrap(xo.Accumulate(xo.SGD(), n))) for n in (2, 2, 4))
    for model in saved, same, other:
        model.optimizer.build(model.trainable_variables)
    saved.save_weights(path := tmp_path / "run.weights.h5")
    same.load_weights(path)
    with pytest.raises(ValueError, match=r"every=\[2\]"):
        other.load_weights(path)


def test_a_loop_of_ones_own_saves_what_the_variables_hold(tmp_path):
    def step(model, x, y):
        grad = 2 * x.T @ (x @ kernel(model) - y) / len(x)
        model.optimizer.apply([keras.ops.convert_to_tensor(grad)], model.trainable_variables)

    model, (trained, shipped) = compiled(ours.wrap(FREE)), by_hand(FREE, 3)
    for batch in BATCHES:
        step(model, *batch)
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    assert_close(loaded.predict_on_batch(X), X @ shipped[3])
    assert_close(kernel(loaded), trained[3])

    # An earlier release stored only the numbered variables, whichever weights the layers held.
    numbered = {str(i): x.numpy() for i, x in enumerate(model.optimizer.variables)}
    loaded.optimizer.load_own_variables(numbered)
    assert_close(loaded.predict_on_batch(X), X @ trained[3])
    loaded.optimizer.eval()
    assert_close(kernel(loaded), shipped[3])
