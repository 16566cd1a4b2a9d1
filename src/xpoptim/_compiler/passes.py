"""Splitting a graph into passes over memory.

A reduction must finish before anything uses it, so each level of reductions takes one pass. Those
passes only read. The last pass writes every output, computing again what earlier ones computed:
that costs less than storing it, needs no temporaries, and leaves nothing half written.
"""

from typing import NamedTuple

from xpoptim._compiler.graph import REDUCTIONS, Graph


class Pass(NamedTuple):
    """Positions of nodes in the graph.

    Attributes:
        uniform: Uniform nodes to have ready before the pass, in order. Inputs and the results of
            earlier passes are among them.
        full: Nodes to compute for each element, in order.
        reductions: What the pass accumulates. It is empty for the last pass, which writes.
    """

    uniform: tuple[int, ...]
    full: tuple[int, ...]
    reductions: tuple[int, ...]


def split(graph: Graph) -> tuple[Pass, ...]:
    """Return the fewest passes that evaluate `graph`."""
    nodes = graph.nodes
    levels: list[int] = []
    for node in nodes:
        levels.append(max((levels[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS))

    def gather(roots: list[int], reductions: list[int]) -> Pass:
        needed = graph.needed_for(roots, lambda node: node.op in REDUCTIONS)
        return Pass(
            tuple(i for i in needed if not nodes[i].full),
            tuple(i for i in needed if nodes[i].full),
            tuple(reductions),
        )

    passes = []
    for level in range(1, max(levels) + 1):
        reductions = [i for i, n in enumerate(nodes) if n.op in REDUCTIONS and levels[i] == level]
        passes.append(gather([nodes[i].args[0] for i in reductions], reductions))
    return (*passes, gather([node for _, node in graph.outputs], []))
