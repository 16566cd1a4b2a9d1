"""The work that a vector skips while all its lanes have 0 for a `rarely`."""

from collections.abc import Iterable

from xpoptim._ir.graph import Graph
from xpoptim._ir.passes import Pass


def find_rare_nodes(graph: Graph, one: Pass) -> dict[int, list[int]]:
    """For each product `rarely(x) * y` of a pass, list in order the nodes that only `y` needs."""
    nodes, varying = graph.nodes, set(one.varying)
    products = {
        index
        for index in one.varying
        if nodes[index].op == "int.multiply" and nodes[nodes[index].args[0]].op == "int.rarely"
    }

    def gather(results: Iterable[int]) -> set[int]:
        needed = set(results)
        for index in reversed(one.varying) if products else ():
            if index in needed:
                needed.update(nodes[index].args[: 1 if index in products else None])
        return needed & varying

    written = [graph.outputs[column][1] for column in one.outputs]
    terms = [nodes[index].args[0] for index in one.reductions]
    usual = gather([*written, *one.kept, *terms])
    return {index: sorted(gather(nodes[index].args[1:]) - usual) for index in products}
