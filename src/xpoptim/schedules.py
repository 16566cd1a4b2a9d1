"""Values that change with the number of completed steps, for any `Scalar` hyperparameter.

Each schedule is a frozen, picklable value. Call it with a Python int or a 0-d integer array of any
library, traced ones included. Past its last step, a schedule keeps its last value, unless it
goes in cycles.

>>> from xpoptim import schedules
>>> lr = schedules.warmup(schedules.cosine(1.0, steps=100), steps=10)
>>> [round(lr(step), 6) for step in (0, 5, 10, 60, 110, 500)]
[0.0, 0.5, 1.0, 0.5, 0.0, 0.0]
"""

import math
import numbers
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from itertools import pairwise
from typing import Any, dataclass_transform

import numpy as np

from xpoptim._backends import NUMPY, backend_of
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._compat.tracers import unconverted
from xpoptim._util.typing import Array, Namespace

__all__ = [
    "constant",
    "cosine",
    "cosine_restarts",
    "exponential",
    "inverse_sqrt",
    "inverse_time",
    "join",
    "linear",
    "one_cycle",
    "piecewise",
    "polynomial",
    "product",
    "repeat",
    "table",
    "warmup",
    "warmup_stable_decay",
]

_Piece = float | Callable[[Array], Array]


class _Floats:
    """The namespace for a schedule of plain numbers on the host, which needs no stand-ins."""

    backend = NUMPY
    number = np.float64

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def where(self, condition: bool, this: float, that: float) -> np.float64:
        return np.float64(this if condition else that)


@dataclass_transform(frozen_default=True)
class _Schedule:
    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True)

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if field.name in ("values", "boundaries", "schedules"):
                if isinstance(value, Mapping | Set) or not isinstance(value, Iterable):
                    label = f"{type(self).__name__}: {field.name}"
                    raise TypeError(f"{label} must be a list, found {value!r}")
                self.__dict__[field.name] = tuple(self._plain(field.name, item) for item in value)
            elif not (isinstance(value, bool) or value is field.default):
                self.__dict__[field.name] = self._plain(field.name, value)
        # Less than one step is a rate that has changed places with the steps.
        if not getattr(self, "steps", 1) >= 1 and not isinstance(self, warmup):
            self._refuse(f"steps must be positive, at least 1, found {self.__dict__['steps']}")
        self._check()

    def _plain(self, name: str, value: Any) -> Any:
        """Turn NumPy's numbers into Python's. Arrays pass, so that a traced peak rate works."""
        if isinstance(value, numbers.Real):
            if math.isnan(value):
                self._refuse(f"{name} is NaN")
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if getattr(value, "shape", None) == () or (callable(value) and name.startswith("schedule")):
            return value
        raise TypeError(f"{type(self).__name__}: {name} must be a number, found {value!r}")

    def _check(self) -> None:
        """Check the fields that only this schedule has."""

    @cached_property
    def _is_plain(self) -> bool:
        """Whether there is no array or function anywhere inside."""
        values = (getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]
        items = (x for value in values for x in (value if type(value) is tuple else [value]))
        return all(getattr(x, "_is_plain", isinstance(x, int | float | None)) for x in items)

    def _refuse(self, problem: str) -> None:
        raise ValueError(f"{type(self).__name__}: {problem}")

    def _at(self, xp: Namespace, step: Array) -> Array:
        """Return the value, given the step as a floating 0-d value of `xp`."""
        raise NotImplementedError

    @unconverted
    def __call__(self, step: Array) -> Array:
        if not isinstance(step, numbers.Real) and getattr(step, "shape", None) != ():
            raise TypeError(f"{type(self).__name__}: step must be one number, found {step!r}")
        backend = backend_of(step) or NUMPY
        if backend is NUMPY and self._is_plain:
            with np.errstate(all="ignore"):
                return float(self._at(_Floats(), np.float64(step)))
        xp = EagerNamespace(backend, step, backend.name_of(backend.widest_float(step)))
        with np.errstate(all="ignore"):
            value = self._at(xp, xp.number(float(step) if backend is NUMPY else step))
        return xp.operand(value) if backend is NUMPY else xp.array(value)


def _progress(xp: Namespace, step: Array, steps: float) -> Array:
    return xp.minimum(xp.maximum(step / steps, 0.0), 1.0)


def _laps(xp: Namespace, step: Array, steps: float) -> Array:
    """⌊step/steps⌋. The slack keeps a division that a compiler made inexact from missing one."""
    slack = 0.5 if steps % 1 == 0 else xp.minimum(1e-6 * step, 0.5)
    return xp.floor((step + slack) / steps)


def _blend(start: Array, end: Array, share: Array) -> Array:
    """Exactly `start` at a share of 0, and exactly `end` at 1."""
    return start * (1 - share) + end * share


def _half_cosine(xp: Namespace, start: Array, end: Array, progress: Array) -> Array:
    return _blend(start, end, (1 - xp.cos(math.pi * progress)) / 2)


def _number(xp: Namespace, value: Any) -> Array:
    """Take in a value of any library. One that the host cannot read, as a learned rate, stays."""
    source = backend_of(value)
    if source is not None and NUMPY in (source, xp.backend):
        host = source.numpy_view(value)
        return value if host is None else xp.number(float(host) if host.ndim == 0 else host)
    return xp.number(value)


def _piece_at(piece: _Piece, xp: Namespace, step: Array) -> Array:
    if isinstance(piece, _Schedule):
        return piece._at(xp, step)
    if not callable(piece):
        return _number(xp, piece)
    # In int32, a function's step * step would wrap from step 46,341 on.
    count = xp.dtype("int64" if xp.backend is NUMPY else "int32")
    return _number(xp, piece(xp.array(xp.astype(step, count))))


class constant(_Schedule):
    """Always `value`. In a `Scalar | None` field, `constant(0)` keeps the term and its slots."""

    value: float

    def _at(self, xp: Namespace, step: Array) -> Array:
        return _number(xp, self.value)


class inverse_loss_scale(_Schedule):
    """Always 1/`factor`, as a dialect's `grad_scale` that undoes a factor on the loss.

    Unlike a plain number, it tells a host that computes the loss itself to apply that factor.
    """

    factor: float

    def _at(self, xp: Namespace, step: Array) -> Array:
        return _number(xp, 1 / self.factor)


class linear(_Schedule):
    """A straight line from `start` to `end` over `steps` steps."""

    start: float
    end: float
    steps: int

    def _at(self, xp: Namespace, step: Array) -> Array:
        return _blend(self.start, self.end, _progress(xp, step, self.steps))


class polynomial(_Schedule):
    """end + (start − end)·(1 − step/steps)^power.

    With `cycle`, `steps` stands for its smallest multiple that the step has not passed.
    """

    start: float
    end: float
    power: float
    steps: int
    _: KW_ONLY
    cycle: bool = False

    def _check(self) -> None:
        if isinstance(self.power, int | float) and self.power < 0:
            self._refuse(f"power must not be negative, found {self.power}")

    def _at(self, xp: Namespace, step: Array) -> Array:
        laps = 1 + _laps(xp, xp.maximum(step - 1, 0.0), self.steps) if self.cycle else 1
        steps = laps * self.steps
        return _blend(self.end, self.start, (1 - _progress(xp, step, steps)) ** self.power)


class cosine(_Schedule):
    """Half a cosine wave from `start` to `end` over `steps` steps, whose height has a `power`."""

    start: float
    steps: int
    _: KW_ONLY
    end: float = 0.0
    power: float = 1.0

    def _at(self, xp: Namespace, step: Array) -> Array:
        progress = _progress(xp, step, self.steps)
        if isinstance(self.power, int | float) and self.power == 1:
            return _half_cosine(xp, self.start, self.end, progress)
        return _blend(self.end, self.start, _half_cosine(xp, 1.0, 0.0, progress) ** self.power)


class cosine_restarts(_Schedule):
    """`cosine` again and again: each cycle `growth` times as long, from `decay` times as high."""

    start: float
    steps: int
    _: KW_ONLY
    end: float = 0.0
    growth: float = 1.0
    decay: float = 1.0

    def _check(self) -> None:
        if self.growth < 1:
            self._refuse(f"growth must be at least 1, found {self.growth}")

    def _at(self, xp: Namespace, step: Array) -> Array:
        def begins(cycle: Array) -> Array:
            lengths = cycle if self.growth == 1 else (self.growth**cycle - 1) / (self.growth - 1)
            return self.steps * lengths

        cycle = step / self.steps
        if self.growth != 1:
            cycle = xp.log1p(cycle * (self.growth - 1)) / math.log(self.growth)
        # Rounding could put a cycle's first step at the end of the one before.
        cycle = xp.round(cycle)
        whole = self.steps % 1 == 0 and self.growth % 1 == 0
        slack = 0.25 if whole else xp.minimum(1e-5 * step, 0.25)
        cycle = xp.where(step + slack < begins(cycle), cycle - 1, cycle)
        progress = _progress(xp, step - begins(cycle), self.steps * self.growth**cycle)
        return _half_cosine(xp, self.start * self.decay**cycle, self.end, progress)


class exponential(_Schedule):
    """start·rate^(step/steps), as far as `end`. With `staircase`, step/steps is rounded down."""

    start: float
    steps: int
    rate: float
    _: KW_ONLY
    staircase: bool = False
    end: float | None = None

    def _check(self) -> None:
        if isinstance(self.rate, int | float) and self.rate < 0:
            self._refuse(f"rate must not be negative, found {self.rate}")

    def _at(self, xp: Namespace, step: Array) -> Array:
        laps = _laps(xp, step, self.steps) if self.staircase else step / self.steps
        value = self.start * self.rate**laps
        if self.end is None:
            return value
        end, falls = _number(xp, self.end), _number(xp, self.rate) < 1
        return xp.where(falls, xp.maximum(value, end), xp.minimum(value, end))


class inverse_time(_Schedule):
    """start / (1 + rate·step/steps). With `staircase`, step/steps is rounded down."""

    start: float
    steps: int
    rate: float
    _: KW_ONLY
    staircase: bool = False

    def _at(self, xp: Namespace, step: Array) -> Array:
        laps = _laps(xp, step, self.steps) if self.staircase else step / self.steps
        return self.start / (1 + self.rate * laps)


class inverse_sqrt(_Schedule):
    """`start` for the first `steps` steps, then start·√(steps/step)."""

    start: float
    steps: int = 1

    def _at(self, xp: Namespace, step: Array) -> Array:
        return self.start * xp.sqrt(self.steps / xp.maximum(step, self.steps))


class one_cycle(_Schedule):
    """Cosine from peak/`start_divisor` up to `peak` and down to peak/`end_divisor`.

    The peak comes after the fraction `rise` of the `steps`.
    """

    peak: float
    steps: int
    _: KW_ONLY
    rise: float = 0.3
    start_divisor: float = 25.0
    end_divisor: float = 2.5e5

    def _check(self) -> None:
        if not 0 < self.rise < 1:
            self._refuse(f"rise must be in (0, 1), found {self.rise}")
        if min(self.start_divisor, self.end_divisor) <= 0:
            self._refuse("start_divisor and end_divisor must be positive")

    def _at(self, xp: Namespace, step: Array) -> Array:
        top = self.rise * self.steps
        up = _half_cosine(xp, self.peak / self.start_divisor, self.peak, _progress(xp, step, top))
        falling = _progress(xp, step - top, self.steps - top)
        down = _half_cosine(xp, self.peak, self.peak / self.end_divisor, falling)
        return xp.where(step < top, up, down)


class table(_Schedule):
    """`values[step]`."""

    values: Sequence[float]

    def _check(self) -> None:
        if not self.values:
            self._refuse("values is empty")

    def _at(self, xp: Namespace, step: Array) -> Array:
        index = xp.minimum(xp.maximum(step, 0.0), len(self.values) - 1)
        if xp.backend is NUMPY:
            return _number(xp, self.values[int(index)])
        index = xp.reshape(xp.astype(index, xp.dtype("int32")), (1,))
        if all(isinstance(value, int | float) for value in self.values):
            return xp.take(xp.asarray(self.values, dtype=xp.working), index)[0]
        return xp.take(xp.stack([_number(xp, value) for value in self.values]), index)[0]


def _check_boundaries(
    schedule: _Schedule, pieces: Sequence[Any], boundaries: Sequence[int]
) -> None:
    if len(pieces) != len(boundaries) + 1:
        schedule._refuse(
            f"{len(boundaries)} boundaries part {len(boundaries) + 1} pieces, found {len(pieces)}"
        )
    if any(early >= late for early, late in pairwise((-1, *boundaries))):
        schedule._refuse(f"boundaries must increase from 0 on, found {boundaries}")


def _joined(
    pieces: Sequence[_Piece], boundaries: Sequence[int], xp: Namespace, step: Array
) -> Array:
    if xp.backend is NUMPY:  # a function need not be defined past the end of its turn
        turn = bisect_right(boundaries, float(step))
        return _piece_at(pieces[turn], xp, step - float(boundaries[turn - 1]) if turn else step)
    value = _piece_at(pieces[0], xp, step)
    for piece, boundary in zip(pieces[1:], boundaries, strict=True):
        later = _piece_at(piece, xp, xp.maximum(step - boundary, 0.0))
        value = xp.where(step < boundary, value, later)
    return value


class piecewise(_Schedule):
    """`values[0]` at first, and `values[i + 1]` from step `boundaries[i]` on."""

    values: Sequence[float]
    boundaries: Sequence[int]

    def _check(self) -> None:
        _check_boundaries(self, self.values, self.boundaries)

    def _at(self, xp: Namespace, step: Array) -> Array:
        return _joined(self.values, self.boundaries, xp, step)


class join(_Schedule):
    """`schedules[0]` at first, and `schedules[i + 1]` from step `boundaries[i]` on.

    Each counts its own steps from 0. A number stands for a constant.
    """

    schedules: Sequence[_Piece]
    boundaries: Sequence[int]

    def _check(self) -> None:
        _check_boundaries(self, self.schedules, self.boundaries)

    def _at(self, xp: Namespace, step: Array) -> Array:
        return _joined(self.schedules, self.boundaries, xp, step)


class repeat(_Schedule):
    """The first `steps` steps of `schedule`, again and again."""

    schedule: _Piece
    steps: int

    def _at(self, xp: Namespace, step: Array) -> Array:
        return _piece_at(self.schedule, xp, step - self.steps * _laps(xp, step, self.steps))


class product(_Schedule):
    """`plus` + the product of `schedules`. A number stands for a constant."""

    schedules: Sequence[_Piece]
    _: KW_ONLY
    plus: float = 0.0

    def _at(self, xp: Namespace, step: Array) -> Array:
        values = (_piece_at(piece, xp, step) for piece in self.schedules)
        return _number(xp, self.plus) + math.prod(values)


class warmup(_Schedule):
    """A line from `start` to the first value of `schedule` over `steps` steps, then `schedule`.

    The schedule, which may be a number, counts its own steps from the end of the warm-up.
    """

    schedule: _Piece
    steps: int
    _: KW_ONLY
    start: float = 0.0

    def _check(self) -> None:
        if self.steps < 0:
            self._refuse(f"steps must not be negative, found {self.steps}")

    def _at(self, xp: Namespace, step: Array) -> Array:
        value = _piece_at(self.schedule, xp, xp.maximum(step - self.steps, 0.0))
        return _blend(self.start, value, _progress(xp, step, self.steps)) if self.steps else value


class warmup_stable_decay(_Schedule):
    """A line up to `peak`, a plateau, and a fall to `end` in the last `decay_steps` of `steps`.

    After the share x of the fall, x^`power` of the height is gone: 0.5 gives the "1 − sqrt" shape.
    """

    peak: float
    steps: int
    _: KW_ONLY
    warmup_steps: int
    decay_steps: int
    start: float = 0.0
    end: float = 0.0
    power: float = 1.0

    def _check(self) -> None:
        for name in ("warmup_steps", "decay_steps"):
            if (steps := getattr(self, name)) < 0 or 0 < steps < 1:
                self._refuse(f"{name} must be a number of steps, found {steps}")
        if (needed := self.warmup_steps + self.decay_steps) > self.steps:
            self._refuse(f"warmup_steps and decay_steps make {needed}, over steps={self.steps}")
        if self.power <= 0:
            self._refuse(f"power must be positive, found {self.power}")

    def _at(self, xp: Namespace, step: Array) -> Array:
        value = _number(xp, self.peak)
        if self.decay_steps:
            fallen = _progress(xp, step - (self.steps - self.decay_steps), self.decay_steps)
            value = _blend(value, self.end, fallen**self.power)
        if self.warmup_steps:
            value = _blend(self.start, value, _progress(xp, step, self.warmup_steps))
        return value
