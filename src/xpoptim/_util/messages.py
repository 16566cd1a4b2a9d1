"""Pieces shared by error messages."""

import difflib
from collections.abc import Iterable, Sequence


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of `choices`, or "" when none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[near[0]]!r}?" if near else ""


def parameter(name: str) -> str:
    """Refer to a parameter. A bare array has the empty name."""
    return f"parameter {name!r}" if name else "the parameter"


def type_name(value: object) -> str:
    """Name the type of `value`, with its top-level package."""
    package = type(value).__module__.partition(".")[0]
    return type(value).__name__ if package == "builtins" else f"{package}.{type(value).__name__}"


def some(names: Sequence[str]) -> str:
    """List the first few of `names`."""
    return ", ".join(map(repr, names[:4])) + f" and {len(names) - 4} more" * (len(names) > 4)
