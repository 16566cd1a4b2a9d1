"""The optimizers of TensorLayer 3, which also take TensorLayerX's spellings.

Adam, SGD, Momentum, Lamb and LARS give the numbers of the MindSpore optimizers that TensorLayer
wraps. The other six, which it has only on TensorFlow, give that backend's numbers.

>>> import xpoptim as xo
>>> xo.like.tensorlayer.Adam(lr=0.01, eps=1e-6)
Adam(lr=0.01, eps=1e-06, eps_before_debias=True)
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import xpoptim as xo
from xpoptim import Scalar, schedules
from xpoptim._util.messages import refuse, refuse_unknown
from xpoptim.like import _mindspore, mindspore_nn
from xpoptim.like._mindspore import sparing
from xpoptim.like._options import kept_on

__all__ = [
    "LARS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "Adamax",
    "Ftrl",
    "Lamb",
    "Momentum",
    "Nadam",
    "RMSprop",
]

_Factory: TypeAlias = Callable[..., xo.Optimizer]

_SYNONYMS = {
    "learning_rate": ("lr",),
    "start_learning_rate": ("lr", "learning_rate"),
    "epsilon": ("eps",),
    "eps": ("epsilon",),
    "beta1": ("beta_1",),
    "beta2": ("beta_2",),
    "learning_rate_power": ("lr_power",),
    "initial_accumulator_value": ("rho", "initial_accumulator"),
    "use_nesterov": ("nesterov",),
}


def _respelled(factory: _Factory, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return `keywords` under the names in the signature of `factory`."""
    own = inspect.signature(factory).parameters
    names = {other: name for name in own for other in (name, *_SYNONYMS.get(name, ()))}
    refuse_unknown(factory.__name__, keywords, names)
    spellings: dict[str, str] = {}
    for key in keywords:
        if (earlier := spellings.setdefault(names[key], key)) != key:
            raise TypeError(f"{factory.__name__} got both {earlier} and {key}, which are the same")
    return {name: keywords[key] for name, key in spellings.items()}


def _with_synonyms(factory: _Factory) -> _Factory:
    @functools.wraps(factory)
    def call(*args: Any, **keywords: Any) -> xo.Optimizer:
        return factory(*args, **_respelled(factory, keywords))

    call.__module__ = __name__
    return call


def _clipped(opt: xo.Optimizer, grad_clip: Any) -> xo.Optimizer:
    """Translate one of TensorLayerX's three clipping objects, known by their class names."""
    if grad_clip is None:
        return opt
    # TensorLayerX clips the gradient after adding the decay to it; the rules clip first.
    decays = opt != opt.replace(weight_decay=0.0)
    refuse("TensorLayer", **{"grad_clip together with weight_decay": decays})
    kinds = {kind.__name__ for kind in type(grad_clip).__mro__}
    if "ClipByGlobalNorm" in kinds:
        return xo.Clipped(opt, grad_clip.clip_norm)
    if "ClipGradByNorm" in kinds:
        return opt.replace(clip_norm=kept_on(grad_clip.clip_norm))
    if "ClipGradByValue" in kinds:
        low, high = float(grad_clip.min), float(grad_clip.max)
        refuse("TensorLayer", **{"ClipGradByValue with unequal bounds": low != -high})
        return opt.replace(clip_value=kept_on(high))
    raise TypeError(
        "grad_clip must be a ClipGradByValue, ClipGradByNorm or ClipByGlobalNorm, "
        f"found {grad_clip!r}"
    )


@_with_synonyms
def Adadelta(
    learning_rate: Scalar = 1e-3,
    rho: Scalar = 0.95,
    epsilon: Scalar = 1e-7,
    weight_decay: Scalar = 0.0,
    grad_clip: Any = None,
    *,
    name: str | None = None,
) -> xo.Optimizer:
    """Adadelta."""
    rule = xo.Adadelta(learning_rate, rho=rho, eps=epsilon, weight_decay=weight_decay)
    return _clipped(rule, grad_clip)


@_with_synonyms
def Adagrad(
    learning_rate: Scalar = 1e-3,
    initial_accumulator_value: Scalar = 0.1,
    epsilon: Scalar = 1e-7,
    weight_decay: Scalar = 0.0,
    grad_clip: Any = None,
    *,
    name: str | None = None,
) -> xo.Optimizer:
    """Adagrad with ε outside the root. TensorLayer 3 calls the initial accumulator `rho`."""
    rule = xo.Adagrad(
        learning_rate,
        initial_accumulator_value=initial_accumulator_value,
        eps=epsilon,
        weight_decay=weight_decay,
    )
    return _clipped(rule, grad_clip)


@_with_synonyms
def Adam(
    learning_rate: Scalar = 1e-3,
    beta_1: Scalar = 0.9,
    beta_2: Scalar = 0.999,
    epsilon: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    grad_clip: Any = None,
    *,
    name: str | None = None,
) -> xo.Optimizer:
    """Adam with ε added before debiasing. Decay spares names with `beta` or `gamma` in them."""
    rule = xo.Adam(
        learning_rate,
        beta1=beta_1,
        beta2=beta_2,
        eps=epsilon,
        eps_before_debias=True,
        weight_decay=weight_decay,
    )
    return _clipped(sparing(rule), grad_clip)


@_with_synonyms
def Adamax(
    learning_rate: Scalar = 1e-3,
    beta_1: Scalar = 0.9,
    beta_2: Scalar = 0.999,
    epsilon: Scalar = 1e-7,
    weight_decay: Scalar = 0.0,
    grad_clip: Any = None,
    *,
    name: str | None = None,
) -> xo.Optimizer:
    """Adamax with ε outside the maximum."""
    rule = xo.Adamax(
        learning_rate,
        beta1=beta_1,
        beta2=beta_2,
        eps=epsilon,
        eps_outside_max=True,
        weight_decay=weight_decay,
    )
    return _clipped(rule, grad_clip)


@_with_synonyms
def Ftrl(
    learning_rate: Scalar = 1e-3,
    learning_rate_power: Scalar = -0.5,
    initial_accumulator_value: Scalar = 0.1,
    l1_regularization_strength: Scalar = 0.0,
    l2_regularization_strength: Scalar = 0.0,
    beta: Scalar = 0.0,
    l2_shrinkage_regularization_strength: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    grad_clip: Any = None,
    *,
    name: str | None = None,
) -> xo.Optimizer:
    """FTRL-Proximal."""
    rule = xo.FTRL(
        learning_rate,
        lr_power=learning_rate_power,
        initial_accumulator_value=initial_accumulator_value,
        l1=l1_regularization_strength,
        l2=l2_regularization_strength,
        beta=beta,
        l2_shrinkage=l2_shrinkage_regularization_strength,
        weight_decay=weight_decay,
        decay_mode="l2",
    )
    return _clipped(rule, grad_clip)


@_with_synonyms
def Nadam(
    learning_rate: Scalar = 1e-3,
    beta_1: Scalar = 0.9,
    beta_2: Scalar = 0.999,
    epsilon: Scalar = 1e-7,
    weight_decay: Scalar = 0.0,
    grad_clip: Any = None,
    *,
    name: str | None = None,
) -> xo.Optimizer:
    """Adam with Nesterov momentum that warms up."""
    rule = xo.NAdam(
        learning_rate, beta1=beta_1, beta2=beta_2, eps=epsilon, weight_decay=weight_decay
    )
    return _clipped(rule, grad_clip)


@_with_synonyms
def RMSprop(
    learning_rate: Scalar = 1e-3,
    rho: Scalar = 0.9,
    momentum: Scalar = 0.0,
    epsilon: Scalar = 1e-7,
    centered: bool = False,
    weight_decay: Scalar = 0.0,
    grad_clip: Any = None,
    *,
    name: str | None = None,
) -> xo.Optimizer:
    """RMSprop with ε outside the root, or under it if there is momentum."""
    rule = xo.RMSprop(
        learning_rate,
        alpha=rho,
        momentum=momentum,
        eps=epsilon,
        centered=centered,
        lr_in_momentum=True,
        weight_decay=weight_decay,
    )
    if rule != rule.replace(momentum=None):
        rule = rule.replace(eps=0.0, eps_root=epsilon)
    return _clipped(rule, grad_clip)


@_with_synonyms
def SGD(
    learning_rate: Scalar = 0.01,
    momentum: Scalar = 0.0,
    nesterov: bool = False,
    weight_decay: Scalar = 0.0,
    grad_clip: Any = None,
    *,
    name: str | None = None,
) -> xo.Optimizer:
    """Gradient descent. Decay spares names with `beta` or `gamma` in them."""
    rule = xo.SGD(learning_rate, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay)
    return _clipped(sparing(rule), grad_clip)


@_with_synonyms
def Momentum(
    learning_rate: Scalar = 0.01,
    momentum: Scalar = 0.0,
    use_nesterov: bool = False,
    weight_decay: Scalar = 0.0,
    grad_clip: Any = None,
    *,
    loss_scale: float = 1.0,
    name: str | None = None,
) -> xo.Optimizer:
    """Gradient descent with momentum. Decay spares names with `beta` or `gamma` in them."""
    rule = xo.SGD(
        learning_rate,
        momentum=momentum,
        nesterov=use_nesterov,
        weight_decay=weight_decay,
        grad_scale=_mindspore.grad_scale(loss_scale),
    )
    return _clipped(sparing(rule), grad_clip)


def _warm_polynomial(start: float, end: float, power: float, steps: int, warmup: int) -> Scalar:
    """The warm-up cuts off the start of the decay, which it does not delay."""
    if warmup < 0 or min(start, end, power) < 0:
        raise ValueError(
            "Lamb: warmup_steps, the learning rates and power must not be negative, "
            f"found {warmup}, {start}, {end} and {power}"
        )
    decay = schedules.polynomial(start, end, power, steps)
    if not warmup:
        return decay
    left = steps - warmup
    rest = schedules.polynomial(decay(warmup), end, power, left) if left > 0 else decay(steps)
    return schedules.join([schedules.linear(0.0, start, warmup), rest], [warmup])


@_with_synonyms
def Lamb(
    decay_steps: int,
    warmup_steps: int = 0,
    start_learning_rate: float = 0.1,
    end_learning_rate: float = 1e-4,
    power: float = 1.0,
    beta1: Scalar = 0.9,
    beta2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0.0,
    grad_clip: Any = None,
) -> xo.Optimizer:
    """MindSpore's LAMB, with a linear warm-up from 0 and then a polynomial decay.

    Weight decay spares names with `layernorm` or `bias` in them, in any case.
    """
    lr = _warm_polynomial(start_learning_rate, end_learning_rate, power, decay_steps, warmup_steps)
    spared = ["".join(f"[{c}{c.upper()}]" for c in word) for word in ("layernorm", "bias")]
    rule = _mindspore.lamb(lr, beta1, beta2, eps, weight_decay)
    return _clipped(sparing(rule, [f"*{word}*" for word in spared]), grad_clip)


LARS = _with_synonyms(mindspore_nn.LARS)
