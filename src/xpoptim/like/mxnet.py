"""The AdaGrad of MXNet 1.9.

>>> import xpoptim as xo
>>> xo.like.mxnet.AdaGrad(learning_rate=0.1, wd=0.01)
Adagrad(lr=0.1, weight_decay=0.01, decay_mode='decoupled', eps=0.0, eps_root=1e-07)
"""

import copy
import glob
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import xpoptim as xo
from xpoptim import Scalar
from xpoptim._util.messages import refuse
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array
from xpoptim.like._options import kept_on

__all__ = ["AdaGrad"]


def _is_decayed(name: str) -> bool:
    return name.endswith(("_weight", "_gamma"))


def _rebased(lr_scheduler: Any, learning_rate: Any) -> Any:
    """Return the scheduler, or a copy that starts from `learning_rate` if that is given."""
    if not callable(lr_scheduler):
        raise TypeError(f"lr_scheduler must be a function of num_update, found {lr_scheduler!r}")
    if learning_rate is None or getattr(lr_scheduler, "base_lr", None) == learning_rate:
        return lr_scheduler
    if not hasattr(lr_scheduler, "base_lr"):
        raise ValueError("lr_scheduler has no base_lr for learning_rate to set: give one of them")
    rebased = copy.copy(lr_scheduler)
    rebased.base_lr = learning_rate
    return rebased


@stored("MXNetSchedule")
@dataclass(frozen=True)
class _ByUpdate:
    """A scheduler that takes the number of the update in hand, not of those completed."""

    scheduler: Callable[[Any], Any]
    first: int

    def __call__(self, step: Array) -> Any:
        on_host = isinstance(step, np.ndarray | np.generic)
        return self.scheduler((int(step) if on_host else step) + self.first)


def AdaGrad(
    eps: Scalar = 1e-7,
    initial_accumulator_value: Scalar = 0,
    *,
    learning_rate: Scalar | None = None,
    wd: Scalar = 0.0,
    rescale_grad: Scalar = 1.0,
    clip_gradient: Scalar | None = None,
    lr_scheduler: Callable[[Any], Any] | None = None,
    param_idx2name: Mapping[Any, str] | None = None,
    sym: Any = None,
    begin_num_update: int = 0,
    multi_precision: bool = False,
    param_dict: Mapping[Any, Any] | None = None,
) -> xo.Optimizer:
    """Adagrad with ε under the root, and weight decay that stays out of the accumulator.

    Args:
        learning_rate: 0.01 by default. With a scheduler, its `base_lr`.
        clip_gradient: None is off, and 0 zeroes the gradient.
        lr_scheduler: A function of the update's number, which starts at `begin_num_update` + 1.
        param_idx2name: Parameters listed here, by index or name, are decayed only if their names
            end in `_weight` or `_gamma`.
        sym, param_dict: Refused, since they carry multipliers. `adapters.mxnet` has those.
    """
    refuse("AdaGrad", sym=sym is not None, param_dict=bool(param_dict))
    if lr_scheduler is not None:
        learning_rate = _ByUpdate(_rebased(lr_scheduler, learning_rate), begin_num_update + 1)
    unscaled = isinstance(rescale_grad, int | float) and rescale_grad == 1
    rule = xo.Adagrad(
        0.01 if learning_rate is None else learning_rate,
        initial_accumulator_value=initial_accumulator_value,
        eps=0.0,
        eps_root=eps,
        weight_decay=wd,
        decay_mode="decoupled",
        grad_scale=None if unscaled else kept_on(rescale_grad),
        clip_value=kept_on(clip_gradient),
    )
    plain = rule.replace(weight_decay=0.0)
    spared = {
        glob.escape(str(key)): plain
        for index, name in (param_idx2name or {}).items()
        for key in (index, name)
        if not _is_decayed(name)
    }
    return (
        xo.Groups(spared, default=rule, require_match=False) if spared and plain != rule else rule
    )
