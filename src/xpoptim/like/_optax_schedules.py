"""The schedules of optax, made of `xo.schedules`, so that a checkpoint can hold them.

>>> import xpoptim as xo
>>> xo.like.optax.cosine_decay_schedule(0.5, decay_steps=100, alpha=0.5)
cosine(start=0.5, steps=100, end=0.25, power=1.0)
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import Any

from xpoptim import schedules as _xo
from xpoptim._util.stored import pickle_as
from xpoptim._util.typing import Array
from xpoptim.like._options import joined, through

__all__ = [
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "exponential_decay",
    "join_schedules",
    "linear_onecycle_schedule",
    "linear_schedule",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polynomial_schedule",
    "sgdr_schedule",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
]

_Schedule = Callable[[Array], Array]


def constant_schedule(value: float) -> _Schedule:
    """`optax.constant_schedule`."""
    return _xo.constant(value)


def polynomial_schedule(
    init_value: float,
    end_value: float,
    power: float,
    transition_steps: int,
    transition_begin: int = 0,
) -> _Schedule:
    """`optax.polynomial_schedule`."""
    if transition_steps <= 0:
        return _xo.constant(init_value)
    curve = _xo.polynomial(init_value, end_value, power, transition_steps)
    return _delayed(curve, transition_begin)


def linear_schedule(
    init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0
) -> _Schedule:
    """`optax.linear_schedule`."""
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


def exponential_decay(
    init_value: float,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> _Schedule:
    """`optax.exponential_decay`."""
    if transition_steps <= 0 or decay_rate == 0:
        return _xo.constant(init_value)
    curve = _xo.exponential(
        init_value, transition_steps, decay_rate, staircase=staircase, end=end_value
    )
    return _delayed(curve, transition_begin)


def cosine_decay_schedule(
    init_value: float, decay_steps: int, alpha: float = 0.0, exponent: float = 1.0
) -> _Schedule:
    """`optax.cosine_decay_schedule`."""
    return _xo.cosine(init_value, decay_steps, end=alpha * init_value, power=exponent)


def piecewise_constant_schedule(
    init_value: float, boundaries_and_scales: Mapping[int, float] | None = None
) -> _Schedule:
    """`optax.piecewise_constant_schedule`."""
    return _xo.piecewise(*_levels(init_value, boundaries_and_scales))


def piecewise_interpolate_schedule(
    interpolate_type: str,
    init_value: float,
    boundaries_and_scales: Mapping[int, float] | None = None,
) -> _Schedule:
    """`optax.piecewise_interpolate_schedule`."""
    if interpolate_type not in ("linear", "cosine"):
        raise ValueError(
            f"interpolate_type must be 'linear' or 'cosine', found {interpolate_type!r}"
        )
    return through(*_levels(init_value, boundaries_and_scales), cosine=interpolate_type == "cosine")


def linear_onecycle_schedule(
    transition_steps: int,
    peak_value: float,
    pct_start: float = 0.3,
    pct_final: float = 0.85,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> _Schedule:
    """`optax.linear_onecycle_schedule`."""
    turns = (pct_start, div_factor), (pct_final, 1 / div_factor), (1, 1 / final_div_factor)
    return _one_cycle("linear", peak_value / div_factor, transition_steps, turns)


def cosine_onecycle_schedule(
    transition_steps: int,
    peak_value: float,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> _Schedule:
    """`optax.cosine_onecycle_schedule`."""
    turns = (pct_start, div_factor), (1, 1 / (div_factor * final_div_factor))
    return _one_cycle("cosine", peak_value / div_factor, transition_steps, turns)


def warmup_constant_schedule(init_value: float, peak_value: float, warmup_steps: int) -> _Schedule:
    """`optax.warmup_constant_schedule`."""
    return linear_schedule(init_value, peak_value, warmup_steps)


def warmup_cosine_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    decay_steps: int,
    end_value: float = 0.0,
    exponent: float = 1.0,
) -> _Schedule:
    """`optax.warmup_cosine_decay_schedule`, whose `decay_steps` include the warm-up."""
    end = end_value if peak_value else 0.0
    curve = _xo.cosine(peak_value, decay_steps - warmup_steps, end=end, power=exponent)
    return _xo.warmup(curve, warmup_steps, start=init_value)


def warmup_exponential_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> _Schedule:
    """`optax.warmup_exponential_decay_schedule`."""
    curve = exponential_decay(
        peak_value, transition_steps, decay_rate, transition_begin, staircase, end_value
    )
    return _xo.join([linear_schedule(init_value, peak_value, warmup_steps), curve], [warmup_steps])


def sgdr_schedule(cosine_kwargs: Iterable[Mapping[str, Any]]) -> _Schedule:
    """`optax.sgdr_schedule`."""
    cycles = list(cosine_kwargs)
    ends = list(accumulate(cycle["decay_steps"] for cycle in cycles))
    return joined([warmup_cosine_decay_schedule(**cycle) for cycle in cycles], ends)


def join_schedules(schedules: Sequence[_Schedule], boundaries: Sequence[int]) -> _Schedule:
    """`optax.join_schedules`."""
    return joined(schedules, boundaries)


def _delayed(curve: _Schedule, begin: int) -> _Schedule:
    return _xo.join([curve(0), curve], [begin]) if begin > 0 else curve


def _levels(start: float, scales: Mapping[int, float] | None) -> tuple[list[float], list[int]]:
    """Return the values that a rate takes when it is scaled at each boundary, and those."""
    ordered = dict(sorted((scales or {}).items()))
    if any(scale < 0 for scale in ordered.values()):
        raise ValueError(f"a schedule's scales must not be negative, found {scales}")
    return list(accumulate(ordered.values(), mul, initial=start)), list(ordered)


def _one_cycle(
    kind: str, start: float, steps: int, turns: Iterable[tuple[float, float]]
) -> _Schedule:
    if steps <= 0:
        raise ValueError(f"transition_steps must be positive, found {steps}")
    scales = {int(share * steps): scale for share, scale in turns}
    return piecewise_interpolate_schedule(kind, start, scales)


for _name in __all__:
    pickle_as(globals()[_name], "xpoptim.like.optax", f"schedules.{_name}")
