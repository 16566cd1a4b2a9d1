"""Hyperparameters: how an optimizer's annotations are read, and its arguments checked."""

import copy
import dataclasses
import inspect
import math
import numbers
import re
import sys
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, get_args, get_origin

import numpy as np

from xpoptim._backends import backend_of
from xpoptim._ir.operators import Operand
from xpoptim._util.annotations import annotates, list_alternatives
from xpoptim._util.messages import suggest, type_name
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array

_RUN_TIME = "run-time input"

Scalar: TypeAlias = Annotated[Any, _RUN_TIME]
"""A hyperparameter that reaches `update` as a 0-d value, and may change without recompiling.

It takes a number, a 0-d array, or a function of the number of completed steps.
`Annotated[Scalar, "[0, 1)"]` restricts it to an interval. In a `Scalar | None` field, `None` and
a literal 0 both switch the term off.
"""

_INTERVAL = re.compile(r"([\[(])\s*([^,\s]+)\s*,\s*([^,\s]+)\s*([\])])")


class Interval(NamedTuple):
    """The values that a scalar may take. NaN is in no interval."""

    text: str
    lowest: float
    highest: float

    @classmethod
    def parse(cls, text: str) -> "Interval":
        match = _INTERVAL.fullmatch(text)
        if match is None:
            raise TypeError(f"expected an interval such as '[0, 1)', found {text!r}")
        low, high = float(match[2]), float(match[3])
        return cls(
            text,
            low if match[1] == "[" else math.nextafter(low, math.inf),
            high if match[4] == "]" else math.nextafter(high, -math.inf),
        )


_FINITE = Interval.parse("(-inf, inf)")
_SIGNS_ARE_FREE = ContextVar("signs are free", default=False)


@stored("Signed")
@dataclasses.dataclass(frozen=True)
class Signed:
    """A number, an array or a schedule that may be below zero as a learning rate."""

    rate: Any

    def __call__(self, step: Array) -> Any:
        return self.rate(step)


class Dial:
    """A scalar that can be set while the rules, templates and plans that have it stay as they are.

    Attributes:
        value: What `Field.accept` has made of a number or a 0-d array that leaves its term on.
    """

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def undialed(value: Any) -> Any:
    return value.value if type(value) is Dial else value


@contextmanager
def signed_rates() -> Iterator[None]:
    """Let the optimizers made here have a rate of any sign: a host's scheduler may overshoot 0."""
    token = _SIGNS_ARE_FREE.set(True)
    try:
        yield
    finally:
        _SIGNS_ARE_FREE.reset(token)


class Field(NamedTuple):
    """What an annotation says about one argument."""

    label: str
    spec: dataclasses.Field[Any]
    interval: Interval | None  # None for a static field
    optional: bool
    choices: tuple[Any, ...]
    is_resolved: bool = False  # whether its owner's code sees only what `at` makes of it

    def default(self) -> Any:
        """Return the default, or `dataclasses.MISSING`."""
        factory = self.spec.default_factory
        return self.spec.default if factory is dataclasses.MISSING else factory()

    def is_off(self, value: Any) -> bool:
        """Tell whether `value` removes this field's term from the rule."""
        return self.optional and (value is None or (type(value) in (int, float) and value == 0))

    def is_schedule(self, value: Any) -> bool:
        value = value.rate if type(value) is Signed else value
        return self.interval is not None and callable(value) and backend_of(value) is None

    def accept(self, value: Any) -> Any:
        """Check an argument and return it in the form in which it is stored."""
        if self.interval is None:
            if isinstance(value, np.bool_ | np.integer):  # torch.load refuses NumPy's scalars
                value = value.item()
            if self.choices and (backend_of(value) is not None or value not in self.choices):
                options = ", ".join(map(repr, self.choices))
                hint = suggest(str(value), (c for c in self.choices if isinstance(c, str)))
                raise ValueError(f"{self.label} must be one of {options}, found {value!r}.{hint}")
            return value
        if self.is_off(value) or isinstance(value, Operand | Dial):
            return value
        if type(value) is Signed or self._may_be_negative(value):
            rate = self._signed()._accepted(value.rate if type(value) is Signed else value)
            return Signed(rate) if self.is_resolved else rate
        return self._accepted(value)

    def _may_be_negative(self, value: Any) -> bool:
        if not (self.spec.name == "lr" and _SIGNS_ARE_FREE.get()):
            return False
        return not (isinstance(value, numbers.Real) and float(value) >= 0)

    def _signed(self) -> "Field":
        return self._replace(interval=_FINITE)

    def _accepted(self, value: Any) -> Any:
        if self.is_schedule(value):
            return value
        number = self.read(value)
        # np.float64 would widen float32 arrays, and torch.load refuses it.
        return value if type(value) is int or not isinstance(value, numbers.Real) else number

    def read(self, value: Any, origin: str = "") -> Any:
        """Check a number or 0-d array. Return a float if it is in CPU memory, else the array."""
        assert self.interval is not None
        if type(value) is not float:
            value = self._as_number(value, origin)
            if type(value) is not float:
                return value
        if not self.interval.lowest <= value <= self.interval.highest:
            raise ValueError(f"{self.label} must be in {self.interval.text}, found {value}{origin}")
        return value

    def at(self, value: Any, step: Array, every: int = 1) -> Any:
        """Return a scalar after `step` calls, as `read` does. The step may be an int.

        Args:
            every: The calls that make one step for a schedule.
        """
        if self.interval is None:  # a host asks for the rate, also where that is a static field
            return value
        value = undialed(value)
        if type(value) is Signed:
            return self._signed().at(value.rate, step, every)
        if not self.is_schedule(value):
            return self.read(value)
        backend = backend_of(step)
        count: Any = step if type(step) is int else backend and backend.numpy_view(step)

        def on_backend() -> Any:
            return value(backend.xp.asarray(step // every) if backend and every > 1 else step)

        if count is None:
            return self.read(on_backend(), " from its schedule")
        count = count // every
        try:
            # NumPy computes in float64, so a schedule gives the same numbers on every backend.
            # In int32, a product such as step * batch_size would wrap.
            result = value(np.array(count, np.int64))
        except (TypeError, AttributeError):
            if isinstance(step, np.ndarray | int):
                raise
            result = on_backend()  # it is written for this backend alone
        return self.read(result, f" from its schedule at step {count}")

    def _as_number(self, value: Any, origin: str) -> Any:
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            try:
                return float(value)
            except OverflowError:
                raise ValueError(f"{self.label} is too large for a float{origin}") from None
        backend = backend_of(value)
        if backend is None or not backend.is_real(value):
            raise TypeError(
                f"{self.label} must be a real number, a 0-d array or a schedule, "
                f"found {type_name(value)} {value!r}{origin}"
            )
        if tuple(value.shape) != ():
            raise ValueError(f"{self.label} must be 0-d, found shape {tuple(value.shape)}{origin}")
        view = backend.numpy_view(value)
        return value if view is None else float(view)


def read_fields(cls: type) -> dict[str, Field]:
    """Describe each field of the dataclass `cls`, with `lr` first."""
    specs = sorted(dataclasses.fields(cls), key=lambda spec: spec.name != "lr")
    return {spec.name: _read_field(cls, _with_new_default(cls, spec)) for spec in specs}


def _with_new_default(cls: type, spec: dataclasses.Field[Any]) -> dataclasses.Field[Any]:
    """Honour a subclass's plain `lr = 0.1`, which a dataclass ignores for want of an annotation."""
    for base in cls.__mro__:
        if annotates(base, spec.name):
            break
        if spec.name in vars(base) and not inspect.isdatadescriptor(vars(base)[spec.name]):
            spec = copy.copy(spec)
            spec.default, spec.default_factory = getattr(base, spec.name), dataclasses.MISSING
            break
    return spec


def _read_field(cls: type, spec: dataclasses.Field[Any]) -> Field:
    label, is_resolved = f"{cls.__name__}: {spec.name}", getattr(cls, "_is_resolved", False)
    owner = next(base for base in cls.__mro__ if annotates(base, spec.name))
    members = list(list_alternatives(spec.type, partial(_resolve, owner, spec.name)))
    hints = [member.hint for member in members]
    for member in members:
        if _RUN_TIME in member.notes:
            stated = [n for n in member.notes if isinstance(n, str) and n.startswith(("[", "("))]
            usual = "[0, inf)" if spec.name == "lr" else "(-inf, inf)"
            interval = Interval.parse(stated[-1] if stated else usual)
            return Field(label, spec, interval, NoneType in hints, (), is_resolved)
    choices = list(map(_list_values, hints))
    return Field(label, spec, None, False, sum(choices, ()) if all(choices) else ())


def _list_values(hint: Any) -> tuple[Any, ...]:
    """Return the values of a type that has only a few, and otherwise none."""
    if get_origin(hint) is Literal:
        return get_args(hint)
    return (False, True) if hint is bool else (None,) if hint is NoneType else ()


def _resolve(owner: type, field: str, text: str) -> Any:
    """Evaluate a postponed annotation, even one whose names were local or for type checkers."""
    scope = vars(typing) | getattr(sys.modules.get(owner.__module__), "__dict__", {})
    inner = {name: x for name, x in vars(owner).items() if not annotates(owner, name)}
    text = re.sub(r"\b(\w+\.)*Scalar\b", "Scalar", text)
    try:
        return eval(text, scope | inner | {"Scalar": Scalar})
    except (NameError, AttributeError):
        if re.search(r"\bScalar\b", text):
            raise TypeError(f"cannot read the annotation of {owner.__name__}.{field}") from None
        return object
