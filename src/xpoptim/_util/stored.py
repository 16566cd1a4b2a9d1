"""Giving a private class a name in `xpoptim.stored`, so that no file records where it lives."""

from collections.abc import Callable
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)

MODULE = "xpoptim.stored"
CLASSES: dict[str, Any] = {}
"""Those whose modules have been imported so far, by their stored names."""


def stored(name: str) -> Callable[[_Class], _Class]:
    """Have pickles call a class `xpoptim.stored.<name>`. That module must list the name."""

    def rename(kind: _Class) -> _Class:
        kind.__module__, kind.__qualname__ = MODULE, name
        CLASSES[name] = kind
        return kind

    return rename
