"""A step inside `torch.compile(fullgraph=True)`: one opaque operation that writes the parameters.

The compiler sees what orders the step among the graph's other operations: the parameters, the
gradients and the groups' settings. The state is read when the operation runs.
"""

import ast
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from xpoptim._compat.torch import NO_CUDA_GRAPH, wants_one_graph
from xpoptim.adapters.torch._base import params_in

OPTIMIZERS: WeakValueDictionary[int, Any] = WeakValueDictionary()
_SCHEMA = (
    "(Tensor(a0!)[] params, Tensor?[] grads, Tensor[] numbers, str settings, SymInt handle) -> ()"
)
_LITERALS = (Tensor, float, int, str, tuple, list, type(None))
_parse = lru_cache(maxsize=64)(ast.literal_eval)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def needs_one_graph() -> bool:
    """Otherwise a step runs between two graphs, where all that Python has done is in sight."""
    return wants_one_graph()


def step(optimizer: Any) -> None:
    numbers: list[Tensor] = []

    def encode(value: Any) -> str:
        """Return a Python literal, with `...` for a float and `b''` for a tensor in `numbers`."""
        if isinstance(value, (tuple, list)):  # torch 2.6 cannot trace a union
            return "(" + "".join([encode(item) + "," for item in value]) + ")"
        if isinstance(value, Tensor):
            numbers.append(value)
            return "b''"
        if isinstance(value, float):
            numbers.append(torch.ones((), dtype=torch.float64) * value)
            return "..."
        return f"'{value}'" if isinstance(value, str) else f"{value}"

    settings = ""
    for position, group in enumerate(optimizer.param_groups):
        for key in optimizer._settable_keys:
            if key in group and isinstance(group[key], _LITERALS):
                settings += f"({position}, '{key}', {encode(group[key])}),"
    params = params_in(optimizer.param_groups)
    with torch.no_grad():
        _step(params, [param.grad for param in params], numbers, f"[{settings}]", optimizer._handle)


def _decode(value: Any, numbers: Iterator[Tensor]) -> Any:
    if type(value) is tuple:
        return tuple([_decode(item, numbers) for item in value])
    if value is ...:
        return next(numbers).item()
    return next(numbers) if value == b"" else value


def _is_shown(new: Any, old: Any) -> bool:
    if type(new) is tuple and type(old) in (tuple, list):
        return len(new) == len(old) and all(map(_is_shown, new, old))
    return not isinstance(new, Tensor) and not isinstance(old, Tensor) and bool(new == old)


# A replay would skip the Python that counts the steps.
@torch.library.custom_op("xpoptim::step", mutates_args=["params"], schema=_SCHEMA, **NO_CUDA_GRAPH)
def _step(
    params: list[Tensor],
    grads: list[Tensor | None],
    numbers: list[Tensor],
    settings: str,
    handle: int,
) -> None:
    optimizer, rest = OPTIMIZERS[handle], iter(numbers)
    # The graph may have changed a group, which will show that only after the graph has run.
    with ExitStack() as undo:
        for position, key, encoded in _parse(settings):
            group, value = optimizer.param_groups[position], _decode(encoded, rest)
            if key not in group:
                undo.callback(group.pop, key)
            elif _is_shown(value, group[key]):
                continue
            else:
                undo.callback(dict.__setitem__, group, key, group[key])
            dict.__setitem__(group, key, value)
        optimizer._update(params, grads)
