"""The entries of `optimizer.state`, one dict per parameter: making, checking and copying them."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

import xpoptim as xo
from xpoptim._compat.torch import is_fake
from xpoptim._util.messages import parameter
from xpoptim.adapters.torch._copies import copied, copy_on_write
from xpoptim.host import Member, Record, Storage, arrays, as_count
from xpoptim.like import packages

Entry = dict[str, Any]
"""What `optimizer.state` holds for one parameter."""
Entries = dict[Tensor, Entry]

RESIDUAL = "rounding_residual"
_OWN_KEYS = ("step", RESIDUAL)
_SLOTS = {f"{key}_slot": key for key in _OWN_KEYS}  # the keys of slots that have those names
EXACT_IN_FLOAT32 = 2**24

_PUBLIC = [getattr(xo, name) for name in sorted({*xo.__all__} - {"Rule", "Descent"})]
RULES = [kind for kind in _PUBLIC if isinstance(kind, type) and issubclass(kind, xo.Rule)]


def as_real(x: Any) -> Any:
    """View a complex tensor as pairs of reals, which is how torch's optimizers treat it."""
    is_complex = isinstance(x, Tensor) and x.is_complex()
    return arrays.as_pairs(x.detach() if x.is_leaf else x) if is_complex else x


def has_no_values(x: Any) -> bool:
    """Tell whether `x` is a meta tensor, or one of `FakeTensorMode`."""
    return is_fake(x) or (isinstance(x, Tensor) and x.is_meta)


def key_of(slot: str) -> str:
    return f"{slot}_slot" if slot in _OWN_KEYS else slot


def slot_of_key(key: str) -> str:
    return _SLOTS.get(key, key)


def make_entry(record: Record, param: Tensor) -> Entry:
    """Return a record's tensors under torch's keys."""
    entry = {key_of(slot): x for slot, x in record.slots.items()}
    entry |= {} if record.residual is None else {RESIDUAL: record.residual}
    for key, x in entry.items() if param.is_complex() else ():
        if x.shape == (*param.shape, 2) and x.dtype is param.dtype.to_real():
            entry[key] = torch.view_as_complex(x)
    return entry


def read_record(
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
    held = {slot_of_key(k): x for k, x in entry.items() if k not in _OWN_KEYS and x is not None}
    record = Record(0, held, entry.get(RESIDUAL)).map(as_real)
    started = member.has_started(record)
    if counted and has_no_values(entry.get("step")):
        count = 1
    elif counted and "step" in entry:
        count = as_count(entry["step"], f"the 'step' of {parameter(name)}")
    elif not started or isinstance(rule, xo.SGD) or (isinstance(rule, xo.Muon) and not rule.debias):
        count = int(started)  # all that these two need to know
    else:
        kind = type(rule).__name__
        raise ValueError(f"the state of {parameter(name)} has no 'step', which {kind} needs")
    is_used = started or "step" in entry or any(x.startswith("momentum_buffer") for x in held)
    member.check(record := record._replace(updates=count), may_keep, is_used)
    return record


def without_stale_codes(member: Member, entry: Entry) -> Entry | None:
    """If a slot in 8 bits has been assigned as a plain tensor, return the entry with that alone."""
    packed = [key for key, x in entry.items() if getattr(x, "dtype", None) is torch.int8]
    slots = member.slots() if packed else {}
    stale = [key for key in packed if (slot := key.rpartition("-")[0]) in slots and slot in entry]
    return {key: x for key, x in entry.items() if key not in stale} if stale else None


def is_telltale(key: str) -> bool:
    """Tell whether a key that a rule does not keep must come from another rule."""
    return key in _built_in_slots()


@cache
def _built_in_slots() -> set[str]:
    matrix = np.ones((2, 2), "float32")
    slots = {slot for kind in RULES for slot in Member("", matrix, kind()).slots()}
    # A term that has been switched off leaves these behind, and a user's own key may be a letter.
    return {x for x in slots if len(x) > 1} - {"momentum_buffer", "exp_avg"}


def count_dtype(largest: int) -> type[np.floating[Any]]:
    """Return torch's dtype for a "step", unless that would round it."""
    wide = largest >= EXACT_IN_FLOAT32 or torch.get_default_dtype() is torch.float64
    return np.float64 if wide else np.float32


def admit_entry(
    member: Member,
    saved: Mapping[str, Any],
    storage: Storage,
    counted: bool,
    may_keep: Callable[[str], bool] = lambda key: True,
    lazily: bool = False,
) -> Entry:
    """Check a saved entry, and return a copy of it that is stored as `storage` says."""
    param, like = member.param, as_real(member.param)

    def place(x: Any, dtype: str) -> Any:
        if lazily and _is_in_place(x, like, dtype):
            return copy_on_write(x)
        return arrays.copy(x, like, dtype, f"the state of {parameter(member.name)}")

    entry = {key: value for key, value in packages.read_entry(saved).items() if value is not None}
    own: Entry = {}
    if member.rule is not None and entry:
        for slot, (dtype, shape) in member.slots().items():
            # Older versions of torch saved NAdam's and ASGD's scalars as Python numbers.
            if isinstance(x := entry.get(key := key_of(slot)), float | int) and not shape:
                entry[key] = torch.tensor(x, dtype=getattr(torch, dtype))
            elif isinstance(x, Tensor):
                entry[key] = x.to_dense()  # torch's SGD keeps sparse buffers
        record = read_record(member, entry, counted, may_keep)
        copy = member.convert(record, storage, place)
        if counted and (copy.slots or "step" in entry):
            own["step"] = torch.from_numpy(np.array(record.updates, count_dtype(record.updates)))
        own |= make_entry(copy, param)
        taken = {*_OWN_KEYS, *map(key_of, member.slots(record))}
        entry = {key: x for key, x in entry.items() if key not in taken}
    for key, x in entry.items():  # a subclass's, or a wrapper's
        own[key] = copied(x, None if key == "step" else param.device, lazily)
    return own


def _is_in_place(x: Any, like: Tensor, dtype: str) -> bool:
    """Tell whether `x` is already what a copy beside `like` would be."""
    if not isinstance(x, Tensor) or (x.device, x.dtype) != (like.device, getattr(torch, dtype)):
        return False
    return x.stride() == like.stride() if x.shape == like.shape else x.is_contiguous()
