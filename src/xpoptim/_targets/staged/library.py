"""The array library's part of a graph, on a stack of parameters that have one shape.

Every value has the stack's axis first, but for scalars that need no array. A value with axes has
the parameter's rank after that. So has a uniform one, which is in the widest dtype.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir.cut import Cut, Piece
from xpoptim._ir.graph import ELEMENTWISE, REDUCTIONS, Node
from xpoptim._ir.operators import SPELLED_AS_OPERATOR
from xpoptim._ir.rewrite import without_arrays
from xpoptim._ir.shapes import OTHER, pad_shape, shape_of
from xpoptim._targets.staged.products import multiply
from xpoptim._util.dtypes import FLOATS
from xpoptim._util.typing import Array, DType, Shape


class Library:
    """Computes the middle of a cut, for parameters whose arrays have `shapes`.

    Attributes:
        scalars: The nodes that it reads which need no array.
        needs_count: Whether one of those depends on the count of updates.
    """

    def __init__(self, cut: Cut, shapes: Sequence[Shape]) -> None:
        self._cut, self._nodes = cut, cut.graph.nodes
        self._shapes, self._shape = shapes, shapes[0]
        self._is_scalar = without_arrays(cut.graph)
        self._uses = Counter(arg for step in cut.middle for arg in self._reads(step))
        self._uses.update(cut.results)
        self.scalars = [index for index in self._uses if self._is_scalar[index]]
        ancestors = cut.graph.needed_for(self.scalars, lambda _: False)
        self.needs_count = cut.graph.inputs["t"] in ancestors

    def _reads(self, step: int | Piece) -> Sequence[int]:
        """List the values that a step reads. A kernel takes the leaves' own arrays as they are."""
        if isinstance(step, int):
            return self._nodes[step].args
        return [i for i in step.holds if i not in step.writes and self._nodes[i].op != "array"]

    def shape(self, index: int) -> Shape:
        """Return the shape in which a node that has a set of axes is held."""
        return pad_shape(shape_of(self._nodes[index].axes, self._shape), len(self._shape))

    def describe(self, xp: EagerNamespace, index: int) -> tuple[Shape, DType]:
        """Return the shape and the dtype that a result has for one parameter."""
        node = self._nodes[index]
        if node.axes == OTHER:
            shape = node.value.shape if node.op == "call" else self._shapes[node.value]
        else:
            shape = self.shape(index)
        is_uniform = node.dtype in FLOATS and not node.axes
        return shape, xp.backend.widest_float(xp.like) if is_uniform else xp.dtype(node.dtype)

    def run(
        self,
        xp: EagerNamespace,
        scalars: dict[int, Any],
        given: dict[int, Array],
        count: int,
        kernel: Callable[[Piece, dict[int, Array]], dict[int, Array]],
    ) -> dict[int, Array]:
        """Return the results for `count` parameters. It empties `given`, to free memory early.

        Args:
            kernel: Runs a piece on the stacks that it reads, and returns those that it writes.
        """
        backend, uses = xp.backend, self._uses.copy()
        wide = EagerNamespace(backend, xp.like, backend.name_of(backend.widest_float(xp.like)))
        values = {i: self._held(wide, i, xp.wrap(given.pop(i)), count) for i in list(given)}
        values |= scalars
        for step in self._cut.middle:
            reads = self._reads(step)
            if isinstance(step, Piece):
                made = kernel(step, {arg: xp.array(values[arg]) for arg in reads})
                values |= {index: xp.wrap(made.pop(index)) for index in step.writes}
            else:
                node, args = self._nodes[step], [values[arg] for arg in reads]
                if node.op == "call":
                    result = self._call(xp, node, args, count)
                else:
                    result = self._plain(xp if node.axes and not node.value else wide, node, args)
                values[step] = self._held(wide, step, result, count)
            for arg in reads:
                uses[arg] -= 1
                if not uses[arg]:
                    del values[arg]
        results = {index: values[index] for index in self._cut.results}
        for index in filter(self._is_scalar.__getitem__, results):
            results[index] = self._held(wide, index, results[index], count)
        return {index: xp.array(x) for index, x in results.items()}

    def _held(self, wide: EagerNamespace, index: int, x: Any, count: int) -> Any:
        node = self._nodes[index]
        if isinstance(x, tuple):
            return x
        if node.dtype in FLOATS:  # NumPy widens bfloat16 unasked
            x = wide.astype(x, wide.dtype(node.dtype) if node.axes else wide.working)
        if node.axes == OTHER or tuple(x.shape) == (shape := (count, *self.shape(index))):
            return x
        is_stack = node.op in ("call", "array")
        return wide.reshape(x, shape) if is_stack else wide.broadcast_to(x, shape)

    def _plain(self, xp: EagerNamespace, node: Node, args: list[Any]) -> Any:
        graph = self._cut.graph
        for i, arg in enumerate(node.args):
            if node.op in REDUCTIONS and node.value:
                args[i] = xp.astype(args[i], xp.working)
            elif node.axes and not self._nodes[arg].axes and not self._is_scalar[arg]:
                args[i] = xp.astype(args[i], xp.dtype(graph.operand_dtype(node, arg)))
        return graph.apply(xp, node, args, self._shape)

    def _call(self, xp: EagerNamespace, node: Node, args: list[Any], count: int) -> Any:
        name, pairs, shapes, shape = node.value
        options = dict(pairs)
        if name == "item":
            return args[0][options["position"]]
        rank = max(map(len, (*shapes, shape if name == "broadcast_to" else ())))
        for i, (arg, own) in enumerate(zip(node.args, shapes, strict=False)):
            source, stacked = self._nodes[arg], (count, *pad_shape(own, rank))
            if self._is_scalar[arg]:
                args[i] = args[i] if name in ELEMENTWISE else xp.broadcast_to(args[i], stacked)
                continue
            if not source.axes:
                args[i] = xp.astype(args[i], xp.dtype(source.dtype))
            if tuple(args[i].shape) != stacked:
                args[i] = xp.reshape(args[i], stacked)
        if not args:
            made = getattr(xp, name)(*options["arguments"], dtype=xp.dtype(node.dtype))
            return xp.broadcast_to(made, (count, *shape))
        if name in ("reshape", "broadcast_to"):
            return getattr(xp, name)(args[0], (count, *shape))
        return _apply(xp, name, args, options)


def _apply(xp: EagerNamespace, name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
    x = args[0]
    if name == "astype":
        return x  # `_held` sees to every dtype
    if name == "permute_dims":
        return xp.permute_dims(x, (0, *(x.ndim + axis for axis in options["axes"])))
    if name == "slice":
        return x[(..., *(slice(r.start, r.stop, r.step) for r in options["ranges"]))]
    if name == "concat":
        return xp.concat(args, **options)
    if name in ("matmul", "add_product"):
        first = int(name == "add_product")  # the position of the product's first factor
        arrays = xp.operand([*args[first : first + 2], *args[:first]])
        factors = dict(zip(options.get("factors", ()), xp.operand(args[3:]), strict=True))
        return xp.wrap(multiply(xp.backend, options["is_symmetric"], *arrays, **factors))
    module, _, function = name.rpartition(".")
    found = SPELLED_AS_OPERATOR.get(name) or getattr(xp.linalg if module else xp, function)
    return found(*args, **options)
