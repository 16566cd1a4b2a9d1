"""Making one parameter's share of a state, from nothing or from one that is stored otherwise."""

from collections.abc import Callable
from functools import cache

from xpoptim._backends import move_array, require_array, spec_of
from xpoptim._ir.encoding import GUARD_SLOTS, SEED, find_encoding, rule_slots, slot_of
from xpoptim._ir.formula import Formula, TracedSlots, traced_slots
from xpoptim._state import conversion
from xpoptim._state.layout import Record
from xpoptim._state.resizing import resize_record
from xpoptim._state.schema import Schema, check_parameter, choose_encoding, fit, new_slots, schema
from xpoptim._state.shapes import name_shape_errors
from xpoptim._state.storage import Storage, refuse_float16
from xpoptim._util.dtypes import FLOATS, has_16_bits
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array, Slots, Spec

__all__ = ["complete_record", "recode_slots", "recycle_record", "slot_of"]


def complete_record(
    formula: Formula, name: str, param: Array, storage: Storage, old: Record | None = None
) -> Record:
    """Return the record that a rule needs: what `old` has of that, as it is, and the rest new."""
    backend = check_parameter(name, param)
    chosen = storage.chosen(backend, backend.dtype_name(param))  # checked even if it goes unused
    old = old or Record(0, {})
    traced = traced_slots(formula, backend.spec(param), backend)
    slots: Slots = {}

    @cache
    def run_rule() -> Slots:
        """Allocate all the slots in full width, which is put off until one is needed."""
        with name_shape_errors(name, param):
            return new_slots(formula, param)

    def make_slot(slot: str) -> Slots:
        refuse_float16(chosen)
        if not isinstance(traced, str):
            narrow = _fill_narrow_slot(formula, traced, slot, param, storage)
            if narrow is not None:
                return narrow
        x = run_rule()[slot]
        owner = require_array(x, f"slot {slot!r} of {parameter(name)}")
        # No slot may share memory with the parameter or with another slot. A rule that could be
        # traced uses only functions that return a new array or else their argument.
        x = owner.copy(x) if isinstance(traced, str) else owner.result(x, [param, *slots.values()])
        dtype, shape = owner.spec(x)
        if dtype in FLOATS:
            dtype = storage.dtype(param, (dtype, shape), slot in formula.wide)
            if dtype == "int8":
                encoding = choose_encoding(formula.encodings, slot, shape)
                return conversion.encode_slot(slot, x, param, encoding)
        return {slot: owner.as_state(owner.astype(x, owner.dtype(dtype)), param)}

    with backend.untracked(), backend.on_device(param):
        slot_names = run_rule() if isinstance(traced, str) else traced.specs
        for slot in slot_names:
            slots |= _pick_arrays(slot, old.slots) or make_slot(slot)
        if storage.needs_seed([param, *slots.values()]):
            seed = old.slots.get(SEED)
            if seed is None:
                seed = conversion.make_seed(name, param)
            slots = {SEED: seed, **slots}  # first, as in `Schema.as_in`
        slots |= {slot: old.slots[slot] for slot in GUARD_SLOTS if slot in old.slots}
        return Record(old.updates, slots, storage.residual(param, old.residual))


def _pick_arrays(slot: str, slots: Slots) -> Slots:
    """Return the arrays that stand for one of a rule's slots: none, itself, or codes and scales."""
    encoding = find_encoding(slot, slots)
    names = [slot] if encoding is None else encoding.name_arrays(slot, None, None)
    return {name: slots[name] for name in names if name in slots}


def _fill_narrow_slot(
    formula: Formula, traced: TracedSlots, slot: str, param: Array, storage: Storage
) -> Slots | None:
    """Make a narrow slot with no wider copy of it, if all of it has one value that is known."""
    node = traced.fills.get(slot)
    if node is None:
        return None
    value = node.value if node.op == "constant" else formula.scalars[node.value]
    found, shape = traced.specs[slot]
    if type(value) is not float or found not in FLOATS or shape != tuple(param.shape):
        return None
    dtype = storage.dtype(param, (found, shape), slot in formula.wide)
    if dtype == "int8":
        encoding = choose_encoding(formula.encodings, slot, shape)
        return conversion.encode_constant(slot, value, param, encoding)
    if has_16_bits(dtype):
        return {slot: conversion.fill_like(param, value, dtype)}
    return None


def recode_slots(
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
    new: Slots = {}
    if SEED in slots:
        new[SEED] = place(slots[SEED], "float32")
    for slot, (rule_dtype, shape) in wanted.slots.items():
        held = _pick_arrays(slot, slots)
        if not held:
            continue
        arrays = list(held.values())
        found = spec_of(arrays[0])[0]
        dtype = found  # a slot of integers or booleans is never converted
        if rule_dtype in FLOATS:
            dtype = choose(param, (found, shape), slot in wanted.wide)

        if dtype != found:
            refuse_float16(dtype)

        # What stays in 8 bits keeps its encoding, whichever the rule names.
        if dtype == "int8" and found != "int8":
            encoding = choose_encoding(wanted.encodings, slot, shape)
            new |= conversion.encode_slot(slot, place(arrays[0], found), param, encoding)
        elif dtype != "int8" and (stored := find_encoding(slot, held)):
            codes, scales = (place(held[slot + suffix], "int8") for suffix in stored)
            values = conversion.decode_slot(codes, scales, param, stored)
            new[slot] = move_array(values, param, "a slot", dtype)
        else:
            new |= {name: place(x, dtype) for name, x in held.items()}
    return new | {slot: place(slots[slot], "float32") for slot in GUARD_SLOTS if slot in slots}


def recycle_record(
    formula: Formula | None, name: str, param: Array, old: Record, storage: Storage
) -> Record:
    """Return what `Optimizer.init` keeps of a record. A frozen parameter has no formula."""
    if formula is not None:
        old = resize_record(formula, name, param, old)
    residual = None
    if storage.compensate and old.residual is not None and old.residual.shape == param.shape:
        residual = old.residual
    if formula is None:
        return old._replace(residual=residual)

    wanted = schema(formula, name, param)
    try:
        fitting = fit(wanted, name, old._replace(residual=None), may_lack=lambda slot: True).slots
    except ValueError:  # one slot of a wrong shape, or of another meaning, discredits them all
        fitting = {}
    slots = recode_slots(wanted, param, fitting, storage.dtype, _cast_slot)

    # The count says how far the slots have come, so it starts again if all of them do.
    starts_afresh = rule_slots(old.slots) and wanted.slots and not rule_slots(slots)
    return Record(0 if starts_afresh else old.updates, slots, residual)


def _cast_slot(x: Array, dtype: str) -> Array:
    backend = require_array(x, "a slot")
    return backend.astype(x, backend.dtype(dtype))
