"""Matching many names against many glob patterns, without trying every pair."""

import re
from collections import defaultdict
from fnmatch import fnmatchcase
from functools import lru_cache

from xpoptim._compat.module_names import unwrap_names

_WILD = re.compile(r"[*?]|\[!?+.[^]]*\]", re.DOTALL)
_ESCAPED = re.compile(r"\[([*?[])\]")


@lru_cache(maxsize=64)
def matches(patterns: tuple[str, ...], names: tuple[str, ...]) -> list[list[int]]:
    """Return, for each name, the positions of the patterns that match it, in order.

    A name also matches as it was before a wrapper of the model added to it.

    >>> matches(("*.bias", "fc.*", "fc.[[]0]"), ("fc.bias", "fc.[0]", "embed"))
    [[0, 1], [1, 2], []]
    """
    # A pattern is tried only on the names that have its literal start, or end if that is longer.
    exact, starts, ends = (defaultdict[str, list[int]](list) for _ in range(3))
    for position, pattern in enumerate(patterns):
        if all(map(_ESCAPED.fullmatch, _WILD.findall(pattern))):
            exact[_ESCAPED.sub(r"\1", pattern)].append(position)
        else:
            start, *_, end = _WILD.split(pattern)
            (starts[start] if len(start) >= len(end) else ends[end]).append(position)
    start_sizes, end_sizes = set(map(len, starts)), set(map(len, ends))

    def find(name: str) -> set[int]:
        tried = {i for size in start_sizes for i in starts.get(name[:size], ())}
        tried.update(i for size in end_sizes for i in ends.get(name[-size:], ()))
        return {*exact.get(name, ()), *(i for i in tried if fnmatchcase(name, patterns[i]))}

    pairs = zip(names, unwrap_names(names), strict=True)
    return [sorted(find(name) if bare == name else find(name) | find(bare)) for name, bare in pairs]


@lru_cache(maxsize=64)
def first_matches(patterns: tuple[str, ...], names: tuple[str, ...]) -> tuple[int, ...]:
    """Return the position of each name's first pattern, or one past the last."""
    return tuple(found[0] if found else len(patterns) for found in matches(patterns, names))


def list_unmatched(patterns: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    """Return the patterns that match no name."""
    matched = set[int]().union(*matches(patterns, names))
    return [pattern for i, pattern in enumerate(patterns) if i not in matched]
