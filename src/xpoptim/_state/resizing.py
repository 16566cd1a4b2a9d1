"""Carrying a parameter's state over to more or fewer rows, as when a vocabulary has grown."""

from xpoptim._backends import require_array
from xpoptim._ir.encoding import find_encoding, slot_of
from xpoptim._ir.formula import Formula
from xpoptim._state import conversion
from xpoptim._state.layout import Record
from xpoptim._state.schema import new_slots, schema
from xpoptim._util.typing import Array, Shape, Slots


def resize_record(formula: Formula, name: str, param: Array, old: Record) -> Record:
    """Return `old` fitted to a parameter that has changed in one axis, or else as it is.

    The rows that are left keep their values, and new ones have those of a new state. A slot in 8
    bits comes back as floats.
    """
    wanted = {slot: shape for slot, (_, shape) in schema(formula, name, param).slots.items()}
    held = {slot: _find_shape(slot, old.slots) for slot in wanted}
    changed = {slot: x for slot, x in held.items() if x not in (None, wanted[slot])}
    changes = {_find_change(shape, wanted[slot]) for slot, shape in changed.items()}
    if len(changes) != 1 or (change := changes.pop()) is None or change[1] not in param.shape:
        return old
    backend = require_array(param, "a parameter")
    with backend.untracked(), backend.on_device(param):
        fresh = new_slots(formula, param)
        slots = {k: x for k, x in old.slots.items() if slot_of(k) not in changed}
        for slot in changed:
            slots[slot] = _overlay(_read(slot, old.slots, param), fresh[slot], param)
        residual = old.residual
        if residual is not None and residual.shape != param.shape:
            zeros = backend.astype(backend.xp.zeros_like(param), residual.dtype)
            residual = _overlay(residual, zeros, param)
    return Record(old.updates, slots, residual)


def _find_shape(slot: str, slots: Slots) -> Shape | None:
    encoding = find_encoding(slot, slots)
    x = slots.get(slot if encoding is None else slot + encoding.codes)
    return None if (shape := getattr(x, "shape", None)) is None else tuple(shape)


def _find_change(old: Shape | None, new: Shape) -> tuple[int, int] | None:
    """Return the old and the new length, if the shapes differ in just one axis."""
    if old is None or len(old) != len(new):
        return None
    pairs = [pair for pair in zip(old, new, strict=True) if pair[0] != pair[1]]
    return pairs[0] if len(pairs) == 1 else None


def _read(slot: str, slots: Slots, param: Array) -> Array:
    if (encoding := find_encoding(slot, slots)) is None:
        return slots[slot]
    codes, scales = (slots[slot + suffix] for suffix in encoding)
    return conversion.decode_slot(codes, scales, param, encoding)


def _overlay(old: Array, fresh: Array, param: Array) -> Array:
    """Return an array of the shape of `fresh` and the dtype of `old`, which it starts with."""
    backend = require_array(fresh, "a slot")
    axis = next(i for i, length in enumerate(old.shape) if length != fresh.shape[i])
    before, kept = (slice(None),) * axis, min(old.shape[axis], fresh.shape[axis])
    added = backend.astype(fresh[(*before, slice(kept, None), ...)], old.dtype)
    joined = backend.xp.concat([old[(*before, slice(kept), ...)], added], axis=axis)
    return backend.as_state(joined, param)
