"""All that a rule computes with, its scalars apart, as a key that keeps no array alive."""

import dataclasses
import dis
import hashlib
import sysconfig
import weakref
from collections.abc import Hashable, Mapping, Set
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from xpoptim._backends import backend_of
from xpoptim._util.objects import attributes

_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})
_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_WRAPPED = {property: "fget", staticmethod: "__func__", classmethod: "__func__"}


def is_constant(value: Any) -> bool:
    """Tell whether the fingerprint of `value` can never change."""
    return all(map(is_constant, value)) if type(value) is tuple else type(value) in _ATOMS


def is_ours(code: type | FunctionType) -> bool:
    return str(code.__module__).partition(".")[0] in ("xpoptim", "builtins")


def fingerprint(value: Any) -> Hashable:
    """Return a key that is equal only for values with which a rule computes the same."""
    return _of(value, {})


def _of(value: Any, seen: dict[int, tuple[int, Any]]) -> Hashable:
    kind: Any = type(value)
    if kind in _ATOMS:
        return kind, repr(value) if kind is float else value  # 0.0 == -0.0, and 1 == 1.0 == True
    if (backend := backend_of(value)) is not None:
        with backend.untracked():
            view = backend.numpy_view(value)
        if view is None:
            return Same(value), backend.version(value)
        digest = hashlib.sha256(np.ascontiguousarray(view).reshape(-1).view(np.uint8).data).digest()
        return kind, view.dtype, view.shape, digest
    if kind is tuple:
        return kind, *[_of(item, seen) for item in value]
    if id(value) in seen:  # a cycle, or at least nothing new
        return seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, tuple | list | Set | Mapping):
        items = value.items() if isinstance(value, Mapping) else value
        return kind, *[_of(item, seen) for item in items]
    if isinstance(value, type):
        return value, _code(value, seen)
    if kind is FunctionType:
        return _code(value, seen)
    held = _of(tuple(attributes(value).items()), seen), _code(kind, seen)
    if dataclasses.is_dataclass(value):
        return kind, held
    with suppress(TypeError):  # the object may have more to it than Python can see
        if kind.__hash__ is not object.__hash__:
            return kind, hash(value), value, held
    return Same(value), held


def _code(owner: Any, seen: dict[int, tuple[int, Any]]) -> Hashable:
    """Describe a class or a function, which a notebook's autoreload patches in place.

    Of the names that it uses, constants and functions count. A list that it appends to does not.
    """
    if isinstance(owner, type):
        bases = (vars(base) for base in owner.__mro__ if not is_ours(base))
        used = [getattr(x, _WRAPPED.get(type(x), ""), x) for base in bases for x in base.values()]
        return tuple([_of(x, seen) for x in used if _counts(x)])
    if is_ours(owner) or owner.__code__.co_filename.startswith(_INSTALLED):
        return owner.__code__, Same(owner)
    found = [*(owner.__defaults__ or ()), *(owner.__kwdefaults__ or {}).values()]
    for cell in owner.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            found.append(cell.cell_contents)
    identity = None if all(map(_counts, found)) else Same(owner)
    found += map(owner.__globals__.get, _global_names(owner.__code__))
    return owner.__code__, identity, *[_of(x, seen) for x in found if _counts(x)]


def _counts(value: Any) -> bool:
    return type(value) is FunctionType or is_constant(value)


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    names = [x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"]
    inner = (_global_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return tuple(dict.fromkeys([*names, *(name for some in inner for name in some)]))


class Same:
    """Equals only what stands for the very same object, and only while that lives."""

    def __init__(self, value: object) -> None:
        self._id = id(value)
        try:
            self._reference: Any = weakref.ref(value)
        except TypeError:
            self._reference = lambda: value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self._reference() is other._reference() is not None

    def __hash__(self) -> int:
        return self._id
