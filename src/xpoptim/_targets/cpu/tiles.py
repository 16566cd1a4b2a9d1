"""Cutting tensors into chunks for threads, and finding room for what passes leave to each other.

A chunk is a box. A reduction along axes leaves a partial result, in float64, for each layer of
boxes that it crosses. So boxes stay thick along those axes, and the partial results stay small.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from xpoptim._ir.graph import Graph
from xpoptim._ir.grid import list_spanned_axes
from xpoptim._ir.passes import split
from xpoptim._targets.job import Ints
from xpoptim._util.dtypes import FLOATS

_CHUNK = 1 << 15  # elements that a thread claims at a time, where the limits below allow
_TERMS = 256  # the fewest in a partial result
_RUN = 1024  # the fewest neighbours in memory


class Tiles(NamedTuple):
    """The chunks of a pass.

    Attributes:
        table: For each: its tensor, its start and stop along each axis of the pass, and its layer
            for each reduction along axes.
        firsts: Each tensor's first chunk.
        size: The elements in them all.
    """

    table: Ints
    firsts: Ints
    size: int


def cut(graph: Graph, lengths: Ints) -> tuple[list[Tiles], Ints, int]:
    """Return the chunks of each pass, the kernel's `GRIDS`, and the length of its `ROOM`."""
    if not graph.needs_shapes:  # which a mixture of experts sets up on every step
        return [_flat(lengths[:, 0])] * len(split(graph)), lengths, 0
    nodes, tiles = graph.nodes, list[Tiles]()
    kept, partial, layers = np.zeros((3, len(lengths), len(nodes)), np.int64)
    room = 0

    def reserve(words: Ints) -> Ints:
        nonlocal room
        starts: Ints = room + words.cumsum() - words
        room += int(words.sum())
        return starts

    def sizes(index: int) -> Ints:
        return np.asarray(lengths[:, list_spanned_axes(graph, nodes[index].axes)].prod(axis=1))

    for work in split(graph):
        axes = list_spanned_axes(graph, work.axes)
        crossed = {
            index: tuple(k for k, axis in enumerate(axes) if not nodes[index].axes >> axis & 1)
            for index in work.reductions
            if nodes[index].axes
        }
        own = lengths[:, axes]
        box = np.array([_box(tuple(x), frozenset(crossed.values())) for x in own.tolist()])
        counts = -(-own // np.maximum(box, 1))  # a shard may be empty
        pieces = counts.prod(axis=1)
        firsts = pieces.cumsum() - pieces
        tensors = np.repeat(np.arange(len(own)), pieces)
        grids, boxes = counts[tensors], box[tensors]
        at = (np.arange(len(tensors)) - firsts[tensors])[:, None] // _strides(grids) % grids
        columns = [tensors, at * boxes, np.minimum((at + 1) * boxes, own[tensors])]
        for index, across in crossed.items():
            columns.append((at[:, across] * _strides(grids[:, across])).sum(axis=1))
            layers[:, index] = counts[:, across].prod(axis=1)
            partial[:, index] = reserve(layers[:, index] * sizes(index))
        for index in work.kept:
            kept[:, index] = reserve(-(-sizes(index) * FLOATS.get(nodes[index].dtype, 4) // 8))
        table = np.ascontiguousarray(np.column_stack(columns), np.int64)
        tiles.append(Tiles(table, firsts, int(own.prod(axis=1).sum())))
    return tiles, np.hstack([kept, partial, layers, lengths]), room


def _flat(sizes: Ints) -> Tiles:
    pieces = np.maximum(1, -(-sizes // _CHUNK))  # an empty tensor still has its reductions
    firsts = pieces.cumsum() - pieces
    tensors = np.repeat(np.arange(len(sizes), dtype=np.int64), pieces)
    starts = (np.arange(len(tensors)) - firsts[tensors]) * _CHUNK
    stops = np.minimum(starts + _CHUNK, sizes[tensors])
    return Tiles(np.stack([tensors, starts, stops], axis=1), firsts, int(sizes.sum()))


def _strides(counts: Ints) -> Ints:
    return np.asarray(counts.cumprod(axis=1) // counts)


@lru_cache(maxsize=1024)
def _box(lengths: tuple[int, ...], crossed: frozenset[tuple[int, ...]]) -> tuple[int, ...]:
    """Halve a tensor, slowest axis first, while each set of `crossed` axes keeps enough terms."""
    box = list(lengths)
    for axis in reversed(range(len(box))):
        while math.prod(box) > _CHUNK and box[axis] >= (2 if axis else 2 * _RUN):
            if any(math.prod(box[k] for k in x) < 2 * _TERMS for x in crossed if axis in x):
                break
            box[axis] = -(-box[axis] // 2) if axis else -(-box[axis] // 128) * 64
    return tuple(box)
