"""The schedules of `mlx.optimizers.schedulers`, as values that any backend and checkpoint take."""

from collections.abc import Callable, Sequence

from xpoptim import schedules
from xpoptim._util.typing import Array
from xpoptim.like._options import joined

__all__ = ["cosine_decay", "exponential_decay", "join_schedules", "linear_schedule", "step_decay"]

_Schedule = Callable[[Array], Array]


def exponential_decay(init: float, decay_rate: float) -> _Schedule:
    """`mlx.optimizers.exponential_decay`."""
    return schedules.exponential(init, 1, decay_rate)


def step_decay(init: float, decay_rate: float, step_size: int) -> _Schedule:
    """`mlx.optimizers.step_decay`."""
    return schedules.exponential(init, step_size, decay_rate, staircase=True)


def cosine_decay(init: float, decay_steps: int, end: float = 0.0) -> _Schedule:
    """`mlx.optimizers.cosine_decay`."""
    return schedules.cosine(init, decay_steps, end=end)


def linear_schedule(init: float, end: float, steps: int) -> _Schedule:
    """`mlx.optimizers.linear_schedule`."""
    return schedules.linear(init, end, steps)


def join_schedules(schedules: Sequence[_Schedule], boundaries: Sequence[int]) -> _Schedule:
    """`mlx.optimizers.join_schedules`."""
    if len(schedules) != len(boundaries) + 1:
        raise ValueError(
            f"{len(boundaries)} boundaries part {len(boundaries) + 1} schedules, "
            f"found {len(schedules)}"
        )
    return joined(schedules, boundaries)
