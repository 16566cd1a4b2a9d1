"""The optimizers of Keras 3.16, with its names, defaults and numbers.

`learning_rate` is a number, a function of the step such as a Keras schedule, or a function of
nothing. `use_ema` and `gradient_accumulation_steps` belong to the training loop and raise here;
`xpoptim.adapters.keras` has them. Keras's schedules are under `schedules`.

>>> import xpoptim as xo
>>> xo.like.keras.Adam(0.1)
Adam(lr=0.1, decay_mode='decoupled', eps=1e-07, eps_before_debias=True)
"""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import xpoptim as xo
from xpoptim._core.fields import Scalar
from xpoptim._core.optimizer import Optimizer, map_rules
from xpoptim._util.annotations import signature_of
from xpoptim._util.messages import refuse, refuse_unknown
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array
from xpoptim.like import _keras_schedules
from xpoptim.like._options import kept_on

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Lamb",
    "Lion",
    "Muon",
    "Nadam",
    "RMSprop",
    "ScheduleFreeAdamW",
]

schedules = _keras_schedules


def _common(
    weight_decay: Scalar | None = None,
    clipnorm: float | None = None,
    clipvalue: float | None = None,
    global_clipnorm: float | None = None,
    use_ema: bool = False,
    ema_momentum: float = 0.99,
    ema_overwrite_frequency: int | None = None,
    loss_scale_factor: float | None = None,
    gradient_accumulation_steps: int | None = None,
    name: str | None = None,
) -> None:
    """The arguments that every Keras optimizer has, after its own."""


def _with_common(own: Callable[..., xo.Rule]) -> Callable[..., Optimizer]:
    """Add those arguments to a function, and apply them and the learning rate to its rule."""
    listed = dict(inspect.signature(own).parameters)
    common = [x for key, x in inspect.signature(_common).parameters.items() if key not in listed]
    signature = inspect.Signature([*listed.values(), *common], return_annotation=Optimizer)
    defaults = {key: x.default for key, x in signature.parameters.items()}

    @functools.wraps(own)
    def function(*args: Any, **keywords: Any) -> Optimizer:
        refuse_unknown(f"keras.{own.__name__}", keywords, defaults)
        given = defaults | signature.bind(*args, **keywords).arguments
        return _whole(own.__name__, _rule(own(*map(given.get, listed)), given), given)

    vars(function)["__signature__"] = signature
    return function


@_with_common
def SGD(learning_rate: Scalar = 0.01, momentum: Scalar = 0.0, nesterov: bool = False) -> xo.Rule:
    """`keras.optimizers.SGD`, whose momentum accumulates the learning rate too."""
    _check_momentum("SGD", momentum)
    return xo.SGD(momentum=momentum, nesterov=nesterov, lr_in_momentum=True)


@_with_common
def Adam(
    learning_rate: Scalar = 0.001,
    beta_1: Scalar = 0.9,
    beta_2: Scalar = 0.999,
    epsilon: Scalar = 1e-7,
    amsgrad: bool = False,
) -> xo.Rule:
    """`keras.optimizers.Adam`, which adds ε before it corrects the bias."""
    return xo.Adam(beta1=beta_1, beta2=beta_2, eps=epsilon, eps_before_debias=True, amsgrad=amsgrad)


@_with_common
def AdamW(
    learning_rate: Scalar = 0.001,
    weight_decay: Scalar = 0.004,
    beta_1: Scalar = 0.9,
    beta_2: Scalar = 0.999,
    epsilon: Scalar = 1e-7,
    amsgrad: bool = False,
) -> xo.Rule:
    """`keras.optimizers.AdamW`, which is its Adam with a default decay."""
    if weight_decay is None:
        raise ValueError("keras.AdamW: weight_decay must be a number, found None")
    return xo.AdamW(
        beta1=beta_1, beta2=beta_2, eps=epsilon, eps_before_debias=True, amsgrad=amsgrad
    )


@_with_common
def Adamax(
    learning_rate: Scalar = 0.001,
    beta_1: Scalar = 0.9,
    beta_2: Scalar = 0.999,
    epsilon: Scalar = 1e-7,
) -> xo.Rule:
    """`keras.optimizers.Adamax`, which adds ε after the maximum."""
    return xo.Adamax(beta1=beta_1, beta2=beta_2, eps=epsilon, eps_outside_max=True)


@_with_common
def Nadam(
    learning_rate: Scalar = 0.001,
    beta_1: Scalar = 0.9,
    beta_2: Scalar = 0.999,
    epsilon: Scalar = 1e-7,
) -> xo.Rule:
    """`keras.optimizers.Nadam`, whose momentum warms up 250 times as fast as the paper's."""
    return xo.NAdam(beta1=beta_1, beta2=beta_2, eps=epsilon, momentum_decay=1.0)


@_with_common
def Adagrad(
    learning_rate: Scalar = 0.001, initial_accumulator_value: Scalar = 0.1, epsilon: Scalar = 1e-7
) -> xo.Rule:
    """`keras.optimizers.Adagrad`, with ε under the root."""
    return xo.Adagrad(
        initial_accumulator_value=initial_accumulator_value, eps=0.0, eps_root=epsilon
    )


@_with_common
def Adadelta(learning_rate: Scalar = 0.001, rho: Scalar = 0.95, epsilon: Scalar = 1e-7) -> xo.Rule:
    """`keras.optimizers.Adadelta`."""
    return xo.Adadelta(rho=rho, eps=epsilon)


@_with_common
def RMSprop(
    learning_rate: Scalar = 0.001,
    rho: Scalar = 0.9,
    momentum: Scalar = 0.0,
    epsilon: Scalar = 1e-7,
    centered: bool = False,
) -> xo.Rule:
    """`keras.optimizers.RMSprop`, with ε under the root."""
    _check_momentum("RMSprop", momentum)
    if isinstance(epsilon, int | float) and epsilon <= 0:
        raise ValueError(f"keras.RMSprop: epsilon must be positive, found {epsilon}")
    return xo.RMSprop(
        alpha=rho,
        momentum=momentum,
        eps=0.0,
        eps_root=epsilon,
        centered=centered,
        lr_in_momentum=True,
    )


@_with_common
def Ftrl(
    learning_rate: Scalar = 0.001,
    learning_rate_power: Scalar = -0.5,
    initial_accumulator_value: Scalar = 0.1,
    l1_regularization_strength: Scalar = 0.0,
    l2_regularization_strength: Scalar = 0.0,
    l2_shrinkage_regularization_strength: Scalar = 0.0,
    beta: Scalar = 0.0,
) -> xo.Rule:
    """`keras.optimizers.Ftrl`."""
    return xo.FTRL(
        lr_power=learning_rate_power,
        initial_accumulator_value=initial_accumulator_value,
        l1=l1_regularization_strength,
        l2=l2_regularization_strength,
        l2_shrinkage=l2_shrinkage_regularization_strength,
        beta=beta,
    )


@_with_common
def Lamb(
    learning_rate: Scalar = 0.001,
    beta_1: Scalar = 0.9,
    beta_2: Scalar = 0.999,
    epsilon: Scalar = 1e-7,
) -> xo.Rule:
    """`keras.optimizers.Lamb`, which decays the weight before the step and not inside it."""
    return xo.LAMB(beta1=beta_1, beta2=beta_2, eps=epsilon)


@_with_common
def Lion(learning_rate: Scalar = 0.001, beta_1: Scalar = 0.9, beta_2: Scalar = 0.99) -> xo.Rule:
    """`keras.optimizers.Lion`."""
    if isinstance(beta_1, int | float) and beta_1 <= 0:
        raise ValueError(f"keras.Lion: beta_1 must be positive, found {beta_1}")
    return xo.Lion(beta1=beta_1, beta2=beta_2)


@_with_common
def Adafactor(
    learning_rate: Scalar = 0.001,
    beta_2_decay: Scalar = -0.8,
    epsilon_1: Scalar = 1e-30,
    epsilon_2: Scalar = 1e-3,
    clip_threshold: Scalar = 1.0,
    relative_step: bool = True,
) -> xo.Rule:
    """`keras.optimizers.Adafactor`, which caps the rate at 1/√t whatever `relative_step` is."""
    return xo.Adafactor(
        beta2_decay=beta_2_decay,
        eps1=epsilon_1,
        eps2=epsilon_2,
        d=kept_on(clip_threshold),
        eps_mode="add",
    )


@_with_common
def ScheduleFreeAdamW(
    learning_rate: Scalar = 0.0025,
    beta_1: Scalar = 0.9,
    beta_2: Scalar = 0.999,
    epsilon: Scalar = 1e-8,
    warmup_steps: int = 0,
) -> xo.Rule:
    """`keras.optimizers.ScheduleFreeAdamW`, which averages evenly and decays y but not z."""
    return xo.ScheduleFreeAdamW(
        beta1=beta_1, beta2=beta_2, eps=epsilon, warmup_steps=warmup_steps, weight_lr_power=0.0
    )


def Muon(
    learning_rate: Scalar = 0.001,
    adam_beta_1: Scalar = 0.9,
    adam_beta_2: Scalar = 0.999,
    adam_weight_decay: float | None = 0.004,
    epsilon: Scalar = 1e-7,
    weight_decay: Scalar | None = 0.004,
    clipnorm: float | None = None,
    clipvalue: float | None = None,
    global_clipnorm: float | None = None,
    use_ema: bool = False,
    ema_momentum: float = 0.99,
    ema_overwrite_frequency: int | None = None,
    loss_scale_factor: float | None = None,
    gradient_accumulation_steps: int | None = None,
    name: str | None = None,
    exclude_layers: Sequence[str] | None = None,
    exclude_embeddings: bool = True,
    muon_a: float = 3.4445,
    muon_b: float = -4.775,
    muon_c: float = 2.0315,
    adam_lr_ratio: float = 1,
    momentum: float = 0.95,
    ns_steps: int = 5,
    nesterov: bool = True,
    rms_rate: Scalar | None = 0.2,
) -> Optimizer:
    """`keras.optimizers.Muon`: Muon for matrices, and AdamW for the rest and for excluded names."""
    given = dict(locals())
    matrices = xo.Muon(
        momentum=momentum,
        nesterov=nesterov,
        ns_coefficients=(muon_a, muon_b, muon_c),
        ns_steps=ns_steps,
        eps=1e-7 * (1 - momentum),  # Keras sums the gradients where the rule averages them
        eps_mode="add",
        adjust_lr_fn="none" if rms_rate is None else "match_rms_adamw",
        rms=0.2 if rms_rate is None else rms_rate,
        ns_dtype=None,
    )
    if not adam_lr_ratio > 0:
        raise ValueError(f"keras.Muon: adam_lr_ratio must be positive, found {adam_lr_ratio}")
    # Keras decays at the learning rate itself, without the ratio.
    slower = {
        "learning_rate": _rate(learning_rate, adam_lr_ratio),
        "weight_decay": adam_weight_decay and adam_weight_decay / adam_lr_ratio,
    }
    adam = xo.AdamW(beta1=adam_beta_1, beta2=adam_beta_2, eps=epsilon, eps_before_debias=True)
    muon, rest = _rule(matrices, given), _rule(adam, given | slower)
    keywords = tuple(exclude_layers or ())
    patterns = [_ANY_EMBEDDING] * exclude_embeddings
    plain = [keyword for keyword in keywords if re.fullmatch(r"[\w/-]*", keyword)]
    patterns += [f"*{keyword.replace('/', '[/.]')}*" for keyword in plain]
    opt = xo.Groups(
        dict.fromkeys(patterns, rest), by_ndim={2: muon}, default=rest, require_match=False
    )
    if len(plain) < len(keywords):
        opt = xo.Groups(_Search(keywords, rest, opt))
    return _whole("Muon", opt, given)


_ANY_EMBEDDING = "*" + "".join(f"[{letter}{letter.upper()}]" for letter in "embedding") + "*"


def _rule(rule: xo.Rule, given: dict[str, Any]) -> xo.Rule:
    scale = given["loss_scale_factor"]
    # Keras shrinks the weight first, which only a rule that reads the weight can tell.
    reads_weight = isinstance(rule, xo.FTRL | xo.LAMB | xo.Adafactor | xo.ScheduleFreeAdamW)
    return rule.replace(
        lr=_rate(given["learning_rate"]),
        weight_decay=given["weight_decay"],
        decay_mode="shrink" if reads_weight else "decoupled",
        grad_scale=None if scale is None else xo.schedules.inverse_loss_scale(scale),
        clip_norm=_limit(given["clipnorm"]),
        clip_value=_limit(given["clipvalue"]),
    )


def _whole(name: str, opt: Optimizer, given: dict[str, Any]) -> Optimizer:
    refuse(
        f"keras.{name}", **{key: given[key] for key in ("use_ema", "gradient_accumulation_steps")}
    )
    clips = [key for key in ("clipnorm", "clipvalue", "global_clipnorm") if given[key] is not None]
    if len(clips) > 1:
        raise ValueError(f"keras.{name} takes one way to clip, found {' and '.join(clips)}")
    limit = _limit(given["global_clipnorm"])
    # `Clipped` sees the gradients before the rule divides them by the loss scale.
    return opt if limit is None else xo.Clipped(opt, limit * (given["loss_scale_factor"] or 1))


def _split_loss_scale(opt: Optimizer) -> tuple[Optimizer, float | None]:
    """Return `opt` for gradients that are not scaled, and the `loss_scale_factor` that it had."""
    factors: set[float | None] = set()

    def each(member: Optimizer, change: Callable[[Optimizer], dict[str, Any]]) -> Optimizer:
        def changes(inner: Optimizer) -> dict[str, Any]:
            if not isinstance(search := vars(inner).get("members"), _Search):
                return change(inner)
            found, otherwise = each(search.found, change), each(search.otherwise, change)
            return {"members": _Search(search.expressions, found, otherwise)}

        return map_rules(member, changes)

    def drop_factor(member: Optimizer) -> dict[str, Any]:
        scale = vars(member).get("grad_scale")
        if isinstance(scale, xo.schedules.inverse_loss_scale):
            factors.add(scale.factor)
            return {"grad_scale": None}
        if isinstance(member, xo.Descent):
            factors.add(None)
        return {}

    def lower_limit(member: Any) -> dict[str, Any]:
        if not isinstance(member, xo.Clipped):
            return {}
        limit: Any = member.max_norm
        is_schedule = callable(limit)
        return {
            "max_norm": xo.schedules.product([limit, 1 / factor]) if is_schedule else limit / factor
        }

    plain = each(opt, drop_factor)
    if factors <= {None}:
        return opt, None
    if len(factors) > 1:
        raise ValueError("the optimizers differ in loss_scale_factor: give it to wrap alone")
    factor: Any = factors.pop()
    return each(plain, lower_limit), factor


def _limit(value: float | None) -> float | None:
    return None if value is None or value <= 0 else value


def _check_momentum(name: str, momentum: Scalar) -> None:
    if isinstance(momentum, int | float) and not 0 <= momentum <= 1:
        raise ValueError(f"keras.{name}: momentum must be in [0, 1], found {momentum}")


def _rate(rate: Scalar, ratio: float = 1) -> Scalar:
    if not callable(rate):
        return rate if ratio == 1 else rate * ratio
    takes_step = bool(signature_of(rate).parameters)
    return rate if takes_step and ratio == 1 else _Rate(rate, takes_step, ratio)


@stored("KerasRate")
@dataclass(frozen=True)
class _Rate:
    """A multiple of a schedule, or of a function of nothing."""

    function: Callable[..., Array]
    takes_step: bool
    ratio: float

    def __call__(self, step: Array) -> Array:
        return self.ratio * (self.function(step) if self.takes_step else self.function())


@stored("KerasSearch")
@dataclass(frozen=True)
class _Search:
    """Chooses by regular expressions, which are written for Keras's paths with slashes."""

    expressions: tuple[str, ...]
    found: Optimizer
    otherwise: Optimizer

    def __call__(self, name: str, param: Array) -> Optimizer:
        path = name.replace(".", "/")
        return self.found if any(re.search(e, path) for e in self.expressions) else self.otherwise
