"""Validation of what may change on every step: where the arrays are."""

from collections import defaultdict
from collections.abc import Sequence
from operator import add, lt
from types import SimpleNamespace
from typing import Any

import numpy as np

from xpoptim._backends import Backend, Layout, backend_of
from xpoptim._engine.call import Call, Ints, Leaf

_FEW = 64  # arrays, up to which plain Python is quicker than NumPy
NEAR_NULL = 1 << 40  # a view of freed storage has only its offset for an address


class Memory:
    """Finds the addresses of a step's arrays, and refuses to write where two of them meet."""

    def __init__(self, leaves: Sequence[Leaf], call: Call) -> None:
        self._inplace = call.outline.inplace
        self._leaves = {position: leaf for leaf in leaves for position in leaf.arrays}
        self._written = {position for leaf in leaves for position in leaf.written}
        self._layouts: dict[int, Layout] = {}
        self._readers: dict[Backend, list[int]] = defaultdict(list)
        self._opaque: list[int] = []  # only identity tells whether these overlap
        for position in sorted(self._leaves):
            x = call.arrays[position]
            backend = backend_of(x)
            assert backend is not None
            if (layout := backend.layout(x)) is None:
                if self._inplace and (backend.donates or backend.is_mutable(x)):
                    self._opaque.append(position)
            elif 0 not in layout.shape:
                self._layouts[position] = layout
                self._readers[backend].append(position)
        self._positions = np.array([p for group in self._readers.values() for p in group], int)
        spans = [self._layouts[position].span() for position in self._positions]
        self._spans = np.array(spans, np.int64).reshape(-1, 2).T.copy()
        self._firsts, self._lasts = self._spans.tolist()
        self._in_order = self._positions.tolist() == list(range(len(call.arrays)))
        self._writes = np.isin(self._positions, list(self._written))
        self._verified: tuple[list[int] | None, Ints] = (None, self._spans)

    def locate(self, call: Call) -> bool:
        """Set `call.addresses`. Return False if an array turns out to have no memory."""
        arrays, found = call.arrays, []
        if self._opaque:
            self._refuse_repeats(arrays)
        for backend, positions in self._readers.items():
            everything = len(positions) == len(arrays)
            found += backend.addresses(arrays if everything else [arrays[p] for p in positions])
        known, call.addresses = self._verified
        if found == known:
            return True
        bases = call.addresses = np.array(found, np.int64)
        if not self._in_order:
            call.addresses = np.zeros(len(arrays), np.int64)
            call.addresses[self._positions] = bases
        lowest, meet = self._survey(found, bases)
        if lowest < NEAR_NULL:
            for position in self._positions[bases < NEAR_NULL]:
                self._refuse_freed(position, arrays[position])
        if self._inplace and meet:
            self._refuse_overlaps(bases, call.addresses)
        if lowest < NEAR_NULL and 0 in found:
            return False
        self._verified = (found, call.addresses)
        return True

    def _survey(self, found: list[int], bases: Ints) -> tuple[int, bool]:
        """Return the lowest address, and whether any two spans meet.

        Spans are apart exactly if their starts and their ends, each sorted alone, alternate.
        """
        if len(found) > _FEW:
            spans = bases + self._spans
            spans.sort()
            return spans[0, 0], bool((spans[0, 1:] < spans[1, :-1]).any())
        starts, ends = sorted(map(add, found, self._firsts)), sorted(map(add, found, self._lasts))
        return (starts[0], any(map(lt, starts[1:], ends))) if found else (NEAR_NULL, False)

    def _refuse_freed(self, position: int, x: Any) -> None:
        leaf = self._leaves[position]
        if leaf.backend.is_freed(x):
            raise ValueError(f"the storage of {leaf.label(position)} has been freed")

    def _refuse_repeats(self, arrays: Sequence[Any]) -> None:
        if len({id(arrays[position]) for position in self._opaque}) == len(self._opaque):
            return
        seen: dict[int, int] = {}
        for position in self._opaque:
            other = seen.setdefault(id(arrays[position]), position)
            if other != position and {other, position} & self._written:
                raise self._conflict(other, position, "are the same array")

    def _refuse_overlaps(self, bases: Ints, addresses: Ints) -> None:
        """Look closer at spans that meet. Gradients may, and so may views that interleave."""
        spans = bases + self._spans
        order = spans[0].argsort(kind="stable")
        starts, ends = spans[:, order]
        writes, positions = self._writes[order], self._positions[order]
        reach = np.maximum.accumulate(ends)[:-1]
        written_reach = np.maximum.accumulate(ends * writes)[:-1]
        for i in 1 + np.flatnonzero(starts[1:] < np.where(writes[1:], reach, written_reach)):
            for j in np.flatnonzero((ends[:i] > starts[i]) & (writes[:i] | writes[i])):
                pair = sorted((positions[j], positions[i]))
                ghosts = [_ghost(addresses[p], self._layouts[p]) for p in pair if addresses[p]]
                if len(ghosts) == 2 and np.shares_memory(*ghosts):
                    raise self._conflict(pair[0], pair[1], "share memory")

    def _conflict(self, first: int, second: int, problem: str) -> ValueError:
        one, other = (self._leaves[position].label(position) for position in (first, second))
        return ValueError(f"cannot update in place: {one} and {other} {problem}")


def _ghost(address: int, layout: Layout) -> Any:
    """Describe memory to NumPy, to ask about its geometry. It may be a device's: never read it."""
    interface = {
        "version": 3,
        "data": (int(address), True),
        "typestr": f"|V{layout.itemsize}",
        "shape": layout.shape,
        "strides": layout.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
