"""The arguments of an optimizer, and which of two libraries' names mean the same."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from xpoptim._util.annotations import signature_of

REQUIRED = inspect.Parameter.empty

_SYNONYMS = {
    r"learningrate|stepsize": "lr",
    r"e": "eps",
    r"epsilon(\d?)": r"eps\1",
    r"(?:b|betas)(\d)": r"beta\1",
    r"wd|\w*weightdecay(rate)?": "weightdecay",
    r"usenesterov": "nesterov",
}


class Place(NamedTuple):
    """An argument, or one item of it."""

    argument: str
    item: int | None = None

    def __str__(self) -> str:
        return self.argument if self.item is None else f"{self.argument}[{self.item}]"

    @property
    def meaning(self) -> str:
        """A name that is equal for the usual spellings.

        >>> {place.meaning for place in (Place("betas", 1), Place("beta_2"), Place("b2"))}
        {'beta2'}
        """
        name = self.argument.lower().replace("_", "")
        if self.item is not None:
            name += str(self.item + 1)
        if name.startswith(("decoupled", "corrected", "cautious")):  # these say how, not how much
            return name
        for pattern, meaning in _SYNONYMS.items():
            if found := re.fullmatch(pattern, name):
                return found.expand(meaning)
        return name

    def read(self, arguments: Mapping[str, Any]) -> Any:
        value = arguments[self.argument]
        return value if self.item is None else value[self.item]

    def write(self, arguments: Mapping[str, Any], value: Any) -> dict[str, Any]:
        """Return this place's whole argument, with `value` in it."""
        if self.item is not None:
            items = list(arguments[self.argument])
            items[self.item] = value
            value = tuple(items)
        return {self.argument: value}


def list_places(arguments: Mapping[str, Any]) -> Iterator[Place]:
    for argument, value in arguments.items():
        items = range(len(value)) if isinstance(value, tuple | list) else [None]
        yield from (Place(argument, item) for item in items)


def write_all(arguments: Mapping[str, Any], values: Mapping[Place, Any]) -> dict[str, Any]:
    """Return the arguments that `values` change."""
    changes: dict[str, Any] = {}
    for place, value in values.items():
        changes |= place.write({**arguments, **changes}, value)
    return changes


def read_defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the default of each named argument, or `REQUIRED`.

    A class whose `**kwargs` go to its base has the base's optional arguments too.
    """
    defaults: dict[str, Any] = {}
    bases: tuple[Any, ...] = function.__mro__[1:-1] if isinstance(function, type) else ()
    for owner in (function, *(base for base in bases if "__init__" in vars(base))):
        parameters = signature_of(owner).parameters.values()
        for one in parameters:
            is_named = one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
            if is_named and (owner is function or one.default is not REQUIRED):
                defaults.setdefault(one.name, one.default)
        if all(one.kind is not one.VAR_KEYWORD for one in parameters):
            break
    return defaults


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def spell(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in arguments.items())
