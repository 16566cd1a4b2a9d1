"""All that a rule computes with, its scalars apart, as a key that keeps no array alive."""

import dataclasses
import hashlib
import random
import weakref
from collections.abc import Hashable, Iterator, Mapping, Set
from contextlib import suppress
from functools import lru_cache, partial, singledispatch
from types import BuiltinMethodType, FunctionType, GenericAlias, MethodType, ModuleType
from typing import Any

import numpy as np

from xpoptim._backends import backend_of
from xpoptim._core import reads
from xpoptim._util.objects import attributes

_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})
_WRAPPED = {property: "fget", staticmethod: "__func__", classmethod: "__func__"}
_CONTAINERS = (tuple, list, Set, Mapping)
_MACHINERY = ("__", "_abc_", "_fields")  # how the names start that a class is given unasked
_CONSTRUCTORS = ("__init__", "__post_init__")  # what these leave behind counts as attributes
_ANNOTATING = "__annotate_func__"  # Python 3.14's, which no step calls
_OF_NAMED_TUPLES = ("_make", "_replace", "_asdict")
_DISPATCHING = singledispatch(repr).__code__  # type: ignore[attr-defined]
_MOST_FUNCTIONS = 500  # to look at more on every step would take longer than an eager one


def is_constant(value: Any) -> bool:
    """Tell whether the fingerprint of `value` can never change."""
    return all(map(is_constant, value)) if type(value) is tuple else type(value) in _ATOMS


def is_ours(code: type | FunctionType) -> bool:
    return _package(code.__module__) in ("xpoptim", "builtins")


@lru_cache(maxsize=1024)
def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


class Survey:
    """Takes the fingerprints of one rule's class and fields.

    Attributes:
        unsteady: The name of something among them that no key can describe, such as a source of
            random numbers, or "". Nothing that was traced for such a rule can be used again.
    """

    def __init__(self, rule: type) -> None:
        self.unsteady = ""
        self._functions = 0
        self._seen: dict[int, tuple[int, Any]] = {}
        # The rule's own packages are the user's code, even if they are installed.
        self._homes = {_package(base.__module__) for base in rule.__mro__}

    def fingerprint(self, value: Any) -> Hashable:
        """Return a key that is equal only for values with which a rule computes the same."""
        try:
            return self._of(value)
        except RecursionError:
            return self._give_up(value)

    def _give_up(self, value: Any) -> Hashable:
        name = getattr(value, "__qualname__", type(value).__name__)
        self.unsteady = self.unsteady or str(name)
        return name, Same(value.__self__ if _is_bound(value) else value)

    def _is_foreign(self, code: FunctionType | type) -> bool:
        if is_ours(code):
            return True
        return reads.is_installed(code) and _package(code.__module__) not in self._homes

    def _of(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in _ATOMS:
            return kind, repr(value) if kind is float else value  # 0.0 == -0.0, 1 == 1.0 == True
        if kind is tuple:
            return kind, *map(self._of, value)
        if kind is GenericAlias:  # such as `list[int]`, which does what `list` does
            return self._of(value.__origin__)
        if kind is reads.Unsteady:
            self.unsteady = self.unsteady or value.name
            return kind, value.name
        if id(value) in self._seen:  # a cycle, or at least nothing new
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if kind is FunctionType:
            return self._of_function(value)
        if isinstance(value, type):
            is_source = self._is_foreign(value) and reads.is_random(value)
            if is_source:
                return self._give_up(value)
            return value, self._of_class(value), self._of_constructors(value)
        if kind is BuiltinMethodType and not _is_bound(value):
            return value if reads.is_steady(value) else self._give_up(value)
        if (backend := backend_of(value)) is not None:
            with backend.untracked():
                view = backend.numpy_view(value)
            if view is None:
                return Same(value), backend.version(value)
            content = np.ascontiguousarray(view).reshape(-1).view(np.uint8).data
            return kind, view.dtype, view.shape, hashlib.sha256(content).digest()
        if isinstance(value, _CONTAINERS):
            return kind, *map(self._of, value.items() if isinstance(value, Mapping) else value)
        if self._is_unsteady(value):
            return self._give_up(value)
        if _is_bound(value):
            function = getattr(value, "__func__", None)
            is_known = type(function) is FunctionType and not self._is_foreign(function)
            return self._of(value.__self__), self._of(function) if is_known else value.__name__
        return self._of_object(value)

    def _is_unsteady(self, value: Any) -> bool:
        """Tell whether an object, or a method of one, may give something else at each use."""
        code: Any = type(value)  # if it is such as a partial, its attributes say the rest
        is_source = isinstance(value, Iterator | random.Random) or code.__name__ == "Generator"
        if is_source or reads.is_random(value):
            return True
        if _is_bound(value):
            owner = value.__self__
            code = owner if isinstance(owner, type) else type(owner)
            is_data = code in _ATOMS or issubclass(code, _CONTAINERS)
            if is_data or (owner is not code and backend_of(owner) is not None):
                return False
        return callable(value) and self._is_foreign(code) and not reads.is_steady(code)

    def _of_object(self, value: Any) -> Hashable:
        kind: Any = type(value)
        is_theirs = callable(value) and reads.package_of(value) in ("numpy", "jax")
        if is_theirs and not isinstance(value, partial):  # a function, in whatever wrapping
            return Same(value), self._of_wrapped(value)
        memos = getattr(kind, "_MEMOS", ())  # an optimizer's, which change as it is used
        own = tuple([item for item in attributes(value).items() if item[0] not in memos])
        held = self._of(own), self._of_class(kind)
        if dataclasses.is_dataclass(value):
            return kind, held
        with suppress(TypeError):  # the object may have more to it than Python can see
            if kind.__hash__ is not object.__hash__:
                return kind, hash(value), value, held
        return Same(value), held

    def _of_class(self, kind: type) -> Hashable:
        """Describe the code, which a notebook's autoreload patches in place, and the attributes."""
        keys = []
        for base in kind.__mro__:
            if self._is_foreign(base):
                continue
            for name, held in vars(base).items():
                x = getattr(held, _WRAPPED[type(held)]) if type(held) in _WRAPPED else held
                if type(x) is FunctionType:
                    counts = not (name in (*_CONSTRUCTORS, _ANNOTATING) or _is_generated(name, x))
                else:
                    counts = not name.startswith(_MACHINERY)
                if counts:
                    keys.append(self._of(x))
        return tuple(keys)

    def _of_constructors(self, kind: type) -> Hashable:
        """A step may make an object of a class that it names. An optimizer's is for `super`."""
        bases = () if hasattr(kind, "_MEMOS") else kind.__mro__
        own = [vars(base) for base in bases if not self._is_foreign(base)]
        return self._of(tuple(members.get(name) for members in own for name in _CONSTRUCTORS))

    def _of_wrapped(self, wrapper: Any) -> Hashable:
        """Describe the user's function inside a library's object, such as an `np.vectorize`."""
        if isinstance(wrapper, np.ufunc) and wrapper.__name__.endswith("(vectorized)"):
            return self._give_up(wrapper)  # it hides its function
        return self._of(getattr(wrapper, "pyfunc", getattr(wrapper, "__wrapped__", None)))

    def _of_function(self, function: FunctionType) -> Hashable:
        if function.__code__ is _DISPATCHING:
            return self._of(vars(function)["registry"])
        if self._is_foreign(function):
            if not reads.is_steady(function):
                return self._give_up(function)
            # It may be a library's closure around the user's code, as `jax.vmap` returns.
            cells = reads.read_cells(function).values()
            held = tuple(x for x in cells if isinstance(x, FunctionType | MethodType | partial))
            return function.__code__, Same(function), self._of(held)
        self._functions += 1
        if self._functions > _MOST_FUNCTIONS:
            return self._give_up(function)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        return function.__code__, *map(self._of, (*defaults, *reads.read_values(function)))


def _is_generated(name: str, method: FunctionType) -> bool:
    """Tell whether the standard library has written a method, as for a dataclass or an enum."""
    is_special = name.startswith("_") and name.endswith("_") and name != "__call__"
    is_special = is_special or name in _OF_NAMED_TUPLES
    return is_special and (method.__code__.co_filename == "<string>" or reads.is_installed(method))


def _is_bound(value: Any) -> bool:
    is_method = isinstance(value, MethodType | BuiltinMethodType)
    return is_method and not isinstance(value.__self__, ModuleType | None)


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
