"""The standard's names for a library that has its own, and the error for one that is missing."""

from collections.abc import Callable
from typing import Any

from xpoptim._util.typing import Array


class LackingError(AttributeError):
    """A library cannot do something that the standard has a name for."""

    def __init__(self, library: str, name: str) -> None:
        super().__init__(f"{library} has no {name}, which this step needs")


def pick_functions(module: Any, names: str, prefix: str = "") -> dict[str, Any]:
    """Return those of `names` that this version of `module` has."""
    return {x: getattr(module, prefix + x) for x in names.split() if hasattr(module, prefix + x)}


class Facade:
    """A namespace with only the names that are listed, so none can have another meaning by chance.

    Args:
        same: The names under which `module` has what the standard means.
    """

    def __init__(self, library: str, module: Any, same: str, /, **own: Any) -> None:
        self.__name__ = library
        vars(self).update(pick_functions(module, same), **own)

    def __getattr__(self, name: str) -> Any:
        raise LackingError(self.__name__, name)


def clip_by(maximum: Callable[..., Array], minimum: Callable[..., Array]) -> Callable[..., Array]:
    """Make the standard's `clip`, whose bounds are optional arrays."""

    def clip(x: Array, min: Array = None, max: Array = None) -> Array:
        x = x if min is None else maximum(x, min)
        return x if max is None else minimum(x, max)

    return clip
