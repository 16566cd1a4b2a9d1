"""`torch.optim` 2.13: its names, arguments, defaults and numbers, without `params`.

`foreach`, `fused`, `capturable` and `differentiable` only select an implementation in torch, so
they are accepted and change nothing. The schedulers are under `lr_scheduler`.

>>> import xpoptim as xo
>>> xo.like.torch.Adam(3e-4, betas=(0.9, 0.95))
Adam(lr=0.0003, beta2=0.95)
"""

from numbers import Real
from typing import Literal

import xpoptim as xo
from xpoptim import Scalar
from xpoptim._util.pairs import halves
from xpoptim.like import _torch_schedules
from xpoptim.like._options import Pair, forwarded, kept_on

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
]

lr_scheduler = _torch_schedules


def SGD(
    lr: Scalar = 1e-3,
    momentum: Scalar = 0,
    dampening: Scalar = 0,
    weight_decay: Scalar = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
    fused: bool | None = None,
) -> xo.SGD:
    """`torch.optim.SGD`: the rate stays out of the buffer, and the first step is not damped."""
    if nesterov and (
        (isinstance(dampening, Real) and dampening != 0)
        or (isinstance(momentum, Real) and momentum == 0)
    ):
        raise ValueError(
            "SGD: nesterov needs a momentum and no dampening, "
            f"found momentum={momentum} and dampening={dampening}"
        )
    return forwarded(xo.SGD, locals())


def Adam(
    lr: Scalar = 1e-3,
    betas: Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0,
    amsgrad: bool = False,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    decoupled_weight_decay: bool = False,
) -> xo.Adam:
    """`torch.optim.Adam`: ε is added after debiasing, and the decay is an L2 penalty."""
    return forwarded(xo.Adam, locals())


def AdamW(
    lr: Scalar = 1e-3,
    betas: Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
) -> xo.AdamW:
    """`torch.optim.AdamW`: Adam with decoupled decay."""
    return forwarded(xo.AdamW, locals())


def NAdam(
    lr: Scalar = 2e-3,
    betas: Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0,
    momentum_decay: Scalar = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    capturable: bool = False,
    differentiable: bool = False,
) -> xo.NAdam:
    """`torch.optim.NAdam`: the momentum warms up over thousands of steps."""
    return forwarded(xo.NAdam, locals())


def Adamax(
    lr: Scalar = 2e-3,
    betas: Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0,
    foreach: bool | None = None,
    *,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
) -> xo.Adamax:
    """`torch.optim.Adamax`: ε is inside the maximum."""
    return forwarded(xo.Adamax, locals())


def RAdam(
    lr: Scalar = 1e-3,
    betas: Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0,
    decoupled_weight_decay: bool = False,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    capturable: bool = False,
    differentiable: bool = False,
) -> xo.RAdam:
    """`torch.optim.RAdam`: unlike in torch's Adam, ε is added before debiasing."""
    return forwarded(xo.RAdam, locals())


def Adagrad(
    lr: Scalar = 1e-2,
    lr_decay: Scalar = 0,
    weight_decay: Scalar = 0,
    initial_accumulator_value: Scalar = 0,
    eps: Scalar = 1e-10,
    foreach: bool | None = None,
    *,
    maximize: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
) -> xo.Adagrad:
    """`torch.optim.Adagrad`: the sum starts at 0, and ε is outside the root."""
    return forwarded(xo.Adagrad, locals())


def Adadelta(
    lr: Scalar = 1.0,
    rho: Scalar = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0,
    foreach: bool | None = None,
    *,
    capturable: bool = False,
    maximize: bool = False,
    differentiable: bool = False,
) -> xo.Adadelta:
    """`torch.optim.Adadelta`: the rate is 1 by default, as in the paper."""
    return forwarded(xo.Adadelta, locals())


def RMSprop(
    lr: Scalar = 1e-2,
    alpha: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0,
    momentum: Scalar = 0,
    centered: bool = False,
    capturable: bool = False,
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
) -> xo.RMSprop:
    """`torch.optim.RMSprop`: ε is outside the root, and the rate stays out of the buffer."""
    return forwarded(xo.RMSprop, locals())


def Rprop(
    lr: Scalar = 1e-2,
    etas: Pair = (0.5, 1.2),
    step_sizes: Pair = (1e-6, 50),
    *,
    capturable: bool = False,
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
) -> xo.Rprop:
    """`torch.optim.Rprop`: `lr` is only the first step size."""
    return forwarded(xo.Rprop, locals())


def ASGD(
    lr: Scalar = 1e-2,
    lambd: Scalar = 1e-4,
    alpha: Scalar = 0.75,
    t0: Scalar = 1e6,
    weight_decay: Scalar = 0,
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
) -> xo.ASGD:
    """`torch.optim.ASGD`: a new `lr` takes effect one step late."""
    return forwarded(xo.ASGD, locals())


def Adafactor(
    lr: Scalar = 1e-2,
    beta2_decay: Scalar = -0.8,
    eps: tuple[Scalar | None, Scalar] = (None, 1e-3),
    d: Scalar = 1.0,
    weight_decay: Scalar = 0.0,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
) -> xo.Adafactor:
    """`torch.optim.Adafactor`: ε₁ is a floor, and the last two axes are always factored."""
    if isinstance(d, Real) and d < 1:
        raise ValueError(f"Adafactor: d must be at least 1, found {d}")
    return forwarded(xo.Adafactor, locals(), eps1=kept_on(halves("Adafactor", "eps", eps)["eps1"]))


def Muon(
    lr: Scalar = 1e-3,
    weight_decay: Scalar = 0.1,
    momentum: Scalar = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: Scalar = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
) -> xo.Muon:
    """`torch.optim.Muon`, up to the rounding of torch's iteration, which is in bfloat16."""
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise ValueError(
            "Muon: adjust_lr_fn must be None, 'original' or 'match_rms_adamw', "
            f"found {adjust_lr_fn!r}"
        )
    return forwarded(xo.Muon, locals(), ns_dtype=None)
