"""Changing the rate or the decay of `for_model`'s members, which must keep their ratios."""

import numbers
from collections.abc import Mapping, Sequence, Set
from typing import Any

from xpoptim import schedules
from xpoptim._backends import backend_of
from xpoptim._core.optimizer import Optimizer, changed, hashable

KEPT_IN_RATIO = ("lr", "weight_decay")


def scale(value: Any, share: float) -> Any:
    """Multiply a number, an array or a schedule."""
    if share == 1 or value is None:
        return value
    if share == 0:
        return 0.0
    is_schedule = callable(value) and backend_of(value) is None
    return schedules.product([value, share]) if is_schedule else value * share


def change_in_ratio(
    member: Optimizer, first: Optimizer, changes: Mapping[str, Any], unclaimed: Set[str]
) -> Optimizer:
    """Return `member` with the changes that `first` gets, each at the share that it has now."""
    own = dict(changes)
    for key in (key for key in KEPT_IN_RATIO if key in changes):
        value = changes[key]
        is_nothing = value is None or (isinstance(value, numbers.Real) and value == 0)
        if not is_nothing and any(key in x._fields for x in member._walk()):
            own[key] = scale(value, _find_share(member, first, key))
    return changed(member, own, unclaimed)


def follow_members(first: Optimizer, before: Sequence[Any], after: Sequence[Any]) -> Optimizer:
    """Return `first` as it would be after the change that some members' rules have undergone."""
    for key in KEPT_IN_RATIO:
        pairs = (pair for pair in zip(before, after, strict=True) if all(pair))
        values = ([_read_scalar(x, key) for x in (first, *pair)] for pair in pairs)
        for own, old, new in values:
            if all(isinstance(x, numbers.Real) for x in (own, old, new)) and old:
                first = changed(first, {key: own * new / old})
                break
    return first


def _find_share(member: Optimizer, first: Optimizer, key: str) -> float:
    part, whole = _read_scalar(member, key), _read_scalar(first, key)
    if isinstance(whole, numbers.Real) and whole == 0:
        cause = f"the {key} of its first optimizer is 0 or absent"
    elif hashable(part) == hashable(whole):
        return 1.0
    elif isinstance(part, numbers.Real) and (part == 0 or isinstance(whole, numbers.Real)):
        return float(part) and float(part) / float(whole)
    elif isinstance(part, schedules.product) and not part.plus and _is_scaled(part, whole):
        return float(part.schedules[1])  # type: ignore[arg-type]
    else:
        cause = "they are schedules or arrays, and not alike"
    raise ValueError(
        f"cannot set {key} for all members of for_model and keep their ratios, since {cause}. "
        f"Call for_model again with the new {key}, and go on with the same state"
    )


def _is_scaled(part: schedules.product, whole: Any) -> bool:
    """Tell whether `part` is what `scale` makes of `whole`."""
    first, *rest = part.schedules
    return hashable(first) == hashable(whole) and list(map(type, rest)) == [float]


def _read_scalar(opt: Optimizer, key: str) -> Any:
    return next((vars(member)[key] for member in opt._walk() if member._is_on(key)), 0.0)
