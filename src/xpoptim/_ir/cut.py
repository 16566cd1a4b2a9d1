"""Cutting a graph with library calls into those, and kernels before, among and after them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from xpoptim._ir.constants import draw_outline, fill_constants, lift_constants
from xpoptim._ir.graph import ELEMENTWISE, Graph, Node
from xpoptim._ir.integers import DTYPES
from xpoptim._ir.rewrite import with_products_added, without_arrays
from xpoptim._ir.shapes import ALL_AXES, OTHER
from xpoptim._util.dtypes import FLOATS

Reach = Literal["nothing", "whole", "axes"]
"""What kernels can do: nothing; values of the parameter's shape and scalars; or any set of axes."""

_VIEWS = {"reshape", "permute_dims", "slice", "broadcast_to", "flip", "linalg.diagonal"}


class Piece(NamedTuple):
    """A plain graph for any shape, and the node of the whole graph that each array holds."""

    graph: Graph
    constants: tuple[float, ...]
    holds: tuple[int, ...]

    @property
    def writes(self) -> list[int]:
        return [self.holds[position] for position, _ in self.graph.outputs]


class Cut(NamedTuple):
    """Nodes are those of `graph`.

    Attributes:
        head: Stores those of `given` that are not inputs.
        given: What the library reads, other than scalars.
        middle: What it computes, in order, with a kernel for each run of elementwise nodes.
        results: Those of `given` and `middle` that are needed afterwards.
        views: Those that may share memory with an input.
        tail: Writes the outputs, but for `copied`. It computes again what it needs of the head.
        copied: The outputs that are results as they are.
    """

    graph: Graph
    head: Piece | None
    given: list[int]
    middle: list[int | Piece]
    results: list[int]
    views: set[int]
    tail: Piece | None
    copied: list[tuple[int, int]]

    @property
    def kernels(self) -> list[Piece]:
        return [x for x in (self.head, *self.middle, self.tail) if isinstance(x, Piece)]


@lru_cache(maxsize=256)
def cut(graph: Graph, reach: Reach) -> Cut:
    graph = with_products_added(graph)
    parts = _cut_outline(draw_outline(graph), reach)

    def fill(part: Any) -> Any:
        if not isinstance(part, Piece):
            return part
        return Piece(part.graph, fill_constants(part.constants, graph), part.holds)

    middle = list(map(fill, parts.middle))
    return parts._replace(graph=graph, head=fill(parts.head), middle=middle, tail=fill(parts.tail))


@lru_cache(maxsize=256)
def _cut_outline(graph: Graph, reach: Reach) -> Cut:
    """Do the work, which is the same for most shapes."""
    nodes, is_scalar = graph.nodes, without_arrays(graph)

    def fits(index: int) -> bool:
        """Tell whether a kernel can read or write this value."""
        axes = nodes[index].axes
        is_reached = reach == "axes" or (reach == "whole" and axes <= 0)
        return is_reached and axes != OTHER and nodes[index].dtype in (*FLOATS, *DTYPES)

    copied = [pair for pair in graph.outputs if not fits(graph.arrays[pair[0]])]
    foreign = {node for _, node in copied} | {
        index
        for index, node in enumerate(nodes)
        if node.op == "call" or (not fits(index) and node.dtype != "bool")
    }
    while True:  # what cannot be stored takes its neighbours to the library
        inner = {index for index in _between(graph, foreign) if not is_scalar[index]}
        edges = [(arg, index) for index, node in enumerate(nodes) for arg in node.args]
        crossing = [e for e in edges if (e[0] in inner) != (e[1] in inner) and not is_scalar[e[0]]]
        if not (stuck := {index for edge in crossing if not fits(edge[0]) for index in edge}):
            break
        foreign |= stuck

    middle = sorted(index for index in inner if nodes[index].op != "array")
    steps: list[int | Piece] = _with_kernels(graph, middle, fits) if reach == "axes" else [*middle]
    read = {arg for index in steps if isinstance(index, int) for arg in nodes[index].args} | inner
    given = sorted(index for index in read.difference(middle) if not is_scalar[index])
    stored = [index for index in given if nodes[index].op != "array"]
    head = _piece(graph, (), [(index, None) for index in stored])
    written = [
        (new, graph.arrays[array]) for array, new in graph.outputs if (array, new) not in copied
    ]
    tail = _piece(graph, set(middle), written)
    results = {node for _, node in copied} | set(middle).intersection(tail.holds if tail else ())
    views = set(graph.arrays)
    for index in middle:
        node = nodes[index]
        is_view = node.value in _VIEWS if node.op == "call" else node.op == "astype"
        if is_view and node.args[0] in views:
            views.add(index)
    return Cut(graph, head, given, steps, sorted(results), views, tail, copied)


def _with_kernels(
    graph: Graph, middle: list[int], fits: Callable[[int], bool]
) -> list[int | Piece]:
    """Make a kernel of each run of elementwise nodes that no call interrupts."""
    nodes, levels, groups = graph.nodes, dict[int, int](), defaultdict(list)
    for index in middle:  # odd levels are elementwise
        node = nodes[index]
        is_odd = node.axes == ALL_AXES and (node.op in ELEMENTWISE or node.op == "astype")
        level = max((levels.get(arg, 0) for arg in node.args), default=0)
        levels[index] = level = level + (level + is_odd) % 2
        groups[level].append(index)
    steps: list[int | Piece] = []
    for level, group in sorted(groups.items()):
        own, users = set(group), enumerate(nodes)
        wanted = {arg for i, node in users if i not in own for arg in node.args}
        written = sorted(own & wanted.union(node for _, node in graph.outputs))
        piece = None
        if level % 2 and len(group) > 1:
            piece = _piece(graph, levels.keys() - own, [(index, None) for index in written])
        steps += [piece] if piece and all(map(fits, piece.holds)) else group
    return steps


def _between(graph: Graph, some: set[int]) -> set[int]:
    """Return some nodes, and all that lie on a path from one of them to another."""
    after = set(some)
    for index, node in enumerate(graph.nodes):
        if not after.isdisjoint(node.args):
            after.add(index)
    return after.intersection(graph.needed_for(some, lambda _: False))


def _piece(
    graph: Graph, stored: Collection[int], writes: Sequence[tuple[int, int | None]]
) -> Piece | None:
    """Return the graph that reads `stored` nodes from memory, and writes some.

    Args:
        writes: Each node to write, and the input that it replaces, or None for a new array.
    """
    if not writes:
        return None
    named = {name: graph.inputs[name] for name in ("t", "size", "param")}
    roots = [*range(named["t"]), *named.values(), *(i for x in writes for i in x if i is not None)]
    nodes: list[Node] = []
    holds: list[int] = []

    def array(index: int) -> Node:
        node = graph.nodes[index]
        holds.append(index)
        dtype = node.dtype if node.axes or node.op == "array" else "float64"
        return Node("array", (), dtype, node.axes, len(holds) - 1)

    moved: dict[int, int] = {}
    for index in graph.needed_for(roots, stored.__contains__):
        moved[index], node = len(nodes), graph.nodes[index]
        if index in stored or node.op == "array":
            nodes.append(array(index))
        else:
            nodes.append(node.with_args(moved))
    outputs = []
    for new, old in writes:
        nodes += [array(new)] if old is None else []
        outputs.append((nodes[-1 if old is None else moved[old]].value, moved[new]))
    inputs = {name: moved[index] for name, index in named.items()}
    return Piece(*lift_constants(Graph(tuple(nodes), inputs, tuple(outputs))), tuple(holds))
