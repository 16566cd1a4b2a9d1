"""Records the optimizers of `mindspore.nn`, on the CPU.

Left out, because the CPU kernels do not compute what MindSpore documents: `use_nesterov` in
Momentum, `update_slots=False` in Adagrad, `l1` in FTRL, and uncentred RMSProp on over 7 elements.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Iterator

from . import _formulas
from ._formulas import worked_out
from ._runs import (
    NAMED,
    SMALL_WEIGHTS,
    SPREAD,
    TINY,
    TRAINING,
    ZERO_NORMS,
    Call,
    Changing,
    Run,
    Spelling,
    in_training,
)
from ._write import write
from .mindspore import parameters, step

if TYPE_CHECKING:
    from ._runs import Arrays

runs = Spelling("learning_rate").runs
ADAM = {"beta1": 0.8, "beta2": 0.9, "eps": 1e-3}
SCALED = {"loss_scale": 4.0}


def on_few_elements(run: Run) -> Run:
    shapes = {"dense.weight": (2, 3), "dense.bias": (3,)}
    return replace(run, problem=replace(run.problem, name=f"{run.problem.name}-few", shapes=shapes))


def lars(inner: dict[str, Any], **arguments: Any) -> Call:
    momentum = Call("Momentum", **{"learning_rate": 1.0, "momentum": 0.9, **inner})
    return Call("LARS", optimizer=momentum, **arguments)


RUNS = [
    *runs(
        "SGD",
        {"momentum": 0.8, "dampening": 0.3, **SCALED},
        nesterov={"momentum": 0.9, "nesterov": True},
        listed_rates={"learning_rate": Changing(0.01).table()},
    ),
    *runs(
        "Momentum", {"momentum": 0.8, **SCALED}, required={"learning_rate": 0.01, "momentum": 0.9}
    ),
    *runs(
        "Adam",
        {**ADAM, **SCALED},
        nesterov={"use_nesterov": True},
        amsgrad={**ADAM, "use_amsgrad": True},
    ),
    Run("name-filter", Call("Adam", learning_rate=0.01, weight_decay=0.5), NAMED),
    *runs("AdaMax", {**ADAM, **SCALED}),
    *runs("Adagrad", {"accum": 0.5, **SCALED}, unit=SMALL_WEIGHTS),
    Run("hidden-eps", Call("Adagrad", accum=0.0, learning_rate=0.1), TINY),
    *runs("Adadelta", {"rho": 0.8, "epsilon": 1e-3, **SCALED}, lr=0.5),
    *Spelling("learning_rate", schedules=False).runs(
        "FTRL", {"initial_accum": 0.5, "lr_power": -0.6, "l2": 2.0, **SCALED}
    ),
    Run("name-filter", Call("FTRL", learning_rate=0.1, weight_decay=0.5), NAMED),
    *map(
        on_few_elements,
        runs(
            "RMSProp",
            {"decay": 0.8, "momentum": 0.8, "epsilon": 1e-3, **SCALED},
            centered={"centered": True, "momentum": 0.5},
        ),
    ),
    worked_out("defaults", Call("Lamb", learning_rate=0.01)),
    worked_out("tiny-gradients", Call("Lamb", learning_rate=0.01), TINY),
    worked_out("tuned", Call("Lamb", learning_rate=Changing(0.01), weight_decay=0.5, **ADAM)),
    worked_out("name-filter", Call("Lamb", learning_rate=0.01, weight_decay=0.5), NAMED),
    worked_out("zero-norms", Call("Lamb", learning_rate=0.01), ZERO_NORMS),
    worked_out("defaults", lars({})),
    worked_out("tiny-gradients", lars({"learning_rate": 10.0}), TINY),
    worked_out("name-filter", lars({"weight_decay": 0.5}), NAMED),
    worked_out("zero-norms", lars({}), ZERO_NORMS),
    worked_out(
        "tuned",
        lars(
            {"learning_rate": Changing(0.01), "weight_decay": 0.5, **SCALED},
            epsilon=1e-2,
            coefficient=0.02,
            use_clip=True,
        ),
    ),
]
RUNS += [*in_training(RUNS, TRAINING, SPREAD, RMSProp={"norm"})]


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    if run.source == "formula":
        yield from getattr(_formulas, run.call.function.lower())(run.problem, **run.call.arguments)
        return
    from mindspore import nn

    params = parameters(run, dtype)
    optimizer = getattr(nn, run.call.function)(params, **run.call.with_schedules(Changing.table))
    for grads in run.problem.grads(dtype):
        yield step(optimizer, params, grads)


if __name__ == "__main__":
    write(
        "mindspore_nn",
        RUNS,
        trajectory,
        framework="MindSpore",
        distribution="mindspore",
        dtype="float32",
    )
