"""Records MXNet's AdaGrad over a grid of its arguments, with dense and row-sparse gradients."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Iterator

from ._runs import SPREAD, TINY_FROM_ZERO, TRAINING, UNIT, Call, Changing, Problem, Run
from ._write import write

if TYPE_CHECKING:
    from ._runs import Arrays

SPARSE = Problem("sparse", {"embedding_weight": (5, 2)}, sparse=True)
TINY_SPARSE = replace(SPARSE, name="tiny-sparse", weights=0.0, gradients=(1e-4, 1e-4))
SUFFIXED = Problem("suffixed", {"dense_weight": (4, 3), "dense_bias": (3,)})

# None leaves the argument out. With a sparse gradient MXNet refuses wd.
GRID = {
    "eps": (None, 1e-2),
    "clip_gradient": (None, 0.4, 1.5),
    "rescale_grad": (None, 0.14, 0.8),
    "initial_accumulator_value": (None, 1.0),
}
PREFILLED = "1.9.1 has no initial_accumulator_value: its state was filled with the value"
SPARSE_WEIGHT = "the weight was stored row-sparse too"


def adagrad(variant: str, problem: Problem = UNIT, note: str = "", **arguments: Any) -> Run:
    note = PREFILLED if "initial_accumulator_value" in arguments else note
    return Run(variant, Call("AdaGrad", **arguments), problem, note=note)


def crossed(kind: str, problem: Problem, **grid: tuple[float | None, ...]) -> Iterator[Run]:
    for values in itertools.product(*grid.values()):
        given = {key: value for key, value in zip(grid, values) if value is not None}
        variant = "-".join([kind, *(f"{k.partition('_')[0]}{v}" for k, v in given.items())])
        yield adagrad(variant, problem, "", **given)


RUNS = [
    *crossed("dense", UNIT, **GRID, wd=(None, 0.5)),
    *crossed("sparse", SPARSE, **GRID),
    adagrad("tiny-gradients", TINY_FROM_ZERO),
    adagrad("tiny-sparse-gradients", TINY_SPARSE),
    adagrad("sparse-weight", SPARSE, SPARSE_WEIGHT, eps=1e-2, clip_gradient=0.4, rescale_grad=0.8),
    adagrad("clipped-to-zero", learning_rate=0.1, clip_gradient=0.0, wd=0.5),
    adagrad("scheduler", lr_scheduler=Changing(0.1), wd=0.5),
    adagrad("late-scheduler", lr_scheduler=Changing(0.1), begin_num_update=2),
    adagrad("name-filter", SUFFIXED, wd=0.5, param_idx2name=dict(enumerate(SUFFIXED.shapes))),
]
RUNS += [adagrad(problem.name, problem) for problem in (TRAINING, SPREAD)]


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    import mxnet as mx

    arguments = dict(run.call.arguments)
    initial = arguments.pop("initial_accumulator_value", None)
    optimizer = mx.optimizer.AdaGrad(**arguments)
    storage = "row_sparse" if run.note == SPARSE_WEIGHT else "default"
    weights = {k: mx.nd.array(w).tostype(storage) for k, w in run.problem.start(dtype).items()}
    states = [optimizer.create_state(index, w) for index, w in enumerate(weights.values())]
    if initial is not None:
        for state in states:
            state[:] = initial
    for grads, rows in zip(run.problem.grads(dtype), run.problem.rows()):
        for index, (name, weight) in enumerate(weights.items()):
            if name in rows:
                listed = (grads[name][rows[name]], rows[name])
                grad = mx.nd.sparse.row_sparse_array(listed, shape=weight.shape)
            else:
                grad = mx.nd.array(grads[name])
            optimizer.update(index, weight, grad, states[index])
        yield {name: weight.asnumpy() for name, weight in weights.items()}


if __name__ == "__main__":
    write("mxnet", RUNS, trajectory, framework="MXNet", distribution="mxnet", dtype="float32")
