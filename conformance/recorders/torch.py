"""Records `torch.optim`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Iterator

from ._runs import (
    HUGE,
    MATRICES,
    SPREAD,
    TINY,
    TRAINING,
    Call,
    Changing,
    Problem,
    Run,
    Spelling,
    in_training,
    rate_at,
)
from ._write import write

if TYPE_CHECKING:
    from ._runs import Arrays

runs = Spelling("lr").runs
ADAM = {"betas": (0.8, 0.9), "eps": 1e-3}
DECOUPLED = {"weight_decay": 0.5, "decoupled_weight_decay": True}

BFLOAT16 = "torch orthogonalises in bfloat16, which rounds by up to 4e-3 at each operation"


def muon(variant: str, problem: Problem = MATRICES, **arguments: Any) -> Run:
    run = Run(variant, Call("Muon", **arguments), problem)
    return run.within(1e-2, BFLOAT16, "float32", "float64")


RUNS = [
    *runs(
        "SGD",
        {"momentum": 0.8, "dampening": 0.3, "maximize": True},
        nesterov={"momentum": 0.9, "nesterov": True},
    ),
    *runs(
        "Adam", {**ADAM, "maximize": True}, amsgrad={**ADAM, "amsgrad": True}, decoupled=DECOUPLED
    ),
    *runs("AdamW", {**ADAM, "amsgrad": True}),
    *runs("NAdam", {**ADAM, "momentum_decay": 0.1}, decoupled=DECOUPLED),
    *runs("Adamax", ADAM),
    *runs("RAdam", ADAM, decoupled=DECOUPLED),
    *runs("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-3}),
    *runs("Adadelta", {"rho": 0.8, "eps": 1e-3}, lr=0.5),
    *runs("RMSprop", {"alpha": 0.9, "eps": 1e-3, "momentum": 0.8, "centered": True}),
    *Spelling("lr", {}).runs("Rprop", {"etas": (0.4, 1.5), "step_sizes": (2e-3, 0.03)}, lr=0.005),
    *runs("ASGD", {"lambd": 0.5, "alpha": 0.5, "t0": 5}),
    Run("defaults", Call("Adafactor")),
    # The default first eps is the dtype's own, so that a float32 run would be another run.
    Run("tiny-gradients", Call("Adafactor", eps=(1e-7, 1e-3)), TINY),
    Run("decay", Call("Adafactor", weight_decay=0.5)),
    Run("tuned", Call("Adafactor", lr=Changing(0.2), beta2_decay=-0.5, eps=(1e-3, 0.1), d=1.5)),
    muon("defaults"),
    muon("tiny-gradients", replace(MATRICES, name="tiny-matrices", gradients=(1e-8, 1e-4))),
    muon("decay", lr=0.01, weight_decay=4.0),
    muon("tuned", lr=Changing(0.01), momentum=0.8, nesterov=False, ns_steps=3),
    muon("match-rms", lr=0.01, adjust_lr_fn="match_rms_adamw"),
]
# Under a norm layer an embedding's gradient lacks full rank, and Muon then amplifies rounding.
DENSE = {"hidden", "head"}
RUNS += [
    # These gradients are under Adafactor's default first eps in float32, and over it in float64.
    run.in_float64_alone() if run.name == "Adafactor/training-spread" else run
    for run in in_training(RUNS, TRAINING, SPREAD, HUGE, Muon=DENSE)
    if run.name != "Muon/training-huge"  # its norm overflows in bfloat16, and it only decays
]
RUNS += [
    replace(run, variant="training-none", skips=True)
    for run in in_training(RUNS, TRAINING, Muon=DENSE)
]


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    import torch

    return stepped(run, dtype, getattr(torch.optim, run.call.function))


def stepped(run: Run, dtype: str, kind: Any) -> Iterator[Arrays]:
    """Yield the parameters after each step of any optimizer with torch's interface."""
    import torch

    torch.set_default_dtype(getattr(torch, dtype))  # or NAdam and ASGD keep float32 scalars
    start = run.problem.start(dtype)
    params = {name: torch.tensor(w, requires_grad=True) for name, w in start.items()}
    arguments = run.call.with_schedules(lambda rate: rate(0))
    optimizer = kind(list(params.values()), **arguments)
    for step, grads in enumerate(run.problem.grads(dtype)):
        if hasattr(optimizer, "train"):
            optimizer.train()
        if "lr" in arguments:
            optimizer.param_groups[0]["lr"] = rate_at(run.call.arguments["lr"], step)
        for name, param in params.items():
            frozen = run.skips and not grads[name].any()
            param.grad = None if frozen else torch.tensor(grads[name])
        optimizer.step()
        if run.evaluates:
            optimizer.eval()
        yield {name: param.detach().numpy() for name, param in params.items()}


if __name__ == "__main__":
    write("torch", RUNS, trajectory, framework="PyTorch", distribution="torch", dtype="float64")
