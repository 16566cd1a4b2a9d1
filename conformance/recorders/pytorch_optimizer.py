"""Records SOAP, Shampoo, NorMuon and CAME from `pytorch_optimizer`."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Iterator
from unittest.mock import patch

from ._runs import (
    SQUARE,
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
from .torch import stepped

if TYPE_CHECKING:
    from ._runs import Arrays

NOTES = {
    "SOAP": "with its cast to float32 before the QR decomposition taken out",
    "ScalableShampoo": "with its iteration for the roots run to 1e-14, in place of 1e-3",
    "NorMuon": "with its iteration in float64, in place of bfloat16",
}
KERNELS = Problem("kernels", {"tall": (4, 2), "kernel": (3, 2, 2)})
BLOCKS = Problem("blocks", {"matrix": (5, 4), "kernel": (2, 3, 2), "bias": (3,)})
STACKED = Problem("stacked", {"stack": (2, 3, 2), "bias": (3,)})
EARLY = {"start_preconditioning_step": 6, "preconditioning_compute_steps": 4, "lr": 0.01}


def soap(variant: str, problem: Problem = SQUARE, **arguments: Any) -> Run:
    # Its decay shrinks the step too, which the paper's does not. HeavyBall's recording has decay.
    given = {"betas": (0.95, 0.95), "weight_decay": 0.0, **arguments}
    return Run(variant, Call("SOAP", **given), problem)


def shampoo(variant: str, **arguments: Any) -> Run:
    given = {**EARLY, "shape_interpretation": False, **arguments}
    return Run(variant, Call("ScalableShampoo", **given), BLOCKS)


def normuon(variant: str, problem: Problem = KERNELS, **arguments: Any) -> Run:
    return Run(variant, Call("NorMuon", **arguments), problem)


RUNS = [
    soap("usual"),
    soap("tiny-gradients", replace(SQUARE, name="tiny-square", gradients=(1e-6, 1e-4))),
    soap(
        "tuned",
        lr=Changing(0.01),
        betas=(0.8, 0.9),
        shampoo_beta=0.7,
        eps=1e-3,
        precondition_frequency=3,
        correct_bias=False,
    ),
    soap("bounded", max_precondition_dim=2, precondition_frequency=4),
    Run("defaults", Call("ScalableShampoo")),
    shampoo("early"),
    shampoo("blocks", block_size=2),
    shampoo("merged", block_size=6, shape_interpretation=True),
    shampoo("bounded", no_preconditioning_for_layers_with_dim_gt=4),
    shampoo("decay", weight_decay=0.5),
    shampoo("decoupled", weight_decay=0.5, decoupled_weight_decay=True),
    shampoo("tuned", lr=Changing(0.01), betas=(0.8, 0.7), nesterov=False, matrix_eps=1e-2),
    *(
        shampoo(f"graft-{name}", graft_type=number, betas=(0.9, 0.9), diagonal_eps=1e-3)
        for name, number in {"none": 0, "adagrad": 2, "rmsprop": 3, "sign": 4}.items()
    ),
    normuon("defaults"),
    normuon("tiny-gradients", replace(KERNELS, name="tiny-kernels", gradients=(1e-8, 1e-4))),
    normuon("decay", weight_decay=0.5),
    normuon("tuned", lr=Changing(0.01), momentum=0.8, beta2=0.7, nesterov=False, eps=1e-2),
    normuon("match-rms", update_scale="match_rms"),
    normuon("adjusted", use_adjusted_lr=True, ns_steps=3),
    *Spelling("lr").runs(
        "CAME",
        {"betas": (0.8, 0.9, 0.95), "eps1": 1e-3, "eps2": 1e-2, "clip_threshold": 1.5},
        tiny=replace(TINY, name="tiny-from-zero", weights=0.0),
        coupled={"weight_decay": 0.5, "weight_decouple": False},
    ),
    Run("stack", Call("CAME"), STACKED),
]
RUNS += in_training(RUNS, TRAINING, NorMuon={"hidden", "head"})
RUNS = [replace(run, note=NOTES.get(run.call.function, "")) for run in RUNS]


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    import pytorch_optimizer
    import torch
    from pytorch_optimizer.optimizer.utils import matrix

    name = run.call.function
    kind = getattr(pytorch_optimizer, name)

    def make(params: Any, **arguments: Any) -> Any:
        return kind([{"params": params, "use_muon": True}], **arguments)

    def replaced(owner: Any, function: Any, **fixed: Any) -> Any:
        module = sys.modules[owner.__module__]
        return patch.object(module, function.__name__, partial(function, **fixed))

    torch.manual_seed(0)  # Shampoo's power iteration starts from a random vector
    with ExitStack() as stack:
        if name == "SOAP":
            stack.enter_context(patch.object(torch, "float32", torch.float64))
        elif name == "NorMuon":
            iteration = matrix.zero_power_via_newton_schulz_5
            stack.enter_context(replaced(kind, iteration, dtype=torch.float64))
            make = partial(make, foreach=False)
        elif name == "ScalableShampoo":
            owner = sys.modules[kind.__module__].PreConditioner
            root = matrix.compute_power_schur_newton
            stack.enter_context(replaced(owner, root, error_tolerance=1e-14))
        yield from stepped(run, dtype, make)


if __name__ == "__main__":
    write(
        "pytorch_optimizer",
        RUNS,
        trajectory,
        framework="pytorch-optimizer",
        distribution="pytorch_optimizer",
        dtype="float64",
        dialect="references",
    )
