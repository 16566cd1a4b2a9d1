"""The TensorLayer adapter in TensorLayerX on TensorFlow, eagerly and inside `tf.function`."""

import gc

import numpy as np
import pytest
import tensorflow as tf
import tensorlayerx as tlx

import xpoptim as xo
from xpoptim.adapters import tensorlayer as tl

RNG = np.random.default_rng(0)
X = RNG.normal(size=(32, 4)).astype("float32")
Y = np.tanh(X @ RNG.normal(size=(4, 2))).astype("float32")


def network():
    net = tlx.nn.Sequential(
        [tlx.nn.Linear(8, act=tlx.Tanh, in_features=4), tlx.nn.Linear(2, in_features=8)]
    )
    net.set_train()
    rng = np.random.default_rng(1)
    for weight in net.trainable_weights:
        weight.assign(rng.normal(0, 0.5, weight.shape).astype("float32"))
    return tlx.model.WithLoss(net, tlx.losses.mean_squared_error), net.trainable_weights


def values(weights):
    return np.concatenate([weight.numpy().ravel() for weight in weights])


def trained(optimizer, steps=30, compiled=False, between=lambda: None):
    """Train a fixed network, and return its displacement and its losses."""
    with_loss, weights = network()

    @tf.function
    def compiled_step(x, y):
        with tf.GradientTape() as tape:
            loss = with_loss(x, y)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))  # noqa: B905
        return loss

    step = compiled_step if compiled else tlx.model.TrainOneStep(with_loss, optimizer, weights)
    start, losses = values(weights), []
    for _ in range(steps):
        losses.append(float(step(tf.constant(X), tf.constant(Y))))
        between()
    return values(weights) - start, losses


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


CLASSES = {
    "Adadelta": lambda: tl.Adadelta(lr=3.0),
    "Adagrad": lambda: tl.Adagrad(lr=0.1),
    "Adam": lambda: tl.Adam(lr=0.02),
    "Adamax": lambda: tl.Adamax(lr=0.02),
    "Ftrl": lambda: tl.Ftrl(lr=0.1),
    "Nadam": lambda: tl.Nadam(lr=0.02),
    "RMSprop": lambda: tl.RMSprop(lr=0.01),
    "SGD": lambda: tl.SGD(lr=0.1),
    "Momentum": lambda: tl.Momentum(lr=0.05, momentum=0.9),
    "Lamb": lambda: tl.Lamb(decay_steps=30, warmup_steps=3),
    "LARS": lambda: tl.LARS(tl.Momentum(0.1, 0.9), coefficient=0.1),
}


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_trains_and_does_the_same_in_tf_function(name):
    moved, losses = trained(CLASSES[name]())
    assert losses[-1] < 0.5 * losses[0]
    optimizer = CLASSES[name]()
    assert error(trained(optimizer, compiled=True)[0], moved) < 1e-5
    assert optimizer.iterations == 30


# TensorLayerX was written for the optimizers that this TensorFlow calls legacy.
@pytest.fixture
def legacy(monkeypatch):
    for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "Ftrl", "Nadam", "RMSprop", "SGD"):
        monkeypatch.setattr(tf.optimizers, name, getattr(tf.keras.optimizers.legacy, name))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adadelta", {"lr": 1.0}),
        ("Adagrad", {"lr": 0.1, "initial_accumulator": 0.2}),
        ("Adam", {"lr": 0.02, "eps": 1e-4, "weight_decay": 0.1}),
        ("Adamax", {"lr": 0.02, "eps": 1e-4}),
        ("Ftrl", {"lr": 0.1, "l1_regularization_strength": 0.01}),
        ("Nadam", {"lr": 0.02, "weight_decay": 0.1}),
        ("RMSprop", {"lr": 0.01, "eps": 1e-4}),
        ("RMSprop", {"lr": 0.01, "eps": 1e-4, "momentum": 0.5}),
        ("SGD", {"lr": 0.1, "grad_clip": tlx.ops.ClipByGlobalNorm(0.1)}),
        ("SGD", {"lr": 0.1, "grad_clip": tlx.ops.ClipGradByNorm(0.1)}),
        ("SGD", {"lr": 0.1, "grad_clip": tlx.ops.ClipGradByValue(-0.05, 0.05)}),
    ],
)
def test_a_network_trains_as_with_tensorlayerxs_own(name, options, legacy):
    found, expected = (trained(getattr(m, name)(**options))[0] for m in (tl, tlx.optimizers))
    assert error(found, expected) < 1e-5


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["scheduler", "variable", "schedule", "attribute"])
def test_a_changing_rate_is_read_at_each_step(kind, compiled):
    scheduler, variable = tlx.optimizers.lr.StepDecay(0.5, 1, gamma=0.5), tf.Variable(0.5)
    schedule = tf.keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
    rates = {"scheduler": scheduler, "variable": variable, "schedule": schedule, "attribute": 0.5}
    optimizer, w = tl.SGD(rates[kind]), tf.Variable(1.0)

    def step():
        optimizer.apply_gradients([(tf.constant(1.0), w)])
        return w + 0

    step = tf.function(step) if compiled else step
    for expected in (0.5, 0.25, 0.125):
        assert float(step()) == expected
        scheduler.step()
        variable.assign(variable / 2)
        if kind == "attribute":
            optimizer.learning_rate /= 2


def test_steps_in_a_graphs_loop_all_count():
    optimizer, w = tl.Momentum(0.25, 0.5), tf.Variable([1.0])

    @tf.function
    def loop(times):
        for _ in tf.range(times):
            optimizer.apply_gradients([(tf.ones(1), w), (None, w)])

    loop(tf.constant(2))
    assert (w.numpy().tolist(), optimizer.iterations) == ([0.375], 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_gradient_of_an_embedding(compiled):
    optimizer, table = tl.wrap(xo.Adagrad(0.5)), tf.Variable(tf.ones((3, 2)))

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, [1, 1]))
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])

    (tf.function(step) if compiled else step)()
    assert table.numpy()[:, 0].tolist() == [1, 0.5, 1]
    assert optimizer.state_dict(table)["slots"][""]["sum"][:, 0].tolist() == [0, 4, 0]


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float64])
def test_other_dtypes(dtype):
    w = tf.Variable(tf.ones(2, dtype))
    tl.Adam(0.5).apply_gradients([(tf.constant([1.0, 0.0], dtype), w)])
    assert tf.cast(w, tf.float32).numpy().tolist() == pytest.approx([0.5, 1.0], abs=1e-6)


def test_variables_of_one_name_come_and_go():
    optimizer = tl.Momentum(0.25, 0.5)
    for _ in range(5):
        pair = [tf.Variable([1.0], name="w"), tf.Variable([1.0], name="w")]
        optimizer.apply_gradients((tf.ones(1), w) for w in pair)
        assert values(pair).tolist() == [0.75, 0.75]
        del pair
        gc.collect()
    assert (len(optimizer._store._entries), optimizer._store.all()) == (2, [])


def test_what_cannot_be_right_is_refused_and_changes_nothing():
    optimizer, a, b, array = tl.Adam(), tf.Variable([1.0]), tf.Variable([1.0]), np.ones(1)
    good, misshapen = (tf.ones(1), a), (tf.ones(2), b)

    def apply(*pairs):
        return lambda: optimizer.apply_gradients(pairs)

    attempts = [
        (apply(good, misshapen), ValueError, "has shape"),
        (apply(good, (b, tf.ones(1))), ValueError, "swapped"),
        (tf.function(apply(good, misshapen)), ValueError, "has shape"),
        (tf.function(apply(good, (np.ones(1), array))), TypeError, "freeze its step count"),
    ]
    for attempt, kind, message in attempts:
        with pytest.raises(kind, match=message):
            attempt()
    assert (values([a, b]).tolist(), array[0], optimizer.iterations) == ([1, 1], 1, 0)


def test_a_checkpoint_holds_the_state(tmp_path):
    def start():
        w, optimizer = tf.Variable([1.0]), tl.Momentum(0.25, 0.5)
        step = tf.function(lambda: optimizer.apply_gradients([(tf.ones(1), w)]), jit_compile=True)
        return w, step, tf.train.Checkpoint(w=w, optimizer=optimizer)

    (_, first, saved), (w, second, loaded) = start(), start()
    first()
    loaded.restore(saved.save(str(tmp_path / "run"))).assert_consumed()
    second()
    assert w.numpy().tolist() == [0.375]
