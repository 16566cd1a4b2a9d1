"""The optimizers of `tvm.relax.training.optimizer`.

>>> import xpoptim as xo
>>> xo.like.tvm.MomentumSGD(0.1, 0.9, dampening=0.5)
SGD(lr=0.1, momentum=0.9, dampening=0.5, dampen_first_step=True)
"""

import xpoptim as xo
from xpoptim import Scalar
from xpoptim.like._options import forwarded, kept_on

__all__ = ["SGD", "Adam", "MomentumSGD"]


def SGD(lr: Scalar, weight_decay: Scalar = 0) -> xo.SGD:
    """Plain gradient descent."""
    return forwarded(xo.SGD, locals())


def MomentumSGD(
    lr: Scalar,
    momentum: Scalar,
    dampening: Scalar = 0,
    weight_decay: Scalar = 0,
    nesterov: bool = False,
) -> xo.SGD:
    """Momentum whose dampening always applies: on step 1, at momentum 0 and with Nesterov."""
    return forwarded(xo.SGD, locals(), momentum=kept_on(momentum), dampen_first_step=True)


def Adam(
    lr: Scalar,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0,
) -> xo.Adam:
    """Adam as in its paper."""
    return forwarded(xo.Adam, locals())
