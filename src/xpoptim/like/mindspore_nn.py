"""The optimizers of `mindspore.nn`.

As with a flat list of parameters there, weight decay spares names that contain `beta` or `gamma`,
except in FTRL. `learning_rate` may be a list with a value for each step. Where a CPU kernel of
MindSpore 2.10 departs from its documentation, these follow the documentation.

>>> import xpoptim as xo
>>> xo.like.mindspore_nn.Momentum(0.1, 0.9, loss_scale=128.0)
SGD(lr=0.1, grad_scale=0.0078125, momentum=0.9)
"""

from collections.abc import Callable
from typing import Any

import xpoptim as xo
from xpoptim import Scalar
from xpoptim._core.rule import PerArray
from xpoptim._util.messages import refuse
from xpoptim.like import _mindspore
from xpoptim.like._mindspore import check_nesterov, each_rule, grad_scale, require_positive, sparing

__all__ = [
    "FTRL",
    "LARS",
    "SGD",
    "AdaMax",
    "Adadelta",
    "Adagrad",
    "Adam",
    "Lamb",
    "Momentum",
    "RMSProp",
]

_ADAGRAD_KERNEL_EPS = 1e-8


def _rate(learning_rate: Any) -> Any:
    listed = isinstance(learning_rate, list | tuple) or getattr(learning_rate, "ndim", 0) == 1
    return xo.schedules.table(list(map(float, learning_rate))) if listed else learning_rate


def _shared(learning_rate: Any, weight_decay: Scalar, loss_scale: float) -> dict[str, Any]:
    scale = grad_scale(loss_scale)
    return {"lr": _rate(learning_rate), "weight_decay": weight_decay, "grad_scale": scale}


def Adam(
    learning_rate: Scalar = 1e-3,
    beta1: Scalar = 0.9,
    beta2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    use_locking: bool = False,
    use_nesterov: bool = False,
    weight_decay: Scalar = 0.0,
    loss_scale: float = 1.0,
    use_amsgrad: bool = False,
    *,
    use_lazy: bool = False,
    use_offload: bool = False,
) -> xo.Optimizer:
    """Adam with ε added before debiasing. `use_amsgrad` overrides `use_nesterov`."""
    require_positive("Adam", beta1=beta1, beta2=beta2, eps=eps)
    refuse("Adam", **{"use_amsgrad with use_lazy": use_amsgrad and use_lazy})
    rule = xo.Adam(
        **_shared(learning_rate, weight_decay, loss_scale),
        beta1=beta1,
        beta2=beta2,
        eps=eps,
        eps_before_debias=True,
        amsgrad=use_amsgrad,
        nesterov=use_nesterov and not use_amsgrad,
        lazy=use_lazy,
    )
    return sparing(rule)


def SGD(
    learning_rate: Scalar = 0.1,
    momentum: Scalar = 0.0,
    dampening: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    nesterov: bool = False,
    loss_scale: float = 1.0,
) -> xo.Optimizer:
    """Gradient descent with optional momentum, whose first step is not damped."""
    check_nesterov(nesterov, momentum, dampening)
    shared = _shared(learning_rate, weight_decay, loss_scale)
    return sparing(xo.SGD(**shared, momentum=momentum, dampening=dampening, nesterov=nesterov))


def Momentum(
    learning_rate: Scalar,
    momentum: Scalar,
    weight_decay: Scalar = 0.0,
    loss_scale: float = 1.0,
    use_nesterov: bool = False,
) -> xo.Optimizer:
    """Gradient descent with momentum."""
    shared = _shared(learning_rate, weight_decay, loss_scale)
    return sparing(xo.SGD(**shared, momentum=momentum, nesterov=use_nesterov))


def Adagrad(
    accum: Scalar = 0.1,
    learning_rate: Scalar = 1e-3,
    update_slots: bool = True,
    loss_scale: float = 1.0,
    weight_decay: Scalar = 0.0,
) -> xo.Optimizer:
    """Adagrad, with the 1e-8 that MindSpore's CPU kernel adds under the root."""
    rule = xo.Adagrad(
        **_shared(learning_rate, weight_decay, loss_scale),
        initial_accumulator_value=accum,
        eps=0.0,
        eps_root=_ADAGRAD_KERNEL_EPS,
        accumulate=update_slots,
    )
    return sparing(rule)


def Adadelta(
    learning_rate: Scalar = 1.0,
    rho: Scalar = 0.9,
    epsilon: Scalar = 1e-6,
    loss_scale: float = 1.0,
    weight_decay: Scalar = 0.0,
) -> xo.Optimizer:
    """Adadelta."""
    shared = _shared(learning_rate, weight_decay, loss_scale)
    return sparing(xo.Adadelta(**shared, rho=rho, eps=epsilon))


def AdaMax(
    learning_rate: Scalar = 1e-3,
    beta1: Scalar = 0.9,
    beta2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    loss_scale: float = 1.0,
) -> xo.Optimizer:
    """Adamax with ε outside the maximum."""
    require_positive("AdaMax", beta1=beta1, beta2=beta2, eps=eps)
    shared = _shared(learning_rate, weight_decay, loss_scale)
    return sparing(xo.Adamax(**shared, beta1=beta1, beta2=beta2, eps=eps, eps_outside_max=True))


def FTRL(
    initial_accum: Scalar = 0.1,
    learning_rate: Scalar = 1e-3,
    lr_power: Scalar = -0.5,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
    use_locking: bool = False,
    loss_scale: float = 1.0,
    weight_decay: Scalar = 0.0,
) -> xo.FTRL:
    """FTRL-Proximal, with weight decay added to the gradient of every parameter."""
    require_positive("FTRL", learning_rate=learning_rate)
    return xo.FTRL(
        **_shared(learning_rate, weight_decay, loss_scale),
        initial_accumulator_value=initial_accum,
        lr_power=lr_power,
        l1=l1,
        l2=l2,
        decay_mode="l2",
    )


def RMSProp(
    learning_rate: Scalar = 0.1,
    decay: Scalar = 0.9,
    momentum: Scalar = 0.0,
    epsilon: Scalar = 1e-10,
    use_locking: bool = False,
    centered: bool = False,
    loss_scale: float = 1.0,
    weight_decay: Scalar = 0.0,
) -> xo.Optimizer:
    """RMSprop with ε under the root, and a mean square that starts at 1."""
    require_positive("RMSProp", epsilon=epsilon)
    rule = xo.RMSprop(
        **_shared(learning_rate, weight_decay, loss_scale),
        alpha=decay,
        momentum=momentum,
        eps=0.0,
        eps_root=epsilon,
        centered=centered,
        initial_square_avg=1.0,
        lr_in_momentum=True,
    )
    return sparing(rule)


def Lamb(
    learning_rate: Scalar,
    beta1: Scalar = 0.9,
    beta2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0.0,
) -> xo.Optimizer:
    """LAMB with a trust ratio of at most 10, which is 1 where the weight or gradient is zero."""
    require_positive("Lamb", beta1=beta1, beta2=beta2, eps=eps)
    return sparing(_mindspore.lamb(_rate(learning_rate), beta1, beta2, eps, weight_decay))


def LARS(
    optimizer: xo.Optimizer,
    epsilon: Scalar = 1e-5,
    coefficient: Scalar = 1e-3,
    use_clip: bool = False,
    lars_filter: Callable[[Any], bool] | None = None,
) -> xo.Optimizer:
    """Scale each gradient by a trust ratio before `optimizer`, whose decay LARS takes over.

    `lars_filter` gets an object with a parameter's `name`, `shape` and `ndim`. Those that it
    refuses get neither scaling nor decay: by default, names that contain `LayerNorm` or `bias`.
    """
    if not isinstance(optimizer, PerArray):
        raise TypeError(f"LARS needs one of this library's optimizers first, found {optimizer!r}")
    if isinstance(optimizer, xo.Clipped):  # the norm has to stay that of the whole model
        inner = LARS(optimizer.inner, epsilon, coefficient, use_clip, lars_filter)
        return xo.Clipped(inner, optimizer.max_norm)
    template = xo.LARS(
        trust_coefficient=coefficient,
        eps=epsilon,
        momentum=None,
        decay_mode="trust",
        guard_zero_norms=False,
        clip_ratio=use_clip,
    )
    scaled = each_rule(optimizer, _mindspore._Trusted(template))
    plain = each_rule(optimizer, _mindspore._undecayed)
    if lars_filter is not None:
        return xo.Groups(_mindspore._Filtered(lars_filter, scaled, plain))
    return xo.Groups({"*LayerNorm*": plain, "*bias*": plain}, default=scaled, require_match=False)
