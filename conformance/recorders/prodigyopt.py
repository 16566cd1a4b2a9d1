"""Records `prodigyopt`. Every problem has several parameters, which share its estimate."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Iterator

from ._runs import TRAINING, UNIT, Call, Changing, Run, in_training
from ._write import write
from .torch import stepped

if TYPE_CHECKING:
    from ._runs import Arrays

# The first steps are 1e-6 long, which only weights near zero can hold.
NEAR_ZERO = replace(UNIT, name="near-zero", weights=2**-20)
TINY = replace(NEAR_ZERO, name="tiny-near-zero", gradients=(1e-6, 1e-4))
TUNED = {"betas": (0.8, 0.9), "beta3": 0.7, "eps": 1e-3, "d_coef": 0.5, "growth_rate": 1.5}


def prodigy(variant: str, **arguments: object) -> Run:
    return Run(variant, Call("Prodigy", d0=1e-3, **arguments))


RUNS = [
    Run("defaults", Call("Prodigy"), NEAR_ZERO),
    Run("tiny-gradients", Call("Prodigy"), TINY),
    prodigy("decay", weight_decay=0.5),
    prodigy("coupled", weight_decay=0.5, decouple=False),
    prodigy("tuned", lr=Changing(1.0), **TUNED),
    prodigy("debiased", betas=(0.8, 0.9), use_bias_correction=True),
    prodigy("safeguarded", lr=Changing(0.5), safeguard_warmup=True),
    prodigy("no-momentum", betas=(0.0, 0.99)),
]
RUNS += in_training(RUNS, TRAINING)


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    import prodigyopt

    return stepped(run, dtype, prodigyopt.Prodigy)


if __name__ == "__main__":
    name = "prodigyopt"
    write(
        name,
        RUNS,
        trajectory,
        framework=name,
        distribution=name,
        dtype="float64",
        dialect="references",
    )
