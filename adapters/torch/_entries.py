"""The entries of `optimizer.state`, one dict per parameter: making, checking and copying them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xpoptim._backends import move_array, spec_of
from xpoptim._compat.torch import is_fake
from xpoptim._core.complex import as_pairs
from xpoptim._core.rule import Rule
from xpoptim._host import slots_of
from xpoptim._rules.muon import Muon
from xpoptim._rules.sgd import SGD
from xpoptim._state.layout import Record, as_count
from xpoptim._state.records import recode_slots, slot_of
from xpoptim._state.schema import Schema, fit
from xpoptim._state.storage import Storage
from xpoptim._util.messages import parameter
from xpoptim.adapters.torch._copies import copied, copy_on_write

Entry = dict[str, Any]
"""What `optimizer.state` holds for one parameter."""

RESIDUAL = "rounding_residual"
_OWN_KEYS = ("step", RESIDUAL)
EXACT_IN_FLOAT32 = 2**24


class Member(NamedTuple):
    """A parameter in its place. `name` is unique, and `rule` is None if it is frozen."""

    name: str
    param: Tensor
    rule: Rule | None


def as_real(x: Any) -> Any:
    """View a complex tensor as pairs of reals, which is how torch's optimizers treat it."""
    is_complex = isinstance(x, Tensor) and x.is_complex()
    return as_pairs(x.detach() if x.is_leaf else x) if is_complex else x


def has_no_values(x: Any) -> bool:
    """Tell whether `x` is a meta tensor, or one of `FakeTensorMode`."""
    return is_fake(x) or (isinstance(x, Tensor) and x.is_meta)


def key_of(slot: str) -> str:
    return f"{slot}_slot" if slot in _OWN_KEYS else slot


def entry_of(record: Record, param: Tensor) -> Entry:
    """Return a record's tensors under torch's keys."""
    entry = {key_of(slot): x for slot, x in record.slots.items()}
    entry |= {} if record.residual is None else {RESIDUAL: record.residual}
    for key, x in entry.items() if param.is_complex() else ():
        if x.shape == (*param.shape, 2) and x.dtype is param.dtype.to_real():
            entry[key] = torch.view_as_complex(x)
    return entry


def _schema(member: Member) -> Schema:
    name, param, rule = member
    assert rule is not None
    return slots_of(rule, name, param)


def _is_optional(slot: str, member: Member) -> bool:
    """Tell whether `slot` belongs to a term, such as momentum, that may have been off so far."""
    assert member.rule is not None
    fields = (pair for rule in member.rule._walk() for pair in rule._fields.items())
    for term in {key for key, field in fields if field.optional}:
        try:
            if slot not in _schema(member._replace(rule=member.rule.replace(**{term: None}))).slots:
                return True
        except (TypeError, ValueError):  # the rule cannot do without this term
            continue
    return False


def record_of(
    member: Member,
    entry: Mapping[str, Any],
    counted: bool,
    may_keep: Callable[[str], bool] | None = None,
) -> Record:
    """Check an entry against its rule, and return what it has of the rule's record.

    Args:
        may_keep: Given if the entry comes from elsewhere: whether it may have this other key.
    """
    name, _, rule = member
    wanted = _schema(member)
    slots = {key_of(slot): slot for slot in wanted.slots}
    held = {slots.get(k, k): x for k, x in entry.items() if k not in _OWN_KEYS and x is not None}
    started = not wanted.slots.keys().isdisjoint(map(slot_of, held))
    if counted and has_no_values(entry.get("step")):
        count = 1
    elif counted and "step" in entry:
        count = as_count(entry["step"], f"the 'step' of {parameter(name)}")
    elif not started or isinstance(rule, SGD) or (isinstance(rule, Muon) and not rule.debias):
        count = int(started)  # all that these two need to know
    else:
        raise ValueError(f"the state of {parameter(name)} has no 'step', which {wanted.rule} needs")
    # Other keys may be a wrapper's. They are another optimizer's only if it has taken a step.
    has_stepped = started or "step" in entry or "momentum_buffer" in map(slot_of, held)
    has_others = not held.keys() <= wanted.as_in(held).slots.keys()
    is_suspect = may_keep is not None and has_stepped and has_others
    return fit(
        wanted,
        name,
        Record(count, held, entry.get(RESIDUAL)).map(as_real),
        may_lack=lambda slot: not is_suspect and (not count or _is_optional(slot, member)),
        may_keep=lambda slot: may_keep is None or may_keep(slot_of(slot)),
    )


def count_dtype(largest: int) -> type[np.floating[Any]]:
    """Return torch's dtype for a "step", unless that would round it."""
    wide = largest >= EXACT_IN_FLOAT32 or torch.get_default_dtype() is torch.float64
    return np.float64 if wide else np.float32


def admitted(
    member: Member,
    saved: Mapping[str, Any],
    storage: Storage,
    counted: bool,
    may_keep: Callable[[str], bool],
    lazily: bool = False,
) -> Entry:
    """Check a saved entry, and return a copy of it that is stored as `storage` says."""
    entry, param = {key: value for key, value in saved.items() if value is not None}, member.param
    own: Entry = {}
    if member.rule is not None and entry:
        wanted, like = _schema(member), as_real(param)
        for slot, (dtype, shape) in wanted.slots.items():
            # Older versions of torch saved NAdam's and ASGD's scalars as Python numbers.
            if isinstance(x := entry.get(key := key_of(slot)), float | int) and not shape:
                entry[key] = torch.tensor(x, dtype=getattr(torch, dtype))
            elif isinstance(x, Tensor):
                entry[key] = x.to_dense()  # torch's SGD keeps sparse buffers
        record = record_of(member, entry, counted, may_keep)

        def place(x: Any, dtype: str) -> Any:
            if lazily and _is_in_place(x, like, dtype):
                return copy_on_write(x)
            return move_array(x, like, f"the state of {parameter(member.name)}", dtype)

        slots = recode_slots(wanted, like, record.slots, storage.loaded_dtype, place)
        if (residual := record.residual) is not None:
            residual = storage.residual(like, place(residual, spec_of(residual)[0]))
        if counted and (slots or "step" in entry):
            own["step"] = torch.from_numpy(np.array(record.updates, count_dtype(record.updates)))
        own |= entry_of(Record(0, slots, residual), param)
        taken = {*_OWN_KEYS, *map(key_of, wanted.as_in(record.slots).slots)}
        entry = {key: x for key, x in entry.items() if key not in taken}
    rest = entry.items()
    return own | {
        key: copied(x, None if key == "step" else param.device, lazily) for key, x in rest
    }


def _is_in_place(x: Any, like: Tensor, dtype: str) -> bool:
    """Tell whether `x` is already what `move_array` would make of it."""
    if not isinstance(x, Tensor) or (x.device, x.dtype) != (like.device, getattr(torch, dtype)):
        return False
    return x.stride() == like.stride() if x.shape == like.shape else x.is_contiguous()
