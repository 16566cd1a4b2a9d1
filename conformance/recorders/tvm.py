"""Records `tvm.relax.training.optimizer`, compiled for the CPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterator

from ._runs import HUGE, SPREAD, TRAINING, Run, Spelling, in_training
from ._write import write

if TYPE_CHECKING:
    from ._runs import Arrays

runs = Spelling("lr", schedules=False).runs

RUNS = [
    *runs("SGD", {"lr": 0.1, "weight_decay": 0.02}, required={"lr": 0.01}),
    *runs(
        "MomentumSGD",
        {"momentum": 0.8, "dampening": 0.3},
        required={"lr": 0.01, "momentum": 0.9},
        nesterov={"nesterov": True},
        damped_nesterov={"nesterov": True, "dampening": 0.3, "weight_decay": 0.5},
        dampening_alone={"momentum": 0, "dampening": 0.3},
    ),
    *runs("Adam", {"betas": (0.8, 0.9), "eps": 1e-3}, required={"lr": 0.01}),
]
RUNS += [*in_training(RUNS, TRAINING, SPREAD, HUGE)]


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    import tvm
    from tvm import relax
    from tvm.relax.training import optimizer as optimizers

    def set_params_and_dtype(params: Any) -> None:
        # Adam.init hands NumPy the dtype as a TVM object, and fails. The maths is untouched.
        optimizers.Optimizer._set_params_and_dtype(optimizer, params)
        optimizer.dtype = dtype

    start = run.problem.start(dtype)
    optimizer = getattr(optimizers, run.call.function)(**run.call.arguments)
    optimizer._set_params_and_dtype = set_params_and_dtype
    optimizer.init([relax.Var(name, relax.TensorType(w.shape, dtype)) for name, w in start.items()])
    module = tvm.IRModule({"main": optimizer.get_function().with_attr("global_symbol", "main")})
    step = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]
    params, state = [tvm.runtime.tensor(w) for w in start.values()], optimizer.state
    for grads in run.problem.grads(dtype):
        params, state = step(params, [tvm.runtime.tensor(g) for g in grads.values()], state)
        yield {name: param.numpy() for name, param in zip(start, params)}


if __name__ == "__main__":
    write("tvm", RUNS, trajectory, framework="TVM", distribution="apache-tvm", dtype="float64")
