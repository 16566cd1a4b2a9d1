"""The traced form of one parameter's update."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from xpoptim._ir.integers import PREFIX, SCALES_DTYPE
from xpoptim._ir.operators import SPELLED_AS_OPERATOR
from xpoptim._ir.shapes import OTHER, list_axes, shape_of
from xpoptim._util.typing import Shape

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


class Call(NamedTuple):
    """A function of the array library, with the shapes of its arguments and of its result.

    Attributes:
        shape: None for a decomposition, whose results are taken by calls named "item".
    """

    name: str
    options: tuple[tuple[str, Any], ...]
    shapes: tuple[Shape, ...]
    shape: Shape | None


class Node(NamedTuple):
    """One value. Besides the operations above there are these:

    - `scalar`: the rule's hyperparameter at position `value`. These are the first nodes.
    - `count` and `size`: the parameter's count of updates, and its number of elements.
    - `array`: the input array at position `value`.
    - `constant`: the number `value`.
    - `own`: the parameter's own constant at position `value`, which is finite and not 0. Only
      kernels get these, from `constants.lift_constants`.
    - `astype`: its argument in this node's dtype, repeated along this node's axes.
    - `sum`, if its `value` is 2: the sum of its argument's squares, squared in float64.
    - `int.<op>`: one of the operations of `integers`, which always has all axes.

    A reduction is over the axes that its argument has and it has not. A graph is *plain*, and fit
    for a kernel, unless it has one of these:

    - `call`: the `Call` in `value`. It alone has shapes in it, and it alone computes with `OTHER`.
    - `cond`: as `where`, with a scalar predicate. What only the other branch needs may be skipped.
    - `model`: its argument summed over the model, under the key `value`, while that is not known.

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

    def with_args(self, moved: Mapping[int, int] | Sequence[int]) -> "Node":
        """Return this node for a graph in which others have moved. `_replace` is much slower."""
        op, old, dtype, axes, value = self
        args = tuple(map(moved.__getitem__, old))
        return self if args == old else tuple.__new__(Node, (op, args, dtype, axes, value))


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
    def _key(self) -> tuple[object, ...]:
        # As numbers, 0.0 and -0.0 would be equal, and two NaNs would not.
        nodes = [(x.dtype, repr(x.value)) if x.op == "constant" else x for x in self.nodes]
        return *nodes, self.outputs

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def arrays(self) -> list[int]:
        """The node of each input array, by position."""
        return [index for index, node in enumerate(self.nodes) if node.op == "array"]

    @cached_property
    def own(self) -> list[int]:
        """The node of each of the parameter's own constants, by position."""
        return [index for index, node in enumerate(self.nodes) if node.op == "own"]

    @cached_property
    def ops(self) -> frozenset[str]:
        return frozenset([node.op for node in self.nodes])

    @cached_property
    def is_plain(self) -> bool:
        return self.ops.isdisjoint(["call", "cond", "model"]) and all(
            node.axes != OTHER for node in self.nodes
        )

    @cached_property
    def multiplies(self) -> bool:
        """Whether it has work that grows faster than its arrays: products or decompositions."""
        names = (node.value.name for node in self.nodes if node.op == "call")
        return any(x in ("matmul", "add_product") or x.startswith("linalg.") for x in names)

    @cached_property
    def broadcasts(self) -> bool:
        """Whether something varies along some of the parameter's axes and not along others."""
        return any(node.axes > 0 for node in self.nodes)

    @cached_property
    def has_integers(self) -> bool:
        return any(op.startswith(PREFIX) for op in self.ops)

    @cached_property
    def has_blocks(self) -> bool:
        return any(node.dtype == SCALES_DTYPE for node in self.nodes)

    @cached_property
    def needs_shapes(self) -> bool:
        """Whether a kernel must know more of a tensor than its number of elements."""
        return self.broadcasts or self.has_blocks

    @cached_property
    def index(self) -> int | None:
        """The node that has each element's index, if there is one."""
        return next((i for i, node in enumerate(self.nodes) if node.op == "int.index"), None)

    @cached_property
    def unknown(self) -> tuple[Any, ...]:
        """The keys of the sums over the model that it needs, and that need no other such sum."""
        waits: list[bool] = []
        for node in self.nodes if "model" in self.ops else ():
            waits.append(node.op == "model" or any(waits[arg] for arg in node.args))
        return tuple(x.value for x in self.nodes if x.op == "model" and not waits[x.args[0]])

    def needed_for(self, roots: Iterable[int], stop: Callable[[int], bool]) -> list[int]:
        """List `roots` and their ancestors in order, not looking behind nodes that meet `stop`."""
        needed = set(roots)
        for index in reversed(range(len(self.nodes))):
            if index in needed and not stop(index):
                needed.update(self.nodes[index].args)
        return sorted(needed)

    def prune_nodes(self, same: Mapping[int, int] | None = None) -> "Graph":
        """Drop what no output depends on. Inputs stay, so that their positions are fixed.

        Args:
            same: Nodes that give way, each to an earlier one.
        """
        nodes, same = self.nodes, same or {}
        needed = {*range(self.inputs["t"]), *self.inputs.values(), *(n for _, n in self.outputs)}
        for index in reversed(range(len(nodes))):
            if index in needed:
                needed.update((same[index],) if index in same else nodes[index].args)
        kept = sorted(needed.difference(same))
        if len(kept) == len(nodes):
            return self
        moved = dict(zip(kept, range(len(kept)), strict=True))
        for index in sorted(needed.intersection(same)):
            moved[index] = moved[same[index]]
        return Graph(
            tuple([nodes[index].with_args(moved) for index in kept]),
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
        param = values.get(self.inputs.get("param", -1))
        for index in self.needed_for(wanted, values.__contains__):
            if index not in values:
                node = self.nodes[index]
                args = [values[arg] for arg in node.args]
                values[index] = self.apply(xp, node, args, getattr(param, "shape", ()))
        return [values[index] for index in wanted]

    def apply(self, xp: Any, node: Node, args: Sequence[Any], shape: Shape) -> Any:
        """Compute one plain node for a parameter of `shape`, or for a stack of them."""
        if node.op == "constant":
            return xp.number(node.value)
        if node.op.startswith(PREFIX):
            return xp.integer(node.op.removeprefix(PREFIX), *args, constant=node.value)
        x, source = args[0], self.nodes[node.args[0]].axes
        if node.op in REDUCTIONS:
            x, reduce = x * x if node.value else x, getattr(xp, node.op)
            if not node.axes and x.ndim <= len(shape):
                return reduce(x)
            axis = list_axes(source & ~node.axes, shape[len(shape) - min(x.ndim, len(shape)) :])
            return reduce(x, axis=axis, keepdims=True) if axis else x
        if node.op != "astype":
            return (SPELLED_AS_OPERATOR.get(node.op) or getattr(xp, node.op))(*args)
        if not node.axes:
            return xp.astype(x, xp.working)
        x = xp.astype(x, xp.dtype(node.dtype))
        x = xp.pin(x) if node.dtype in ("float16", "bfloat16") else x
        if source == node.axes or None in shape:  # a graph's sparse rows: their user broadcasts
            return x
        return xp.broadcast_to(x, np.broadcast_shapes(tuple(x.shape), shape_of(node.axes, shape)))
