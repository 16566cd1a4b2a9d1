"""The schedules of Keras, made of `xo.schedules`, so that a checkpoint can hold them.

>>> import xpoptim as xo
>>> xo.like.keras.schedules.PiecewiseConstantDecay([100], [1.0, 0.1])
piecewise(values=(1.0, 0.1), boundaries=(101,))
"""

import math
from collections.abc import Callable, Sequence

from xpoptim import schedules as _xo
from xpoptim._util.stored import pickle_as
from xpoptim._util.typing import Array

__all__ = [
    "CosineDecay",
    "CosineDecayRestarts",
    "ExponentialDecay",
    "InverseTimeDecay",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
]

_Schedule = Callable[[Array], Array]


def CosineDecay(
    initial_learning_rate: float,
    decay_steps: int,
    alpha: float = 0.0,
    name: str = "CosineDecay",
    warmup_target: float | None = None,
    warmup_steps: int = 0,
) -> _Schedule:
    """Keras's `CosineDecay`, whose `decay_steps` come after the warm-up."""
    peak = initial_learning_rate if warmup_target is None else warmup_target
    curve = _xo.cosine(peak, decay_steps, end=alpha * peak)
    if warmup_target is None:
        return curve
    return _xo.warmup(curve, warmup_steps, start=initial_learning_rate)


def CosineDecayRestarts(
    initial_learning_rate: float,
    first_decay_steps: int,
    t_mul: float = 2.0,
    m_mul: float = 1.0,
    alpha: float = 0.0,
    name: str = "SGDRDecay",
) -> _Schedule:
    """Keras's `CosineDecayRestarts`, in which `m_mul` scales the height above the floor."""
    floor = alpha * initial_learning_rate
    waves = _xo.cosine_restarts(
        initial_learning_rate - floor, first_decay_steps, growth=t_mul, decay=m_mul
    )
    return _xo.product([waves], plus=floor)


def ExponentialDecay(
    initial_learning_rate: float,
    decay_steps: int,
    decay_rate: float,
    staircase: bool = False,
    name: str = "ExponentialDecay",
) -> _Schedule:
    """Keras's `ExponentialDecay`."""
    return _xo.exponential(initial_learning_rate, decay_steps, decay_rate, staircase=staircase)


def InverseTimeDecay(
    initial_learning_rate: float,
    decay_steps: int,
    decay_rate: float,
    staircase: bool = False,
    name: str = "InverseTimeDecay",
) -> _Schedule:
    """Keras's `InverseTimeDecay`."""
    return _xo.inverse_time(initial_learning_rate, decay_steps, decay_rate, staircase=staircase)


def PiecewiseConstantDecay(
    boundaries: Sequence[int], values: Sequence[float], name: str = "PiecewiseConstant"
) -> _Schedule:
    """Keras's `PiecewiseConstantDecay`, in which a boundary still has the value before it."""
    return _xo.piecewise(values, [math.floor(boundary) + 1 for boundary in boundaries])


def PolynomialDecay(
    initial_learning_rate: float,
    decay_steps: int,
    end_learning_rate: float = 1e-4,
    power: float = 1.0,
    cycle: bool = False,
    name: str = "PolynomialDecay",
) -> _Schedule:
    """Keras's `PolynomialDecay`."""
    return _xo.polynomial(initial_learning_rate, end_learning_rate, power, decay_steps, cycle=cycle)


for _name in __all__:
    pickle_as(globals()[_name], "xpoptim.like.keras", f"schedules.{_name}")
