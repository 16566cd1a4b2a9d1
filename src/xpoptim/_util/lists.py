"""Taking items out of long lists, which a step over many small arrays does all the time."""

from collections.abc import Callable, Sequence
from operator import is_, itemgetter
from typing import Any


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Return a quick function that takes the items at `positions` from a list."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda items: tuple([items[position] for position in positions])


def pick(items: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    return list(map(items.__getitem__, positions))


def same(these: Any, those: Sequence[Any]) -> bool:
    """Compare by identity, since `==` on arrays is slow and elementwise."""
    return len(these) == len(those) and all(map(is_, these, those))
