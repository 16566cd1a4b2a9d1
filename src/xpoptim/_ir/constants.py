"""One kernel for all shapes, though a rule computes with its parameter's lengths.

It does that in Python, so a trace has only the results, as constants, and cannot tell them from any
others. So all constants that could be such results are *lifted*: each becomes an input, of which
every tensor has its own value. What is left is the same graph for every shape.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from xpoptim._ir.graph import REDUCTIONS, Graph, Node


class Lifted(NamedTuple):
    """A graph, and the values of its `own` nodes for one parameter."""

    graph: Graph
    constants: tuple[float, ...] = ()


@lru_cache(maxsize=256)
def lift_unless_elementwise(graph: Graph) -> Lifted:
    """An elementwise rule has no use for lengths, so its kernel keeps its constants."""
    if graph.broadcasts or not graph.ops.isdisjoint(REDUCTIONS):
        return lift_constants(graph)
    return Lifted(graph)


def lift_constants(graph: Graph) -> Lifted:
    """Give each use of a constant its own input, since two may be equal only for some shapes."""
    nodes: list[Node] = []
    constants: list[float] = []
    moved: dict[int, int] = {}

    def place_operand(index: int, user: str = "") -> int:
        """Return where a node now is. A constant is added here, just before what uses it."""
        node = graph.nodes[index]
        if _may_be_of_shape(node) and user != "pow":  # a compiler has short cuts for known powers
            nodes.append(node._replace(op="own", value=len(constants)))
            constants.append(node.value)
            return len(nodes) - 1
        if index not in moved:
            moved[index] = len(nodes)
            nodes.append(node)
        return moved[index]

    for index, node in enumerate(graph.nodes):
        if node.op != "constant":
            args = tuple([place_operand(arg, node.op) for arg in node.args])
            moved[index] = len(nodes)
            nodes.append(Node(node.op, args, node.dtype, node.axes, node.value))
    outputs = tuple([(array, place_operand(index)) for array, index in graph.outputs])
    inputs = {name: moved[index] for name, index in graph.inputs.items()}
    return Lifted(Graph(tuple(nodes), inputs, outputs), tuple(constants))


def draw_outline(graph: Graph) -> Graph:
    """Return the same nodes without what may differ between shapes.

    A call has only its name for a value. A constant that would be lifted has an int, which says
    where it is and is neither 0 nor 1.
    """
    powers = {arg for node in graph.nodes if node.op == "pow" for arg in node.args}
    nodes = list(graph.nodes)
    for index, node in enumerate(nodes):
        if node.op == "call":
            nodes[index] = Node(*node[:4], node.value.name)
        elif _may_be_of_shape(node) and index not in powers:
            nodes[index] = Node(*node[:4], index + 2)
    return Graph(tuple(nodes), graph.inputs, graph.outputs)


def fill_constants(lifted: Iterable[float], graph: Graph) -> tuple[float, ...]:
    """Return the constants of `graph` for those that were lifted from its outline."""
    return tuple([graph.nodes[x - 2].value if type(x) is int else x for x in lifted])


def _may_be_of_shape(node: Node) -> bool:
    return node.op == "constant" and math.isfinite(node.value) and abs(node.value) not in (0, 1)
