"""Records `schedulefree`: the weights that it trains, and those that it evaluates."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Iterator

from ._runs import SPREAD, TRAINING, Run, Spelling, in_training
from ._write import write
from .torch import stepped

if TYPE_CHECKING:
    from ._runs import Arrays

runs = Spelling("lr").runs
AVERAGE = {"warmup_steps": 6, "r": 0.5, "weight_lr_power": 1.5}
RUNS = [
    *runs("AdamWScheduleFree", {**AVERAGE, "betas": (0.8, 0.9), "eps": 1e-3}),
    *runs("SGDScheduleFree", {**AVERAGE, "momentum": 0.7}),
]
RUNS += [
    replace(run, variant=f"{run.variant}-evaluated", evaluates=True)
    for run in RUNS
    if run.variant in ("defaults", "tuned")
]
RUNS += in_training(RUNS, TRAINING, SPREAD)


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    import schedulefree

    return stepped(run, dtype, getattr(schedulefree, run.call.function))


if __name__ == "__main__":
    name = "schedulefree"
    write(
        name,
        RUNS,
        trajectory,
        framework=name,
        distribution=name,
        dtype="float64",
        dialect="references",
    )
