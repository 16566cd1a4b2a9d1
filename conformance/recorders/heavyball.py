"""Records HeavyBall's SOAP, for its defaults and its weight decay, and its cautious decay."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Iterator

from ._runs import SQUARE, Call, Run
from ._write import write
from .torch import stepped

if TYPE_CHECKING:
    from ._runs import Arrays

NOTE = "with storage_dtype='float64' and merge_dims=False"
LIFT = "HeavyBall adds 1e-8 of the largest eigenvalue to each before a refresh"
# HeavyBall's eps is a floor under the root, and the paper's is added to it.
COMMON = {"precondition_frequency": 10, "eps": 1e-30}
RUNS = [
    Run("usual", Call("SOAP", **COMMON), SQUARE, note=NOTE),
    Run("decay", Call("SOAP", lr=0.01, weight_decay=0.5, **COMMON), SQUARE, note=NOTE),
]
RUNS = [run.within(1e-9, LIFT, "float64") for run in RUNS]
CAUTIOUS = Call(
    "AdamW", lr=0.01, betas=(0.9, 0.99), eps=1e-30, weight_decay=0.5, cautious_weight_decay=True
)
RUNS += [Run("cautious-decay", CAUTIOUS, SQUARE, note="with storage_dtype='float64'")]


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    import heavyball

    heavyball.utils.compile_mode = None
    options = {"merge_dims": False} if run.call.function == "SOAP" else {}
    kind = getattr(heavyball, run.call.function)
    return stepped(run, dtype, partial(kind, storage_dtype=dtype, **options))


if __name__ == "__main__":
    write(
        "heavyball",
        RUNS,
        trajectory,
        framework="HeavyBall",
        distribution="heavyball",
        dtype="float64",
        dialect="references",
    )
