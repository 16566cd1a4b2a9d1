"""Giving parameters their optimizers under new names."""

import glob
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any

from xpoptim._checkpoint.errors import MisfitError
from xpoptim._compose.by_name import assign_by_name
from xpoptim._compose.groups import AS_GIVEN, Groups, find_as_given
from xpoptim._compose.patterns import first_matches
from xpoptim._compose.wrapper import Wrapper
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import Rule


def regroup(member: Any, sources: Mapping[str, str]) -> Any:
    """Make a `Groups` give each new name the optimizer of the old one, which is its source."""
    if not isinstance(member, Groups) or not isinstance(member.members, Mapping):
        return member
    patterns = tuple(member.members)
    before, after = (first_matches(patterns, tuple(x)) for x in (sources.values(), sources))
    if before == after:
        return member
    groups: dict[int, list[str]] = {}
    for new, position in zip(sources, before, strict=True):
        groups.setdefault(position, []).append(new)
    exact = {}
    for position, (pattern, inner) in enumerate(member.members.items()):
        group = groups.get(position, [])
        if pattern == AS_GIVEN:
            exact[pattern] = inner
        elif len(group) > 1 and getattr(inner, "_may_clip", False):  # one norm needs one entry
            exact[_pattern_for(group, list(sources), pattern)] = inner
        else:
            exact |= dict.fromkeys(map(glob.escape, group), inner)
    # These are no typos, and a host may show its optimizer only the parameters that it trains.
    return Groups(exact, by_ndim=member.by_ndim, default=member.default, require_match=False)


def _pattern_for(group: list[str], names: list[str], old: str) -> str:
    """Return a glob that selects just `group` from `names`."""
    start = _common_start(group)
    end = _common_start([name.removeprefix(start)[::-1] for name in group])[::-1]
    for pattern in (old, f"{glob.escape(start)}*{glob.escape(end)}"):
        if [name for name in names if fnmatchcase(name, pattern)] == group:
            return pattern
    raise MisfitError(
        f"clips the parameters that match {old!r} by one norm, and after rename no one pattern "
        "selects them: pass the optimizer as load(..., opt=...)"
    )


def _common_start(texts: list[str]) -> str:
    shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in shared)


def reassign(opt: Optimizer, rules: Mapping[str, Rule | None]) -> Optimizer:
    """Return an optimizer like `opt` that gives each name its rule."""
    new = assign_by_name(opt, rules)
    if new is None:
        raise MisfitError(
            "needs a Layout for each parameter, which cannot be added to an optimizer that clips "
            "within Groups or a wrapper: pass one as opt= that has Clipped outermost"
        )
    given = find_as_given(opt)
    entries = {} if given is None else {AS_GIVEN: given}
    has_table = any(isinstance(member, Groups) for member in new._walk())
    return _put_first(new, entries, is_checked=True) if entries or has_table else new


def freeze(opt: Optimizer, names: Iterable[str]) -> Optimizer:
    """Return an optimizer that leaves these arrays alone, whether or not it is given them."""
    entries = dict.fromkeys(map(glob.escape, names))
    return _put_first(opt, entries) if entries else opt


def _put_first(opt: Any, entries: dict[str, Any], is_checked: bool = False) -> Optimizer:
    """Add patterns that need not match. The wrappers around the whole model stay outside."""
    if isinstance(opt, Wrapper):
        return opt._with({"inner": _put_first(opt.inner, entries, is_checked)})
    is_table = isinstance(opt, Groups) and isinstance(opt.members, Mapping)
    if is_table and (is_checked or not opt.require_match):
        members = entries | opt.members | entries
        return Groups(members, by_ndim=opt.by_ndim, default=opt.default, require_match=False)
    return Groups(entries, default=opt, require_match=False)
