"""Simpler graphs that compute the same."""

from collections import Counter
from functools import lru_cache

from xpoptim._ir.graph import Call, Graph, Node
from xpoptim._ir.shapes import OTHER


def without_arrays(graph: Graph) -> list[bool]:
    """Tell for each node whether it is a scalar that needs no array, and so none of its device."""
    found: list[bool] = []
    for node in graph.nodes:
        is_scalar = not node.axes and node.op not in ("array", "call")
        found.append(is_scalar and all(map(found.__getitem__, node.args)))
    return found


@lru_cache(maxsize=256)
def decide_branches(graph: Graph, outcomes: tuple[tuple[int, bool], ...]) -> Graph:
    """Keep one branch of each `cond` whose predicate is given. The others become `where`."""
    known, same, nodes = dict(outcomes), {}, list(graph.nodes)
    for index, node in enumerate(graph.nodes):
        if node.op == "cond" and node.args[0] in known:
            same[index] = node.args[1 if known[node.args[0]] else 2]
        elif node.op == "cond":
            nodes[index] = node._replace(op="where")
    return Graph(tuple(nodes), graph.inputs, graph.outputs).prune_nodes(same)


@lru_cache(maxsize=256)
def in_place(graph: Graph) -> Graph:
    """Leave out the outputs that only put back what was there."""
    outputs = tuple((array, node) for array, node in graph.outputs if node != graph.arrays[array])
    return Graph(graph.nodes, graph.inputs, outputs)


def with_products_added(graph: Graph) -> Graph:
    """Make each βX + α(AB) one call, "add_product", as BLAS does it with no pass of its own."""
    uses = Counter([arg for node in graph.nodes for arg in node.args])
    uses.update(node for _, node in graph.outputs)
    nodes, is_scalar = list(graph.nodes), without_arrays(graph)

    def function(index: int) -> str:
        node = nodes[index]
        return str(node.value.name if node.op == "call" else node.op)

    def split_factors(index: int) -> tuple[int, tuple[int, ...]]:
        args = sorted(nodes[index].args, key=is_scalar.__getitem__)
        if function(index) == "multiply" and uses[index] == 1 and is_scalar[args[1]]:
            return args[0], (args[1],)
        return index, ()

    for index, node in enumerate(graph.nodes):
        if function(index) != "add" or (node.axes == OTHER and len(set(node.value.shapes)) > 1):
            continue
        terms = list(map(split_factors, node.args))
        for (x, beta), (product, alpha) in (terms, terms[::-1]):
            kinds = {(nodes[i].axes, nodes[i].dtype) for i in (index, x, product)}
            if function(product) == "matmul" and uses[product] == len(kinds) == 1:
                _, options, shapes, shape = nodes[product].value
                names = ("beta",) * len(beta) + ("alpha",) * len(alpha)
                value = Call("add_product", (*options, ("factors", names)), (shape, *shapes), shape)
                args = (x, *nodes[product].args, *beta, *alpha)
                nodes[index] = Node("call", args, node.dtype, node.axes, value)
                break
    return Graph(tuple(nodes), graph.inputs, graph.outputs).prune_nodes()
