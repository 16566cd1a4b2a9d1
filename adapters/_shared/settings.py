"""Learning rates as the adapters take them in and show them."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpoptim import Scalar, schedules
from xpoptim._util.annotations import signature_of
from xpoptim._util.objects import is_a
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array
from xpoptim.adapters._shared.variables import holder_of
from xpoptim.host import Group, Setting, arrays


def _is_foreign(value: Any) -> bool:
    return is_a(value, "tensorflow.Tensor", "mindspore.Tensor") or holder_of(value) is not None


@stored("PolledRate")
@dataclass(frozen=True, eq=False)
class _Polled:
    """A schedule that reads a framework's own scalar, scheduler or schedule at each step."""

    source: Any
    arguments: int | None  # None if it is not to be called

    def __call__(self, step: Array) -> Any:
        if is_a(self.source, "mindspore.nn.Cell"):  # a `LearningRateSchedule`
            step = sys.modules["mindspore"].Tensor(np.array(step, np.int32))
        value = self.source if self.arguments is None else self.source(*[step][: self.arguments])
        if (holder := holder_of(value)) is not None:
            return holder.read(value)
        return float(value) if _is_foreign(value) else value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Polled) and self.source is other.source

    def __hash__(self) -> int:
        return id(self.source)


def as_rate(value: Any) -> Scalar:
    """Return a framework's way to give a learning rate as a `Scalar`."""
    if type(value) is float or type(value).__module__ == schedules.__name__:
        return value
    if _is_foreign(value):
        return _Polled(value, None)
    if not callable(value) or arrays.library(value):
        return value
    try:
        signature_of(value).bind(0)
    except TypeError:
        return _Polled(value, 0)
    except ValueError:  # a builtin that tells nothing of its arguments
        pass
    return _Polled(value, 1)


def rate_of(group: Group) -> Setting:
    """Return the learning rate, or raise if there is no single one."""
    rate = group.settings.get("lr")
    if rate is None or not rate.is_shared:
        raise ValueError(
            f"this {type(group.opt).__name__} has no single lr: give each member its own schedule"
        )
    return rate
