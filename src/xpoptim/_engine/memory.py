"""Validation of what may change on every step: where the arrays are."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import add, lt
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from xpoptim._backends import Backend, MemoryLayout, require_array
from xpoptim._engine.checks import write_refusal
from xpoptim._targets.job import Ints, Job, Leaf, join_rows
from xpoptim._util.lists import picker

_FEW = 64  # arrays, up to which plain Python is quicker than NumPy
_REMEMBERED = 4  # lists of addresses that need no second look
NEAR_NULL = 1 << 40  # a view of freed storage has only its offset for an address


class Footprint(NamedTuple):
    """The memory of one parameter's arrays, wherever they are.

    Attributes:
        spans: By backend, a row of int64 for each array that has elements and an address: its
            position, whether it is written, and the offsets of its first byte and of its end.
        opaque: The positions of the arrays of which only identity tells whether they overlap.
        refusal: Why a step cannot overwrite them, if it cannot.
    """

    spans: dict[Backend, bytes]
    opaque: list[int]
    refusal: str | None


def footprint(leaf: Leaf, job: Job) -> Footprint:
    rows, opaque, refusal = defaultdict(list), [], None
    overwrites = job.inplace and leaf.backend.is_mutable(job.arrays[leaf.index])
    for position in leaf.arrays:
        x, written = job.arrays[position], position != leaf.arrays[1]
        backend = require_array(x, "an array")
        if (layout := backend.layout(x)) is None:
            if job.inplace and (backend.donates or backend.is_mutable(x)):
                opaque.append(position)
        elif 0 not in layout.shape:
            rows[backend].append((position, written, *layout.span()))
        if overwrites and written:
            refusal = refusal or write_refusal(x, leaf.label(position))
    return Footprint({b: np.array(x, np.int64).tobytes() for b, x in rows.items()}, opaque, refusal)


class Memory:
    """Finds the addresses of a step's arrays, and refuses to write where two of them meet."""

    def __init__(self, leaves: Sequence[Leaf], footprints: Sequence[Footprint], job: Job) -> None:
        self._inplace, self._leaves = job.inplace, leaves
        spans, opaque, refusals = zip(*footprints, strict=True) if footprints else ((), (), ())
        self._refusal = next(filter(None, refusals), None)
        self._opaque = list(chain.from_iterable(opaque))
        self._pick_opaque = picker(self._opaque)
        backends = dict.fromkeys(chain.from_iterable(spans))
        tables = {b: join_rows([x.get(b, b"") for x in spans], 4) for b in backends}
        self._readers = [(b, picker(table[:, 0].tolist())) for b, table in tables.items()]
        table = np.concatenate([np.zeros((0, 4), np.int64), *tables.values()]).T.copy()
        self._positions, self._writes, self._spans = table[0], table[1] != 0, table[2:]
        self._firsts, self._lasts = self._spans[:, :_FEW].tolist()
        self._pack = struct.Struct(f"8x{len(self._positions)}Q").pack
        self._verified: tuple[bytes, ...] = ()  # an allocator gives gradients a few places in turn
        job.address_indices = np.zeros(len(job.arrays), np.int64)
        job.address_indices[self._positions] = np.arange(1, 1 + len(self._positions))

    def locate(self, job: Job) -> bool:
        """Set `job.addresses`. Return False if an array turns out to have no memory."""
        arrays, found = job.arrays, []
        if self._refusal:
            raise ValueError(self._refusal)
        if self._opaque and len(set(map(id, self._pick_opaque(arrays)))) < len(self._opaque):
            self._refuse_repeats(arrays)
        for backend, pick in self._readers:
            found += backend.addresses(pick(arrays))
        job.addresses = self._pack(*found)
        if job.addresses in self._verified:
            return True
        # Spans are apart exactly if their starts and their ends, each sorted alone, alternate.
        if len(found) > _FEW:
            starts, ends = spans = np.frombuffer(job.addresses, np.int64)[1:] + self._spans
            spans.sort()
            meet = (starts[1:] < ends[:-1]).any()
        else:
            starts = sorted(map(add, found, self._firsts))
            ends = sorted(map(add, found, self._lasts))
            meet = any(map(lt, starts[1:], ends))
        doubtful = found and starts[0] < NEAR_NULL and min(found) < NEAR_NULL
        for position, address in zip(self._positions, found, strict=True) if doubtful else ():
            x = arrays[position]
            if address < NEAR_NULL and require_array(x, "an array").is_freed(x):
                raise ValueError(f"the storage of {self._label(position)} has been freed")
        if self._inplace and meet:
            sure = [x for b, pick in self._readers for x in b.comparable_addresses(pick(arrays))]
            self._refuse_overlaps(np.array(sure, np.uint64).view(np.int64), arrays)
        if doubtful and 0 in found:
            return False
        self._verified = (job.addresses, *self._verified[: _REMEMBERED - 1])
        return True

    def _refuse_repeats(self, arrays: Sequence[Any]) -> None:
        seen, written = dict[int, int](), {p for leaf in self._leaves for p in leaf.written}
        for position in sorted(self._opaque):
            other = seen.setdefault(id(arrays[position]), position)
            if other != position and {other, position} & written:
                raise self._conflict(other, position, "are the same array")

    def _refuse_overlaps(self, bases: Ints, arrays: Sequence[Any]) -> None:
        """Look closer at spans that meet. Gradients may, and so may views that interleave."""
        starts, ends = bases + self._spans
        for crowd in _crowds(starts, ends, self._writes, np.flatnonzero(bases)):
            layouts = {i: _layout(arrays[self._positions[i]]) for i in crowd.tolist()}
            # Blocks of one array repeat with the length of its rows. Those that keep to different
            # parts of that period cannot meet.
            period = math.gcd(*(max(map(abs, (x.itemsize, *x.strides))) for x in layouts.values()))
            lows = (starts[crowd] - starts[crowd].min()) % period
            highs = lows + [_reach_within(period, layout) for layout in layouts.values()]
            lows[highs > period] = 0
            for near in _crowds(lows, highs, self._writes[crowd], np.arange(len(crowd))):
                near = crowd[near]
                for i in near[self._writes[near]]:
                    meets = (starts[near] < ends[i]) & (ends[near] > starts[i]) & (near != i)
                    for j in near[meets]:
                        if np.shares_memory(*(_ghost(bases[k], layouts[k]) for k in (i, j))):
                            first, second = sorted(self._positions[[i, j]])
                            raise self._conflict(first, second, "share memory")

    def _label(self, position: int) -> str:
        return next(leaf.label(position) for leaf in self._leaves if position in leaf.arrays)

    def _conflict(self, first: int, second: int, problem: str) -> ValueError:
        labels = f"{self._label(first)} and {self._label(second)}"
        return ValueError(f"cannot update in place: {labels} {problem}")


def _crowds(starts: Ints, ends: Ints, writes: Any, among: Ints) -> Iterator[Ints]:
    """Yield the positions of each run of intervals that meet, and of which one is written."""
    order = among[starts[among].argsort(kind="stable")]
    gaps = 1 + np.flatnonzero(starts[order][1:] >= np.maximum.accumulate(ends[order])[:-1])
    bounds = np.array([0, *gaps.tolist(), len(order)])
    for i in np.flatnonzero(np.diff(bounds) > 1):
        if writes[crowd := order[bounds[i] : bounds[i + 1]]].any():
            yield crowd


def _layout(x: Any) -> MemoryLayout:
    layout = require_array(x, "an array").layout(x)
    assert layout is not None
    return layout


def _reach_within(period: int, layout: MemoryLayout) -> int:
    """Return how many bytes an array covers, but for its strides that are whole periods."""
    pairs = zip(layout.shape, layout.strides, strict=True)
    return layout.itemsize + sum(abs(stride) * (n - 1) for n, stride in pairs if stride % period)


def _ghost(address: int, layout: MemoryLayout) -> Any:
    """Describe memory to NumPy, to ask about its geometry. It may be a device's: never read it."""
    interface = {
        "version": 3,
        "data": (int(address) % 2**64, True),
        "typestr": f"|V{layout.itemsize}",
        "shape": layout.shape,
        "strides": layout.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
