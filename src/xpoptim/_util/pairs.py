"""Arguments that frameworks give as a pair, where a rule has two fields."""

from typing import Any

PAIRS = {
    "betas": ("beta1", "beta2"),
    "etas": ("eta_minus", "eta_plus"),
    "step_sizes": ("step_size_min", "step_size_max"),
    "eps": ("eps1", "eps2"),
}
"""The arguments that hold two of a rule's fields, unless it has a field of that name."""


def halves(owner: str, name: str, pair: Any) -> dict[str, Any]:
    """Return the fields that one of `PAIRS` holds."""
    try:
        return dict(zip(PAIRS[name], pair, strict=True))
    except (TypeError, ValueError):
        raise ValueError(f"{owner}: {name} must be a pair of numbers, found {pair!r}") from None
