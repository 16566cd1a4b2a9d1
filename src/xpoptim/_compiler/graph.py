"""The traced form of one parameter's update."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from xpoptim._operators import SPELLED_AS_OPERATOR

ARITHMETIC = frozenset(
    {"add", "subtract", "multiply", "divide", "remainder", "pow", "negative", "abs", "sign"}
    | {"copysign", "maximum", "minimum", "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10"}
    | {"sin", "cos", "tanh", "floor", "ceil", "trunc", "round"}
)
COMPARISONS = frozenset(["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"])
LOGICAL = frozenset(["logical_and", "logical_or", "logical_xor", "logical_not"])
ELEMENTWISE = ARITHMETIC | COMPARISONS | LOGICAL | {"where"}
"""Operations that mean what the standard's function of the same name means."""

REDUCTIONS = frozenset({"sum", "max", "min"})


class Node(NamedTuple):
    """One value. Besides the operations above there are these:

    - `scalar`: the run-time number at position `value`. The rule's scalars come first, then `t`,
      then the parameter's number of elements.
    - `array`: the array at position `value`: the parameter, gradient, slots and residual.
    - `constant`: the number `value`.
    - `astype`: its argument in this node's dtype, repeated for every element if `full`.

    Attributes:
        args: Positions of earlier nodes.
        full: True for one value per element. Otherwise the node is *uniform*: one value for the
            whole parameter, which a lowering should compute in float64 whatever its dtype.
    """

    op: str
    args: tuple[int, ...]
    dtype: str
    full: bool
    value: Any = None


class Graph(NamedTuple):
    """Nodes in an order in which they can be evaluated.

    Attributes:
        outputs: For each array that is written, its position and the node that it becomes.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[tuple[int, int], ...]

    def needed_for(self, roots: Iterable[int], stop: Callable[[Node], bool]) -> list[int]:
        """List `roots` and their ancestors in order, not looking behind nodes that meet `stop`."""
        needed = set(roots)
        for index in reversed(range(len(self.nodes))):
            if index in needed and not stop(self.nodes[index]):
                needed.update(self.nodes[index].args)
        return sorted(needed)

    def pruned(self) -> "Graph":
        """Drop what no output depends on. Inputs stay, so that their positions are fixed."""
        inputs = [i for i, node in enumerate(self.nodes) if node.op in ("scalar", "array")]
        kept = self.needed_for([*inputs, *(node for _, node in self.outputs)], lambda _: False)
        moved = {old: new for new, old in enumerate(kept)}
        nodes = (self.nodes[index] for index in kept)
        return Graph(
            tuple(node._replace(args=tuple(moved[a] for a in node.args)) for node in nodes),
            tuple((array, moved[node]) for array, node in self.outputs),
        )

    def evaluate(self, xp: Any, scalars: Sequence[Any], arrays: Sequence[Any] = ()) -> list[Any]:
        """Return the value of every node, computed with one of the engine's namespaces."""
        values: list[Any] = []
        for node in self.nodes:
            args = [values[arg] for arg in node.args]
            if node.op in ("scalar", "array"):
                values.append((scalars if node.op == "scalar" else arrays)[node.value])
            elif node.op == "constant":
                values.append(xp.number(node.value))
            elif node.op == "astype":
                cast = xp.astype(args[0], xp.dtype(node.dtype))
                cast = xp.pin(cast) if node.dtype in ("float16", "bfloat16") else cast
                spread = node.full and not self.nodes[node.args[0]].full
                values.append(xp.broadcast_to(cast, arrays[0].shape) if spread else cast)
            elif node.op in SPELLED_AS_OPERATOR:
                values.append(SPELLED_AS_OPERATOR[node.op](*args))
            else:
                values.append(getattr(xp, node.op)(*args))
        return values
