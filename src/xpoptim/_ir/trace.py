"""A symbolic Array API namespace, which records what a rule does as a graph."""

import math
import numbers
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, Protocol

import numpy as np

from xpoptim._ir import integers
from xpoptim._ir.calls import Functions, Linalg, call
from xpoptim._ir.graph import COMPARISONS, ELEMENTWISE, LOGICAL, Graph, Node
from xpoptim._ir.norm import in_one_pass
from xpoptim._ir.shapes import ALL_AXES, NO_AXES, OTHER, axes_of, from_the_end, join_shapes, union
from xpoptim._ir.symbol import Symbol, UntraceableError
from xpoptim._util.dtypes import FLOATS, in_numpy
from xpoptim._util.typing import DType, Shape

_CONSTANTS = {"e": math.e, "inf": math.inf, "nan": math.nan, "pi": math.pi}


class Dtypes(Hashable, Protocol):
    """A library's dtypes. A rule sees those, so that it branches on them as it does eagerly."""

    def dtype(self, name: str) -> DType: ...

    def name_of(self, dtype: DType) -> str: ...


class Tracer:
    """The namespace for a parameter of one shape, computed in the dtype `working`.

    Equal expressions share one node.

    Args:
        dtypes: Without them, dtypes are their names.
        wide: Whether the device has float64 to compute uniform values in.
        prefers_float16: Whether the device multiplies matrices many times faster in that.
    """

    def __init__(
        self,
        shape: Shape,
        working: str,
        scalars: int,
        dtypes: Dtypes | None = None,
        wide: bool = True,
        prefers_float16: bool = False,
    ) -> None:
        self._dtypes, self._wide = dtypes, wide
        self.prefers_float16 = prefers_float16
        self.shape = shape
        self.working = working
        self.nodes: list[Node] = []
        self.arguments: list[Symbol] = []
        self._seen: dict[Hashable, int] = {}
        self._inputs: dict[str, int] = {}
        self.scalars = [
            self.record(Node("scalar", (), working, NO_AXES, i)) for i in range(scalars)
        ]
        self.t = self._input("t", Node("count", (), working, NO_AXES))
        self._size = self._input("size", Node("size", (), working, NO_AXES))
        self._functions = Functions(self)
        self.linalg = Linalg(self)

    def record(self, node: Node, shape: Shape = ()) -> Symbol:
        # The repr tells 0.0 from -0.0, which are equal as keys.
        key = (node, repr(node.value)) if node.op == "constant" else node
        index = self._seen.setdefault(key, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return Symbol(self, index, shape)

    def _input(self, name: str, node: Node, shape: Shape = ()) -> Symbol:
        self._inputs[name] = len(self.nodes)
        return self.record(node, shape)

    def array(self, name: str, dtype: str, shape: Shape, encoded: bool = False) -> Symbol:
        """Declare the next input array. A rule never sees one that is `encoded`."""
        if dtype not in FLOATS and not encoded:
            raise UntraceableError(f"works on a {dtype} array of shape {shape}")
        axes = ALL_AXES if shape == self.shape or encoded else self._axes(shape)
        position = sum(node.op == "array" for node in self.nodes)
        return self._input(name, Node("array", (), dtype, axes, position), shape)

    def _axes(self, shape: Shape) -> int:
        if 0 in self.shape and shape not in (self.shape, ()):
            raise UntraceableError(f"has an array of shape {shape} beside an empty parameter")
        return axes_of(shape, self.shape)

    def so_far(self) -> Graph:
        """Return all that has been recorded, with each node in its place."""
        return Graph(tuple(self.nodes), self._inputs)

    def graph(self, writes: Iterable[tuple[Symbol, Symbol]]) -> Graph:
        """Finish the trace, given each input array that is written and what it becomes."""
        outputs = []
        for old, new in writes:
            new = new if old.node.axes else self.sum(new)  # of a parameter's only element
            outputs.append((old.node.value, self._cast(new, old.node.dtype, old.node.axes).index))
        return Graph(tuple(self.nodes), self._inputs, tuple(outputs)).prune_nodes()

    def __getattr__(self, name: str) -> Any:
        if name in ELEMENTWISE:
            return partial(self._elementwise, name)
        if name in FLOATS or name == "bool":
            return self.dtype(name)
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name.startswith("_"):
            raise AttributeError(name)
        if hasattr(Functions, name):
            return getattr(self._functions, name)
        raise UntraceableError(f"calls xp.{name}")

    # What the engine asks of each of its namespaces

    def dtype(self, name: str) -> DType:
        return name if self._dtypes is None else self._dtypes.dtype(name)

    def name_of(self, dtype: DType) -> str:
        return str(
            dtype if self._dtypes is None or type(dtype) is str else self._dtypes.name_of(dtype)
        )

    def dtype_name(self, x: Symbol) -> str:
        return x.node.dtype

    def number(self, value: Any) -> Symbol:
        if isinstance(value, Symbol):
            return value
        if isinstance(value, bool | np.bool_):
            return self.record(Node("constant", (), "bool", NO_AXES, bool(value)))
        if not isinstance(value, (float, int, numbers.Real)):  # the last alone is slow
            raise UntraceableError(f"computes with a {type(value).__name__} from outside")
        return self.record(Node("constant", (), self.working, NO_AXES, float(value)))

    def hand_over(self, x: Symbol) -> Symbol:
        self.arguments.append(x)
        return x

    def pin(self, x: Symbol) -> Symbol:
        return x

    def integer(self, op: str, *args: Symbol, constant: int | None = None) -> Symbol:
        dtype, given = integers.RESULTS.get(op, args[0].node.dtype), tuple(x.index for x in args)
        return self.record(Node(integers.PREFIX + op, given, dtype, ALL_AXES, constant), self.shape)

    def cond(self, predicate: Symbol, *branches: Callable[[], Any]) -> Any:
        """Record both branches. A target leaves out the one that is not taken."""
        if predicate.node.dtype != "bool":
            predicate = self.not_equal(predicate, 0)

        def either(*results: Any) -> Any:
            if isinstance(results[0], tuple | list):
                return tuple(either(*pair) for pair in zip(*results, strict=True))
            yes, no = map(self.number, results)
            if yes.shape != no.shape:
                raise UntraceableError(f"has branches of the shapes {yes.shape} and {no.shape}")
            if yes.index == no.index:
                return yes
            dtype, axes = max(yes.node.dtype, no.node.dtype), (x.node.axes for x in (yes, no))
            own = (
                OTHER if yes.node.axes == OTHER else union([predicate.node.axes, *axes], self.shape)
            )
            args = (predicate.index, *(self._cast(x, dtype, own).index for x in (yes, no)))
            return self.record(Node("cond", args, dtype, own), yes.shape)

        return either(*(branch() for branch in branches))

    def unknown(self, key: Hashable, term: Symbol) -> Symbol:
        return self.record(Node("model", (term.index,), self.working, NO_AXES, key))

    # Elementwise functions

    def _elementwise(self, op: str, *operands: Any) -> Symbol:
        if op == "pow" and type(operands[1]) in (int, float) and operands[1] == 2:
            return self.square(operands[0])
        if op == "subtract" and operands[0] is operands[1]:  # a kernel fuses a product into a sum
            return self._elementwise("multiply", 0, operands[0])
        args = list(map(self.number, operands))
        nodes = [self.nodes[x.index] for x in args]
        values = nodes[1:] if op == "where" else nodes
        if op == "where" and nodes[0].dtype != "bool":
            raise UntraceableError("passes xp.where a condition that is not boolean")
        dtypes = {value.dtype for value in values}
        is_usual = dtypes <= ({"bool"} if op in LOGICAL else {"float32", "float64"})
        arrays = dtypes if is_usual else {x.dtype for x in values if x.op != "constant"}
        is_narrow = not is_usual and arrays in ({"bfloat16"}, {"float16"}) and op not in LOGICAL
        if not (is_usual or is_narrow):
            raise UntraceableError(f"applies {op} to {' and '.join(sorted(dtypes))}")
        common = max(arrays)
        for i in range(-len(values), 0) if len(dtypes) > 1 else ():
            args[i] = self._cast(args[i], common) if nodes[i].axes else args[i]
        dtype = "bool" if op in COMPARISONS else common
        shape, axes = join_shapes([x.shape for x in args]), [x.axes for x in nodes]
        if is_narrow or OTHER in axes:
            return call(self, op, args, shape, dtype)
        node = Node(op, tuple([arg.index for arg in args]), dtype, union(axes, self.shape))
        return self.record(node, shape)

    def _cast(self, x: Symbol, dtype: str, axes: int = NO_AXES) -> Symbol:
        axes = OTHER if x.node.axes == OTHER else union([axes, x.node.axes], self.shape)
        if (dtype, axes) == (x.node.dtype, x.node.axes):
            return Symbol(self, x.index, x.shape)
        if dtype not in FLOATS or x.node.dtype not in (*FLOATS, "bool"):
            raise UntraceableError(f"converts {x.node.dtype} to {dtype}")
        if axes == OTHER:
            return call(self, "astype", [x], x.shape, dtype)
        if x.node.dtype != dtype and 2 in (FLOATS[dtype], FLOATS.get(x.node.dtype)):
            if not axes:
                raise UntraceableError("has a 0-d value in 16 bits")
            if "float32" not in (dtype, x.node.dtype):
                x = self._cast(x, "float32", axes)
        return self.record(Node("astype", (x.index,), dtype, axes), x.shape)

    def spread(self, x: Symbol, dtype: str, shape: Shape) -> Symbol:
        """Return `x` in `dtype`, broadcast to `shape`."""
        if OTHER in (axes := self._axes(shape), x.node.axes) or x.node.dtype == "int64":
            return call(self, "broadcast_to", [x], shape, dtype)
        return Symbol(self, self._cast(x, dtype, axes).index, shape)

    def astype(self, x: Any, dtype: DType, *, copy: bool = True) -> Symbol:
        x = self.number(x)
        cast = self._cast(x, self.name_of(dtype))
        cast.is_aliased = x.is_aliased
        return cast

    def asarray(
        self, x: Any, *, dtype: DType = None, device: Any = None, copy: Any = None
    ) -> Symbol:
        return self.number(x) if dtype is None else self.astype(x, dtype)

    def positive(self, x: Any) -> Symbol:
        return self.multiply(x, 1)  # type: ignore[no-any-return]

    def square(self, x: Any) -> Symbol:
        return self._elementwise("multiply", x, x)

    def reciprocal(self, x: Any) -> Symbol:
        return self._elementwise("divide", 1, x)

    def isnan(self, x: Any) -> Symbol:
        return self._elementwise("not_equal", x, x)

    def isinf(self, x: Any) -> Symbol:
        return self._elementwise("equal", self.abs(x), math.inf)

    def isfinite(self, x: Any) -> Symbol:
        return self._elementwise("less", self.abs(x), math.inf)

    def clip(self, x: Any, min: Any = None, max: Any = None) -> Any:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def finfo(self, x: Any) -> Any:
        return np.finfo(in_numpy(x.node.dtype if isinstance(x, Symbol) else self.name_of(x)))

    # Creation

    def full(
        self, shape: Any, fill_value: Any, *, dtype: DType = None, device: Any = None
    ) -> Symbol:
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        value = self.number(fill_value)
        name = value.node.dtype if dtype is None else self.name_of(dtype)
        return self.spread(value, name, shape)

    def full_like(self, x: Symbol, fill_value: Any, *, dtype: DType = None) -> Symbol:
        return self.full(x.shape, fill_value, dtype=x.node.dtype if dtype is None else dtype)

    def zeros(self, shape: Any, **options: Any) -> Symbol:
        return self.full(shape, 0, **options)

    def ones(self, shape: Any, **options: Any) -> Symbol:
        return self.full(shape, 1, **options)

    def zeros_like(self, x: Symbol, **options: Any) -> Symbol:
        return self.full_like(x, 0, **options)

    def ones_like(self, x: Symbol, **options: Any) -> Symbol:
        return self.full_like(x, 1, **options)

    # Reductions

    def _reduce(self, op: str, x: Symbol, axis: Any = None, keepdims: bool = False) -> Symbol:
        if FLOATS.get(x.node.dtype, 0) < 4:
            raise UntraceableError(f"reduces a {x.node.dtype} array")
        axes, lengths = from_the_end(axis, x.ndim), list(enumerate(x.shape, -x.ndim))
        kept = tuple(1 if axis in axes else length for axis, length in lengths)
        if x.node.axes == OTHER:
            x = call(self, op, [x], kept, x.node.dtype, axis=axes, keepdims=True)
        elif (left := NO_AXES if len(axes) == x.ndim else self._axes(kept)) != x.node.axes:
            x = self.record(Node(op, (x.index,), x.node.dtype, left), kept)
        shape = kept if keepdims else tuple(n for axis, n in lengths if axis not in axes)
        return Symbol(self, self.reshape(Symbol(self, x.index, kept), shape).index, shape)

    def sum(self, x: Symbol, **options: Any) -> Symbol:
        return self._reduce("sum", x, **options)

    def max(self, x: Symbol, **options: Any) -> Symbol:
        return self._reduce("max", x, **options)

    def min(self, x: Symbol, **options: Any) -> Symbol:
        return self._reduce("min", x, **options)

    def any(self, x: Symbol, **options: Any) -> Any:
        flags = x if x.node.dtype == "bool" else self.not_equal(x, 0)
        return self.greater(self.sum(self._cast(flags, "float32"), **options), 0)

    def all(self, x: Symbol, **options: Any) -> Any:
        fails = self.logical_not(x) if x.node.dtype == "bool" else self.equal(x, 0)
        return self.logical_not(self.any(fails, **options))

    def mean(self, x: Symbol, axis: Any = None, keepdims: bool = False) -> Any:
        total = self.sum(x, axis=axis, keepdims=True)
        is_whole = x.node.axes == ALL_AXES and not total.node.axes
        mean = self.divide(total, self._size if is_whole else x.size // total.size)
        return self.sum(mean, axis=axis, keepdims=keepdims)  # only to drop the axes

    def vector_norm(
        self, x: Symbol, *, ord: float = 2, axis: Any = None, keepdims: bool = False
    ) -> Any:
        if ord not in (1, 2, math.inf):
            raise UntraceableError(f"takes a norm of order {ord}")
        total = self._reduce("max" if ord > 2 else "sum", self.abs(x), axis, keepdims=True)
        if ord == 2 and x.node.axes:
            total = Symbol(self, self._two_norm(x, axis, total.node.axes).index, total.shape)
        return self.sum(total, axis=axis, keepdims=keepdims)  # only to drop the axes

    def _two_norm(self, x: Symbol, axis: Any, left: int) -> Any:
        dtype, is_plain = x.node.dtype, not left and x.node.axes != OTHER

        def squares(scale: float) -> Symbol:
            y = x if scale == 1 else self.multiply(x, scale)
            if is_plain:
                return self.record(Node("sum", (y.index,), dtype, NO_AXES, 2))
            y = self._cast(y, "float64" if self._wide else dtype)
            return self.sum(self.square(y), axis=axis, keepdims=True)

        if dtype == "float32" and self._wide:
            return self._cast(self.sqrt(squares(1)), dtype)
        return in_one_pass(self, dtype, squares)
