"""The array that a rule sees while it is traced."""

from collections.abc import Callable
from typing import Any, NoReturn

from xpoptim._ir.graph import Node
from xpoptim._ir.operators import BINARY, Operand, Transposable, is_outranked
from xpoptim._util.typing import DType, Namespace, Shape

_ON_BOOLEANS = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "bitwise_invert": "logical_not",
}


class UntraceableError(Exception):
    """The rule does something that a graph cannot hold. It is not wrong: it runs eagerly."""


class ImpureRuleError(TypeError):
    """The rule writes to one of its arguments."""


class _Unknown:
    """An array's device, which a rule may pass on but not look at."""

    def _look(self, *args: Any) -> NoReturn:
        raise UntraceableError("depends on the device")

    __eq__ = __hash__ = __repr__ = __getattr__ = _look


class Symbol(Operand, Transposable):
    """A node of a trace, with the shape that the rule expects of it.

    Attributes:
        is_aliased: Whether a real array in its place might share memory with another.
    """

    __slots__ = ("index", "is_aliased", "shape", "xp")
    __array_ufunc__ = None
    device = _Unknown()

    def __init__(self, xp: Namespace, index: int, shape: Shape = ()) -> None:
        self.xp, self.index, self.shape, self.is_aliased = xp, index, shape, False

    @property
    def node(self) -> Node:
        node: Node = self.xp.nodes[self.index]
        return node

    @property
    def dtype(self) -> DType:
        return self.xp.dtype(self.node.dtype)

    def operate(self, function: str, *operands: Any) -> Any:
        return getattr(self.xp, _ON_BOOLEANS.get(function, function))(*operands)

    def __array_namespace__(self, api_version: str | None = None) -> Namespace:
        return self.xp

    def _read(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UntraceableError("reads the value of an array")

    __bool__ = __float__ = __int__ = __index__ = __array__ = _read

    def __getitem__(self, key: Any) -> Any:
        return self.xp.index_array(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        self._refuse_if_argument()
        raise UntraceableError("assigns to part of an array")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UntraceableError(f"uses the array attribute .{name}")

    def _refuse_if_argument(self) -> None:
        if self.node.op == "array" or any(self is given for given in self.xp.arguments):
            raise ImpureRuleError(
                "update must not modify its arguments: write `m = m * beta`, not `m *= beta`"
            )


def _make_inplace_operator(function: str) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if is_outranked(self, other):
            return NotImplemented
        result: Symbol = self.operate(function, self, other)
        if not self.node.axes:
            return result
        self._refuse_if_argument()
        if self.is_aliased or result.shape != self.shape:
            raise UntraceableError("writes to a view")
        self.index = result.index  # every alias sees the change, as with a real array
        return self

    return method


for _dunder, _function in BINARY.items():
    setattr(Symbol, f"__i{_dunder}__", _make_inplace_operator(_function))
