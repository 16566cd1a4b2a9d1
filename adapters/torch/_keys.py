"""An optimizer's hyperparameters as the keys of a parameter group, and back."""

from collections.abc import Container, Mapping
from typing import Any, TypeVar

from torch import Tensor

from xpoptim._core.fields import Field, host_rates
from xpoptim._core.optimizer import Optimizer, changed, hashable
from xpoptim.adapters.torch._base import Group
from xpoptim.adapters.torch._optimizer import unboxed
from xpoptim.like._options import PAIRS, halves

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)
_BETAS = PAIRS["betas"]


def _at(field: Field, value: Any, calls: int) -> Any:
    return field.at(value, calls) if field.is_schedule(value) else value


def shown(opt: Optimizer, calls: int, also: Container[str] = ()) -> Group:
    """Return the keys for `opt` after `calls` steps: its scalars but None, and those in `also`."""
    group = {
        key: _at(field, value, calls)
        for key, (field, value) in opt._effective().items()
        if key in also or (field.interval is not None and value is not None)
    }
    if all(key in group for key in _BETAS):
        group["betas"] = tuple(map(group.pop, _BETAS))
    return group


def unpaired(opt: Optimizer | None, group: Group) -> Group:
    """Return `group` with the pairs of torch's Rprop and Adafactor under the names of `opt`."""
    fields = {} if opt is None else opt._effective()
    for key in PAIRS.keys() - {"betas", *fields}:
        if PAIRS[key][0] in fields and type(group.get(key)) in (tuple, list):
            group = group | halves(type(opt).__name__, key, group[key])
            del group[key]
    return group


def scheduled(opt: Optimizer, group: Group, calls: int) -> Group:
    """Return new values for those keys of `group` that follow a schedule."""
    values = {
        key: _at(field, value, calls)
        for key, (field, value) in opt._effective().items()
        if field.is_schedule(value)
    }
    if "betas" in group and not values.keys().isdisjoint(_BETAS):
        values["betas"] = tuple(map(values.pop, _BETAS, group["betas"]))
    return values


def applied(opt: _Optimizer, group: Group, calls: int, defaults: Mapping[str, Any]) -> _Optimizer:
    """Return `opt` with the values that `group` has for its fields."""
    name, fields = type(opt).__name__, opt._effective()
    given = {key: unboxed(group[key]) for key in fields if key in group}
    if "betas" in group and all(key in fields for key in _BETAS):
        given = halves(name, "betas", unboxed(group["betas"])) | given
    # Trainers put this key into the groups of whatever optimizer they are given.
    if group.get("weight_decay") and "weight_decay" not in (*fields, *defaults):
        raise ValueError(f"a group has weight_decay={group['weight_decay']}, but {name} has none")

    changes = {}
    for key, new in given.items():
        field, old = fields[key]
        if field.is_schedule(old):
            if new != (due := _at(field, old, calls)):
                raise ValueError(
                    f"{name}: {key} follows its own schedule, which gives {due}, but its group "
                    f"has {new}. Use either that schedule or one of torch's schedulers"
                )
        elif field.is_schedule(new):
            raise TypeError(f"{name}: a group's {key} must be a number: put schedules in the rule")
        elif new is not old and (isinstance(new, Tensor) or hashable(new) != hashable(old)):
            changes[key] = new
    with host_rates():
        return changed(opt, changes) if changes else opt
