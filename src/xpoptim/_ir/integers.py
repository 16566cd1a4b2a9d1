"""Arithmetic on the bits of floats, which storage is written in. Rules have no access to it.

Each namespace has one method for it, `integer(op, *args, constant=None)`. A graph has the node
"int.<op>", whose value is the constant: the second operand, where there is only one argument.
Everything has the parameter's shape, but for the array of a scale per block.

| op | |
|---|---|
| those of `BINARY` | the standard's on int32, but they wrap round, and a right shift adds zeros |
| `bits`, `float` | a float32 taken for an int32, and back |
| `bfloat16` | the upper half of an int32, taken for one |
| `short`, `long` | the same number. In between, a kernel may compute in 16 bits, twice as fast |
| `rarely` | 1 above the constant, which is rare, and else 0. A kernel may first try with 0 |
| `widen`, `narrow` | int8 to a short number, and back by the low bits |
| `index` | each element's place in its argument, in row-major order |
| `block_max` | two bytes: the largest in the element's block of each argument, the first lowest |
| `repeat` | each block's scale as a short number, for each element of the second argument |
| `scales` | the first element of each block, as its scale |
"""

import math
from typing import TYPE_CHECKING, Any

from xpoptim._ir.operators import Operand
from xpoptim._util.typing import Namespace, Shape

PREFIX = "int."
BINARY = frozenset(
    {"add", "subtract", "multiply", "maximum", "minimum"}
    | {f"bitwise_{name}" for name in ("and", "or", "xor", "left_shift", "right_shift")}
)
SCALES_DTYPE = "scales"
"""In a graph, the dtype of an int8 array that has one element for each block."""

DTYPES = ("int32", "int16", "int8", SCALES_DTYPE)
RESULTS = {"float": "float32", "bfloat16": "bfloat16", "narrow": "int8", "scales": SCALES_DTYPE}
RESULTS |= dict.fromkeys(("short", "widen", "repeat"), "int16")
RESULTS |= dict.fromkeys(("bits", "long", "index"), "int32")
"""The dtype of a result, where it is not that of the first argument."""

BLOCK = 16
"""It fills one vector of the CPU kernel, and four threads of the CUDA kernel."""


def lines(shape: Shape) -> Shape:
    """Merge the last axes into lines, which are cut into blocks. A line's last may be short.

    No line has parts of two rows, so rows can be sharded, or stepped on their own.
    """
    *leading, length = shape
    while len(leading) > 1 and length % BLOCK and length < BLOCK * BLOCK:
        length *= leading.pop()
    return (*leading, length)


def scales_shape(shape: Shape) -> Shape:
    *leading, length = lines(shape)
    return (*leading, math.ceil(length / BLOCK))


class Word(Operand):
    """An int32 for each element. A Python int may stand on the right of an operator."""

    __slots__ = ("value", "xp")

    if TYPE_CHECKING:

        def __add__(self, other: "Word | int") -> "Word": ...

        __sub__ = __mul__ = __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __add__

    def __init__(self, xp: Namespace, op: str, *args: Any, constant: int | None = None) -> None:
        self.xp, self.value = xp, xp.integer(op, *args, constant=constant)

    def operate(self, function: str, *operands: Any) -> "Word":
        x, y = operands
        if isinstance(y, Word):
            return Word(self.xp, function, x.value, y.value)
        return Word(self.xp, function, x.value, constant=(y + 2**31) % 2**32 - 2**31)

    def at_least(self, other: "Word | int") -> "Word":
        return self.operate("maximum", self, other)

    def at_most(self, other: "Word | int") -> "Word":
        return self.operate("minimum", self, other)

    def short(self) -> "Word":
        return Word(self.xp, "short", self.value)

    def long(self) -> "Word":
        return Word(self.xp, "long", self.value)

    def rarely_exceeds(self, limit: int) -> "Word":
        return self.operate("rarely", self, limit)

    def to(self, op: str) -> Any:
        """Leave the integers by "float", "bfloat16", "narrow" or "scales"."""
        return self.xp.integer(op, self.value)
