"""Hyperparameters as the adapters that need no framework take them in and show them."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpoptim import Clipped, Groups, Optimizer, Scalar, schedules
from xpoptim._backends import backend_of, is_a
from xpoptim._compose.wrappers import Wrapper, paced
from xpoptim._core.optimizer import hashable
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array
from xpoptim.adapters._shared.variables import holder_of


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
            from xpoptim._backends.mindspore import BACKEND

            step = BACKEND.from_numpy(np.array(step, np.int32), None)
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
    if type(value) is float or isinstance(value, schedules._Schedule):
        return value
    if _is_foreign(value):
        return _Polled(value, None)
    if not callable(value) or backend_of(value):
        return value
    try:
        inspect.signature(value).bind(0)
    except TypeError:
        return _Polled(value, 0)
    except ValueError:  # a builtin that tells nothing of its arguments
        pass
    return _Polled(value, 1)


def rules_in(opt: Optimizer) -> list[Optimizer]:
    """Return the outermost optimizers in `opt` that do not just choose, clip or wrap others."""
    if not isinstance(opt, Groups | Clipped | Wrapper):
        return [opt]
    return [rule for inner in opt._inner() for rule in rules_in(inner)]


def shared_scalars(opt: Optimizer) -> dict[str, Scalar]:
    """Return the scalar fields on whose values the rules of `opt` agree."""
    seen: dict[str, dict[Any, Scalar]] = {}
    for rule in rules_in(opt):
        for key, (field, value) in rule._effective().items():
            if field.interval is not None and value is not None:
                seen.setdefault(key, {})[hashable(value)] = value
    return {key: values.popitem()[1] for key, values in seen.items() if len(values) == 1}


def single(opt: Optimizer, key: str) -> Scalar:
    """Return a scalar as it was given, or raise if `opt` has no single one."""
    scalars = shared_scalars(paced(opt))
    if key not in scalars:
        raise ValueError(f"{opt!r} has no single {key}")
    return scalars[key]


def current(opt: Optimizer, key: str, step: Array) -> Any:
    """Return the value of `single` after `step` steps."""
    value = single(opt, key)
    return next(x._fields[key] for x in opt._walk() if key in x._fields).at(value, step)
