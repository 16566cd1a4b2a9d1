"""A rule in two halves: what compiled code depends on, and the numbers that it is fed."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

from xpoptim._backends import backend_of
from xpoptim._fields import Field
from xpoptim._optimizer import Optimizer, hashable
from xpoptim._typing import Array

if TYPE_CHECKING:
    from xpoptim._rule import Rule

_RUN_TIME = object()


class Form:
    """A rule's class and static fields, with a gap for each scalar. It holds no scalar's value.

    Equal forms are one object, so that looking up a plan hashes and compares only identities.
    """

    _known: ClassVar[WeakValueDictionary[Any, "Form"]] = WeakValueDictionary()

    def __init__(self, kind: type["Rule"], fields: dict[str, Any], size: int) -> None:
        self.kind = kind
        self.size = size
        self._fields = fields

    @classmethod
    def split(cls, rule: "Rule") -> tuple["Form", "Setting"]:
        """Return the form of `rule`, and its scalars, those of its inner rules included."""
        scalars: list[tuple[Field, Any]] = []
        fields = {}
        for key, field in rule._fields.items():
            value = rule.__dict__[key]
            if field.interval is None:
                fields[key] = _hollow(value, scalars, rule)
            elif field.is_off(value):
                fields[key] = None
            else:
                fields[key] = _RUN_TIME
                scalars.append((field, value))
        identity = (type(rule), *map(hashable, fields.values()))
        form = cls._known.setdefault(identity, cls(type(rule), fields, len(scalars)))
        return form, Setting(scalars)

    def bind(self, scalars: Iterator[Any]) -> "Rule":
        """Return the rule that `update` is called on, with `scalars` in the gaps."""
        rule = object.__new__(self.kind)
        rule.__dict__.update({key: _fill(value, scalars) for key, value in self._fields.items()})
        return rule


def _hollow(value: Any, scalars: list[tuple[Field, Any]], owner: "Rule") -> Any:
    """Replace the rules in a static field by their forms, and collect their scalars."""
    if type(value) is tuple:
        return tuple([_hollow(item, scalars, owner) for item in value])
    if not isinstance(value, Optimizer):
        return value
    if not hasattr(value, "_split"):
        raise TypeError(
            f"{type(owner).__name__} can wrap only a Rule, found {type(value).__name__}"
        )
    if value._steps_itself():  # type: ignore[attr-defined]
        raise TypeError(f"{type(owner).__name__} would skip the step of {type(value).__name__}")
    form, setting = value._split
    scalars.extend(setting.scalars)
    return form


def _fill(value: Any, scalars: Iterator[Any]) -> Any:
    if type(value) is tuple:
        return tuple([_fill(item, scalars) for item in value])
    if isinstance(value, Form):
        return value.bind(scalars)
    return next(scalars) if value is _RUN_TIME else value


class Setting:
    """The scalars of a rule, as they were given."""

    def __init__(self, scalars: list[tuple[Field, Any]]) -> None:
        self.scalars = scalars
        literal = all(type(value) in (float, int) for _, value in scalars)
        self.fixed = tuple(float(value) for _, value in scalars) if literal else None

    def at(self, step: Array) -> tuple[Any, ...]:
        """Return each scalar after `step` steps: a checked float, or an array off the host."""
        if self.fixed is not None:
            return self.fixed
        return tuple(value_at(field, value, step) for field, value in self.scalars)


def value_at(field: Field, value: Any, step: Array) -> Any:
    """Evaluate one scalar."""
    if not field.is_schedule(value):
        return field.read(value)
    backend = backend_of(step)
    host = None if backend is None else backend.host_view(step)
    if host is None:
        return field.read(value(step), " from its schedule")
    try:
        # NumPy computes in float64, so that one schedule gives the same numbers on every backend.
        # In int32, a product such as step * batch_size would wrap.
        result = value(np.array(host, np.int64))
    except (TypeError, AttributeError):
        if isinstance(step, np.ndarray):
            raise
        result = value(step)  # it is written for this backend alone
    return field.read(result, f" from its schedule at step {host}")
