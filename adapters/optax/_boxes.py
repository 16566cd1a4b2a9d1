"""Flax's boxes, which say how each axis of a parameter is sharded, around slots of other shapes."""

from typing import Any

import optax

from xpoptim._compat.versions import FLAX_VARIABLES
from xpoptim._util.objects import is_a
from xpoptim._util.typing import Array, Tree
from xpoptim.host import Model, arrays, flatten

_LINEN_BOX = "flax.core.meta.Partitioned"
_NNX_KEYS = ("sharding", "sharding_names", "out_sharding", "optimizer_sharding")


def tree_of_slots(model: Model, slots: list[Array]) -> Tree:
    """Return a tree like the parameters, in which no box describes axes that its slot has not."""
    boxed = flatten(model.tree.rebuild(slots), _is_leaf)
    param_of = dict(zip(map(id, slots), model.tree.leaves, strict=True))
    return boxed.rebuild([_fit_box(box, param_of) for box in boxed.leaves])


def _is_leaf(x: Any) -> bool:
    is_box = is_a(x, _LINEN_BOX, *FLAX_VARIABLES)
    return is_box or isinstance(x, optax.MaskedNode) or arrays.library(x) is not None


def _fit_box(box: Any, param_of: dict[int, Array]) -> Any:
    slot = next(iter(flatten(box).leaves), box)  # a `MaskedNode` has no leaf
    if slot is box or slot.shape == (param := param_of[id(slot)]).shape:
        return box
    if is_a(box, _LINEN_BOX):  # it is part of the parameter's name, so it has to stay
        axes = zip(box.names, slot.shape, param.shape, strict=False)
        names = [name if length == whole else None for name, length, whole in axes]
        return box.replace(names=tuple(names) if slot.ndim == param.ndim else (None,) * slot.ndim)
    # NNX takes a bare array for one that it need not place.
    return slot if any(map(box.get_metadata().get, _NNX_KEYS)) else box
