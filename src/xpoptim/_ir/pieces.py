"""An array seen as a stack of equal pieces, whose axes may be others than its own."""

import math
from typing import NamedTuple

from xpoptim._ir.shapes import pad_shape
from xpoptim._util.typing import Array, Namespace, Shape


class Pieces(NamedTuple):
    """How the pieces lie in an array of `shape`.

    A value that each piece has is held in one of two forms. *Stacked*, it has the axes of `counts`
    and then its own. *In place*, it broadcasts against the array, which only a value that
    broadcasts against a piece can do. Only that form needs no copy, and so can be fused.

    Attributes:
        stack: The array's axes that count the pieces.
        groups: For each axis of a piece, the array's axes that together make it.
    """

    shape: Shape
    stack: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]

    @property
    def counts(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.stack)

    @property
    def piece_shape(self) -> Shape:
        return tuple(math.prod(self.shape[axis] for axis in group) for group in self.groups)

    @property
    def is_whole(self) -> bool:
        """Whether the array is its only piece, as it stands."""
        return self.groups == tuple((axis,) for axis in range(len(self.shape)))

    @property
    def _order(self) -> tuple[int, ...]:
        return (*self.stack, *(axis for group in self.groups for axis in group))

    def can_place(self, shape: Shape) -> bool:
        """Tell whether a value of this shape can be held in place."""
        pairs = zip(reversed(shape), reversed(self.piece_shape), strict=False)
        return len(shape) <= len(self.groups) and all(n in (1, whole) for n, whole in pairs)

    def placed_shape(self, shape: Shape) -> Shape:
        """Return the shape that such a value has in place."""
        if not shape and not self.stack:
            return ()
        lengths = zip(self.groups, pad_shape(shape, len(self.groups)), strict=True)
        constant = {axis for group, length in lengths if length == 1 for axis in group}
        return tuple(1 if axis in constant else n for axis, n in enumerate(self.shape))

    def to_stacked(self, xp: Namespace, placed: Array, shape: Shape) -> Array:
        """Convert a value that has `shape` in each piece."""
        if placed.ndim and self._order != tuple(range(placed.ndim)):
            placed = xp.permute_dims(placed, self._order)
        return with_shape(xp, placed, (*self.counts, *shape))

    def to_placed(self, xp: Namespace, stacked: Array, shape: Shape) -> Array:
        """Undo `to_stacked`."""
        wanted, order = self.placed_shape(shape), self._order
        if not wanted or order == tuple(range(len(wanted))):
            return with_shape(xp, stacked, wanted)
        ordered = with_shape(xp, stacked, tuple(wanted[axis] for axis in order))
        return xp.permute_dims(ordered, tuple(map(order.index, range(len(order)))))


def with_shape(xp: Namespace, x: Array, shape: Shape) -> Array:
    return x if tuple(x.shape) == shape else xp.reshape(x, shape)
