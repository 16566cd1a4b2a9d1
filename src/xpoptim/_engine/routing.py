"""Choosing how each parameter is updated."""

import importlib
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from xpoptim._backends import Target
from xpoptim._compiler import sparsity
from xpoptim._compiler.graph import Graph
from xpoptim._compiler.passes import split
from xpoptim._engine.advance import traced
from xpoptim._engine.call import Call, Leaf, Runner
from xpoptim._engine.runners.dense import misfit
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
            "foreach" sends torch's CPU tensors the way of those on other devices.
    """
    arrays = leaf.take(call)
    if leaf.backend.any_sharded(arrays):
        return _sharded_route(leaf, call, *_target(leaf, call, counts_on_host, mode))
    target, reason = _target(leaf, call, counts_on_host, mode)
    if leaf.index in call.sparse:
        return _sparse_route(leaf, call, target)
    if target == "eager":
        return eager(reason)
    if target == "jit":
        from xpoptim._engine.runners.jit import Jitted

        return Route(Jitted, "jit", "compiled by jax.jit", leaf.backend.place(arrays))
    batch = (leaf.backend, leaf.backend.place(arrays), leaf.rule, leaf.graph)
    if target == "foreach":
        from xpoptim._engine.runners.foreach import Foreach

        return Route(Foreach, "foreach", _how(leaf, target), batch)
    if (problem := misfit(leaf, call)) is not None:
        return eager(problem)
    if target == "cuda":
        from xpoptim._engine.runners.cuda import probed

        return Route(probed, "fused", _how(leaf, target), batch)
    if (problem := missing_compiler()) is not None:
        return eager(problem)
    from xpoptim._engine.runners.cpu import Kernel

    return Route(Kernel, "fused", _how(leaf, target), batch)


def _target(leaf: Leaf, call: Call, counts_on_host: bool, mode: str) -> tuple[Target, str]:
    """Name the lowering for a leaf, whatever its layout. With "eager", say why."""
    if mode in ("0", "hollow"):
        return "eager", "XPOPTIM_FUSE is 0" if mode == "0" else "an array has no memory of its own"
    target, reason = leaf.backend.route(leaf.take(call), call.outline.inplace)
    if target in ("jit", "eager"):
        return target, reason
    if not isinstance(leaf.graph, Graph):
        return "eager", leaf.graph
    if not counts_on_host or any(type(x) is not float for x in call.scalars[leaf.rule]):
        return "eager", "a hyperparameter or the count is traced or on a device"
    return "foreach" if mode == "foreach" and leaf.backend.has_foreach else target, ""


def _how(leaf: Leaf, target: Target) -> str:
    assert isinstance(leaf.graph, Graph)
    passes = _passes(leaf.graph)
    if target == "foreach":
        return f"torch._foreach_* calls on batches of tensors, in {passes}"
    if target == "cuda":
        return f"one CUDA launch per tensor and pass, {passes} over memory"
    return f"one compiled CPU kernel, {passes} over memory"


@lru_cache(maxsize=256)
def _passes(graph: Graph) -> str:
    count = len(split(graph))
    return f"{count} pass{'es' * (count > 1)}"


def _sharded_route(leaf: Leaf, call: Call, target: Target, reason: str) -> Route:
    from xpoptim._backends import dtensor
    from xpoptim._engine.runners import sharded

    sharded.check(leaf, call)
    misplaced = sharded.misplaced(leaf, call)
    if moved := [position for position in misplaced if position != leaf.arrays[1]]:
        target, reason = "eager", f"{leaf.label(moved[0])} is not sharded as its parameter is"
    elementwise = isinstance(leaf.graph, Graph) and sparsity.is_elementwise(leaf.graph)
    if target == "eager":
        if elementwise and not misplaced:
            return eager(reason)
        return Route(sharded.Gathered, "gathered", f"eager on the whole tensor, since {reason}")
    param = call.arrays[leaf.index]
    compiled = target == "cpu" and not misplaced and missing_compiler() is None
    reason = _how(leaf, "cpu" if compiled else "foreach") + ", on the local shard"
    reason += "" if elementwise else ", with reductions all-reduced"
    batch = (dtensor.split_of(param), param.device, leaf.rule, leaf.graph)
    if compiled:
        return Route(sharded.ShardedOnCpu, "fused", reason, batch)
    return Route(sharded.Sharded, "foreach", reason, batch)


@cache
def missing_compiler() -> str | None:
    try:
        importlib.import_module("llvmlite.binding")
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be loaded ({error})"
    return None


def _sparse_route(leaf: Leaf, call: Call, target: Target) -> Route | None:
    lazy = call.sparse[leaf.index].lazy
    by_rows = (
        call.outline.inplace
        and leaf.backend.indexes_rows
        and isinstance(leaf.graph, Graph)
        and sparsity.is_elementwise(leaf.graph)
    )
    if by_rows and (lazy or _rests(leaf, call)):
        reason = "only the rows that the gradient lists are touched"
        if target != "cpu" or not _row_major(leaf, call) or missing_compiler() is not None:
            return Route(Rows, "rows", reason)
        from xpoptim._engine.runners.rows_cpu import RowsKernel

        return Route(RowsKernel, "rows", f"{reason}, by a compiled CPU kernel", leaf.index)
    return eager("a lazy step, masked to the rows that the gradient lists") if lazy else None


def _row_major(leaf: Leaf, call: Call) -> bool:
    """Tell whether each row of each written array is one block, as it is in the gradient's copy."""
    shape = tuple(call.arrays[leaf.index].shape)
    order = tuple(axis for axis in reversed(range(len(shape))) if shape[axis] > 1)
    layouts = (leaf.backend.layout(call.arrays[position]) for position in leaf.written)
    return all(x is not None and x.shape == shape and x.order() == order for x in layouts)


def _rests(leaf: Leaf, call: Call) -> bool:
    """Ask about the rule alone, without the rounding of 16-bit arrays, which changes no row."""
    param, _, *slots = leaf.take(call)
    shapes = [param.shape, param.shape, *(x.shape for x in slots[: len(leaf.slot_names)])]
    specs = tuple((leaf.backend.working_dtype(param), tuple(shape)) for shape in shapes)
    graph = traced(call.outline.forms[leaf.rule], leaf.slot_names, specs)
    return isinstance(graph, Graph) and sparsity.rests_without_gradient(graph)
