"""Where a lowering for a device finds the uniform values of a graph.

The counts and the hyperparameters are on the host, and so is all that follows from them alone.
What follows from an array stays on the device, since reading it back would stall the queue.
"""

from xpoptim._compiler.graph import REDUCTIONS, Graph, Node


def on_device(graph: Graph) -> frozenset[int]:
    """Return the uniform nodes that follow a reduction, a 0-d slot or the parameter's size."""
    size = max(index for index, node in enumerate(graph.nodes) if node.op == "scalar")
    found = {size}
    for index, node in enumerate(graph.nodes):
        is_source = node.op == "array" or node.op in REDUCTIONS
        if not node.full and (is_source or found.intersection(node.args)):
            found.add(index)
    return frozenset(found)


def operand_dtype(graph: Graph, node: Node, arg: int) -> str:
    """Name the dtype in which the full `node` takes its uniform argument."""
    if graph.nodes[arg].dtype == "bool":
        return "bool"
    dtypes = [node.dtype, *(graph.nodes[a].dtype for a in node.args if graph.nodes[a].full)]
    return "float64" if "float64" in dtypes else "float32"
