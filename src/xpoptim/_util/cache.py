"""A cache that is bounded by the size of what it holds, and not by the number of its entries."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")
_ENTRY = 16  # the weight of an entry itself
_FEWEST = 8  # entries in a generation, so that a few very large ones can take turns


class Cache:
    """Keeps two generations. When the young one is full, what was not used during it is dropped.

    Args:
        budget: The weight of a generation, in parameters.
    """

    def __init__(self, budget: int = 1 << 14) -> None:
        self._budget = budget
        self.clear()

    def clear(self) -> None:
        self._young: dict[Hashable, Any] = {}
        self._old: dict[Hashable, Any] = {}
        self._weight = 0

    def get(self, key: Hashable, make: Callable[[], T], weight: int = 0) -> T:
        value: T | None = self._young.get(key)
        if value is None:
            value = self._old.get(key)
            value = make() if value is None else value
            if self._weight > self._budget and len(self._young) >= _FEWEST:
                self._old, self._young, self._weight = self._young, {}, 0
            self._young[key] = value
            self._weight += _ENTRY + weight
        return value
