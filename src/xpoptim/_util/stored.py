"""Giving a private class a name in `xpoptim.stored`, so that no file records where it lives."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

_Named = TypeVar("_Named", bound=Callable[..., Any])

MODULE = "xpoptim.stored"
CLASSES: dict[str, Any] = {}
"""Those whose modules have been imported so far, by their stored names."""


def pickle_as(value: Any, module: str, name: str) -> None:
    """Have pickles call a class or a function `name` in `module`, where it must be found."""
    value.__module__, value.__qualname__ = module, name


def stored(name: str) -> Callable[[_Named], _Named]:
    """Have pickles call a class or a function `xpoptim.stored.<name>`. That module must list it."""

    def rename(kind: _Named) -> _Named:
        # cloudpickle stores a bound method by the path of its function.
        for key, member in vars(kind).items():
            if inspect.isfunction(member) and member.__module__ == kind.__module__:
                pickle_as(member, MODULE, f"{name}.{key}")
        pickle_as(kind, MODULE, name)
        CLASSES[name] = kind
        return kind

    return rename
