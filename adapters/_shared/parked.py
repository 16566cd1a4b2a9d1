"""The state of a variable whose object has gone, while the variable may come back as another.

A view comes back over the same memory. An MLX array has none to go by, and `mlx.nn` replaces all
of a model's at each gradient, so it comes back with the same value, or in the same place.
"""

import sys
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from xpoptim.adapters._shared import variables as _variables
from xpoptim.adapters._shared.registry import Entry, checksum, memory_of
from xpoptim.adapters._shared.variables import Variable
from xpoptim.host import Record, arrays


class _Stay(NamedTuple):
    entry: Entry
    record: Record


class Parked:
    def __init__(self) -> None:
        self._views: dict[Hashable, _Stay] = {}
        self._values: list[_Stay] = []

    def __bool__(self) -> bool:
        return bool(self._views or self._values)

    def add(self, entries: Sequence[Entry], records: dict[str, Record]) -> None:
        """Take these entries' records out of `records`, and keep those that may be needed again."""
        # Nothing tells when borrowed memory is freed, so its state waits only until the next loss.
        self._views = {key: x for key, x in self._views.items() if x.entry.base() is not None}
        for entry in entries:
            if (record := records.pop(entry.key, None)) is None:
                continue
            if entry.is_value:
                self._values.append(_Stay(entry, record))
            elif entry.memory and (entry.base() is not None or entry.checksum is not None):
                self._views[entry.memory] = _Stay(entry, record)

    def alive(self) -> list[Variable]:
        """Return the variables that were only set aside, and that someone still holds."""
        return [x for stay in self._values if (x := stay.entry.reference()) is not None]

    def claim(self, variables: Sequence[Variable], unknown: Sequence[int]) -> dict[int, Record]:
        """Hand over the records of those among the `unknown` positions that have come back."""
        found = self._claim_values(
            variables, [i for i in unknown if _variables.is_value(variables[i])]
        )
        for i in unknown if self._views else ():
            if (stay := self._views.pop(memory_of(variables[i]), None)) is not None:
                is_alive = stay.entry.base() is not None
                if is_alive or stay.entry.checksum == checksum(variables[i]):
                    found[i] = stay.record
        return found

    def _claim_values(
        self, variables: Sequence[Variable], unknown: Sequence[int]
    ) -> dict[int, Record]:
        if not (unknown and self._values):
            return {}
        waiting, found, call = dict(enumerate(self._values)), {}, signature(variables)

        def is_same(i: int, entry: Entry) -> bool:
            return variables[i] is entry.last_value()

        def is_alike(i: int, entry: Entry) -> bool:
            return arrays.spec(variables[i]) == arrays.spec(entry.last_value())

        def is_equal(i: int, entry: Entry) -> bool:
            equal = sys.modules["mlx.core"].array_equal
            return is_alike(i, entry) and bool(equal(variables[i], entry.last_value()))

        def is_edited(i: int, entry: Entry) -> bool:
            return entry.place == (call, i) and entry.reference() is None

        for matches in (is_same, is_equal, is_edited):
            for i in (i for i in unknown if i not in found):
                key = next((k for k, stay in waiting.items() if matches(i, stay.entry)), None)
                if key is not None:
                    found[i] = waiting.pop(key).record
        gone = [stay.entry for stay in waiting.values() if stay.entry.reference() is None]
        for i in unknown:
            if i not in found and any(is_alike(i, entry) for entry in gone):
                raise ValueError(
                    f"cannot tell whether the MLX array at position {i} is a new variable, or an "
                    "earlier one that was edited. List the same variables in every call, use an "
                    "optimizer for each part of the model, or use opt.step, which goes by names."
                )
        self._values = list(waiting.values())
        return found


def signature(variables: Sequence[Variable]) -> int:
    """Return what is equal for two calls with MLX arrays of the same shapes in the same places."""
    return hash(tuple(_variables.is_value(x) and arrays.spec(x) for x in variables))
