"""Reading the arrays of a parameter as the new model has them."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from xpoptim._backends import Host
from xpoptim._checkpoint.errors import MisfitError
from xpoptim._checkpoint.manifest import Entry
from xpoptim._checkpoint.matching import Link, Move
from xpoptim._compose.layout_parts import name_for_part
from xpoptim._ir.encoding import CODES, GUARD_SLOTS, Encoding, find_encoding, slot_of
from xpoptim._ir.integers import scales_shape
from xpoptim._state.conversion import decode_slot, encode_slot
from xpoptim._util.messages import parameter, some


class Held(NamedTuple):
    """An `Entry` with its arrays.

    Attributes:
        encodings: Those of the slots that were stored in 8 bits, and are floats for now.
    """

    value: Host | None
    residual: Host | None
    updates: int | None
    slots: dict[str, Host]
    encodings: dict[str, Encoding]


def read_as_is(entry: Entry, read: Callable[[str], Host]) -> Held:
    value, residual = (None if key is None else read(key) for key in (entry.value, entry.residual))
    slots = {slot: read(key) for slot, key in (entry.slots or {}).items()}
    return Held(value, residual, entry.updates, slots, {})


def read_moved(
    move: Move,
    entries: Mapping[str, Entry],
    read: Callable[[str], Host],
    unplaced: Collection[str],
    list_slots: Callable[[str], Collection[str]],
) -> dict[str, Held]:
    """Return what each new name gets.

    Args:
        unplaced: The slots that do not have their parameter's axes.
        list_slots: Names the slots that the rule keeps for a new name.
    """
    held = {old: read_as_is(entries[old], read) for old in dict.fromkeys(x.old for x in move)}
    if len(move) == 1 and move[0].turn.is_idle:
        return {move[0].new: held[move[0].old]}
    sources = [_decode(name, x) for name, x in held.items()]
    if len(sources) < len(move):
        sources = [_take_third(sources[0], third, unplaced) for third in range(3)]
    turned = [_turn(x, link, unplaced) for x, link in zip(sources, move, strict=True)]
    if len(held) > 1:
        turned = [_join(turned, move, list_slots(move[0].new))]
    return {link.new: _encode(x) for link, x in zip(move, turned, strict=False)}


def _decode(name: str, held: Held) -> Held:
    """Blocks of 8 bits run along the last axis, so they have to be cut anew."""
    slots, encodings = {}, {}
    for key, x in held.slots.items():
        slot = slot_of(key)
        encoding = find_encoding(slot, held.slots)
        if encoding is None or slot + encoding.scales not in held.slots:
            slots[key] = x
        elif key.endswith(CODES):
            scales = held.slots[slot + encoding.scales]
            if not x.shape or scales.shape != scales_shape(x.shape):
                raise MisfitError(f"has scales for {slot!r} of {name!r} that do not fit its codes")
            slots[slot], encodings[slot] = decode_slot(x, scales, x, encoding), encoding
    return held._replace(slots=slots, encodings=encodings)


def _encode(held: Held) -> Held:
    slots: dict[str, Host] = {}
    for slot, x in held.slots.items():
        slots |= (
            encode_slot(slot, x, x, held.encodings[slot]) if slot in held.encodings else {slot: x}
        )
    return held._replace(slots=slots, encodings={})


def _split_number(slot: str) -> tuple[str, int | None]:
    """Undo `name_for_part`."""
    stem, _, number = slot.rpartition("-")
    return (stem, int(number)) if stem and number.isdigit() else (slot, None)


def _stays(slot: str, x: Host, unplaced: Collection[str]) -> bool:
    return not x.shape or slot in GUARD_SLOTS or _split_number(slot)[0] in unplaced


def _take_third(held: Held, third: int, unplaced: Collection[str]) -> Held:
    def cut(x: Host) -> Host:
        return x[third * len(x) // 3 : (third + 1) * len(x) // 3]

    slots = {}
    for slot, x in held.slots.items():
        stem, number = _split_number(slot)
        if number == third:
            slots[stem] = x
        elif number is None and not (slot in GUARD_SLOTS and third):  # a run has one history
            slots[slot] = x.copy() if _stays(slot, x, unplaced) else cut(x)
    value, residual = (None if x is None else cut(x) for x in (held.value, held.residual))
    return held._replace(value=value, residual=residual, slots=slots)


def _turn(held: Held, link: Link, unplaced: Collection[str]) -> Held:
    def turn(label: str, x: Host) -> Host:
        if x.ndim != len(link.turn.old):
            raise MisfitError(
                f"cannot move {parameter(link.new)}: its {label} has the shape {x.shape}, which "
                f"does not have the axes of {link.turn.old}"
            )
        return link.turn.apply(x)

    slots = {
        slot: x if _stays(slot, x, unplaced) else turn(f"slot {slot!r}", x)
        for slot, x in held.slots.items()
    }
    value = None if held.value is None else turn("value", held.value)
    residual = None if held.residual is None else turn("residual", held.residual)
    return held._replace(value=value, residual=residual, slots=slots)


def _join(thirds: list[Held], move: Move, wanted: Collection[str]) -> Held:
    def describe(held: Held) -> tuple[object, ...]:
        dtypes = [None if x is None else x.dtype for x in (held.value, held.residual)]
        return held.updates, held.slots.keys() - GUARD_SLOTS, dtypes

    if any(describe(held) != describe(thirds[0]) for held in thirds):
        raise MisfitError(
            f"cannot join {some([link.old for link in move])} in {move[0].new!r}: they differ in "
            "their counts of updates, their slots or their dtypes"
        )
    slots: dict[str, Host] = {}
    for slot in dict.fromkeys(slot for held in thirds for slot in held.slots):
        arrays = [held.slots[slot] for held in thirds if slot in held.slots]
        if name_for_part(slot, 0) in wanted:
            slots |= {name_for_part(slot, third): x for third, x in enumerate(arrays)}
        elif slot in GUARD_SLOTS or not arrays[0].shape:  # they are equal, or only statistics
            slots[slot] = arrays[0]
        else:
            slots[slot] = np.concatenate(arrays)
    value, residual = _concat([x.value for x in thirds]), _concat([x.residual for x in thirds])
    encodings = {slot: x for held in thirds for slot, x in held.encodings.items()}
    return Held(value, residual, thirds[0].updates, slots, encodings)


def _concat(arrays: list[Host | None]) -> Host | None:
    present = [x for x in arrays if x is not None]
    return np.concatenate(present) if present else None
