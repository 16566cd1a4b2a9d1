"""A symbolic Array API namespace, which records what a rule does as a graph."""

import math
import numbers
from collections.abc import Callable, Hashable, Iterable
from functools import partial, reduce
from operator import or_
from types import SimpleNamespace
from typing import Any, NoReturn, Protocol

import numpy as np

from xpoptim._dtypes import FLOATS, in_numpy
from xpoptim._ir.graph import ALL_AXES, COMPARISONS, ELEMENTWISE, LOGICAL, NO_AXES, Graph, Node
from xpoptim._ir.norm import in_one_pass
from xpoptim._ir.operators import BINARY, Operand
from xpoptim._typing import DType, Shape

_ON_BOOLEANS = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "bitwise_invert": "logical_not",
}
_CONSTANTS = {"e": math.e, "inf": math.inf, "nan": math.nan, "pi": math.pi}


class UntraceableError(Exception):
    """The rule does something that a graph cannot hold. It is not wrong: it runs eagerly."""


class ImpureRuleError(TypeError):
    """The rule writes to one of its arguments."""


class Dtypes(Hashable, Protocol):
    """A library's dtypes. A rule sees those, so that it branches on them as it does eagerly."""

    def dtype(self, name: str) -> DType: ...

    def name_of(self, dtype: DType) -> str: ...


class _Unknown:
    """An array's device, which a rule may pass on but not look at."""

    def _look(self, *args: Any) -> NoReturn:
        raise UntraceableError("depends on the device")

    __eq__ = __hash__ = __repr__ = __getattr__ = _look


class Symbol(Operand):
    """The array that a rule sees while it is traced."""

    __slots__ = ("index", "xp")
    __array_ufunc__ = None
    device = _Unknown()

    def __init__(self, xp: "Tracer", index: int) -> None:
        self.xp = xp
        self.index = index

    @property
    def node(self) -> Node:
        return self.xp.nodes[self.index]

    @property
    def dtype(self) -> DType:
        return self.xp.dtype(self.node.dtype)

    @property
    def shape(self) -> Shape:
        return self.xp.shape if self.node.axes else ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def operate(self, function: str, *operands: Any) -> Any:
        return getattr(self.xp, _ON_BOOLEANS.get(function, function))(*operands)

    def __array_namespace__(self, api_version: str | None = None) -> "Tracer":
        return self.xp

    def _read(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UntraceableError("reads the value of an array")

    __bool__ = __float__ = __int__ = __index__ = __array__ = _read

    def __getitem__(self, key: Any) -> NoReturn:
        raise UntraceableError("indexes an array")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        self._refuse_if_argument()
        raise UntraceableError("indexes an array")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UntraceableError(f"uses the array attribute .{name}")

    def _refuse_if_argument(self) -> None:
        if self.node.op == "array" or any(self is given for given in self.xp.arguments):
            raise ImpureRuleError(
                "update must not modify its arguments: write `m = m * beta`, not `m *= beta`"
            )


def _augmented(function: str) -> Callable[[Symbol, Any], Symbol]:
    def method(self: Symbol, other: Any) -> Symbol:
        result: Symbol = self.operate(function, self, other)
        if not self.node.axes:
            return result
        self._refuse_if_argument()
        self.index = result.index  # every alias sees the change, as with a real array
        return self

    return method


for _dunder, _function in BINARY.items():
    setattr(Symbol, f"__i{_dunder}__", _augmented(_function))


class Tracer:
    """The namespace for a parameter of one shape, computed in the dtype `working`.

    Equal expressions share one node.

    Args:
        dtypes: Without them, dtypes are their names.
        wide: Whether the device has float64 to compute uniform values in.
    """

    def __init__(
        self,
        shape: Shape,
        working: str,
        scalars: int,
        dtypes: Dtypes | None = None,
        wide: bool = True,
    ) -> None:
        self._dtypes, self._wide = dtypes, wide
        self.shape = shape
        self.working = working
        self.nodes: list[Node] = []
        self.arguments: list[Symbol] = []
        self._seen: dict[tuple[Node, str], int] = {}
        self._inputs: dict[str, int] = {}
        self.scalars = [
            self._record(Node("scalar", (), working, NO_AXES, i)) for i in range(scalars)
        ]
        self.t = self._input("t", Node("count", (), working, NO_AXES))
        self._size = self._input("size", Node("size", (), working, NO_AXES))
        self.linalg = _Linalg(vector_norm=self._vector_norm)

    def _record(self, node: Node) -> Symbol:
        # The repr tells 0.0 from -0.0, which are equal as keys.
        index = self._seen.setdefault((node, repr(node.value)), len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return Symbol(self, index)

    def _input(self, name: str, node: Node) -> Symbol:
        self._inputs[name] = len(self.nodes)
        return self._record(node)

    def array(self, name: str, dtype: str, shape: Shape) -> Symbol:
        """Declare the next input array."""
        if dtype not in FLOATS or shape not in (self.shape, ()):
            raise UntraceableError(f"works on a {dtype} array of shape {shape}")
        axes = ALL_AXES if shape == self.shape else NO_AXES
        position = sum(node.op == "array" for node in self.nodes)
        return self._input(name, Node("array", (), dtype, axes, position))

    def so_far(self) -> Graph:
        """Return all that has been recorded, with each node in its place."""
        return Graph(tuple(self.nodes), self._inputs)

    def graph(self, writes: Iterable[tuple[Symbol, Symbol]]) -> Graph:
        """Finish the trace, given each input array that is written and what it becomes."""
        outputs = tuple(
            (old.node.value, self._cast(new, old.node.dtype, old.node.axes).index)
            for old, new in writes
        )
        return Graph(tuple(self.nodes), self._inputs, outputs).pruned()

    def __getattr__(self, name: str) -> Any:
        if name in ELEMENTWISE:
            return partial(self._elementwise, name)
        if name in FLOATS or name == "bool":
            return self.dtype(name)
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name.startswith("_"):
            raise AttributeError(name)
        raise UntraceableError(f"calls xp.{name}")

    # What the engine asks of each of its namespaces

    def dtype(self, name: str) -> DType:
        return name if self._dtypes is None else self._dtypes.dtype(name)

    def _name(self, dtype: DType) -> str:
        return str(
            dtype if self._dtypes is None or type(dtype) is str else self._dtypes.name_of(dtype)
        )

    def dtype_name(self, x: Symbol) -> str:
        return x.node.dtype

    def number(self, value: Any) -> Symbol:
        if isinstance(value, Symbol):
            return value
        if isinstance(value, bool | np.bool_):
            return self._record(Node("constant", (), "bool", NO_AXES, bool(value)))
        if not isinstance(value, numbers.Real):
            raise UntraceableError(f"computes with a {type(value).__name__} from outside")
        return self._record(Node("constant", (), self.working, NO_AXES, float(value)))

    def hand_over(self, x: Symbol) -> Symbol:
        self.arguments.append(x)
        return x

    def pin(self, x: Symbol) -> Symbol:
        return x

    # Elementwise functions

    def _elementwise(self, op: str, *operands: Any) -> Symbol:
        if op == "pow" and type(operands[1]) in (int, float) and operands[1] == 2:
            return self.square(operands[0])
        args = [self.number(operand) for operand in operands]
        values = args[1:] if op == "where" else args
        if op == "where" and args[0].node.dtype != "bool":
            raise UntraceableError("passes xp.where a condition that is not boolean")
        dtypes = {value.node.dtype for value in values}
        if not dtypes <= ({"bool"} if op in LOGICAL else {"float32", "float64"}):
            raise UntraceableError(f"applies {op} to {' and '.join(sorted(dtypes))}")
        common, axes = max(dtypes), reduce(or_, (arg.node.axes for arg in args))
        args[-len(values) :] = [self._cast(v, common) if v.node.axes else v for v in values]
        dtype = "bool" if op in COMPARISONS else common
        return self._record(Node(op, tuple(arg.index for arg in args), dtype, axes))

    def _cast(self, x: Symbol, dtype: str, axes: int = NO_AXES) -> Symbol:
        axes |= x.node.axes
        if (dtype, axes) == (x.node.dtype, x.node.axes):
            return Symbol(self, x.index)
        if dtype not in FLOATS:
            raise UntraceableError(f"converts to {dtype}")
        if x.node.dtype != dtype and 2 in (FLOATS[dtype], FLOATS.get(x.node.dtype)):
            if not axes:
                raise UntraceableError("has a 0-d value in 16 bits")
            if "float32" not in (dtype, x.node.dtype):
                x = self._cast(x, "float32", axes)
        return self._record(Node("astype", (x.index,), dtype, axes))

    def astype(self, x: Any, dtype: DType, *, copy: bool = True) -> Symbol:
        return self._cast(self.number(x), self._name(dtype))

    def asarray(self, x: Any, *, dtype: DType = None, device: Any = None) -> Symbol:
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
        return np.finfo(in_numpy(x.node.dtype if isinstance(x, Symbol) else self._name(x)))

    # Creation

    def full(
        self, shape: Any, fill_value: Any, *, dtype: DType = None, device: Any = None
    ) -> Symbol:
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        if shape not in (self.shape, ()):
            raise UntraceableError(f"makes an array of shape {shape}")
        value = self.number(fill_value)
        name = value.node.dtype if dtype is None else self._name(dtype)
        return self._cast(value, name, ALL_AXES if shape else NO_AXES)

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

    # Reductions over the whole array

    def _reduce(
        self,
        op: str,
        x: Symbol,
        power: int | None = None,
        /,
        axis: Any = None,
        keepdims: bool = False,
    ) -> Symbol:
        if axis is not None or keepdims:
            raise UntraceableError("reduces along an axis")
        if FLOATS.get(x.node.dtype, 0) < 4:
            raise UntraceableError(f"reduces a {x.node.dtype} array")
        return (
            self._record(Node(op, (x.index,), x.node.dtype, NO_AXES, power)) if x.node.axes else x
        )

    def sum(self, x: Symbol, **options: Any) -> Symbol:
        return self._reduce("sum", x, **options)

    def max(self, x: Symbol, **options: Any) -> Symbol:
        return self._reduce("max", x, **options)

    def min(self, x: Symbol, **options: Any) -> Symbol:
        return self._reduce("min", x, **options)

    def mean(self, x: Symbol, **options: Any) -> Any:
        return self.divide(self.sum(x, **options), self._size if x.node.axes else 1)

    def _vector_norm(self, x: Symbol, *, ord: float = 2, **options: Any) -> Any:
        def squares(scale: float) -> Symbol:
            return self._reduce("sum", x if scale == 1 else self.multiply(x, scale), 2, **options)

        if ord not in (1, 2, math.inf):
            raise UntraceableError(f"takes a norm of order {ord}")
        if ord != 2 or not x.node.axes:
            return self._reduce("sum" if ord == 1 else "max", self.abs(x), **options)
        if x.node.dtype == "float32" and self._wide:
            return self.sqrt(squares(1))
        return in_one_pass(self, x.node.dtype, squares)


class _Linalg(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise UntraceableError(f"calls xp.linalg.{name}")
