"""Python's operators for the stand-ins that a rule may be given in place of arrays."""

import math
import operator
from collections.abc import Callable
from typing import Any

BINARY = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_OTHERS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "neg": "negative",
    "pos": "positive",
    "abs": "abs",
    "invert": "bitwise_invert",
}
SPELLED_AS_OPERATOR: dict[str, Callable[..., Any]] = {
    function: getattr(operator, f"__{dunder}__") for dunder, function in (BINARY | _OTHERS).items()
}


class Operand:
    """Routes every operator to `operate`, under the name of the standard's matching function."""

    __slots__ = ()
    outranks = False  # whether it stands for other operands, which must then leave operators to it
    __array_priority__ = 1000  # asks CuPy and NumPy's scalars to let the reflected operator run

    def operate(self, function: str, *operands: Any) -> Any:
        raise NotImplementedError


class Shaped:
    """The attributes of an array that follow from its `shape`."""

    __slots__ = ()

    @property
    def ndim(self: Any) -> int:
        return len(self.shape)

    @property
    def size(self: Any) -> int:
        return math.prod(self.shape)


class Transposable(Shaped):
    """Derives an array's transposes from the namespace that it belongs to."""

    __slots__ = ()
    xp: Any

    @property
    def mT(self) -> Any:
        return self.xp.matrix_transpose(self)

    @property
    def T(self) -> Any:
        return self.xp.permute_dims(self, (1, 0))


def is_outranked(x: Operand, other: Any) -> bool:
    return isinstance(other, Operand) and other.outranks and not x.outranks


def _forward(function: str) -> Callable[..., Any]:
    def method(self: Operand, *other: Any) -> Any:
        if other and is_outranked(self, other[0]):
            return NotImplemented
        return self.operate(function, self, *other)

    return method


def _reflect_operator(function: str) -> Callable[..., Any]:
    return lambda self, other: self.operate(function, other, self)


for _dunder, _function in (BINARY | _OTHERS).items():
    setattr(Operand, f"__{_dunder}__", _forward(_function))
for _dunder, _function in BINARY.items():
    setattr(Operand, f"__r{_dunder}__", _reflect_operator(_function))
