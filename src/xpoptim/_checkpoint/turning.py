"""Putting an array's elements where another model has them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from xpoptim._models.forms import Form
from xpoptim._rules.matrices import Axes, count_elements
from xpoptim._util.typing import NumPyArray, Shape

Pair: TypeAlias = tuple[Axes, Axes]


class Turn(NamedTuple):
    """The way from an array of shape `old` to one of shape `new`.

    Attributes:
        pairs: Axes of the first, and those of the second that run over the same elements.
        orders: For a pair, by its position, the old index of each element, where that differs.
    """

    old: Shape
    new: Shape
    pairs: tuple[Pair, ...]
    orders: Mapping[int, NumPyArray]

    @classmethod
    def permuting(cls, shape: Shape, order: Sequence[int] | None = None) -> "Turn":
        """Return the one that `permute_dims` makes."""
        order = range(len(shape)) if order is None else order
        pairs = tuple(((old,), (new,)) for new, old in enumerate(order))
        return cls(shape, tuple(shape[axis] for axis in order), pairs, {})

    @property
    def is_idle(self) -> bool:
        return not self.orders and all(old == new for old, new in self.pairs)

    def apply(self, x: NumPyArray) -> NumPyArray:
        """Move the parameter, or a slot that has its axes, any of them with a length of 1."""
        if self.is_idle:
            return x
        sizes = [count_elements(x.shape, old) for old, _ in self.pairs]
        x = x.transpose([axis for old, _ in self.pairs for axis in old]).reshape(sizes)
        for position, order in self.orders.items():
            x = x.take(order, position) if sizes[position] > 1 else x
        lengths = [
            size if len(new) == 1 or size == 1 else self.new[axis]
            for (_, new), size in zip(self.pairs, sizes, strict=True)
            for axis in new
        ]
        return x.reshape(lengths).transpose(np.argsort([a for _, new in self.pairs for a in new]))

    def follow(self, axes: Axes) -> Axes | None:
        """Return the new axes that run over the same elements in the same order, if any do."""
        by_first = {old[0]: (old, new) for old, new in self.pairs if old}
        found: Axes = ()
        while axes:
            old, new = by_first.get(axes[0], ((), ()))
            if not old or axes[: len(old)] != old:
                return None
            axes, found = axes[len(old) :], found + new
        return found


def find_turn(
    old: Form, new: Form, to_last: Mapping[int, NumPyArray], to_first: Mapping[int, NumPyArray]
) -> Turn | None:
    """Return the way between two forms, or None if they cannot hold the same array.

    Args:
        to_last: By old axis, the order that puts the channels of a flattened image last.
        to_first: By new axis, the same order, which is to be undone.
    """
    groups = _align_groups(old, new)
    if groups is None:
        return None
    pairs = tuple(pair for group in groups for pair in _refine(old.shape, new.shape, *group))
    if any(len(before) > 1 and len(after) > 1 for before, after in pairs):
        return None  # as with another number of heads
    orders = {}
    for position, (before, after) in enumerate(pairs):
        length = count_elements(old.shape, before)
        is_window = before in old.axes[len(old.axes) - len(old.shape) + 2 :]
        if old.is_mirrored != new.is_mirrored and is_window and length > 1:
            orders[position] = np.arange(length)[::-1]
        if len(before) == 1 and before[0] in to_last:
            orders[position] = to_last[before[0]]
        if len(after) == 1 and after[0] in to_first:
            orders[position] = np.argsort(to_first[after[0]])
    return Turn(old.shape, new.shape, pairs, orders)


def _align_groups(old: Form, new: Form) -> list[Pair] | None:
    """Pair the outputs, the inputs and so on. Those of length 1 need no partner."""
    if old.find_lengths() == new.find_lengths():
        return list(zip(old.axes, new.axes, strict=True))
    (before, lone_before), (after, lone_after) = _part_groups(old), _part_groups(new)
    old_lengths = [count_elements(old.shape, group) for group in before]
    if old_lengths != [count_elements(new.shape, group) for group in after]:
        return None
    return [*zip(before, after, strict=True), (lone_before, ()), ((), lone_after)]


def _part_groups(form: Form) -> tuple[list[Axes], Axes]:
    long = [group for group in form.axes if count_elements(form.shape, group) != 1]
    return long, tuple(axis for group in form.axes if group not in long for axis in group)


def _refine(old: Shape, new: Shape, before: Axes, after: Axes) -> Iterator[Pair]:
    """Cut a pair into single axes where that can be done, since a rule may tell those apart."""
    if [old[axis] for axis in before] != [new[axis] for axis in after]:
        yield from (((axis,), ()) for axis in before if old[axis] == 1)
        yield from (((), (axis,)) for axis in after if new[axis] == 1)
        before = tuple(axis for axis in before if old[axis] != 1)
        after = tuple(axis for axis in after if new[axis] != 1)
    if [old[axis] for axis in before] == [new[axis] for axis in after]:
        yield from (((a,), (b,)) for a, b in zip(before, after, strict=True))
    else:
        yield before, after
