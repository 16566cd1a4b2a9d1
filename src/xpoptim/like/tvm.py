"""The optimizers of `tvm.relax.training.optimizer`.

>>> import xpoptim as xo
>>> xo.like.tvm.MomentumSGD(0.1, 0.9, dampening=0.5)
SGD(lr=0.1, momentum=0.9, dampening=0.5, dampen_first_step=True)
"""

import xpoptim as xo
from xpoptim import Scalar
from xpoptim.like._options import kept_on
from xpoptim.like.mindspore import _betas

__all__ = ["SGD", "Adam", "MomentumSGD"]


def SGD(lr: Scalar, weight_decay: Scalar = 0) -> xo.SGD:
    """Plain gradient descent."""
    return xo.SGD(lr, weight_decay=weight_decay)


def MomentumSGD(
    lr: Scalar,
    momentum: Scalar,
    dampening: Scalar = 0,
    weight_decay: Scalar = 0,
    nesterov: bool = False,
) -> xo.SGD:
    """Momentum whose dampening always applies: on step 1, at momentum 0 and with Nesterov."""
    return xo.SGD(
        lr,
        momentum=kept_on(momentum),
        dampening=dampening,
        weight_decay=weight_decay,
        nesterov=nesterov,
        dampen_first_step=True,
    )


def Adam(
    lr: Scalar,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0,
) -> xo.Adam:
    """Adam as in its paper."""
    return xo.Adam(lr, **_betas(betas), eps=eps, weight_decay=weight_decay)
