"""When each node can be computed, and the passes over memory that this leaves.

A reduction must finish before anything uses it, so each level of reductions takes one pass. Those
passes only read. The last pass writes every output, computing again what earlier ones computed:
that costs less than storing it, needs no temporaries, and leaves nothing half written. A reduction
that only 0-d outputs need, as a statistic is, *trails*: that last pass takes it too.

What varies along only some axes, as a row's mean does, is computed in small passes of its own, and
kept for the larger ones. Each shape of output is then written by its own pass.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from xpoptim._ir.graph import REDUCTIONS, Graph
from xpoptim._ir.shapes import ALL_AXES, NO_AXES


class Stage(IntEnum):
    """The most that a node depends on, which tells a target where and how often to compute it."""

    SCALAR = 0  # hyperparameters and constants: once a step, on the CPU
    COUNT = 1  # the count too: once for each different count
    TENSOR = 2  # a reduction, a 0-d slot or the size: once a parameter, where its arrays are
    ELEMENT = 3


def stages(graph: Graph) -> list[Stage]:
    """Return the stage of each node."""
    found: list[Stage] = []
    for node in graph.nodes:
        if node.axes:
            found.append(Stage.ELEMENT)
        elif node.op in ("array", "size", *REDUCTIONS):
            found.append(Stage.TENSOR)
        else:
            own = Stage.COUNT if node.op == "count" else Stage.SCALAR
            found.append(max((found[arg] for arg in node.args), default=own))
    return found


class Pass(NamedTuple):
    """A loop over some axes, as positions of nodes in the graph.

    Attributes:
        uniform: Uniform nodes to have ready before the pass, in order. Inputs and the results of
            earlier passes are among them.
        varying: Nodes to compute for each element, in order. They have the axes of the pass. A
            reduction among them is one that an earlier pass accumulated.
        repeated: Nodes with fewer axes that it reads: input arrays, and what earlier passes kept.
        reductions: What the pass accumulates.
        kept: What it stores for later passes.
        outputs: What it writes, as positions in the graph's outputs.
    """

    axes: int
    uniform: tuple[int, ...]
    varying: tuple[int, ...]
    repeated: tuple[int, ...]
    reductions: tuple[int, ...]
    kept: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def writes(self) -> bool:
        return bool(self.outputs) or not (self.reductions or self.kept)


def gather(graph: Graph, axes: int, results: Sequence[int], outputs: Sequence[int] = ()) -> Pass:
    """Return the pass over `axes` that accumulates or keeps `results`, or writes `outputs`."""
    nodes = graph.nodes
    kept = [i for i in results if nodes[i].axes == axes]
    reductions = [i for i in results if nodes[i].axes != axes]
    needed = graph.needed_for(
        [*kept, *(nodes[i].args[0] for i in reductions), *(graph.outputs[k][1] for k in outputs)],
        lambda i: nodes[i].op in REDUCTIONS or nodes[i].axes not in (NO_AXES, axes),
    )
    return Pass(
        axes,
        tuple(i for i in needed if nodes[i].axes == NO_AXES),
        tuple(i for i in needed if nodes[i].axes == axes),
        tuple(i for i in needed if nodes[i].axes not in (NO_AXES, axes)),
        tuple(reductions),
        tuple(kept),
        tuple(outputs),
    )


def find_trailing(graph: Graph) -> list[int]:
    """List the reductions over all elements that can wait for the pass that writes them all."""
    nodes = graph.nodes
    varying = [index for _, index in graph.outputs if nodes[index].axes]
    if not any(nodes[index].axes == ALL_AXES for index in varying):
        return []
    terms = [node.args[0] for node in nodes if node.op in REDUCTIONS]
    early = set(graph.needed_for([*varying, *terms], lambda _: False))
    return [
        index
        for index, node in enumerate(nodes)
        if node.op in REDUCTIONS and index not in early
        if (node.axes, nodes[node.args[0]].axes) == (NO_AXES, ALL_AXES)
    ]


@lru_cache(maxsize=256)
def split(graph: Graph, may_trail: bool = True) -> tuple[Pass, ...]:
    """Return passes that evaluate `graph`, with the fewest over all axes. The last ones write."""
    nodes, trailing = graph.nodes, find_trailing(graph) if may_trail else []
    # A time is a number of full passes, and then a number of small ones.
    ready: list[tuple[int, float]] = []
    due: dict[tuple[int, float, int], set[int]] = defaultdict(set)

    def after(index: int, axes: int, full: int, small: float) -> tuple[int, float]:
        due[full, math.inf if axes == ALL_AXES else small, axes].add(index)
        return (full + 1, 0) if axes == ALL_AXES else (full, small + 1)

    for index, node in enumerate(nodes):
        times: list[tuple[int, float]] = [(0, 0)]
        for arg in node.args:
            axes = nodes[arg].axes
            if node.op in REDUCTIONS and index not in trailing:
                times.append(after(index, axes, *ready[arg]))
            elif node.op in REDUCTIONS:
                continue
            elif axes not in (NO_AXES, node.axes) and nodes[arg].op != "array":
                times.append(after(arg, axes, *ready[arg]))
            else:
                times.append(ready[arg])
        ready.append(max(times))
    passes = [gather(graph, key[-1], sorted(due[key])) for key in sorted(due)]

    # An array is overwritten only after the larger passes, which may read it. 0-d ones go last.
    written = [nodes[index].axes for _, index in graph.outputs]
    order = [ALL_AXES, *sorted({axes for axes in written if axes > 0}, reverse=True)]
    scalars = [k for k, own in enumerate(written) if not own]
    for axes in order:
        columns = [k for k, own in enumerate(written) if own == axes]
        if axes == order[-1] and not trailing:
            columns = sorted(columns + scalars)
        passes.append(gather(graph, axes, trailing if axes == ALL_AXES else (), columns))
    return (*passes, gather(graph, ALL_AXES, (), scalars)) if trailing else tuple(passes)
