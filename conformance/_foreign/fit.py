"""Fitting the numbers that a foreign optimizer has in its code, and not in its arguments."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from xpoptim.conformance._backends import Values
from xpoptim.conformance._foreign.arguments import is_number
from xpoptim.conformance._foreign.guesses import Guess

_ITERATIONS = 16
_STALLS = 2
_NUDGE = 1e-3
_RIDGE = 1e-9  # keeps a number still that the evidence says nothing about
_LONGEST_STEP = 1.5


def scale_rate(guess: Guess, residuals: Callable[[Guess], Values]) -> Guess:
    """Fit a rate that nothing sets. It may be decades off, but steps are about linear in it."""
    if not is_number(rate := guess.value("lr")):
        return guess
    here, doubled = residuals(guess), residuals(guess.setting({"lr": 2 * rate}))
    if here.shape != doubled.shape:
        return guess
    slope = doubled - here
    factor = 1 - (slope @ here) / (slope @ slope)
    return guess.setting({"lr": float(f"{factor * rate:.3g}")}) if 0 < factor < math.inf else guess


def fit(guess: Guess, residuals: Callable[[Guess], Values]) -> Iterator[Guess]:
    """Yield the guess with its free numbers fitted, and rounded to one digit, two and so on.

    This is Gauss-Newton on their logarithms, or on the log-odds of a share such as β.
    """
    guess, free, shares = scale_rate(guess, residuals), {}, set()
    for key, field in guess.fields.items():
        if field.interval and is_number(value := guess.value(key)) and 0 < abs(value) < math.inf:
            free[key] = value
            if 0 < value < 1 and field.interval.highest <= 1:
                shares.add(key)
    if not free:
        return

    def guess_at(point: Values, digits: int = 17) -> Guess:
        values = {}
        for key, x in zip(free, np.exp(point), strict=True):
            if key in shares:  # rounded by what it lacks to 1, or 0.999 would be lost
                values[key] = round(1 - float(f"{1 / (1 + x):.{digits}g}"), 16)
            else:
                values[key] = math.copysign(float(f"{x:.{digits}g}"), free[key])
        return guess.setting(values)

    point = np.log([x / (1 - x) if key in shares else abs(x) for key, x in free.items()])
    identity = np.eye(len(point))
    lowest, stalls = math.inf, 0
    for _ in range(_ITERATIONS):
        here = residuals(guess_at(point))
        stalls += not here @ here < 0.9 * lowest
        lowest = min(lowest, float(here @ here))
        if stalls == _STALLS:
            break
        nudged = [residuals(guess_at(point + _NUDGE * unit)) for unit in identity]
        if not all(x.shape == here.shape and np.isfinite(x - here).all() for x in nudged):
            break
        slopes = (np.stack(nudged) - here) / _NUDGE
        step = np.linalg.lstsq(slopes @ slopes.T + _RIDGE * identity, -slopes @ here, rcond=None)[0]
        point = point + step / max(1.0, abs(step).max() / _LONGEST_STEP)
        if abs(step).max() < _NUDGE / 10:
            break
    yield from (guess_at(point, digits) for digits in (1, 2, 3, 4))
