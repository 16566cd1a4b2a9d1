"""A small writer of LLVM IR text, and the IR for each operation of a graph.

Every value is a vector, even of one lane, so one piece of code serves the main loop, its tail and
the uniform values. No flag lets LLVM change a result: arithmetic is IEEE, as in NumPy.
"""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from xpoptim._ir.integers import SCALES_DTYPE

ELEMENT = {
    "float16": "i16",
    "bfloat16": "i16",
    "float32": "float",
    "float64": "double",
    "bool": "i1",
    "int32": "i32",
    "int16": "i16",
    "int8": "i8",
    SCALES_DTYPE: "i8",
}

_INSTRUCTIONS = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "logical_and": "and",
    "logical_or": "or",
    "logical_xor": "xor",
}
_ON_INTEGERS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "shl",
    "bitwise_right_shift": "lshr",
}
_PREDICATES = {
    "less": "olt",
    "less_equal": "ole",
    "greater": "ogt",
    "greater_equal": "oge",
    "equal": "oeq",
    "not_equal": "une",
}
_INTRINSICS = {"abs": "fabs", "round": "rint"}
_LIBM_ONLY = ("expm1", "log1p", "tanh")
_UNLIKELY = '!prof !{!"branch_weights", i32 1, i32 1000}'


class Value(NamedTuple):
    """An SSA value or a constant, of type <lanes x element>."""

    text: str
    element: str
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def constant(self, number: float) -> "Value":
        """Return `number` in every lane of this value's type."""
        return constant(number, self.element, self.lanes)


def constant(number: float, element: str, lanes: int) -> Value:
    if element in ("float", "double"):
        with np.errstate(over="ignore"):
            exact = float(np.float32(number)) if element == "float" else number
        text = "0x" + struct.pack(">d", exact).hex()
    else:
        text = str(int(number))
    return Value(f"<{', '.join([f'{element} {text}'] * lanes)}>", element, lanes)


class Writer:
    """Collects the lines of a module."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._declarations: set[str] = set()
        self._count = 0
        self._exits: list[str] = []  # of the loops that are open
        self.block = ""

    def text(self) -> str:
        return "\n".join([*sorted(self._declarations), *self._lines])

    def name(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, text: str) -> None:
        self._lines.append(text)

    def let(self, instruction: str) -> str:
        name = self.name()
        self.line(f"{name} = {instruction}")
        return name

    def label(self, name: str) -> None:
        self.line(f"{name}:")
        self.block = name

    @contextmanager
    def loop(
        self, start: str, stop: str, stride: int | str, carried: list[Value] | None = None
    ) -> Iterator[str]:
        """Yield the index. The body replaces items of `carried`; they end as the final values.

        The index keeps its last value after the loop. `stride` may name a value of the body.
        """
        before = self.block
        carried = [] if carried is None else carried
        head, body, latch, done = (self.name("loop") for _ in range(4))
        self.line(f"br label %{head}")
        self.label(head)
        following = self.name()
        index = self.let(f"phi i64 [{start}, %{before}], [{following}, %{latch}]")
        updated = [self.name() for _ in carried]
        current = [
            x._replace(text=self.let(f"phi {x.type} [{x.text}, %{before}], [{new}, %{latch}]"))
            for x, new in zip(carried, updated, strict=True)
        ]
        self.line(
            f"br i1 {self.let(f'icmp slt i64 {index}, {stop}')}, label %{body}, label %{done}"
        )
        self.label(body)
        carried[:] = current
        self._exits.append(done)
        yield index
        self._exits.pop()
        self.line(f"br label %{latch}")
        self.label(latch)
        for x, new in zip(carried, updated, strict=True):
            self.line(f"{new} = bitcast {x} to {x.type}")
        self.line(f"{following} = add i64 {index}, {stride}")
        self.line(f"br label %{head}")
        self.label(done)
        carried[:] = current

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        """Run the body under a condition that is expected to be false. It may yield no value."""
        body, done = self.name("when"), self.name("when")
        self.line(f"br i1 {condition}, label %{body}, label %{done}, {_UNLIKELY}")
        self.label(body)
        yield
        self.line(f"br label %{done}")
        self.label(done)

    def leave_loop_if(self, condition: str) -> None:
        """End the innermost loop, with its index and carried values as this turn began."""
        rest = self.name("loop")
        self.line(f"br i1 {condition}, label %{self._exits[-1]}, label %{rest}, {_UNLIKELY}")
        self.label(rest)

    def least(self, a: str, b: str) -> str:
        is_less = self.let(f"icmp slt i64 {a}, {b}")
        return self.let(f"select i1 {is_less}, i64 {a}, i64 {b}")

    def is_any(self, mask: Value) -> str:
        bits = self.let(f"bitcast {mask} to i{mask.lanes}")
        return self.let(f"icmp ne i{mask.lanes} {bits}, 0")

    # Instructions

    def binary(self, instruction: str, a: Value, b: Value | float) -> Value:
        b = b if isinstance(b, Value) else a.constant(b)
        return a._replace(text=self.let(f"{instruction} {a}, {b.text}"))

    def compare(self, predicate: str, a: Value, b: Value | float) -> Value:
        instruction = "icmp" if a.element.startswith("i") else "fcmp"
        return self.binary(f"{instruction} {predicate}", a, b)._replace(element="i1")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return a._replace(text=self.let(f"select {condition}, {a}, {b}"))

    def convert(self, instruction: str, x: Value, element: str) -> Value:
        return Value(self.let(f"{instruction} {x} to <{x.lanes} x {element}>"), element, x.lanes)

    def pick_lanes(self, x: Value, lanes: Iterable[int]) -> Value:
        picks = [f"i32 {lane}" for lane in lanes]
        mask = f"<{len(picks)} x i32> <{', '.join(picks)}>"
        return Value(self.let(f"shufflevector {x}, {x.type} poison, {mask}"), x.element, len(picks))

    def fold(self, op: str, x: Value) -> Value:
        """Combine the lanes of a vector, as a tree."""
        while half := x.lanes // 2:
            x = self.apply(op, *(self.pick_lanes(x, range(k, k + half)) for k in (0, half)))
        return x

    def splat(self, x: Value, lanes: int) -> Value:
        """Repeat each lane, to make so many."""
        return self.pick_lanes(x, (lane * x.lanes // lanes for lane in range(lanes)))

    def pointer(self, base: str, element: str, index: str | int) -> str:
        return self.let(f"getelementptr {element}, ptr {base}, i64 {index}")

    def load(self, base: str, element: str, index: str | int, lanes: int = 1) -> Value:
        at = self.pointer(base, element, index)
        return Value(self.let(f"load <{lanes} x {element}>, ptr {at}, align 1"), element, lanes)

    def store(self, x: Value, base: str, index: str | int) -> None:
        self.line(f"store {x}, ptr {self.pointer(base, x.element, index)}, align 1")

    def copy(self, to: str, source: str, element: str, count: str) -> None:
        self._declarations.add("declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)")
        size = self.let(f"ptrtoint ptr {self.pointer('null', element, count)} to i64")
        self.line(f"call void @llvm.memcpy.p0.p0.i64(ptr {to}, ptr {source}, i64 {size}, i1 0)")

    def count_lanes(self, first: str, element: str, lanes: int) -> Value:
        """Return lanes that count up from the low bits of an i64."""
        low = self.let(
            f"bitcast {element} {self.let(f'trunc i64 {first} to {element}')} to <1 x {element}>"
        )
        steps = Value(f"<{', '.join(f'{element} {k}' for k in range(lanes))}>", element, lanes)
        return self.binary("add", self.splat(Value(low, element, 1), lanes), steps)

    def prefetch(self, pointer: str, ahead: int) -> None:
        """Ask for the memory `ahead` bytes on. It cannot fault, even past the end of an array."""
        self._declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        at = self.pointer(pointer, "i8", ahead)
        self.line(f"call void @llvm.prefetch.p0(ptr {at}, i32 0, i32 3, i32 1)")

    def resize(self, x: Value, element: str) -> Value:
        """Convert between bool, float and double."""
        if x.element == element:
            return x
        if element == "i1":
            return self.compare("une", x, 0)
        if x.element == "i1":
            return self.convert("uitofp", x, element)
        return self.convert("fpext" if element == "double" else "fptrunc", x, element)

    # The operations of a graph

    def apply(self, op: str, *args: Value) -> Value:
        a, b = args[0], args[-1]
        if op == "bytewise_maximum":
            x, y = (self._recut(z, "i8", 2 * z.lanes) for z in args)
            return self._recut(self.select(self.compare("ugt", x, y), x, y), "i16", a.lanes)
        if a.element in ("i32", "i16"):
            if op in _ON_INTEGERS:
                return self.binary(_ON_INTEGERS[op], a, b)
            return self.select(self.compare("sgt" if op == "maximum" else "slt", a, b), a, b)
        if op in _INSTRUCTIONS:
            return self.binary(_INSTRUCTIONS[op], a, b)
        if op in _PREDICATES:
            return self.compare(_PREDICATES[op], a, b)
        match op:
            case "where":
                return self.select(*args)
            case "logical_not":
                return self.binary("xor", a, 1)
            case "negative":
                return a._replace(text=self.let(f"fneg {a}"))
            case "maximum" | "minimum":  # NaN wins, from either side
                wins = self.compare("ogt" if op == "maximum" else "olt", a, b)
                return self.select(self.compare("uno", a, a), a, self.select(wins, a, b))
            case "sign":  # zero and NaN stay as they are
                unit = self.apply("copysign", a.constant(1), a)
                return self.select(self.compare("one", a, 0), unit, a)
            case "remainder":  # takes the divisor's sign, unlike frem
                rest = self.binary("frem", a, b)
                differ = self.binary("xor", self.compare("olt", rest, 0), self.compare("olt", b, 0))
                wraps = self.binary("and", differ, self.compare("one", rest, 0))
                return self.select(wraps, self.binary("fadd", rest, b), rest)
        if op in _LIBM_ONLY:
            return self._libm(op, a)
        name = f"@llvm.{_INTRINSICS.get(op, op)}.v{a.lanes}f{32 if a.element == 'float' else 64}"
        self._declarations.add(f"declare {a.type} {name}({', '.join(x.type for x in args)})")
        return a._replace(text=self.let(f"call {a.type} {name}({', '.join(map(str, args))})"))

    def _recut(self, x: Value, element: str, lanes: int) -> Value:
        return Value(self.let(f"bitcast {x} to <{lanes} x {element}>"), element, lanes)

    def is_half(self, x: Value) -> str:
        return self.let(f"extractelement {self.compare('oeq', x, 0.5)}, i32 0")

    def power(self, base: Value, exponent: Value) -> Value:
        """Raise to a uniform power. The commonest, 0.5, is a square root, as it is in NumPy."""
        root, general, done = (self.name("power") for _ in range(3))
        self.line(f"br i1 {self.is_half(exponent)}, label %{root}, label %{general}")
        arms = []
        for label, op, args in ((root, "sqrt", [base]), (general, "pow", [base, exponent])):
            self.label(label)
            arms.append(f"[{self.apply(op, *args).text}, %{label}]")
            self.line(f"br label %{done}")
        self.label(done)
        return base._replace(text=self.let(f"phi {base.type} {', '.join(arms)}"))

    def _libm(self, function: str, x: Value) -> Value:
        name = f"@{function}{'f' if x.element == 'float' else ''}"
        self._declarations.add(f"declare {x.element} {name}({x.element})")
        result = "poison"
        for lane in range(x.lanes):
            item = self.let(f"extractelement {x}, i32 {lane}")
            item = self.let(f"call {x.element} {name}({x.element} {item})")
            result = self.let(f"insertelement {x.type} {result}, {x.element} {item}, i32 {lane}")
        return x._replace(text=result)
