"""Carrying a run to a model that names or lays out its weights differently."""

import glob
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import count, takewhile
from typing import Any

import numpy as np

from xpoptim._checkpoint.container import Stored
from xpoptim._checkpoint.manifest import Entry
from xpoptim._compose.groups import Groups
from xpoptim._compose.layout import Layout
from xpoptim._compose.patterns import first_matches
from xpoptim._core.optimizer import changed
from xpoptim._core.rule import Rule, slots_of
from xpoptim._ir.encoding import CODES, GUARD_SLOTS, SCALES, find_encoding, slot_of
from xpoptim._ir.integers import scales_shape
from xpoptim._rules.matrices import Axes
from xpoptim._rules.muon import Muon, NorMuon
from xpoptim._state.conversion import decode_slot, encode_slot
from xpoptim._util.messages import parameter, suggest, type_name
from xpoptim._util.typing import Array, Shape, Slots

_AXISLESS = (*SCALES, *GUARD_SLOTS)  # the arrays whose axes are not their parameter's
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
    """Return each permutation, having checked that the parameter's slots have its axes."""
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
        scales = [
            key for slot, key in (entries[name].slots or {}).items() if slot.endswith(_AXISLESS)
        ]
        for key in entries[name].arrays():
            if len(stored[key].shape) not in (0, len(shape)) and key not in scales:
                raise _unpermutable(name, key)
        checked[name] = axes
    return checked


def slots(
    keys: Mapping[str, str], read: Callable[[str], Array], axes: Axes | None
) -> Iterator[tuple[str, Array]]:
    """Read a parameter's slots one by one, permuted. Those in 8 bits are cut into new blocks."""
    for name, key in keys.items():
        slot = slot_of(name)
        encoding = find_encoding(slot, keys)
        if axes is None or encoding is None or slot + encoding.scales not in keys:
            x = read(key)
            yield (
                name,
                x if axes is None or not x.shape or name in GUARD_SLOTS else x.transpose(axes),
            )
        elif name.endswith(CODES):
            codes, scales = read(key), read(keys[slot + encoding.scales])
            if not codes.shape or scales.shape != scales_shape(codes.shape):
                raise ValueError(f"{key!r} has shape {codes.shape}, which its scales do not fit")
            x = decode_slot(codes, scales, codes, encoding).transpose(axes)
            yield from encode_slot(slot, x, x, encoding).items()


def check_slots(rule: Rule | None, name: str, param: Array, slots: Slots) -> None:
    """Raise unless each slot, permuted like its parameter, is what `rule` keeps under its name."""
    shape = tuple(param.shape)
    wanted = {} if rule is None else slots_of(rule, name, param).slots
    # Where axes are equally long, a matrix for one of them looks like a value for each element.
    uneven: list[int] = []
    for size in shape:
        uneven.append(next(n for n in count(max(size, 2)) if n not in uneven))
    probed = {}
    if rule is not None:
        with suppress(ValueError):  # the rule may insist on the shape that it has
            rule = changed(rule, {"any_rank": True})
            probed = slots_of(rule, name, np.broadcast_to(np.float32(0), uneven)).slots
    for slot, x in slots.items():
        fits = tuple(x.shape) in ((), shape) or (
            slot in wanted and wanted[slot][1] == tuple(x.shape)
        )
        sizes = probed[slot][1] if slot in probed else ()
        if not (fits or slot.endswith(_AXISLESS)) or any(
            n not in (1, own) for n, own in zip(sizes, uneven, strict=False)
        ):
            raise _unpermutable(name, slot)


def _unpermutable(name: str, slot: str) -> ValueError:
    return ValueError(
        f"cannot permute {parameter(name)}: its slot {slot!r} belongs to the old order of its "
        "axes. Load without permute, reorder the weights, and start this parameter's state afresh"
    )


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
    """Tell whether Muon, whose step depends on what each axis counts, must be `flipped`."""
    unfit: dict[bool, str] = {}
    for name, rule in rules.items():
        shape = tuple(params[name].shape)
        order = axes.get(name, tuple(range(len(shape))))
        if any(isinstance(member, Layout) for member in rule._walk()):
            if order != tuple(sorted(order)):
                raise ValueError(
                    f"permute reorders {name!r}, whose Layout names its old axes: pass opt= with "
                    "the layouts of the new model, as for_model finds them"
                )
            continue
        before = tuple(shape[order.index(axis)] for axis in range(len(shape)))
        for muon in (member for member in rule._walk() if isinstance(member, Muon)):
            wanted = _roles(muon, before, range(len(shape)))
            for flips, candidate in enumerate((muon, flipped(muon))):
                if _roles(candidate, shape, order) != wanted:
                    unfit.setdefault(bool(flips), name)
    if len(unfit) < 2:
        return False in unfit
    first, second = unfit[False], unfit[True]
    found = f"reorders {first!r}" if first == second else f"transposes {first!r} but not {second!r}"
    raise ValueError(
        f"permute {found}, and Muon's step depends on which axes are rows and which are columns: "
        "pass opt= with the adjust_lr_fn, row_axes and column_axes that suit each parameter"
    )


def flipped(member: Any) -> Any:
    """Make a Muon take the same steps on weights whose inputs and outputs have changed places."""
    if not isinstance(member, Muon):
        return member
    rows, columns = member.row_axes, member.column_axes
    if rows is not None and columns is not None:
        return member.replace(row_axes=columns, column_axes=rows)
    if rows is not None or columns is not None:
        return member.replace(row_axes=_mirrored(rows), column_axes=_mirrored(columns))
    if member.adjust_lr_fn in _TRANSPOSED:
        return member.replace(adjust_lr_fn=_TRANSPOSED[member.adjust_lr_fn])
    return member.replace(row_axes=-1)


def _mirrored(axes: Any) -> Axes | None:
    return None if axes is None else tuple(-1 - axis for axis in axes)


def _roles(muon: Muon, shape: Shape, labels: Sequence[int]) -> Hashable:
    """Return all about the axes, by their labels, on which the steps of `muon` depend."""
    matrices = muon._matrices(shape)
    rows, columns = (frozenset(labels[axis] for axis in side) for side in matrices[1:])
    is_square = len(set(matrices.size(shape))) == 1
    by_outputs = isinstance(muon, NorMuon) or (muon.adjust_lr_fn in _TRANSPOSED and not is_square)
    outputs = columns if muon.adjust_lr_fn == "transposed" else rows
    return (
        frozenset((rows, columns)),
        by_outputs and outputs,
        is_square and muon.ns_norm == "aol" and rows,
    )
