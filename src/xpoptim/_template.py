"""From a rule to the engine's formula: its static fields, with a gap for each scalar."""

from collections.abc import Hashable, Iterator
from typing import Any

from xpoptim._cache import Cache
from xpoptim._fields import Field
from xpoptim._fingerprint import fingerprint, is_constant
from xpoptim._ir.formula import Formula
from xpoptim._optimizer import Optimizer
from xpoptim._typing import Array

_GAP = object()
_KEYS = Cache(1 << 16)


class Template:
    """A rule's class and fields, those of its inner rules included.

    Attributes:
        constant: Its one formula, if neither a scalar nor a static field can ever change.
    """

    def __init__(self, rule: Optimizer) -> None:
        self._kind = type(rule)
        self._scalars: list[tuple[Field, Any]] = []
        self._lazy = any(getattr(member, "lazy", False) for member in rule._walk())
        self._is_frozen = True
        self._fields: dict[str, Any] = {}
        for key, field in rule._fields.items():
            value = rule.__dict__[key]
            if field.interval is None:
                self._fields[key] = self._static(value)
            elif field.is_off(value):
                self._fields[key] = None
            else:
                self._fields[key] = _GAP
                self._scalars.append((field, value))
        self._key: Hashable = None
        self.constant: Formula | None = None
        if self._is_frozen and all(type(value) in (float, int) for _, value in self._scalars):
            self.constant = self._formula(tuple([float(value) for _, value in self._scalars]))

    def _static(self, value: Any) -> Any:
        """Replace the rules in a static field by their templates, and take over their scalars."""
        if type(value) is tuple:
            return tuple([self._static(item) for item in value])
        if not isinstance(value, Optimizer):
            self._is_frozen &= is_constant(value)
            return value
        outer, inner = self._kind.__name__, getattr(value, "_template", None)
        if not isinstance(inner, Template):
            raise TypeError(f"{outer} can wrap only a Rule, found {type(value).__name__}")
        if value._steps_itself():
            raise TypeError(f"{outer} would skip the step of {type(value).__name__}")
        self._scalars += inner._scalars
        self._is_frozen &= inner._is_frozen
        return inner

    @property
    def key(self) -> Hashable:
        """The same object for all rules that differ only in the values of their scalars."""
        if self._key is None or not self._is_frozen:
            self._key = _KEYS.get((self._kind, *map(_identity, self._fields.values())), object)
        return self._key

    def at(self, step: Array) -> Formula:
        """Return the formula after `step` steps."""
        if self.constant is not None:
            return self.constant
        return self._formula(tuple([field.at(value, step) for field, value in self._scalars]))

    def _formula(self, scalars: tuple[Any, ...]) -> Formula:
        kinds = tuple(map(type, scalars))
        key = self.key if kinds.count(float) == len(kinds) else (self.key, kinds)
        return Formula(self._kind.__name__, key, scalars, self.fill, self._lazy)

    def fill(self, scalars: Iterator[Any]) -> Any:
        """Return the rule that `update` is called on, with `scalars` in the gaps."""
        rule = object.__new__(self._kind)
        rule.__dict__.update({key: _filled(value, scalars) for key, value in self._fields.items()})
        return rule


def _identity(value: Any) -> Hashable:
    if type(value) is tuple:
        return tuple(map(_identity, value))
    if value is _GAP:
        return ...
    return value.key if isinstance(value, Template) else fingerprint(value)


def _filled(value: Any, scalars: Iterator[Any]) -> Any:
    if type(value) is tuple:
        return tuple([_filled(item, scalars) for item in value])
    if isinstance(value, Template):
        return value.fill(scalars)
    return next(scalars) if value is _GAP else value
