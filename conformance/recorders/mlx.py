"""Records `mlx.optimizers`, on the CPU."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Iterator

from ._runs import (
    MATRICES,
    SMALL_WEIGHTS,
    SPREAD,
    SQUARE,
    TINY,
    TINY_FROM_ZERO,
    TRAINING,
    Call,
    Changing,
    Run,
    Spelling,
    in_training,
    rate_at,
)
from ._write import write

if TYPE_CHECKING:
    from ._runs import Arrays

runs = Spelling("learning_rate").runs
undecayed = Spelling("learning_rate", decay={}).runs
RATE = {"learning_rate": 0.01}
ADAM = {"betas": (0.8, 0.9), "eps": 1e-3}
ADAFACTOR = {"eps": (1e-3, 0.1), "clip_threshold": 0.8, "decay_rate": -0.5, "beta_1": 0.8}
ADAFACTOR["relative_step"] = False
MUON = {"weight_decay": 0.5, "momentum": 0.8, "nesterov": False, "ns_steps": 3}
# The default decay joins the gradient, and would drown a tiny one. Muon then chases its own weights
# through a singular matrix, where rounding grows a thousandfold and eps does not show.
UNDECAYED_MUON = Call("Muon", **RATE, weight_decay=0.0)

RUNS = [
    *runs(
        "SGD",
        {"momentum": 0.8, "dampening": 0.3},
        required=RATE,
        nesterov={"momentum": 0.9, "nesterov": True},
    ),
    *undecayed("RMSprop", {"alpha": 0.8, "eps": 1e-3}, required=RATE),
    *undecayed("Adagrad", {"eps": 1e-3}, required=RATE),
    *undecayed(
        "AdaDelta",
        {"rho": 0.8, "eps": 1e-3},
        lr=0.5,
        required={"learning_rate": 1.0},
        unit=SMALL_WEIGHTS,
    ),
    *undecayed("Adam", ADAM, required=RATE, corrected={**ADAM, "bias_correction": True}),
    *runs("AdamW", {**ADAM, "bias_correction": True}, required=RATE),
    *undecayed("Adamax", ADAM, required=RATE),
    *runs("Lion", {"betas": (0.8, 0.9)}, required=RATE),
    # With its default relative_step it ignores a rate, so only the tuned run has one.
    Run("defaults", Call("Adafactor")),
    Run("tiny-gradients", Call("Adafactor"), TINY),
    Run("decay", Call("Adafactor", weight_decay=0.5)),
    Run("tuned", Call("Adafactor", learning_rate=Changing(0.2), weight_decay=0.5, **ADAFACTOR)),
    Run("unscaled", Call("Adafactor", scale_parameter=False, weight_decay=0.5)),
    Run("warm-up", Call("Adafactor", warmup_init=True, scale_parameter=False), SMALL_WEIGHTS),
    Run("defaults", Call("Muon", **RATE)),
    Run("tiny-gradients", UNDECAYED_MUON, TINY_FROM_ZERO),
    Run("decay", Call("Muon", **RATE, weight_decay=0.5)),
    Run("tuned", Call("Muon", learning_rate=Changing(0.01), **MUON)),
    Run("tall-and-wide", Call("Muon", **RATE), MATRICES),
    Run("kernel", Call("Muon", **RATE), SQUARE),
]
RUNS += [
    replace(run, call=UNDECAYED_MUON) if run.name == "Muon/training-spread" else run
    for run in in_training(RUNS, TRAINING, SPREAD)
    if run.name != "Adafactor/training-spread"  # MLX's own weights do not stay finite
]


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    import mlx.core as mx
    import mlx.optimizers
    import numpy as np

    mx.set_default_device(mx.cpu)
    params = {name: mx.array(w) for name, w in run.problem.start(dtype).items()}
    arguments = run.call.with_schedules(lambda rate: rate(0))
    optimizer = getattr(mlx.optimizers, run.call.function)(**arguments)
    for step, grads in enumerate(run.problem.grads(dtype)):
        if "learning_rate" in arguments:
            optimizer.learning_rate = rate_at(run.call.arguments["learning_rate"], step)
        params = optimizer.apply_gradients({k: mx.array(g) for k, g in grads.items()}, params)
        yield {name: np.array(param) for name, param in params.items()}


if __name__ == "__main__":
    # MLX passes every Python number through float32, so float64 would show no more digits.
    write("mlx", RUNS, trajectory, framework="MLX", distribution="mlx", dtype="float32")
