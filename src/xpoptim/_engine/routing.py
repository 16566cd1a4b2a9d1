"""Choosing how each parameter is updated."""

import importlib
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

from xpoptim._compiler import sparsity
from xpoptim._compiler.graph import Graph
from xpoptim._compiler.passes import split
from xpoptim._engine.advance import traced
from xpoptim._engine.call import Call, Leaf, Runner
from xpoptim._engine.runners.eager import Eager
from xpoptim._engine.runners.rows import Rows


class Route(NamedTuple):
    """Leaves with equal routes go to one runner.

    Attributes:
        path: A word or two for the way taken.
        reason: Why, as `explain` prints it.
        batch: Whatever else the leaves of one runner must have in common.
    """

    runner: Callable[[Sequence[Leaf], Call], Runner]
    path: str
    reason: str
    batch: Hashable = None


def eager(reason: str) -> Route:
    return Route(Eager, "eager", reason)


def choose(leaf: Leaf, call: Call, counts_on_host: bool, mode: str) -> Route | None:
    """Return the route of a leaf, or None if its sparse gradient should be made dense first.

    Args:
        mode: The value of XPOPTIM_FUSE, or "hollow" if an array turned out to have no memory.
    """
    if leaf.index in call.sparse:
        return _sparse_route(leaf, call)
    if mode in ("0", "hollow"):
        return eager("XPOPTIM_FUSE is 0" if mode == "0" else "an array has no memory of its own")
    arrays = leaf.take(call)
    target, reason = leaf.backend.route(arrays, call.outline.inplace)
    if target == "jit":
        from xpoptim._engine.runners.jit import Jitted

        return Route(Jitted, "jit", "compiled by jax.jit", leaf.backend.place(arrays))
    if target == "eager":
        return eager(reason)
    if not isinstance(leaf.graph, Graph):
        return eager(leaf.graph)
    if not counts_on_host or any(type(x) is not float for x in call.scalars[leaf.rule]):
        return eager("a hyperparameter or the count is traced or on a device")
    return _cpu_route(leaf, call, leaf.graph)


def _cpu_route(leaf: Leaf, call: Call, graph: Graph) -> Route:
    orders = set()
    for position in leaf.arrays:
        layout = leaf.backend.layout(call.arrays[position])
        assert layout is not None
        if (order := layout.order()) is None:
            return eager(f"{leaf.label(position)} is a strided view")
        if layout.shape:
            orders.add(order)
        if len(orders) > 1:
            return eager(f"{leaf.label(position)} is in another memory order")
    if (missing := _missing_compiler()) is not None:
        return eager(missing)
    from xpoptim._engine.runners.cpu import Kernel

    passes = len(split(graph))
    reason = f"one compiled CPU kernel, {passes} pass{'es' * (passes > 1)} over memory"
    return Route(Kernel, "fused", reason, (leaf.backend, leaf.rule, graph))


@cache
def _missing_compiler() -> str | None:
    try:
        importlib.import_module("llvmlite.binding")
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be loaded ({error})"
    return None


def _sparse_route(leaf: Leaf, call: Call) -> Route | None:
    lazy = call.sparse[leaf.index].lazy
    by_rows = (
        call.outline.inplace
        and leaf.backend.indexes_rows
        and isinstance(leaf.graph, Graph)
        and sparsity.is_elementwise(leaf.graph)
    )
    if by_rows and (lazy or _rests(leaf, call)):
        return Route(Rows, "rows", "only the rows that the gradient lists are touched")
    return eager("a lazy step, masked to the rows that the gradient lists") if lazy else None


def _rests(leaf: Leaf, call: Call) -> bool:
    """Ask about the rule alone, without the rounding of 16-bit arrays, which changes no row."""
    param, _, *slots = leaf.take(call)
    shapes = [param.shape, param.shape, *(x.shape for x in slots[: len(leaf.slot_names)])]
    specs = tuple((leaf.backend.working_dtype(param), tuple(shape)) for shape in shapes)
    graph = traced(call.outline.forms[leaf.rule], leaf.slot_names, specs)
    return isinstance(graph, Graph) and sparsity.rests_without_gradient(graph)
