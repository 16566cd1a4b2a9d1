"""Measuring how far one run is from another, and how far it may be."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from xpoptim._util.dtypes import working
from xpoptim.conformance._backends import Values
from xpoptim.conformance._cases import Tolerance
from xpoptim.conformance._results import Finding

Trajectory: TypeAlias = Mapping[int, Mapping[str, Values]]
"""The parameters after some of the steps, by step and name."""

_MANTISSA = {"float64": 52, "float32": 23, "bfloat16": 7, "float16": 10}
_TINIEST_FLOAT16 = 2.0**-24


ARITHMETIC = {
    "float64": Tolerance(
        1e-12,
        "A thousand-fold growth of a few roundings of 2e-16. Cancellation in RAdam's rectifier "
        "and Muon's five Newton-Schulz iterations each amplify that much.",
    ),
    "float32": Tolerance(
        1e-4,
        "The same thousand-fold growth of float32's 1e-7. 16-bit parameters are computed in "
        "float32 and get this too, once their own last rounding is discounted.",
    ),
}
"""How far two correct computations of one update may differ, by the dtype they are done in."""

ROUNDING = (
    "A small step loses digits when it is added to a weight. So √steps roundings of the weight, "
    "as a share of the displacement, are allowed on top of either."
)


def compare(
    start: Mapping[str, Values],
    found: Trajectory,
    expected: Trajectory,
    *,
    against: str,
    dtype: str,
    tolerance: float | None = None,
) -> Finding:
    """Compare two runs from `start` at every step of `expected`.

    A parameter's error is its distance from where it should be, over the farthest that it should
    get from its start. So a run that does nothing ends at 1, however small the steps are.

    Args:
        against: What `expected` is, for the message.
        dtype: What `found` was stored in.
        tolerance: By default, that of the arithmetic. Unless it is 0, `ROUNDING` applies too.
    """
    tolerance = ARITHMETIC[working(dtype)].value if tolerance is None else tolerance
    steps, findings, moved = sorted(expected), [], False
    for name, origin in start.items():
        wanted = [np.asarray(expected[step][name], "float64") for step in steps]
        reach = max(_norm(x - np.asarray(origin, "float64")) for x in wanted)
        moved |= reach != 0
        gaps = [
            _gap(found[step][name], x, dtype if tolerance else None)
            for step, x in zip(steps, wanted, strict=True)
        ]
        errors = [_ratio(gap, reach) for gap in gaps]
        allowed = tolerance
        if tolerance and 0 < reach < math.inf:
            rounding = 2.0 ** -_MANTISSA[working(dtype)] * max(map(_norm, wanted))
            allowed += math.sqrt(steps[-1]) * rounding / reach
        findings.append(_judge(name, tuple(zip(steps, errors, strict=True)), allowed, against))
    failed = [finding for finding in findings if finding.status == "failed"]
    if failed:
        return min(failed, key=lambda finding: finding.step or 0)
    if not moved:
        return Finding("not run", f"its steps are too small to move a weight in {dtype}")
    return max(findings, key=lambda finding: finding.error or 0)


def _judge(
    name: str, curve: tuple[tuple[int, float], ...], allowed: float, against: str
) -> Finding:
    worst = max(error for _, error in curve)
    for step, error in curve:
        if error > allowed:
            message = (
                f"differs from {against} by {error:.1e} of its displacement, "
                f"where {allowed:.1e} is allowed"
                if math.isfinite(error)
                else f"is not finite, or moved where it should rest, in this run or in {against}"
            )
            return Finding("failed", message, step, name, worst, allowed, curve)
    return Finding(error=worst, tolerance=allowed, curve=curve)


def _gap(found: Values, wanted: Values, stored_as: str | None) -> float:
    if found.shape != wanted.shape:
        return math.inf
    with np.errstate(invalid="ignore"):
        gap = np.abs(np.asarray(found, "float64") - wanted)
    if stored_as in ("bfloat16", "float16"):
        # Even the right answer is this far off in 16 bits, which would drown every other error.
        spacing = np.maximum(np.abs(wanted) * 2.0 ** -_MANTISSA[stored_as], _TINIEST_FLOAT16)
        gap = np.maximum(gap - spacing, 0)
    return _norm(gap)


def _norm(x: Values) -> float:
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(np.ravel(x)))


def _ratio(gap: float, reach: float) -> float:
    if not (math.isfinite(gap) and math.isfinite(reach)):
        return math.inf
    return 0.0 if gap == 0 else gap / reach if reach else math.inf
