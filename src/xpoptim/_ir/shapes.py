"""Between the shapes that a rule sees and the sets of axes that a graph holds.

A set of axes is a bit mask, in which bit 0 is the parameter's last axis. An axis of length 1 is in
no set, since nothing varies along it.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from xpoptim._util.typing import Shape

NO_AXES = 0

ALL_AXES = -1
"""It suits any number of axes, so that tensors of different shapes have one graph."""

OTHER = -2
"""In place of a set: the value does not broadcast against the parameter, as its Gram matrix."""


@lru_cache(maxsize=256)
def mask_of(shape: Shape) -> int:
    return sum(1 << bit for bit, length in enumerate(reversed(shape)) if length != 1)


@lru_cache(maxsize=256)
def axes_of(shape: Shape, param: Shape) -> int:
    """Return the axes of `param` along which an array of `shape` varies."""
    if shape and shape == param:
        return ALL_AXES
    pairs = zip(reversed(shape), reversed(param), strict=False)
    if len(shape) > len(param) or any(length not in (1, whole) for length, whole in pairs):
        return OTHER
    return union([mask_of(shape)], param)


def union(sets: Iterable[int], param: Shape) -> int:
    found = NO_AXES
    for axes in sets:
        found |= axes
    return ALL_AXES if found and found == mask_of(param) else found


def shape_of(axes: int, param: Shape) -> Shape:
    """Return the shape of what varies along `axes`. It has the parameter's rank, or else none."""
    lengths = (length if axes >> bit & 1 else 1 for bit, length in enumerate(reversed(param)))
    return tuple(lengths)[::-1] if axes else ()


def list_axes(axes: int, param: Shape) -> tuple[int, ...]:
    """Return a set of axes as negative indices, which hold for a stack of parameters too."""
    return tuple(-1 - bit for bit in reversed(range(len(param))) if axes >> bit & 1)


def from_the_end(axis: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Return the `axis` argument of one of the standard's functions as negative indices."""
    given = range(rank) if axis is None else axis if isinstance(axis, Iterable) else (axis,)
    found = tuple(range(-rank, 0)[index] for index in given)
    if len(set(found)) < len(found):
        raise ValueError(f"an axis is repeated in {axis}")
    return found


def join_shapes(shapes: Iterable[Shape]) -> Shape:
    """Broadcast them. Most are equal or have no axes, and NumPy takes long to find that out."""
    distinct = set(filter(None, shapes))
    return np.broadcast_shapes(*distinct) if len(distinct) > 1 else next(iter(distinct), ())


def pad_shape(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape
