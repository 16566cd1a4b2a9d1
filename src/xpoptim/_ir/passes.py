"""When each node can be computed, and the passes over memory that this leaves.

A reduction must finish before anything uses it, so each level of reductions takes one pass. Those
passes only read. The last pass writes every output, computing again what earlier ones computed:
that costs less than storing it, needs no temporaries, and leaves nothing half written.
"""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from xpoptim._ir.graph import REDUCTIONS, Graph


class Stage(IntEnum):
    """The most that a node depends on, which tells a target where and how often to compute it."""

    SCALAR = 0  # hyperparameters and constants: once a step, on the host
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
    """Positions of nodes in the graph.

    Attributes:
        uniform: Uniform nodes to have ready before the pass, in order. Inputs and the results of
            earlier passes are among them.
        varying: Nodes to compute for each element, in order.
        reductions: What the pass accumulates. It is empty for the last pass, which writes.
    """

    uniform: tuple[int, ...]
    varying: tuple[int, ...]
    reductions: tuple[int, ...]


@lru_cache(maxsize=256)
def split(graph: Graph) -> tuple[Pass, ...]:
    """Return the fewest passes that evaluate `graph`."""
    nodes = graph.nodes
    levels: list[int] = []
    for node in nodes:
        levels.append(max((levels[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS))

    def gather(roots: list[int], reductions: list[int]) -> Pass:
        needed = graph.needed_for(roots, lambda i: nodes[i].op in REDUCTIONS)
        return Pass(
            tuple(i for i in needed if not nodes[i].axes),
            tuple(i for i in needed if nodes[i].axes),
            tuple(reductions),
        )

    passes = []
    for level in range(1, max(levels) + 1):
        reductions = [i for i, n in enumerate(nodes) if n.op in REDUCTIONS and levels[i] == level]
        passes.append(gather([nodes[i].args[0] for i in reductions], reductions))
    return (*passes, gather([node for _, node in graph.outputs], []))
