"""Records `keras.optimizers`, on JAX."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Iterator

from ._runs import (
    HUGE,
    MATRICES,
    SMALL_WEIGHTS,
    SPREAD,
    TINY,
    TRAINING,
    ZERO_NORMS,
    Call,
    Run,
    Spelling,
    in_training,
    rate_at,
)
from ._write import write

if TYPE_CHECKING:
    from ._runs import Arrays

runs = Spelling("learning_rate").runs
ADAM = {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 1e-3}
FTRL = {
    "learning_rate_power": -0.6,
    "initial_accumulator_value": 0.5,
    "l1_regularization_strength": 0.5,
    "l2_regularization_strength": 2.0,
    "l2_shrinkage_regularization_strength": 0.3,
    "beta": 0.2,
}

RUNS = [
    *runs(
        "SGD",
        {"momentum": 0.8},
        nesterov={"momentum": 0.9, "nesterov": True},
        clipvalue={"clipvalue": 0.5},
        clipnorm={"clipnorm": 1.0},
        global_clipnorm={"global_clipnorm": 1.0},
    ),
    *runs("Adam", ADAM, amsgrad={**ADAM, "amsgrad": True}),
    *runs("AdamW", {**ADAM, "amsgrad": True}),
    *runs("Nadam", ADAM),
    *runs("Adamax", ADAM),
    *runs("Adagrad", {"initial_accumulator_value": 0.5, "epsilon": 1e-3}),
    *runs("Adadelta", {"rho": 0.8, "epsilon": 1e-3}, lr=0.5, unit=SMALL_WEIGHTS),
    *runs("RMSprop", {"rho": 0.8, "epsilon": 1e-3, "momentum": 0.8, "centered": True}),
    *runs("Ftrl", FTRL),
    *runs("Lion", {"beta_1": 0.8, "beta_2": 0.9}),
    *runs("Lamb", ADAM, tiny=TINY),
    Run("zero-norms", Call("Lamb", learning_rate=0.01), ZERO_NORMS),
    *runs(
        "Adafactor",
        {"beta_2_decay": -0.5, "epsilon_1": 1e-3, "epsilon_2": 0.1, "clip_threshold": 0.8},
        lr=0.2,
        tiny=TINY,
    ),
    *runs(
        "Muon",
        {"momentum": 0.8, "nesterov": False, "ns_steps": 3, "rms_rate": 0.3, "adam_lr_ratio": 0.5},
    ),
    Run("tall-and-wide", Call("Muon", learning_rate=0.01), MATRICES),
    *runs("ScheduleFreeAdamW", {**ADAM, "warmup_steps": 7}),
]
RUNS += [*in_training(RUNS, TRAINING, SPREAD, HUGE)]


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    # Keras warns of JAX's flag, but without it some hyperparameters pass through float32.
    os.environ.update(KERAS_BACKEND="jax", KERAS_X64_MODE="explicit_x64", JAX_ENABLE_X64="1")
    import keras

    keras.config.set_floatx(dtype)
    start = run.problem.start(dtype)
    variables = [keras.Variable(w, dtype=dtype, name=name) for name, w in start.items()]
    arguments = run.call.with_schedules(lambda rate: rate(0))
    optimizer = getattr(keras.optimizers, run.call.function)(**arguments)
    for step, grads in enumerate(run.problem.grads(dtype)):
        if "learning_rate" in arguments:
            optimizer.learning_rate = rate_at(run.call.arguments["learning_rate"], step)
        optimizer.apply([keras.ops.convert_to_tensor(g, dtype) for g in grads.values()], variables)
        yield {variable.name: variable.numpy() for variable in variables}


if __name__ == "__main__":
    write("keras", RUNS, trajectory, framework="Keras", distribution="keras", dtype="float64")
