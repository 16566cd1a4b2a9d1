"""A search along a line for a step that meets the strong Wolfe conditions. It knows no array.

Nocedal and Wright, "Numerical Optimization", 2006, section 3.5.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

DECREASE, CURVATURE = 1e-4, 0.9
"""The conditions are f(t) ≤ f(0) + DECREASE·t·f′(0) and |f′(t)| ≤ CURVATURE·|f′(0)|."""

TRIALS = 30


class Trial(NamedTuple):
    """The function and its derivative at `length`, and whatever the caller keeps of that point."""

    length: float
    value: float
    slope: float
    point: Any = None

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value) and math.isfinite(self.slope)


def strong_wolfe(
    evaluate: Callable[[float], Trial], start: Trial, length: float, noise: float
) -> Trial | None:
    """Return a trial that meets the conditions, or else the lowest, or None if none is lower.

    Args:
        start: The point at length 0, whose slope is negative.
        length: The first to try.
        noise: The rounding error of a value. Between values as close as that, slopes decide.
    """
    low, high = start, None  # a minimum lies downhill of `low`, and before `high`
    for _ in range(TRIALS):
        trial, previous = evaluate(length), low
        limit = min(low.value, start.value + DECREASE * length * start.slope) + noise
        if not trial.is_finite or trial.value > limit:
            high = trial
        elif abs(trial.slope) <= CURVATURE * -start.slope:
            return trial
        else:
            high = low if trial.slope * (length - low.length) > 0 else high
            low = trial
        if high is None:
            length = previous.length + (length - previous.length) * _beyond(previous, low, noise)
        else:
            length = low.length + (high.length - low.length) * _between(low, high, noise)
            if length in (low.length, high.length):
                break
    return low if low.value < start.value - noise else None


def _beyond(near: Trial, far: Trial, noise: float) -> float:
    """Say how far to look past two points that both go downhill, in units of their distance."""
    share = _minimum(near, far, noise)
    return min(max(share, 2.0), 10.0) if share > 1 else 10.0


def _between(low: Trial, high: Trial, noise: float) -> float:
    """Say where to look between two points, as a share of the way from the lower."""
    if not high.is_finite:
        return 0.5 if low.length else 0.1
    share = _minimum(low, high, noise)
    fall, rise = -low.slope * (high.length - low.length), high.value - low.value
    if rise > noise:
        # Against a steep wall a cubic stays too near it, and a parabola runs too far from it.
        parabola = fall / (2 * (fall + rise))
        share = share if share < parabola else (share + parabola) / 2
    return 0.5 if math.isnan(share) else min(max(share, 0.01), 0.9)


def _minimum(a: Trial, b: Trial, noise: float) -> float:
    """Find the minimum of the cubic through two points, with a at 0 and b at 1, or return NaN."""
    width = b.length - a.length
    first, last, rise = a.slope * width, b.slope * width, b.value - a.value
    if abs(rise) <= noise:
        rise = (first + last) / 2  # as for a parabola, which the slopes alone determine
    scale = max(abs(first), abs(last), abs(rise)) or 1.0
    first, last, rise = first / scale, last / scale, rise / scale
    square, cube = 3 * rise - 2 * first - last, first + last - 2 * rise
    if not (discriminant := square * square - 3 * cube * first) >= 0:
        return math.nan
    divisor = square + math.sqrt(discriminant)
    return -first / divisor if divisor else math.nan
