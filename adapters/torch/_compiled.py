"""A step inside `torch.compile(fullgraph=True)`: one opaque operation that writes the parameters.

The compiler sees what orders the step among the graph's other operations: the parameters, the
gradients and the rates. The rest is read when the operation runs, so it compiles nothing again.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from xpoptim._compat.torch import NO_CUDA_GRAPH, wants_one_graph
from xpoptim.adapters.torch._base import params_in

OPTIMIZERS: WeakValueDictionary[int, Any] = WeakValueDictionary()
_SCHEMA = "(Tensor(a0!)[] params, Tensor?[] grads, Tensor?[] rates, SymInt handle) -> ()"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def needs_one_graph() -> bool:
    """Otherwise a step runs between two graphs, where all that Python has done is in sight."""
    return wants_one_graph()


def step(optimizer: Any) -> None:
    params = params_in(optimizer.param_groups)
    rates = [None if optimizer._scheduled else group.get("lr") for group in optimizer.param_groups]
    one = torch.ones((), dtype=torch.float64)
    tensors = [x if x is None or isinstance(x, Tensor) else one * x for x in rates]
    with torch.no_grad():
        _step(params, [param.grad for param in params], tensors, optimizer._handle)


# A replay would skip the Python that counts the steps.
@torch.library.custom_op("xpoptim::step", mutates_args=["params"], schema=_SCHEMA, **NO_CUDA_GRAPH)
def _step(
    params: list[Tensor], grads: list[Tensor | None], rates: list[Tensor | None], handle: int
) -> None:
    optimizer = OPTIMIZERS[handle]
    groups = optimizer.param_groups
    # The graph may have set a rate, which its group will show only after the graph has run.
    old = [(group, group["lr"], x) for group, x in zip(groups, rates, strict=True) if x is not None]
    try:
        for group, shown, rate in old:
            if isinstance(shown, Tensor) or shown != rate.item():
                group["lr"] = rate if isinstance(shown, Tensor) else rate.item()
        optimizer._update(params, grads)
    finally:
        for group, shown, _ in old:
            group["lr"] = shown
