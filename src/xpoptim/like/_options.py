"""Argument handling that the dialects share."""

from typing import Any

from xpoptim import schedules


def refuse(owner: str, **asked: bool) -> None:
    """Raise for the first option that was asked for, would change the numbers, and is missing."""
    for option, given in asked.items():
        if given:
            raise ValueError(f"{owner}: {option} is not supported")


def kept_on(value: Any) -> Any:
    """Return `value` for a `Scalar | None` field in which the framework's 0 does not mean off."""
    return schedules.constant(0.0) if isinstance(value, int | float) and value == 0 else value
