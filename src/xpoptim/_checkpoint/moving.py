"""Carrying a run to a model that names or lays out its weights differently."""

import glob
import operator
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any

from xpoptim._checkpoint.container import Stored
from xpoptim._checkpoint.manifest import Entry
from xpoptim._groups import Groups
from xpoptim._messages import parameter, suggest, type_name
from xpoptim._patterns import first_matches
from xpoptim._rule import Rule
from xpoptim._rules.muon import Muon
from xpoptim._typing import Array

Axes = tuple[int, ...]

_TRANSPOSED: dict[str | None, Any] = {
    None: "transposed",
    "original": "transposed",
    "transposed": "original",
}


class UnfollowableError(Exception):
    """The saved optimizer cannot be expressed under the new names."""


def new_names(saved: Sequence[str], rename: Mapping[str, str]) -> dict[str, str]:
    """Return the new name of every saved one."""
    known = set(saved)
    for old, new in _items(rename, "rename"):
        if old not in known:
            hint = suggest(old, saved)
            raise ValueError(f"rename has {old!r}, but the file has no such parameter.{hint}")
        if not isinstance(new, str):
            raise TypeError(f"rename must give {old!r} a string, found {type_name(new)}")
    sources: dict[str, str] = {}
    for old in saved:
        new = rename.get(old, old)
        if sources.setdefault(new, old) != old:
            raise ValueError(f"rename gives both {sources[new]!r} and {old!r} the name {new!r}")
    return {old: new for new, old in sources.items()}


def checked_axes(
    permute: Mapping[str, Sequence[int]], entries: Mapping[str, Entry], stored: Mapping[str, Stored]
) -> dict[str, Axes]:
    """Return each permutation, having checked that the parameter's slots can follow it."""
    keys = {name: entry.value for name, entry in entries.items() if entry.value is not None}
    checked = {}
    for name, given in _items(permute, "permute"):
        if name not in keys:
            raise ValueError(
                f"permute has {name!r}, but no parameter has that name after rename."
                + suggest(name, keys)
            )
        shape = stored[keys[name]].shape
        try:
            axes = tuple(axis + len(shape) * (axis < 0) for axis in map(operator.index, given))
        except TypeError:
            raise TypeError(f"permute must give {name!r} a tuple of axes: {given!r}") from None
        if sorted(axes) != list(range(len(shape))):
            raise ValueError(
                f"permute gives {name!r} the axes {given}, expected an order of its {len(shape)}"
            )
        for key in entries[name].arrays():
            if stored[key].shape not in (shape, ()):
                raise ValueError(
                    f"cannot permute {parameter(name)}: its slot {key!r} has shape "
                    f"{stored[key].shape}, which is neither 0-d nor {shape}"
                )
        checked[name] = axes
    return checked


def _items(mapping: Any, argument: str) -> list[tuple[str, Any]]:
    if not isinstance(mapping, Mapping) or not all(isinstance(key, str) for key in mapping):
        raise TypeError(f"{argument} must be a dict with names as its keys, found {mapping!r}")
    return list(mapping.items())


def regrouped(member: Any, names: Mapping[str, str]) -> Any:
    """Make a `Groups` give every parameter the same optimizer under its new name."""
    if not isinstance(member, Groups) or not isinstance(member.members, Mapping):
        return member
    patterns = tuple(member.members)
    before, after = (first_matches(patterns, tuple(x)) for x in (names, names.values()))
    if before == after:
        return member
    groups: dict[int, list[str]] = {}
    for new, position in zip(names.values(), before, strict=True):
        groups.setdefault(position, []).append(new)
    exact = {}
    for position, (pattern, inner) in enumerate(member.members.items()):
        group = groups.get(position, [])
        if len(group) > 1 and getattr(inner, "_may_clip", False):  # one norm needs one entry
            exact[_pattern_for(group, list(names.values()), pattern)] = inner
        else:
            exact |= dict.fromkeys(map(glob.escape, group), inner)
    return Groups(
        exact, by_ndim=member.by_ndim, default=member.default, require_match=member.require_match
    )


def _pattern_for(group: list[str], names: list[str], old: str) -> str:
    """Return a glob that selects just `group` from `names`."""
    start = _common_start(group)
    end = _common_start([name.removeprefix(start)[::-1] for name in group])[::-1]
    for pattern in (old, f"{glob.escape(start)}*{glob.escape(end)}"):
        if [name for name in names if fnmatchcase(name, pattern)] == group:
            return pattern
    raise UnfollowableError(
        f"clips the parameters that match {old!r} by one norm, and after rename no one pattern "
        "selects them: pass the optimizer as load(..., opt=...)"
    )


def _common_start(texts: list[str]) -> str:
    shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in shared)


def muon_flips(
    rules: Mapping[str, Rule], params: Mapping[str, Array], axes: Mapping[str, Axes]
) -> bool:
    """Tell whether Muon, whose step depends on which axis is the output, must be `flipped`."""
    flips = {
        axes.get(name) == (1, 0): name
        for name, rule in rules.items()
        if len(set(params[name].shape)) > 1 and any(map(_is_oriented, rule._walk()))
    }
    if len(flips) > 1:
        raise ValueError(
            f"permute transposes {flips[True]!r} but not {flips[False]!r}, and Muon scales its "
            "step by rows over columns: pass opt= with an adjust_lr_fn that suits each"
        )
    return True in flips


def flipped(member: Any) -> Any:
    """Make a Muon take the same steps on transposed matrices."""
    if not _is_oriented(member):
        return member
    return member.replace(adjust_lr_fn=_TRANSPOSED[member.adjust_lr_fn])


def _is_oriented(member: Any) -> bool:
    return isinstance(member, Muon) and member.adjust_lr_fn in _TRANSPOSED
