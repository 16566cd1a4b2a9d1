"""Argument handling that the dialects share."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from xpoptim import Rule, Scalar, schedules
from xpoptim._util.pairs import PAIRS, halves

_Rule = TypeVar("_Rule", bound=Rule)
Pair: TypeAlias = tuple[Scalar, Scalar]

_IMPLEMENTATIONS = ("foreach", "fused", "capturable", "differentiable")


def forwarded(kind: type[_Rule], arguments: Mapping[str, Any], **switches: Any) -> _Rule:
    """Return a rule with all of a function's `arguments`, which are named as its fields are."""
    fields = {}
    for name, value in arguments.items():
        if name in PAIRS and name not in kind._fields:
            fields.update(halves(kind.__name__, name, value))
        elif name not in _IMPLEMENTATIONS:
            fields[name] = value
    return kind(**fields | switches)


def joined(pieces: Sequence[Any], boundaries: Sequence[float]) -> schedules.join:
    """`schedules.join`, in which a piece whose turn is overtaken by a later one is left out."""
    kept, starts = [pieces[0]], list[Any]()
    for piece, start in zip(pieces[1:], boundaries, strict=False):
        while starts and starts[-1] >= start:
            del kept[-1], starts[-1]
        kept.append(piece)
        starts.append(start)
    return schedules.join(kept, starts)


def through(values: Sequence[Any], boundaries: Sequence[float], *, cosine: bool) -> schedules.join:
    """Return the curve from `values[0]` at step 0 through one more value at each boundary."""

    def stretch(start: Any, end: Any, begins: float, ends: float) -> Any:
        steps: Any = max(ends - begins, 1)
        kind = schedules.cosine if cosine else schedules.linear
        curve = kind(start=start, end=end, steps=steps)
        is_short = 0 < ends - begins < 1  # so it holds at most one step
        return curve(-begins % 1 / (ends - begins)) if is_short else curve

    pieces = map(stretch, values, values[1:], [0, *boundaries], boundaries)
    return joined([*pieces, values[-1]], boundaries)


def kept_on(value: Any) -> Any:
    """Return `value` for a `Scalar | None` field in which the framework's 0 does not mean off."""
    return schedules.constant(0.0) if isinstance(value, int | float) and value == 0 else value
