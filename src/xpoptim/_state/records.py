"""Making one parameter's share of a state, from nothing or from one that is stored otherwise."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from xpoptim._backends import moved, require_array, spec_of
from xpoptim._ir.formula import Formula, TracedSlots, traced_slots
from xpoptim._ir.stored import CODES, SCALES, SEED, rule_slots, slot_of
from xpoptim._state import storage as _storage
from xpoptim._state.layout import Record
from xpoptim._state.schema import Schema, check_parameter, fit, new_slots, schema
from xpoptim._state.storage import Storage
from xpoptim._util.dtypes import FLOATS
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array, Slots, Spec

__all__ = ["completed", "recoded", "recycled", "slot_of"]


def completed(
    formula: Formula, name: str, param: Array, storage: Storage, old: Record | None = None
) -> Record:
    """Return the record that a rule needs: what `old` has of that, as it is, and the rest new."""
    backend, old = check_parameter(name, param), old or Record(0, {})
    storage.chosen(backend, backend.dtype_name(param))  # which checks it, even if it goes unused
    traced, slots = traced_slots(formula, backend.spec(param), backend), Slots()
    real = cache(partial(new_slots, formula, param))

    def made(slot: str) -> Slots:
        owner = require_array(x := real()[slot], f"slot {slot!r} of {parameter(name)}")
        # Traced, the rule used only functions that return a new array or else their argument.
        x = owner.copy(x) if isinstance(traced, str) else owner.result(x, [param, *slots.values()])
        spec = owner.spec(x)
        dtype = storage.dtype(param, spec, slot in formula.wide) if spec[0] in FLOATS else spec[0]
        if dtype == "int8" != spec[0]:
            return _storage.packed(slot, x, param)
        return {slot: owner.as_state(owner.astype(x, owner.dtype(dtype)), param)}

    with backend.untracked(), backend.on_device(param):
        for slot in real() if isinstance(traced, str) else traced.specs:
            held = _arrays_of(slot, old.slots)
            slots |= held or _filled(formula, traced, slot, param, storage) or made(slot)
        seed = storage.seed(name, param, slots, old.slots.get(SEED))
        return Record(old.updates, seed | slots, storage.residual(param, old.residual))


def _arrays_of(slot: str, slots: Slots) -> Slots:
    names = (slot + CODES, slot + SCALES) if slot + CODES in slots else (slot,)
    return {name: slots[name] for name in names if name in slots}


def _filled(
    formula: Formula, traced: TracedSlots | str, slot: str, param: Array, storage: Storage
) -> Slots:
    """Make a narrow slot with no wider copy of it, if all of it has one value that is known."""
    if isinstance(traced, str) or (node := traced.fills.get(slot)) is None:
        return {}
    value = node.value if node.op == "constant" else formula.scalars[node.value]
    spec = traced.specs[slot]
    if type(value) is not float or spec[0] not in FLOATS or spec[1] != tuple(param.shape):
        return {}
    dtype = storage.dtype(param, spec, slot in formula.wide)
    if dtype == "int8":
        return _storage.packed_fill(slot, param, value)
    return {slot: _storage.filled(param, value, dtype)} if FLOATS[dtype] == 2 else {}


def recoded(
    wanted: Schema,
    param: Array,
    slots: Slots,
    choose: Callable[[Array, Spec, bool], str],
    place: Callable[[Array, str], Array],
) -> Slots:
    """Return what `slots` has of a rule's, each in the dtype that one of `Storage`'s methods gives.

    Args:
        place: Returns an array beside `param`, in the dtype that is named.
    """
    new = {SEED: place(slots[SEED], "float32")} if SEED in slots else {}
    for slot, (own, shape) in wanted.slots.items():
        if not (held := _arrays_of(slot, slots)):
            continue
        found = spec_of(next(iter(held.values())))[0]
        dtype = choose(param, (found, shape), slot in wanted.wide) if own in FLOATS else found
        if (dtype == "int8") == (found == "int8"):
            new |= {name: place(x, dtype) for name, x in held.items()}
        elif dtype == "int8":
            new |= _storage.packed(slot, place(slots[slot], found), param)
        else:
            codes, scales = (place(x, found) for x in held.values())
            new[slot] = moved(_storage.unpacked(codes, scales, param), param, "a slot", dtype)
    return new


def recycled(
    formula: Formula | None, name: str, param: Array, old: Record, storage: Storage
) -> Record:
    """Return what `Optimizer.init` keeps of a record."""
    keeps = storage.compensate and old.residual is not None and old.residual.shape == param.shape
    residual = old.residual if keeps else None
    if formula is None:
        return old._replace(residual=residual)
    wanted, fitting = schema(formula, name, param), Slots()
    with suppress(ValueError):  # one slot of a wrong shape discredits them all
        fitting = fit(wanted, name, old._replace(residual=None), may_lack=lambda slot: True).slots
    slots = recoded(wanted, param, fitting, storage.dtype, _cast)
    goes_on = rule_slots(slots) or not rule_slots(old.slots) or not wanted.slots
    return Record(old.updates if goes_on else 0, slots, residual)


def _cast(x: Array, dtype: str) -> Array:
    backend = require_array(x, "a slot")
    return backend.astype(x, backend.dtype(dtype))
