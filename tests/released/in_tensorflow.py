"""Runs on TensorFlow's variables, which need the environment of `tests/hosts/libraries`."""

import tensorflow as tf
from released.files import Writer

import xpoptim as xo
from xpoptim.adapters import tensorlayer


def start(make):
    model = tf.Module()
    model.w = tf.Variable([[1.0, -2.0], [0.5, 3.0]], name="w")
    model.b = tf.Variable([0.25, -1.0], name="b")
    model.optimizer = make()
    return model


def drive(variables, optimizer):
    for _ in range(3):
        optimizer.apply_gradients([(tf.sin(x), x) for x in variables])
    return {x.name: x.numpy() for x in variables}


def pickled(make):
    model = start(make)
    model.optimizer.learning_rate = 0.3
    drive([model.w, model.b], model.optimizer)
    loaded = yield [model.w, model.b], model.optimizer
    yield drive(*loaded)


def checkpointed(make):
    model = start(make)
    drive([model.w, model.b], model.optimizer)
    path = yield Writer(tf.train.Checkpoint(model=model).write)
    model = start(make)
    tf.train.Checkpoint(model=model).read(path).assert_consumed()
    yield drive([model.w, model.b], model.optimizer)


def wrapped():
    return tensorlayer.wrap(xo.Lookahead(xo.AdamW(0.1), every=2))


RUNS = {
    "adam.pickle": lambda: pickled(tensorlayer.Adam),
    "wrap.pickle": lambda: pickled(wrapped),
    "checkpoint": lambda: checkpointed(wrapped),
}
