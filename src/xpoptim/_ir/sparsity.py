"""Finding out from a graph which rows a sparse gradient can change."""

from xpoptim._ir.graph import REDUCTIONS, Graph, Node

_ZERO = -1
_KEEP_ZERO = {"negative", "abs", "sign", "sqrt", "tanh", "expm1", "log1p", "astype"}


def is_elementwise(graph: Graph) -> bool:
    """Tell whether each element's update depends on no other element."""
    return graph.is_plain and not graph.broadcasts and graph.ops.isdisjoint(REDUCTIONS)


def rests_without_gradient(graph: Graph) -> bool:
    """Tell whether an element with a zero gradient is sure to keep its value and its slots.

    Each node is simplified to zero, to an earlier node or to itself, taking values to be finite.
    """
    same: list[int] = []
    for index, node in enumerate(graph.nodes):
        args = [same[arg] for arg in node.args]
        if node.op in ("array", "constant"):
            is_zero = index == graph.inputs["grad"] if node.op == "array" else node.value == 0
            same.append(_ZERO if is_zero else index)
        elif (
            (node.op == "multiply" and _ZERO in args)
            or ((node.op == "divide" or node.op in _KEEP_ZERO) and args[0] == _ZERO)
            or (
                node.op in ("maximum", "minimum") and args[0] == _ZERO and _admits_zero(graph, node)
            )
        ):
            same.append(_ZERO)
        elif node.op == "where" and args[1] == args[2]:
            same.append(args[1])
        elif node.op == "astype" or (node.op in ("add", "subtract") and args[1] == _ZERO):
            same.append(args[0])
        elif node.op == "add" and args[0] == _ZERO:
            same.append(args[1])
        else:
            same.append(index)
    written = ((graph.arrays[array], node) for array, node in graph.outputs)
    return all(same[new] == old for old, new in written if graph.nodes[old].axes)


def _admits_zero(graph: Graph, node: Node) -> bool:
    """Tell whether the second operand of a maximum or minimum is a bound that leaves 0 alone."""
    bound = graph.nodes[node.args[1]]
    if bound.op != "constant":
        return False
    return bool(bound.value <= 0 if node.op == "maximum" else bound.value >= 0)
