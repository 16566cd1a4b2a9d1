"""The entries of `optimizer.state`, one dict per parameter: making, checking and copying them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xpoptim import _engine
from xpoptim._engine.advance import Spec, traced_slots
from xpoptim._engine.checks import spec_of
from xpoptim._engine.counters import LARGEST
from xpoptim._messages import parameter, type_name
from xpoptim._rule import Rule
from xpoptim._rules.adafactor import Adafactor
from xpoptim._rules.muon import Muon
from xpoptim._rules.sgd import SGD
from xpoptim._typing import Array, State

Entry = dict[str, Any]
"""What `optimizer.state` holds for one parameter."""

RESIDUAL = "rounding_residual"
_OWN_KEYS = ("step", RESIDUAL)
EXACT_IN_FLOAT32 = 2**24
_PLAIN = (Tensor, torch.nn.Parameter)
# No switch turns these off, so one that a rule does not keep comes from another rule.
_TELLTALES = {"exp_avg_sq", "exp_inf", "mu_product", "square_avg", "acc_delta", "row_var"}


class Storage(NamedTuple):
    """How an optimizer keeps its state.

    Attributes:
        state_dtype: As in `Optimizer.init`.
        compensate: As in `Optimizer.init`.
        frugal: Without a `state_dtype`, a bfloat16 parameter gets bfloat16 slots, as in torch.
        counted: Whether entries have a "step". In torch's SGD and Muon they do not.
    """

    state_dtype: torch.dtype | None
    compensate: bool
    frugal: bool = False
    counted: bool = True

    def new(self, name: str, param: Tensor, rule: Rule) -> Entry:
        """Return the tensors that `param` starts with."""
        state = _engine.init(
            rule,
            {name: as_real(param)},
            state_dtype=self._chosen(param),
            compensate=self.compensate,
        )
        return entry_from(state, name, param)

    def dtype(self, param: Tensor, shape: Sequence[int]) -> torch.dtype:
        """Return the dtype in which `new` stores a floating slot of this shape."""
        return (self._chosen(param) if shape or not param.ndim else None) or _working(param)

    def _chosen(self, param: Tensor) -> torch.dtype | None:
        narrow = self.frugal and param.dtype is torch.bfloat16
        return self.state_dtype or (param.dtype if narrow else None)


class Member(NamedTuple):
    """A parameter in its place. `name` is unique, and `rule` is None if it is frozen."""

    name: str
    param: Tensor
    group: int
    rule: Rule | None


def _working(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype in (torch.float64, torch.complex128) else torch.float32


def as_real(x: Tensor) -> Tensor:
    """View a complex tensor as pairs of reals, which is how torch's optimizers treat it."""
    return torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x


def key_of(slot: str) -> str:
    return f"{slot}_slot" if slot in _OWN_KEYS else slot


def entry_from(
    state: State, name: str, param: Tensor, convert: Callable[[Array], Tensor] = lambda x: x
) -> Entry:
    """Return one parameter's tensors from a state of the core, under torch's keys."""
    entry = {key_of(slot): convert(x) for slot, x in state["slots"][name].items()}
    if name in state.get("residuals", {}):
        entry[RESIDUAL] = convert(state["residuals"][name])
    for key, x in entry.items() if param.is_complex() else ():
        if x.shape == (*param.shape, 2) and x.dtype is param.dtype.to_real():
            entry[key] = torch.view_as_complex(x)
    return entry


def _slots(name: str, param: Tensor, rule: Rule) -> dict[str, Spec]:
    """Describe the slots that `rule` keeps for `param`, if possible without allocating them."""
    if param.is_complex() and any(isinstance(r, Adafactor | Muon) for r in rule._walk()):
        raise TypeError(
            f"{parameter(name)} is complex, but {type(rule).__name__} needs the rows and columns "
            "of a real matrix"
        )
    working = "float64" if _working(param) is torch.float64 else "float32"
    slots = traced_slots(rule._split[0], tuple(as_real(param).shape), working)
    if slots is None:
        made = _engine.init(rule, {name: as_real(param)}, compensate=False)["slots"][name]
        return {slot: spec_of(x) for slot, x in made.items()}
    return slots


def refuse_unused(member: Member, entry: Mapping[str, Any], only_slots: bool) -> None:
    """Raise if `entry` has a slot that its rule would lose.

    Args:
        member: The parameter and its rule.
        entry: What was saved for it.
        only_slots: False if it may also hold a user's notes, or a term that is switched off.
    """
    name, param, _, rule = member
    suspects = entry.keys() - set(_OWN_KEYS) if only_slots else entry.keys() & _TELLTALES
    if rule is not None and (unused := suspects - set(map(key_of, _slots(name, param, rule)))):
        raise ValueError(
            f"the state has a slot {min(unused)!r} for {parameter(name)}, which {rule!r} would "
            "lose. Is this the state of another optimizer?"
        )


def _is_optional(slot: str, name: str, param: Tensor, rule: Rule) -> bool:
    """Tell whether `slot` belongs to a term, such as momentum, that may have been off so far."""
    fields = (pair for member in rule._walk() for pair in member._fields.items())
    terms = {key for key, field in fields if field.optional}
    for term in terms:
        try:
            if slot not in _slots(name, param, rule.replace(**{term: None})):
                return True
        except (TypeError, ValueError):  # the rule cannot do without this term
            continue
    return False


def checked(member: Member, entry: Mapping[str, Any], counted: bool) -> tuple[int, dict[str, Spec]]:
    """Check an entry against its rule, and return its count and the slots that the rule has."""
    name, param, _, rule = member
    assert rule is not None
    wanted, what = _slots(name, param, rule), parameter(name)
    held = {slot: x for slot in wanted if (x := entry.get(key_of(slot))) is not None}
    for slot, x in held.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"slot {slot!r} of {what} must be an array, found {type_name(x)}")
        if tuple(as_real(x).shape) != wanted[slot][1]:
            raise ValueError(
                f"slot {slot!r} of {what} has shape {tuple(as_real(x).shape)}, expected "
                f"{wanted[slot][1]}. Is this the state of another model?"
            )
    if counted and "step" in entry:
        count = _count(entry["step"], what)
    elif not held or isinstance(rule, SGD) or (isinstance(rule, Muon) and not rule.debias):
        count = int(bool(held))  # all that these two need to know is whether they have started
    else:
        raise ValueError(f"the state of {what} has no 'step', which {type(rule).__name__} needs")
    for slot in wanted if count else ():
        if slot not in held and not _is_optional(slot, name, param, rule):
            raise _missing(slot, member, entry)
    return count, wanted


def _missing(slot: str, member: Member, entry: Mapping[str, Any]) -> ValueError:
    return ValueError(
        f"the state has no slot {slot!r} for {parameter(member.name)}, which "
        f"{type(member.rule).__name__} needs; found {list(entry)}. "
        "Is this the state of another optimizer?"
    )


def _count(step: Any, what: str) -> int:
    try:
        value = float(step)
    except (TypeError, ValueError, RuntimeError):
        value = float("nan")
    if not (value >= 0 and value.is_integer()):
        raise ValueError(f"the 'step' of {what} must be a count, found {step!r}")
    return min(int(value), LARGEST)


def count_dtype(largest: int) -> type[np.floating[Any]]:
    """Return torch's dtype for a "step", unless that would round it."""
    wide = largest >= EXACT_IN_FLOAT32 or torch.get_default_dtype() is torch.float64
    return np.float64 if wide else np.float32


def admitted(member: Member, saved: Mapping[str, Any], storage: Storage) -> Entry:
    """Check a saved entry, and return a copy that shares no memory with it and loses no digit."""
    param, wanted = member.param, {}
    entry = {key: value for key, value in saved.items() if value is not None}
    if member.rule is not None:
        for slot, (_, shape) in _slots(member.name, param, member.rule).items():
            # Older versions of torch saved NAdam's and ASGD's scalars as Python numbers.
            if not shape and isinstance(number := entry.get(key_of(slot)), float | int):
                entry[key_of(slot)] = torch.tensor(number, dtype=_working(param))
        count, slots = checked(member, entry, storage.counted)
        wanted = {key_of(slot): spec for slot, spec in slots.items()}
        if entry.keys() - wanted.keys() - set(_OWN_KEYS) and wanted.keys() - entry.keys():
            raise _missing(min(wanted.keys() - entry.keys()), member, entry)
        if storage.counted and entry:
            entry["step"] = torch.from_numpy(np.array(count, count_dtype(count)))
        else:
            entry.pop("step", None)
    for key, value in entry.items():
        if key == "step" or not isinstance(value, Tensor):
            entry[key] = copied(value, None if key == "step" else param.device)
            continue
        value, dtype = value.detach().to_dense(), value.dtype  # torch's SGD keeps sparse buffers
        if key in wanted and value.is_floating_point():
            dtype = torch.promote_types(dtype, storage.dtype(param, value.shape))
            dtype = _working(param) if dtype is torch.float64 else dtype
        if value.shape == param.shape and type(value) in _PLAIN and type(param) in _PLAIN:
            # One kernel walks a parameter and its slots together only if they share a layout.
            entry[key] = torch.empty_like(param, dtype=dtype).copy_(value)
        else:
            entry[key] = value.to(param.device, dtype, copy=True)
    return entry


def copied(value: Any, device: torch.device | None = None) -> Any:
    """Copy a nest of containers and tensors. Anything else in it is kept as it is."""
    if isinstance(value, Tensor):
        return value.detach().to(device or value.device, copy=True)
    if isinstance(value, dict):
        return {key: copied(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(copied(item, device) for item in value)
    return value
