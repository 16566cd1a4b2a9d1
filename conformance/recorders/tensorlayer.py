"""Records the optimizers of TensorLayer 3, on TensorFlow.

The dialect takes Adam's default epsilon, and where SGD applies its rate, from TensorLayer's
MindSpore backend, which no longer imports. So Adam gets an epsilon here, and SGD a constant rate.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any, Iterator

from . import _formulas
from ._formulas import worked_out
from ._runs import (
    NAMED,
    SMALL_WEIGHTS,
    SPREAD,
    TINY,
    TRAINING,
    Call,
    Changing,
    Problem,
    Run,
    Spelling,
    in_training,
)
from ._write import write

if TYPE_CHECKING:
    from ._runs import Arrays

runs = Spelling("learning_rate", {}).runs
ADAM = {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 1e-3}
FTRL = {
    "initial_accumulator_value": 0.5,
    "l1_regularization_strength": 0.5,
    "l2_regularization_strength": 2.0,
    "l2_shrinkage_regularization_strength": 0.3,
}
WARM_LAMB = {
    "warmup_steps": 4,
    "start_learning_rate": 0.05,
    "end_learning_rate": 0.01,
    "power": 2.0,
}
HEAVY_BALL = Call("Momentum", learning_rate=1.0, momentum=0.9, weight_decay=0.5)

RUNS = [
    *runs("Adadelta", {"rho": 0.8, "epsilon": 1e-3}, lr=0.5, unit=SMALL_WEIGHTS),
    # `rho` is the initial accumulator. The dialect's default for it is TensorLayerX's.
    *runs("Adagrad", {"rho": 0.5, "epsilon": 1e-2}, required={"rho": 0.95}, unit=SMALL_WEIGHTS),
    *runs("Adam", ADAM, required={"epsilon": 1e-8}),
    *runs("Adamax", ADAM),
    *runs("Nadam", ADAM),
    *runs("Ftrl", {"learning_rate_power": -0.6, **FTRL}),
    *runs(
        "RMSprop",
        {"rho": 0.8, "momentum": 0.8, "epsilon": 1e-2, "centered": True},
        centered={"epsilon": 1e-2, "centered": True},
    ),
    *Spelling("learning_rate", {}, schedules=False).runs(
        "SGD", {"momentum": 0.8, "nesterov": True}
    ),
    *runs(
        "Momentum",
        {"momentum": 0.8},
        required={"learning_rate": 0.01},
        nesterov={"momentum": 0.8, "use_nesterov": True},
    ),
    worked_out("defaults", Call("Lamb", decay_steps=15)),
    worked_out("tiny-gradients", Call("Lamb", decay_steps=15), TINY),
    worked_out("tuned", Call("Lamb", decay_steps=15, **WARM_LAMB, beta1=0.8, beta2=0.9, eps=1e-3)),
    worked_out("name-filter", Call("Lamb", decay_steps=15, weight_decay=0.5), NAMED),
    worked_out("defaults", Call("LARS", optimizer=HEAVY_BALL), NAMED),
    worked_out("tuned", Call("LARS", optimizer=HEAVY_BALL, epsilon=1e-2, coefficient=0.02), NAMED),
]
RUNS += [*in_training(RUNS, TRAINING, SPREAD)]


def scheduled_lamb(
    problem: Problem,
    decay_steps: int,
    warmup_steps: int = 0,
    start_learning_rate: float = 0.1,
    end_learning_rate: float = 1e-4,
    power: float = 1.0,
    **arguments: float,
) -> Iterator[Arrays]:
    """Lamb as it was in MindSpore 0.x, whose signature TensorLayer has."""

    def rate(completed: int) -> float:
        if completed < warmup_steps:
            return start_learning_rate * completed / warmup_steps
        left = 1 - min(completed, decay_steps) / decay_steps
        return float((start_learning_rate - end_learning_rate) * left**power + end_learning_rate)

    def decayed(name: str) -> bool:
        return "layernorm" not in name.lower() and "bias" not in name.lower()

    return _formulas.lamb(problem, rate, decayed=decayed, **arguments)


def on_tensorflow(package: str, run: Run, dtype: str) -> list[Arrays]:
    os.environ["TL_BACKEND"] = "tensorflow"
    import tensorflow as tf

    def read_each_step(rate: Changing) -> Any:
        return lambda: rate(len(visited))

    visited: list[Arrays] = []
    optimizers = importlib.import_module(f"{package}.optimizers")
    optimizer = getattr(optimizers, run.call.function)(**run.call.with_schedules(read_each_step))
    variables = {name: tf.Variable(w) for name, w in run.problem.start(dtype).items()}
    for grads in run.problem.grads(dtype):
        optimizer.apply_gradients([(tf.constant(grads[k]), v) for k, v in variables.items()])
        visited.append({name: variable.numpy() for name, variable in variables.items()})
    return visited


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    if run.source == "formula":
        formula: Any = scheduled_lamb if run.call.function == "Lamb" else _formulas.lars
        yield from formula(run.problem, **run.call.arguments)
    else:
        yield from on_tensorflow("tensorlayer", run, dtype)


if __name__ == "__main__":
    write(
        "tensorlayer",
        RUNS,
        trajectory,
        framework="TensorLayer",
        distribution="tensorlayer3",
        dtype="float32",
    )
