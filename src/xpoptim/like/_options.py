"""Argument handling that the dialects share."""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

from xpoptim import Rule, Scalar, schedules

_Rule = TypeVar("_Rule", bound=Rule)
Pair: TypeAlias = tuple[Scalar, Scalar]

PAIRS = {
    "betas": ("beta1", "beta2"),
    "etas": ("eta_minus", "eta_plus"),
    "step_sizes": ("step_size_min", "step_size_max"),
    "eps": ("eps1", "eps2"),
}
"""The arguments that hold two of a rule's fields, unless it has a field of that name."""

_IMPLEMENTATIONS = ("foreach", "fused", "capturable", "differentiable")


def halves(owner: str, name: str, pair: Any) -> dict[str, Any]:
    """Return the fields that one of `PAIRS` holds."""
    try:
        return dict(zip(PAIRS[name], pair, strict=True))
    except (TypeError, ValueError):
        raise ValueError(f"{owner}: {name} must be a pair of numbers, found {pair!r}") from None


def forwarded(kind: type[_Rule], arguments: Mapping[str, Any], **switches: Any) -> _Rule:
    """Return a rule with all of a function's `arguments`, which are named as its fields are."""
    fields = {}
    for name, value in arguments.items():
        if name in PAIRS and name not in kind._fields:
            fields.update(halves(kind.__name__, name, value))
        elif name not in _IMPLEMENTATIONS:
            fields[name] = value
    return kind(**fields | switches)


def refuse(owner: str, **asked: bool) -> None:
    """Raise for the first option that was asked for, would change the numbers, and is missing."""
    for option, given in asked.items():
        if given:
            raise ValueError(f"{owner}: {option} is not supported")


def kept_on(value: Any) -> Any:
    """Return `value` for a `Scalar | None` field in which the framework's 0 does not mean off."""
    return schedules.constant(0.0) if isinstance(value, int | float) and value == 0 else value
