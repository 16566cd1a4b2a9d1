"""Dealing out a stack of tensors, so that one process has the whole of each, and back.

The processes form a grid, with a group along each of its dimensions. A move takes one collective
along each, whatever the height of the stack.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from xpoptim._util.typing import Array, Shape


class Cuts(NamedTuple):
    """Which part of a tensor each process of a grid has.

    Attributes:
        order: Each cut as it is made, by the dimension of the grid and the axis of the tensor. Its
            parts are as `torch.chunk` makes them. Along other dimensions, processes have copies.
    """

    shape: Shape
    grid: Shape
    order: tuple[tuple[int, int], ...] = ()

    def find_box(self, coordinate: Sequence[int]) -> list[range]:
        """Return the indices that one process has along each axis."""
        box = list(map(range, self.shape))
        for dimension, axis in self.order:
            size = math.ceil(len(box[axis]) / self.grid[dimension])
            box[axis] = box[axis][coordinate[dimension] * size :][:size]
        return box

    def is_cut_along(self, dimension: int) -> bool:
        return self.grid[dimension] > 1 and dimension in dict(self.order)

    @property
    def block(self) -> Shape:
        """The shape of the largest part, to which all are padded on their way."""
        return tuple(map(len, self.find_box([0] * len(self.grid))))

    @property
    def parts(self) -> Shape:
        """The number of parts along each dimension that has several, the last one first."""
        return tuple(n for i, n in enumerate(self.grid) if self.is_cut_along(i))[::-1]

    def pair_parts(self) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """Yield where each part lies in a stack of whole tensors, and in one of padded parts."""
        for place in np.ndindex(self.parts):
            numbers = list(place)
            box = self.find_box(
                [numbers.pop() if self.is_cut_along(i) else 0 for i in range(len(self.grid))]
            )
            in_whole = (slice(None), *(slice(x.start, x.start + len(x)) for x in box))
            yield in_whole, (slice(None), *place, *(slice(len(x)) for x in box))


class Deal:
    """Who gets which of `count` tensors. Every process must make the same calls.

    Args:
        turn: The first process, in the grid's order, to get one more if there is a remainder.

    Attributes:
        span: This process's share of the stack.
    """

    def __init__(self, groups: Sequence[Any], count: int, turn: int) -> None:
        self._groups, self._own = groups, list(map(dist.get_rank, groups))
        grid = list(map(dist.get_world_size, groups))
        each, rest = divmod(count, processes := math.prod(grid))
        shares = np.reshape(each + ((np.arange(processes) - turn) % processes < rest), grid)
        self._counts: list[list[int]] = []  # along each dimension, of what the earlier ones left
        start = 0
        for own in self._own:
            self._counts.append([int(x.sum()) for x in shares])
            start, shares = start + sum(self._counts[-1][:own]), shares[own]
        self.span = slice(start, start + int(shares))

    def collect(self, stack: Array, cuts: Cuts) -> Array:
        """Given this process's part of every tensor, return the whole of those in its share."""
        if tuple(stack.shape[1:]) != cuts.block:
            padded = stack.new_zeros((len(stack), *cuts.block))
            padded[tuple(map(slice, stack.shape))] = stack
            stack = padded
        for dimension, (counts, own) in enumerate(zip(self._counts, self._own, strict=True)):
            if cuts.is_cut_along(dimension):
                received = self._exchange(dimension, stack, counts, [counts[own]] * len(counts))
                stack = received.unflatten(0, (len(counts), counts[own])).movedim(0, 1)
            else:
                stack = stack.split(counts)[own]
        if not cuts.parts:
            return stack
        whole = stack.new_empty((len(stack), *cuts.shape))
        for in_whole, in_parts in cuts.pair_parts():
            whole[in_whole] = stack[in_parts]
        return whole

    def give_back(self, whole: Array, cuts: Cuts) -> Array:
        """Undo that."""
        stack = whole
        if cuts.parts:
            stack = whole.new_zeros((len(whole), *cuts.parts, *cuts.block))
            for in_whole, in_parts in cuts.pair_parts():
                stack[in_parts] = whole[in_whole]
        for dimension in reversed(range(len(self._groups))):
            counts, own = self._counts[dimension], self._own[dimension]
            if cuts.is_cut_along(dimension):
                sent = stack.movedim(1, 0).flatten(0, 1)
                stack = self._exchange(dimension, sent, [counts[own]] * len(counts), counts)
            elif len(counts) > 1:
                share, stack = stack, stack.new_empty((sum(counts), *stack.shape[1:]))
                stack.split(counts)[own].copy_(share)
                self.share(stack, dimension)
        return stack[(slice(None), *(slice(len(x)) for x in cuts.find_box(self._own)))]

    def share(self, stack: Array, dimension: int = 0) -> None:
        """Fill a stack, in which each process along a dimension has written its own share."""
        group, counts = self._groups[dimension], self._counts[dimension]
        ranks, ends = dist.get_process_group_ranks(group), accumulate(counts)
        # An all-gather would need equal shares: for one large embedding, a copy for each process.
        pending = [
            dist.broadcast(_as_bytes(stack[end - count : end]), rank, group, async_op=True)
            for rank, count, end in zip(ranks, counts, ends, strict=True)
            if count
        ]
        for work in pending:
            work.wait()

    def _exchange(self, dimension: int, x: Array, sent: list[int], received: list[int]) -> Array:
        new = x.new_empty((sum(received), *x.shape[1:]))
        width = math.prod(x.shape[1:]) * x.element_size()
        sizes = [count * width for count in received], [count * width for count in sent]
        group = self._groups[dimension]
        dist.all_to_all_single(_as_bytes(new), _as_bytes(x.contiguous()), *sizes, group=group)
        return new


def _as_bytes(x: Array) -> Array:
    """View a contiguous tensor in the one dtype that every backend of collectives has."""
    return x.view(-1).view(torch.uint8)
