"""`apply_gradients` inside `tf.function`, against Keras's own optimizers."""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import tensorflow as tf

from benchmarks import report
from benchmarks.timing import Contender, Result, race
from benchmarks.workloads import ROUNDS, WORKLOADS
from xpoptim.adapters import keras as in_keras
from xpoptim.adapters import tensorlayer

OURS = {"adapters.tensorlayer": tensorlayer, "adapters.keras": in_keras}
TABLE, ROWS = (400_000, 64), 32


def contender(optimizer, shapes, gradient, **options):
    variables = [keras.Variable(tf.random.normal(shape)) for shape in shapes]

    @tf.function(**options)
    def step(grads):
        optimizer.apply_gradients(zip(grads, variables))  # noqa: B905, as AutoGraph's has no strict

    return Contender(step, lambda: list(map(gradient, shapes)))


def some_rows(shape):
    indices = tf.random.uniform([ROWS], 0, shape[0], tf.int32)
    return tf.IndexedSlices(tf.random.normal([ROWS, *shape[1:]]), indices, tf.constant(shape))


def compared(work, name, shapes, gradient, rounds, bound, **options):
    contenders = {
        label: contender(getattr(module, name)(), shapes, gradient, **options)
        for label, module in (OURS | {"Keras": keras.optimizers}).items()
    }
    result = Result(f"{work}, {name}", tuple(OURS), "Keras", bound, race(contenders, rounds))
    print(report.row(result), flush=True)


def main():
    print(report.HEADER)
    for work in ("large", "tiny"):
        problem = WORKLOADS[work], tf.random.normal, ROUNDS[work], 1.1
        compared(work, "Adam", *problem)
        compared(f"{work}, under XLA", "Adam", *problem, jit_compile=True)
    for name in ("SGD", "Adagrad"):
        rounds = 1001 if name == "SGD" else 21  # Keras's Adagrad sweeps the whole table
        compared(f"{ROWS} rows of 400,000 × 64", name, [TABLE], some_rows, rounds, 2)


if __name__ == "__main__":
    main()
