"""Optimizers, schedules and nests of arrays as JSON.

Only built-in classes are rebuilt, from a closed list. Anything else is recorded as code, by a name
that is for people to read and is never looked up.
"""

import dataclasses
import math
import numbers
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from xpoptim import schedules
from xpoptim._backends import backend_of
from xpoptim._compose.groups import Groups
from xpoptim._core.fields import Signed
from xpoptim._core.optimizer import Optimizer
from xpoptim._util.typing import Array


@cache
def _built_in() -> dict[tuple[str, str], type]:
    """Return the classes that a file may name, by kind and name."""
    package = sys.modules["xpoptim"]
    exported = {name: getattr(package, name) for name in package.__all__}
    curves = [Signed, schedules.inverse_loss_scale]
    curves += [getattr(schedules, name) for name in schedules.__all__]
    return {("schedule", kind.__name__): kind for kind in curves} | {
        ("optimizer", name): kind
        for name, kind in exported.items()
        if isinstance(kind, type) and issubclass(kind, Optimizer)
    }


def encode(
    value: Any,
    store: Callable[[Array], str],
    name_code: Callable[[Any], str | None] = lambda code: None,
) -> Any:
    """Return `value` as JSON data.

    Args:
        store: Puts an array in the file, and returns its key.
        name_code: May give an object that is not built in another name than its own.
    """

    def inner(item: Any) -> Any:
        return encode(item, store, name_code)

    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"float": str(float(value))}
    if backend_of(value) is not None:
        return {"array": store(value)}
    if type(value) in (list, tuple):
        items = list(map(inner, value))
        return items if type(value) is list else {"tuple": items}
    if isinstance(value, Mapping):
        return {"dict": [[inner(key), inner(item)] for key, item in value.items()]}
    return _encode_object(value, inner, name_code)


def _encode_object(
    value: Any, inner: Callable[[Any], Any], name_code: Callable[[Any], str | None]
) -> dict[str, Any]:
    kind = "optimizer" if isinstance(value, Optimizer) else "schedule"
    name = type(value).__name__
    if _built_in().get((kind, name)) is not type(value):
        named = value if hasattr(value, "__qualname__") else type(value)
        kind, name = "code", f"{getattr(named, '__module__', None)}.{named.__qualname__}"
        if not isinstance(value, Optimizer):
            return {kind: name_code(value) or name}
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Groups) and not isinstance(value.default, Optimizer | None):
        del fields["default"]  # having none differs from None, which freezes
    return {kind: name, "fields": {key: inner(item) for key, item in fields.items()}}


class Recipe(NamedTuple):
    """An optimizer, a schedule or code, as a file describes it."""

    kind: str
    name: str
    fields: dict[str, Any]

    def built_in(self) -> Any:
        """Return the class that this names, if it is in this release."""
        return _built_in().get((self.kind, self.name))


def decode(data: Any, fetch: Callable[[str], Any], build: Callable[[Recipe], Any]) -> Any:
    """Invert `encode`, with `fetch` for each array and `build` for each object, innermost first."""

    def inner(item: Any) -> Any:
        return decode(item, fetch, build)

    match data:
        case None | bool() | int() | float() | str():
            return data
        case list():
            return list(map(inner, data))
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"array": str(key)}:
            return fetch(key)
        case {"tuple": list(items)}:
            return tuple(map(inner, items))
        case {"dict": list(pairs)}:
            return {inner(key): inner(item) for key, item in pairs}
        case {"optimizer": str()} | {"schedule": str()} | {"code": str()}:
            (kind,) = data.keys() - {"fields"}
            fields = {key: inner(item) for key, item in data.get("fields", {}).items()}
            known = _built_in().get((kind, data[kind]))
            fields = dict(getattr(known, "_former_defaults", ())) | fields
            return build(Recipe(kind, data[kind], fields))
    raise ValueError(f"{data!r} is not a value")


def contents(data: Any) -> tuple[list[str], list[Recipe]]:
    """Check the syntax of `data`, and list the keys of its arrays and the objects that it names."""
    keys: list[str] = []
    calls: list[Recipe] = []
    decode(data, keys.append, calls.append)
    return keys, calls
