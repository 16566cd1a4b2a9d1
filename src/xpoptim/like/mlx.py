"""The optimizers of `mlx.optimizers` 0.32, with its names, defaults and numbers.

Its schedules are here too, and under `schedulers`.

>>> import xpoptim as xo
>>> xo.like.mlx.Adam(0.1)
Adam(lr=0.1, debias_mean=False, debias_square=False)
"""

from collections.abc import Mapping
from typing import Any

import xpoptim as xo
from xpoptim import Scalar, schedules
from xpoptim._util.pairs import halves
from xpoptim._util.typing import Array
from xpoptim.like import _mlx_schedules
from xpoptim.like._mlx_schedules import *  # noqa: F403
from xpoptim.like._options import Pair, forwarded

__all__ = [
    "SGD",
    "AdaDelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "Muon",
    "RMSprop",
]

schedulers = _mlx_schedules


def _rule(kind: type[xo.Rule], arguments: Mapping[str, Any], **switches: Any) -> xo.Rule:
    fields = dict(arguments)
    fields["lr"] = fields.pop("learning_rate")
    if "bias_correction" in fields:
        fields["debias_mean"] = fields["debias_square"] = fields.pop("bias_correction")
    return forwarded(kind, fields, **switches)


def SGD(
    learning_rate: Scalar,
    momentum: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    dampening: Scalar = 0.0,
    nesterov: bool = False,
) -> xo.Optimizer:
    """Momentum whose dampening applies from the first step on."""
    if nesterov and (momentum == 0 or dampening != 0):
        raise ValueError("mlx.SGD: nesterov needs a momentum, and no dampening")
    return _rule(xo.SGD, locals(), dampen_first_step=True)


def RMSprop(learning_rate: Scalar, alpha: Scalar = 0.99, eps: Scalar = 1e-8) -> xo.Optimizer:
    """`mlx.optimizers.RMSprop`."""
    return _rule(xo.RMSprop, locals())


def Adagrad(learning_rate: Scalar, eps: Scalar = 1e-8) -> xo.Optimizer:
    """`mlx.optimizers.Adagrad`."""
    return _rule(xo.Adagrad, locals())


def AdaDelta(learning_rate: Scalar, rho: Scalar = 0.9, eps: Scalar = 1e-6) -> xo.Optimizer:
    """`mlx.optimizers.AdaDelta`."""
    return _rule(xo.Adadelta, locals())


def Adam(
    learning_rate: Scalar,
    betas: Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    bias_correction: bool = False,
) -> xo.Optimizer:
    """Adam, by default without its bias correction."""
    return _rule(xo.Adam, locals())


def AdamW(
    learning_rate: Scalar,
    betas: Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.01,
    bias_correction: bool = False,
) -> xo.Optimizer:
    """AdamW, by default without its bias correction."""
    return _rule(xo.AdamW, locals())


def Adamax(learning_rate: Scalar, betas: Pair = (0.9, 0.999), eps: Scalar = 1e-8) -> xo.Optimizer:
    """Adamax without its bias correction."""
    return _rule(xo.Adamax, locals(), eps_outside_max=True, debias_mean=False)


def Lion(
    learning_rate: Scalar, betas: Pair = (0.9, 0.99), weight_decay: Scalar = 0.0
) -> xo.Optimizer:
    """`mlx.optimizers.Lion`."""
    return _rule(xo.Lion, locals())


def Adafactor(
    learning_rate: Scalar | None = None,
    eps: Pair = (1e-30, 1e-3),
    clip_threshold: Scalar = 1.0,
    decay_rate: Scalar = -0.8,
    beta_1: Scalar | None = None,
    weight_decay: Scalar = 0.0,
    scale_parameter: bool = True,
    relative_step: bool = True,
    warmup_init: bool = False,
) -> xo.Optimizer:
    """Adafactor. With `relative_step` it has its own rate, and refuses another."""
    if relative_step and learning_rate is not None:
        raise ValueError(
            "mlx.Adafactor: learning_rate would have no effect. Pass relative_step=False to use "
            "it, or leave it out to get MLX's numbers"
        )
    if relative_step:
        learning_rate = schedules.linear(1e-6, 1e-2, 9_999) if warmup_init else 1e-2
    elif learning_rate is None:
        raise ValueError("mlx.Adafactor: without relative_step, it needs a learning_rate")
    return xo.Adafactor(
        learning_rate,
        **halves("mlx.Adafactor", "eps", eps),
        eps_mode="add",
        d=clip_threshold,
        beta2_decay=decay_rate,
        momentum=beta_1,
        weight_decay=weight_decay,
        scale_decay=True,
        scale_by_param=scale_parameter,
        relative_step=relative_step,
    )


def Muon(
    learning_rate: Scalar,
    momentum: Scalar = 0.95,
    weight_decay: Scalar = 0.01,
    nesterov: bool = True,
    ns_steps: int = 5,
) -> xo.Optimizer:
    """Muon whose decay joins the gradient. An array of fewer than two axes gets only momentum."""
    matrices = _rule(
        xo.Muon,
        locals(),
        decay_mode="l2",
        eps_mode="add",
        row_axes=0,
        adjust_lr_fn="last_axes",
        ns_dtype=None,
    )
    vectors = xo.SGD(
        learning_rate,
        momentum=momentum,
        dampening=momentum,
        dampen_first_step=True,
        dampen_lookahead=True,
        nesterov=nesterov,
        weight_decay=weight_decay,
    )
    return xo.Groups(by_ndim={0: vectors, 1: vectors}, default=matrices)


# The rules' names for what each of MLX's classes keeps.
_SLOTS = {
    "SGD": {"v": "momentum_buffer"},
    "RMSprop": {"v": "square_avg"},
    "Adagrad": {"v": "sum"},
    "AdaDelta": {"v": "square_avg", "u": "acc_delta"},
    "Adam": {"m": "exp_avg", "v": "exp_avg_sq"},
    "AdamW": {"m": "exp_avg", "v": "exp_avg_sq"},
    "Adamax": {"m": "exp_avg", "v": "exp_inf"},
    "Lion": {"m": "exp_avg"},
    "Adafactor": {
        "exp_avg": "exp_avg",
        "exp_avg_sq": "variance",
        "exp_avg_sq_row": "row_var",
        "exp_avg_sq_col": "col_var",
    },
    "Muon": {"v": "momentum_buffer"},
}


def _translate_slot(kind: str, key: str, x: Array) -> tuple[str, Array]:
    """Return the name and the array that a rule has for an entry of the state of MLX's `kind`."""
    if key not in _SLOTS[kind]:
        raise ValueError(f"MLX's {kind} keeps no {key!r}. Is this the state of another optimizer?")
    slot = _SLOTS[kind][key]
    if slot == "row_var":
        return slot, x[..., None]
    if slot == "col_var":
        return slot, x[..., None, :]
    return slot, x
