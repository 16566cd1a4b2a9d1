"""The optimizers of `mindspore.experimental.optim`, with their argument checks.

>>> import xpoptim as xo
>>> xo.like.mindspore.Adam(lr=0.01)
Adam(lr=0.01, eps_before_debias=True)
"""

from collections.abc import Sequence
from typing import Any

import xpoptim as xo
from xpoptim import Scalar
from xpoptim.like._mindspore import check_nesterov, require_float, require_positive
from xpoptim.like._options import forwarded

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
]


def _require_pairs(owner: str, **pairs: Any) -> None:
    for name, pair in pairs.items():
        if not isinstance(pair, tuple | list):
            raise TypeError(f"{owner}: {name} must be a pair of numbers, found {pair!r}")


def _strict(owner: str, lr: Scalar, betas: Sequence[Scalar], eps: Scalar) -> None:
    """Check the arguments that NAdam, Adamax and RAdam are stricter about than Adam is."""
    require_positive(owner, lr=lr, eps=eps)
    _require_pairs(owner, betas=betas)
    require_float(owner, **{f"betas[{i}]": beta for i, beta in enumerate(betas)})


def NAdam(
    lr: Scalar = 2e-3,
    betas: Sequence[Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    momentum_decay: Scalar = 4e-3,
) -> xo.NAdam:
    """Adam with Nesterov momentum that warms up."""
    _strict("NAdam", lr, betas, eps)
    return forwarded(xo.NAdam, locals())


def Adam(
    lr: Scalar = 1e-3,
    betas: Sequence[Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> xo.Adam:
    """Adam with ε added before debiasing. `amsgrad`, which MindSpore 2.10 ignores, works."""
    _require_pairs("Adam", betas=betas)
    return forwarded(xo.Adam, locals(), eps_before_debias=True)


def AdamW(
    lr: Scalar = 1e-3,
    betas: Sequence[Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> xo.AdamW:
    """Adam with decoupled weight decay, and ε added after debiasing."""
    _require_pairs("AdamW", betas=betas)
    return forwarded(xo.AdamW, locals())


def Adamax(
    lr: Scalar = 2e-3,
    betas: Sequence[Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    *,
    maximize: bool = False,
) -> xo.Adamax:
    """Adam with the infinity norm."""
    _strict("Adamax", lr, betas, eps)
    return forwarded(xo.Adamax, locals())


def RAdam(
    lr: Scalar = 1e-3,
    betas: Sequence[Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
) -> xo.RAdam:
    """Rectified Adam."""
    _strict("RAdam", lr, betas, eps)
    return forwarded(xo.RAdam, locals())


def Adadelta(
    lr: Scalar = 1.0,
    rho: Scalar = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0.0,
    *,
    maximize: bool = False,
) -> xo.Adadelta:
    """Adadelta."""
    require_positive("Adadelta", lr=lr, eps=eps)
    require_float("Adadelta", rho=rho)
    return forwarded(xo.Adadelta, locals())


def Adagrad(
    lr: Scalar = 1e-2,
    lr_decay: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-10,
    *,
    maximize: bool = False,
) -> xo.Adagrad:
    """Adagrad with ε outside the root."""
    require_positive("Adagrad", lr=lr, eps=eps)
    return forwarded(xo.Adagrad, locals())


def ASGD(
    lr: Scalar = 1e-2,
    lambd: Scalar = 1e-4,
    alpha: Scalar = 0.75,
    t0: Scalar = 1e6,
    weight_decay: Scalar = 0.0,
    maximize: bool = False,
) -> xo.ASGD:
    """Averaged gradient descent."""
    require_positive("ASGD", lr=lr)
    require_float("ASGD", lambd=lambd, t0=t0)
    return forwarded(xo.ASGD, locals())


def RMSprop(
    lr: Scalar = 1e-2,
    alpha: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    momentum: Scalar = 0.0,
    centered: bool = False,
    maximize: bool = False,
) -> xo.RMSprop:
    """RMSprop with ε outside the root."""
    require_positive("RMSprop", lr=lr, eps=eps)
    return forwarded(xo.RMSprop, locals())


def Rprop(
    lr: Scalar = 1e-2,
    etas: Sequence[Scalar] = (0.5, 1.2),
    step_sizes: Sequence[Scalar] = (1e-6, 50),
    *,
    maximize: bool = False,
) -> xo.Rprop:
    """Resilient backpropagation."""
    require_positive("Rprop", lr=lr)
    _require_pairs("Rprop", etas=etas, step_sizes=step_sizes)
    return forwarded(xo.Rprop, locals())


def SGD(
    lr: Scalar,
    momentum: Scalar = 0,
    dampening: Scalar = 0,
    weight_decay: Scalar = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> xo.SGD:
    """Gradient descent with optional momentum."""
    check_nesterov(nesterov, momentum, dampening)
    return forwarded(xo.SGD, locals())
