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


def _halves(name: str, pair: Sequence[Scalar], first: str, second: str) -> dict[str, Any]:
    if not isinstance(pair, tuple | list):
        raise TypeError(f"{name} must be a pair of numbers, found {pair!r}")
    if len(pair) != 2:
        raise ValueError(f"{name} must be a pair of numbers, found {pair!r}")
    return {first: pair[0], second: pair[1]}


def _betas(betas: Sequence[Scalar]) -> dict[str, Any]:
    return _halves("betas", betas, "beta1", "beta2")


def _strict(owner: str, lr: Scalar, betas: Sequence[Scalar], eps: Scalar) -> dict[str, Any]:
    """Check the arguments that NAdam, Adamax and RAdam are stricter about than Adam is."""
    require_positive(owner, lr=lr, eps=eps)
    halves = _betas(betas)
    require_float(owner, **{"betas[0]": betas[0], "betas[1]": betas[1]})
    return {"lr": lr, "eps": eps, **halves}


def NAdam(
    lr: Scalar = 2e-3,
    betas: Sequence[Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    momentum_decay: Scalar = 4e-3,
) -> xo.NAdam:
    """Adam with Nesterov momentum that warms up."""
    shared = _strict("NAdam", lr, betas, eps)
    return xo.NAdam(**shared, weight_decay=weight_decay, momentum_decay=momentum_decay)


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
    return xo.Adam(
        lr,
        **_betas(betas),
        eps=eps,
        weight_decay=weight_decay,
        amsgrad=amsgrad,
        maximize=maximize,
        eps_before_debias=True,
    )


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
    return xo.AdamW(
        lr, **_betas(betas), eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize
    )


def Adamax(
    lr: Scalar = 2e-3,
    betas: Sequence[Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    *,
    maximize: bool = False,
) -> xo.Adamax:
    """Adam with the infinity norm."""
    shared = _strict("Adamax", lr, betas, eps)
    return xo.Adamax(**shared, weight_decay=weight_decay, maximize=maximize)


def RAdam(
    lr: Scalar = 1e-3,
    betas: Sequence[Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
) -> xo.RAdam:
    """Rectified Adam."""
    return xo.RAdam(**_strict("RAdam", lr, betas, eps), weight_decay=weight_decay)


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
    return xo.Adadelta(lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize)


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
    return xo.Adagrad(
        lr,
        lr_decay=lr_decay,
        weight_decay=weight_decay,
        initial_accumulator_value=initial_accumulator_value,
        eps=eps,
        maximize=maximize,
    )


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
    return xo.ASGD(
        lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay, maximize=maximize
    )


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
    return xo.RMSprop(
        lr,
        alpha=alpha,
        eps=eps,
        weight_decay=weight_decay,
        momentum=momentum,
        centered=centered,
        maximize=maximize,
    )


def Rprop(
    lr: Scalar = 1e-2,
    etas: Sequence[Scalar] = (0.5, 1.2),
    step_sizes: Sequence[Scalar] = (1e-6, 50),
    *,
    maximize: bool = False,
) -> xo.Rprop:
    """Resilient backpropagation."""
    require_positive("Rprop", lr=lr)
    return xo.Rprop(
        lr,
        **_halves("etas", etas, "eta_minus", "eta_plus"),
        **_halves("step_sizes", step_sizes, "step_size_min", "step_size_max"),
        maximize=maximize,
    )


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
    return xo.SGD(
        lr,
        momentum=momentum,
        dampening=dampening,
        weight_decay=weight_decay,
        nesterov=nesterov,
        maximize=maximize,
    )
