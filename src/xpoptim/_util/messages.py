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
    """Name the type of `value`, with its top-level package, or with the adapter that has it."""
    path = type(value).__module__.split(".")
    package = ".".join(path[: 3 if path[:2] == ["xpoptim", "adapters"] else 1])
    return type(value).__name__ if package == "builtins" else f"{package}.{type(value).__name__}"


def some(names: Sequence[str]) -> str:
    """List the first few of `names`."""
    return ", ".join(map(repr, names[:4])) + f" and {len(names) - 4} more" * (len(names) > 4)


def refuse_unknown(
    owner: str, given: Iterable[str], known: Iterable[str], error: type[Exception] = TypeError
) -> None:
    """Raise for the first of the arguments `given` that is not among those `known`."""
    spelled_out = {"learning_rate": "lr", "epsilon": "eps", "b1": "beta1", "b2": "beta2"}
    for key in given:
        if key not in known:
            hint = suggest(spelled_out.get(key, key), known)
            if key == "betas" and "beta2" in known:
                hint = " Pass beta1 and beta2."
            raise error(f"{owner} has no argument {key!r}.{hint}")


def refuse(owner: str, **asked: bool) -> None:
    """Raise for the first option that was asked for, would change the numbers, and is missing."""
    for option, given in asked.items():
        if given:
            raise ValueError(f"{owner}: {option} is not supported")
