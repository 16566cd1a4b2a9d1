"""Letting what a user has done to the weights win over the optimizer's copies of them."""

from functools import partial

import numpy as np

from xpoptim._backends import require_array
from xpoptim._core.complex import as_pairs, from_pairs, is_complex
from xpoptim._state.layout import Record
from xpoptim._util.typing import Array
from xpoptim.host import arrays
from xpoptim.host._member import Member

_SPACING = {"bfloat16": 2.0**-7, "float16": 2.0**-10}


def find_edits(param: Array, expected: Array, training: Array) -> Array:
    """Return where `param` is not what `eval` wrote, or None if only rounding tells them apart.

    A checkpoint from eval mode may go on on another device, which rounds otherwise.
    """
    backend = require_array(param := as_pairs(param), "a parameter")
    xp, dtype = backend.xp, backend.dtype_name(param)
    spacing = _SPACING.get(dtype) or float(np.finfo(dtype).eps)
    expected, training = as_pairs(expected), as_pairs(training)
    with backend.untracked():
        slack = 2 * spacing * (xp.abs(expected) + xp.abs(training))
        return param != expected if bool(xp.any(xp.abs(param - expected) > slack)) else None


def merge(is_edited: Array, param: Array, old: Array) -> Array:
    """Return `old`, which is the parameter or a copy of it, with the elements that were edited."""
    backend = require_array(real := as_pairs(old), "the weights")
    with backend.untracked():
        merged = backend.xp.where(is_edited, backend.astype(as_pairs(param), real.dtype), real)
    return from_pairs(merged) if is_complex(old) else merged


def restart_copies(member: Member, record: Record, is_edited: Array) -> Record:
    """Return the record with the edited elements in each slot that is a copy of the weights."""
    with_edits = partial(merge, is_edited, member.param)
    slots = {x: _store(record.slots[x], with_edits) for x in member.copies() if x in record.slots}
    residual = record.residual
    if residual is not None:
        zeros = arrays.namespace(residual).zeros_like(residual)
        residual = _store(residual, partial(merge, is_edited, zeros))
    return Record(record.updates, record.slots | slots, residual)


def _store(held: Array, change: "partial[Array]") -> Array:
    if not arrays.is_mutable(held):
        return change(held)
    arrays.write(held, change(held))
    return held
