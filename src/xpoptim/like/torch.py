"""`torch.optim` 2.13: its names, arguments, defaults and numbers, without `params`.

`foreach`, `fused`, `capturable` and `differentiable` only select an implementation in torch, so
they are accepted and change nothing.

>>> import xpoptim as xo
>>> xo.like.torch.Adam(3e-4, betas=(0.9, 0.95))
Adam(lr=0.0003, beta2=0.95)
"""

from numbers import Real
from typing import Any, Literal, TypeAlias

from xpoptim._fields import Scalar
from xpoptim._rules import adafactor, adagrad, adam, muon, rmsprop, sgd, sign
from xpoptim.like._options import kept_on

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

_Pair: TypeAlias = tuple[Scalar, Scalar]


def _split(label: str, pair: _Pair, *fields: str) -> dict[str, Any]:
    """Name the halves of one of torch's pairs."""
    try:
        first, second = pair
    except (TypeError, ValueError):
        raise ValueError(f"{label} must be a pair, found {pair!r}") from None
    return dict(zip(fields, (first, second), strict=True))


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
) -> sgd.SGD:
    """`torch.optim.SGD`: the rate stays out of the buffer, and the first step is not damped."""
    undamped = not isinstance(dampening, Real) or dampening == 0
    if nesterov and not (undamped and (not isinstance(momentum, Real) or momentum != 0)):
        raise ValueError(
            "SGD: nesterov needs a momentum and no dampening, "
            f"found momentum={momentum} and dampening={dampening}"
        )
    return sgd.SGD(
        lr,
        momentum=momentum,
        dampening=dampening,
        weight_decay=weight_decay,
        nesterov=nesterov,
        maximize=maximize,
    )


def Adam(
    lr: Scalar = 1e-3,
    betas: _Pair = (0.9, 0.999),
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
) -> adam.Adam:
    """`torch.optim.Adam`: ε is added after debiasing, and the decay is an L2 penalty."""
    return adam.Adam(
        lr,
        **_split("Adam: betas", betas, "beta1", "beta2"),
        eps=eps,
        weight_decay=weight_decay,
        amsgrad=amsgrad,
        maximize=maximize,
        decoupled_weight_decay=decoupled_weight_decay,
    )


def AdamW(
    lr: Scalar = 1e-3,
    betas: _Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
) -> adam.AdamW:
    """`torch.optim.AdamW`: Adam with decoupled decay."""
    return adam.AdamW(
        lr,
        **_split("AdamW: betas", betas, "beta1", "beta2"),
        eps=eps,
        weight_decay=weight_decay,
        amsgrad=amsgrad,
        maximize=maximize,
    )


def NAdam(
    lr: Scalar = 2e-3,
    betas: _Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0,
    momentum_decay: Scalar = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    capturable: bool = False,
    differentiable: bool = False,
) -> adam.NAdam:
    """`torch.optim.NAdam`: the momentum warms up over thousands of steps."""
    return adam.NAdam(
        lr,
        **_split("NAdam: betas", betas, "beta1", "beta2"),
        eps=eps,
        weight_decay=weight_decay,
        momentum_decay=momentum_decay,
        decoupled_weight_decay=decoupled_weight_decay,
        maximize=maximize,
    )


def Adamax(
    lr: Scalar = 2e-3,
    betas: _Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0,
    foreach: bool | None = None,
    *,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
) -> adam.Adamax:
    """`torch.optim.Adamax`: ε is inside the maximum."""
    return adam.Adamax(
        lr,
        **_split("Adamax: betas", betas, "beta1", "beta2"),
        eps=eps,
        weight_decay=weight_decay,
        maximize=maximize,
    )


def RAdam(
    lr: Scalar = 1e-3,
    betas: _Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0,
    decoupled_weight_decay: bool = False,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    capturable: bool = False,
    differentiable: bool = False,
) -> adam.RAdam:
    """`torch.optim.RAdam`: unlike in torch's Adam, ε is added before debiasing."""
    return adam.RAdam(
        lr,
        **_split("RAdam: betas", betas, "beta1", "beta2"),
        eps=eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled_weight_decay,
        maximize=maximize,
    )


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
) -> adagrad.Adagrad:
    """`torch.optim.Adagrad`: the sum starts at 0, and ε is outside the root."""
    return adagrad.Adagrad(
        lr,
        lr_decay=lr_decay,
        weight_decay=weight_decay,
        initial_accumulator_value=initial_accumulator_value,
        eps=eps,
        maximize=maximize,
    )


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
) -> adagrad.Adadelta:
    """`torch.optim.Adadelta`: the rate is 1 by default, as in the paper."""
    return adagrad.Adadelta(lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize)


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
) -> rmsprop.RMSprop:
    """`torch.optim.RMSprop`: ε is outside the root, and the rate stays out of the buffer."""
    return rmsprop.RMSprop(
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
    etas: _Pair = (0.5, 1.2),
    step_sizes: _Pair = (1e-6, 50),
    *,
    capturable: bool = False,
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
) -> sign.Rprop:
    """`torch.optim.Rprop`: `lr` is only the first step size."""
    return sign.Rprop(
        lr,
        **_split("Rprop: etas", etas, "eta_minus", "eta_plus"),
        **_split("Rprop: step_sizes", step_sizes, "step_size_min", "step_size_max"),
        maximize=maximize,
    )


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
) -> sgd.ASGD:
    """`torch.optim.ASGD`: a new `lr` takes effect one step late."""
    return sgd.ASGD(
        lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay, maximize=maximize
    )


def Adafactor(
    lr: Scalar = 1e-2,
    beta2_decay: Scalar = -0.8,
    eps: tuple[Scalar | None, Scalar] = (None, 1e-3),
    d: Scalar = 1.0,
    weight_decay: Scalar = 0.0,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
) -> adafactor.Adafactor:
    """`torch.optim.Adafactor`: ε₁ is a floor, and the last two axes are always factored."""
    if isinstance(d, Real) and d < 1:
        raise ValueError(f"Adafactor: d must be at least 1, found {d}")
    floors = _split("Adafactor: eps", eps, "eps1", "eps2")
    return adafactor.Adafactor(
        lr,
        beta2_decay=beta2_decay,
        eps1=kept_on(floors["eps1"]),
        eps2=floors["eps2"],
        d=d,
        weight_decay=weight_decay,
        maximize=maximize,
    )


def Muon(
    lr: Scalar = 1e-3,
    weight_decay: Scalar = 0.1,
    momentum: Scalar = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: Scalar = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
) -> muon.Muon:
    """`torch.optim.Muon`, up to the rounding of torch's iteration, which is in bfloat16."""
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise ValueError(
            "Muon: adjust_lr_fn must be None, 'original' or 'match_rms_adamw', "
            f"found {adjust_lr_fn!r}"
        )
    return muon.Muon(
        lr,
        weight_decay=weight_decay,
        momentum=momentum,
        nesterov=nesterov,
        ns_coefficients=tuple(ns_coefficients),  # type: ignore[arg-type]
        eps=eps,
        ns_steps=ns_steps,
        adjust_lr_fn=adjust_lr_fn,
    )
