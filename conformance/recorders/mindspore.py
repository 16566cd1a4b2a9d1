"""Records `mindspore.experimental.optim`, on the CPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterator

from ._runs import SPREAD, TRAINING, Changing, Run, Spelling, in_training
from ._write import write

if TYPE_CHECKING:
    from ._runs import Arrays

runs = Spelling("lr").runs
ADAM = {"betas": (0.8, 0.9), "eps": 1e-3}


def with_float32_rectifier(run: Run) -> Run:
    """With the default betas, these runs are as far from torch's float64 runs as from the rule."""
    if "betas" in run.call.arguments:
        return run
    reason = "MindSpore finds RAdam's rectifier in float32, from a difference of numbers near 2000"
    wider = {"tiny-gradients": 3e-4, "training": 1e-4, "training-spread": 3e-4}
    return run.within(wider.get(run.variant, 3e-5), reason, "float32")


RUNS = [
    *runs(
        "SGD",
        {"momentum": 0.8, "dampening": 0.3, "maximize": True},
        required={"lr": 0.01},
        nesterov={"momentum": 0.9, "nesterov": True},
    ),
    *runs("Adam", {**ADAM, "maximize": True}),
    *runs("AdamW", {**ADAM, "amsgrad": True}),
    *runs("NAdam", {**ADAM, "momentum_decay": 0.1}),
    *runs("Adamax", ADAM),
    *map(with_float32_rectifier, runs("RAdam", ADAM)),
    *runs("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-3}),
    *runs("Adadelta", {"rho": 0.8, "eps": 1e-3}, lr=0.5),
    *runs("RMSprop", {"alpha": 0.9, "eps": 1e-3, "momentum": 0.8, "centered": True}),
    *Spelling("lr", {}).runs("Rprop", {"etas": (0.4, 1.5), "step_sizes": (2e-3, 0.03)}, lr=0.005),
    *runs("ASGD", {"lambd": 0.5, "alpha": 0.5, "t0": 5.0}),
]
RUNS += [
    with_float32_rectifier(run) if run.call.function == "RAdam" else run
    for run in in_training(RUNS, TRAINING, SPREAD)
    if run.name != "Rprop/training-spread"  # its product of two such gradients underflows
]


def parameters(run: Run, dtype: str) -> list[Any]:
    import mindspore as ms

    return [ms.Parameter(ms.Tensor(w), name=name) for name, w in run.problem.start(dtype).items()]


def step(optimizer: Any, params: list[Any], grads: Arrays) -> Arrays:
    import mindspore as ms

    optimizer(tuple(ms.Tensor(grad) for grad in grads.values()))
    return {param.name: param.asnumpy() for param in params}


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    from mindspore.experimental import optim

    params, rate = parameters(run, dtype), run.call.arguments.get("lr")
    optimizer = getattr(optim, run.call.function)(params, **run.call.with_schedules(lambda r: r(0)))
    for completed, grads in enumerate(run.problem.grads(dtype)):
        if isinstance(rate, Changing):
            optimizer.param_groups[0]["lr"] = rate(completed)
        yield step(optimizer, params, grads)


if __name__ == "__main__":
    write(
        "mindspore",
        RUNS,
        trajectory,
        framework="MindSpore",
        distribution="mindspore",
        dtype="float32",
    )
