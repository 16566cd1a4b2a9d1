"""The traced form of one parameter's update."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from xpoptim._ir.operators import SPELLED_AS_OPERATOR

ARITHMETIC = frozenset(
    {"add", "subtract", "multiply", "divide", "remainder", "pow", "negative", "abs", "sign"}
    | {"copysign", "maximum", "minimum", "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10"}
    | {"sin", "cos", "tanh", "floor", "ceil", "trunc", "round"}
)
COMPARISONS = frozenset(["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"])
LOGICAL = frozenset(["logical_and", "logical_or", "logical_xor", "logical_not"])
ELEMENTWISE = ARITHMETIC | COMPARISONS | LOGICAL | {"where"}
"""Operations that mean what the standard's function of the same name means."""

REDUCTIONS = {"sum": ("add", 0.0), "max": ("maximum", -math.inf), "min": ("minimum", math.inf)}
"""For each, the operation that folds two values, and its identity."""

NO_AXES, ALL_AXES = 0, -1
"""Sets of axes are bit masks. `ALL_AXES` suits any number of them, so a graph holds no shape."""


class Node(NamedTuple):
    """One value. Besides the operations above there are these:

    - `scalar`: the rule's hyperparameter at position `value`. These are the first nodes.
    - `count` and `size`: the parameter's count of updates, and its number of elements.
    - `array`: the input array at position `value`.
    - `constant`: the number `value`.
    - `astype`: its argument in this node's dtype, repeated along this node's axes.
    - `sum`, if its `value` is 2: the sum of its argument's squares, squared in float64.

    Attributes:
        args: Positions of earlier nodes.
        axes: The axes of the parameter along which it varies. A node with none is *uniform*, and a
            lowering should compute it in float64 whatever its dtype.
    """

    op: str
    args: tuple[int, ...]
    dtype: str
    axes: int
    value: Any = None


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can be evaluated.

    Attributes:
        inputs: The nodes of "t", "size", "param", "grad", each "slots.<name>" and any "residual".
        outputs: For each array that is written, its position and the node that it becomes.
    """

    nodes: tuple[Node, ...]
    inputs: dict[str, int]
    outputs: tuple[tuple[int, int], ...] = ()

    @cached_property
    def _text(self) -> str:
        return repr((self.nodes, self.outputs))  # as numbers, 0.0 and -0.0 would be equal

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    @cached_property
    def arrays(self) -> list[int]:
        """The node of each input array, by position."""
        return [index for index, node in enumerate(self.nodes) if node.op == "array"]

    def needed_for(self, roots: Iterable[int], stop: Callable[[int], bool]) -> list[int]:
        """List `roots` and their ancestors in order, not looking behind nodes that meet `stop`."""
        needed = set(roots)
        for index in reversed(range(len(self.nodes))):
            if index in needed and not stop(index):
                needed.update(self.nodes[index].args)
        return sorted(needed)

    def pruned(self) -> "Graph":
        """Drop what no output depends on. Inputs stay, so that their positions are fixed."""
        roots = [*range(self.inputs["t"]), *self.inputs.values(), *(n for _, n in self.outputs)]
        kept = self.needed_for(roots, lambda _: False)
        moved = {old: new for new, old in enumerate(kept)}
        nodes = (self.nodes[index] for index in kept)
        return Graph(
            tuple(node._replace(args=tuple(moved[a] for a in node.args)) for node in nodes),
            {name: moved[node] for name, node in self.inputs.items()},
            tuple((array, moved[node]) for array, node in self.outputs),
        )

    def operand_dtype(self, node: Node, arg: int) -> str:
        """Name the dtype in which `node`, which varies, takes its uniform argument."""
        if self.nodes[arg].dtype == "bool":
            return "bool"
        dtypes = [node.dtype, *(self.nodes[a].dtype for a in node.args if self.nodes[a].axes)]
        return "float64" if "float64" in dtypes else "float32"

    def given(
        self, scalars: Iterable[Any], arrays: Iterable[Any] = (), **named: Any
    ) -> dict[int, Any]:
        """Return inputs by their nodes, for `evaluate`."""
        values = dict(enumerate(scalars)) | dict(zip(self.arrays, arrays, strict=False))
        return values | {self.inputs[name]: value for name, value in named.items()}

    def evaluate(self, xp: Any, values: dict[int, Any], wanted: Sequence[int]) -> list[Any]:
        """Return the `wanted` nodes, computed with an eager namespace. `values` gains them too."""
        for index in self.needed_for(wanted, values.__contains__):
            if index in values:
                continue
            node = self.nodes[index]
            args = [values[arg] for arg in node.args]
            if node.op == "constant":
                values[index] = xp.number(node.value)
            elif node.op == "sum" and node.value:
                values[index] = xp.sum(args[0] * args[0])
            elif node.op != "astype":
                values[index] = (SPELLED_AS_OPERATOR.get(node.op) or getattr(xp, node.op))(*args)
            elif not node.axes:
                values[index] = xp.astype(args[0], xp.working)
            else:
                cast = xp.astype(args[0], xp.dtype(node.dtype))
                cast = xp.pin(cast) if node.dtype in ("float16", "bfloat16") else cast
                spread = not self.nodes[node.args[0]].axes
                shape = values[self.inputs["param"]].shape
                values[index] = xp.broadcast_to(cast, shape) if spread else cast
        return [values[index] for index in wanted]
