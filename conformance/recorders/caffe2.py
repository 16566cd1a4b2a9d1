"""Records Caffe2's Lars operator, in a net that steps by the rate it gives: w ← w − r(g + λw)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterator

import numpy as np

from ._runs import SPREAD, TINY, TRAINING, UNIT, ZERO_NORMS, Call, Problem, Run, in_training
from ._write import write

if TYPE_CHECKING:
    from ._runs import Arrays

INPUTS = {"wd": 0.0, "trust": 0.01, "lr_max": 10.0}


def lars(variant: str, problem: Problem = UNIT, **arguments: float) -> Run:
    note = "the rate r is recorded through the step w - r * (g + wd * w)"
    return Run(variant, Call("Lars", **{**INPUTS, **arguments}), problem, note=note)


RUNS = [
    lars("defaults", trust=0.1),
    lars("unclipped", lr_min=0.0),
    lars("tiny-gradients", TINY, offset=0.0, lr_min=0.0, lr_max=1e30),
    lars("decay", wd=0.5, offset=2.0, lr_min=0.0),
    lars("both-bounds", trust=0.05, lr_max=0.01, lr_min=0.004),
    lars("lower-bound-wins", lr_max=0.001, lr_min=0.005),
    lars("zero-norms", ZERO_NORMS, wd=0.5, lr_min=0.0),
    lars("zero-norms-clipped", ZERO_NORMS, wd=0.5, trust=0.1, lr_max=0.1),
]
RUNS += [*in_training(RUNS, TRAINING, SPREAD)]


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    from caffe2.python import core, workspace

    arguments = dict(run.call.arguments)
    inputs = {key: np.full(1, arguments.pop(key), dtype) for key in INPUTS}
    net = core.Net("step")
    net.Lars(["w", "g", *inputs], "rate", **arguments)
    net.WeightedSum(["g", "one", "w", "wd"], "direction")
    net.Negative("rate", "minus_rate")
    net.WeightedSum(["w", "one", "direction", "minus_rate"], "w")
    params = run.problem.start(dtype)
    for grads in run.problem.grads(dtype):
        for name, grad in grads.items():
            blobs = {"w": params[name], "g": grad, "one": np.ones(1, dtype), **inputs}
            for blob, value in blobs.items():
                workspace.FeedBlob(blob, value)
            workspace.RunNetOnce(net)
            params[name] = workspace.FetchBlob("w")
        yield params


if __name__ == "__main__":
    write("caffe2", RUNS, trajectory, framework="Caffe2", distribution="torch", dtype="float32")
