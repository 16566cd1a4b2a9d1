"""The arguments of `load` that say where arrays go."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from xpoptim._compose.patterns import list_unmatched, matches
from xpoptim._util.messages import suggest, type_name
from xpoptim._util.typing import Shape

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str | None]
Permute: TypeAlias = Mapping[str, Sequence[int]]


def find_new_names(saved: Sequence[str], rename: Rename | None) -> dict[str, str]:
    """Return the new name of every saved one."""
    if callable(rename):
        rename = {old: new for old in saved if (new := rename(old)) is not None}
    rename, known, given = check_keys(rename, "rename", " or a function,"), set(saved), {}
    for old in sorted(rename, key=len):  # so that an inner layer, or an array, has the last word
        new = rename[old]
        if not isinstance(new, str):
            raise TypeError(f"rename must give {old!r} a string, found {type_name(new)}")
        if old in known:
            given[old] = new
        elif inside := [name for name in saved if name.startswith(f"{old}.")]:
            given |= {name: (new + name.removeprefix(old)).removeprefix(".") for name in inside}
        else:
            hint = suggest(old, saved)
            raise ValueError(f"rename has {old!r}, but the file has no such parameter.{hint}")
    sources: dict[str, str] = {}
    for old in saved:
        new = given.get(old, old)
        if sources.setdefault(new, old) != old:
            raise ValueError(f"rename gives both {sources[new]!r} and {old!r} the name {new!r}")
    return {old: new for new, old in sources.items()}


def check_keys(mapping: Any, argument: str, other: str = "") -> Mapping[str, Any]:
    mapping = {} if mapping is None else mapping
    if not isinstance(mapping, Mapping) or not all(isinstance(key, str) for key in mapping):
        raise TypeError(
            f"{argument} must be a dict with names as its keys,{other} found {mapping!r}"
        )
    return mapping


def check_orders(permute: Permute | None, shapes: Mapping[str, Shape]) -> dict[str, list[int]]:
    orders = {}
    for name, given in check_keys(permute, "permute").items():
        if name not in shapes:
            raise ValueError(
                f"permute has {name!r}, but no parameter has that name after rename."
                + suggest(name, shapes)
            )
        rank = len(shapes[name])
        try:
            orders[name] = [axis + rank * (axis < 0) for axis in map(operator.index, given)]
        except TypeError:
            raise TypeError(f"permute must give {name!r} a tuple of axes: {given!r}") from None
        if sorted(orders[name]) != list(range(rank)):
            raise ValueError(
                f"permute gives {name!r} the axes {given}, expected an order of its {rank}"
            )
    return orders


def find_skipped(names: Sequence[str], skip: str | Iterable[str]) -> set[str]:
    """Return the names that match a pattern of `skip`."""
    patterns, names = (skip,) if isinstance(skip, str) else tuple(skip), tuple(names)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip must be patterns for names, found {skip!r}")
    for pattern in list_unmatched(patterns, names):
        raise ValueError(f"skip has {pattern!r}, which matches no buffer.{suggest(pattern, names)}")
    return {name for name, own in zip(names, matches(patterns, names), strict=True) if own}
