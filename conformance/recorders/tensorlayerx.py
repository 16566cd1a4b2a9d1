"""Records the optimizers of TensorLayerX on TensorFlow, for its spellings and its weight decay."""

from __future__ import annotations

from functools import partial
from typing import Any

from ._runs import SMALL_WEIGHTS, SPREAD, TINY_FROM_ZERO, TRAINING, Call, Changing, Run, in_training
from ._write import write
from .tensorlayer import FTRL, on_tensorflow

ADAM = {"beta_1": 0.8, "beta_2": 0.9, "eps": 1e-3}
TUNED: dict[str, dict[str, Any]] = {
    "Adadelta": {"lr": 0.5, "rho": 0.8, "eps": 1e-3},
    "Adagrad": {"lr": 0.01, "initial_accumulator": 0.5, "eps": 1e-2},
    "Adam": {"lr": 0.01, **ADAM},
    "Adamax": {"lr": 0.01, **ADAM},
    "Nadam": {"lr": 0.01, **ADAM},
    "Ftrl": {"lr": Changing(0.01), "lr_power": -0.6, "beta": 0.2, **FTRL},
    "RMSprop": {"lr": 0.01, "rho": 0.8, "momentum": 0.8, "eps": 1e-2},
    "SGD": {"lr": 0.01, "momentum": 0.8},
    "Momentum": {"lr": 0.01, "momentum": 0.8, "nesterov": True},
}

RUNS = [
    *(Run("tuned", Call(name, **tuned, weight_decay=0.5)) for name, tuned in TUNED.items()),
    # The defaults that TensorLayer 3 lacks, or has otherwise.
    Run("defaults", Call("Adagrad"), SMALL_WEIGHTS),
    Run("tiny-gradients", Call("Adagrad", initial_accumulator=0.0), TINY_FROM_ZERO),
    Run("defaults", Call("Momentum")),
]
RUNS += [*in_training(RUNS, TRAINING, SPREAD)]

if __name__ == "__main__":
    write(
        "tensorlayerx",
        RUNS,
        partial(on_tensorflow, "tensorlayerx"),
        framework="TensorLayerX",
        distribution="tensorlayerx",
        dtype="float32",
        dialect="tensorlayer",
    )
