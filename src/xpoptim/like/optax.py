"""The optimizers of optax 0.2.9, with its names, defaults and numbers.

A mask is a tree of booleans that is named like the parameters, or a function that returns one.
Those of `optax.contrib` are here beside the others, and also under `contrib`.
So are its schedules, under `schedules`.

>>> import xpoptim as xo
>>> xo.like.optax.rmsprop(0.1)
RMSprop(lr=0.1, complex_mode='modulus', alpha=0.9, eps=0.0, eps_root=1e-08, lr_in_momentum=True)
"""

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ParamSpec

import numpy as np

import xpoptim as xo
from xpoptim import Groups, Optimizer, Rule, Scalar
from xpoptim._core.fields import Signed
from xpoptim._core.rule import PerArray
from xpoptim._util.dtypes import in_numpy
from xpoptim._util.pairs import halves
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array, DType
from xpoptim.like import _optax_schedules
from xpoptim.like._masks import by_axes, masked
from xpoptim.like._optax_schedules import *  # noqa: F403
from xpoptim.like._options import Pair, kept_on

__all__ = [
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "ademamix",
    "adopt",
    "amsgrad",
    "fromage",
    "lamb",
    "lars",
    "lion",
    "muon",
    "nadam",
    "nadamw",
    "novograd",
    "prodigy",
    "radam",
    "rmsprop",
    "rprop",
    "schedule_free_adamw",
    "schedule_free_sgd",
    "sgd",
    "sign_sgd",
    "signum",
    "sm3",
    "yogi",
]

_P = ParamSpec("_P")
_NO_RATE = Signed(-1.0)  # optax then leaves out its scale(-rate), for the caller to add
_RATE_IS_NO_FACTOR = (
    *("fromage", "prodigy", "rprop", "sm3"),
    *("schedule_free_adamw", "schedule_free_sgd"),
)


def _as_in_optax(function: Callable[_P, Optimizer]) -> Callable[_P, Optimizer]:
    """Give `function` optax's meaning for complex parameters, and for a rate of None."""
    signature = inspect.signature(function)
    name = function.__name__

    @functools.wraps(function)
    def described(*args: _P.args, **keywords: _P.kwargs) -> Optimizer:
        call = signature.bind(*args, **keywords)
        if call.arguments.get("learning_rate", 0) is None and name != "adafactor":  # which takes it
            if name in _RATE_IS_NO_FACTOR:
                raise TypeError(
                    f"optax.{name} needs its learning_rate, found None. Its step is not "
                    "proportional to the rate, so a later link of a chain cannot apply that"
                )
            call.arguments["learning_rate"] = _NO_RATE
        return function(*call.args, **call.kwargs).replace(complex_mode="modulus")

    return described


@_as_in_optax
def sgd(
    learning_rate: Scalar,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: DType = None,
) -> Optimizer:
    """`optax.sgd`."""
    _refuse_narrow("optax.sgd", accumulator_dtype=accumulator_dtype)
    return xo.SGD(learning_rate, momentum=kept_on(momentum), nesterov=nesterov)


@_as_in_optax
def adam(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DType = None,
    *,
    nesterov: bool = False,
) -> Optimizer:
    """`optax.adam`."""
    _refuse_narrow("optax.adam", mu_dtype=mu_dtype)
    rule = xo.NAdam(warm_up=False) if nesterov else xo.Adam()
    return rule.replace(lr=learning_rate, beta1=b1, beta2=b2, eps=eps, eps_root=eps_root)


@_as_in_optax
def nadam(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DType = None,
    *,
    nesterov: bool = True,
) -> Optimizer:
    """`optax.nadam`, whose momentum does not warm up."""
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)


@_as_in_optax
def adamw(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DType = None,
    weight_decay: Scalar = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
) -> Optimizer:
    """`optax.adamw`."""
    _refuse_narrow("optax.adamw", mu_dtype=mu_dtype)
    rule = xo.NAdam(warm_up=False, decay_mode="decoupled") if nesterov else xo.AdamW()
    rule = rule.replace(lr=learning_rate, beta1=b1, beta2=b2, eps=eps, eps_root=eps_root)
    return _decayed(rule, weight_decay, mask)


@_as_in_optax
def nadamw(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DType = None,
    weight_decay: Scalar = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = True,
) -> Optimizer:
    """`optax.nadamw`."""
    return adamw(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov
    )


@_as_in_optax
def amsgrad(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DType = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> Optimizer:
    """`optax.amsgrad`, which takes the running maximum after correcting the bias."""
    _refuse_narrow("optax.amsgrad", mu_dtype=mu_dtype)
    return adam(learning_rate, b1, b2, eps, eps_root).replace(
        amsgrad=True,
        debiased_max=True,
        debias_mean=bias_correction_mu,
        debias_square=bias_correction_nu,
    )


@_as_in_optax
def adamax(
    learning_rate: Scalar, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> Optimizer:
    """`optax.adamax`."""
    return xo.Adamax(learning_rate, beta1=b1, beta2=b2, eps=eps)


@_as_in_optax
def adamaxw(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 1e-4,
    mask: Any = None,
) -> Optimizer:
    """`optax.adamaxw`."""
    rule = xo.Adamax(learning_rate, beta1=b1, beta2=b2, eps=eps, decay_mode="decoupled")
    return _decayed(rule, weight_decay, mask)


@_as_in_optax
def radam(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    threshold: Scalar = 5.0,
    *,
    nesterov: bool = False,
) -> Optimizer:
    """`optax.radam`."""
    return xo.RAdam(
        learning_rate,
        beta1=b1,
        beta2=b2,
        eps=eps,
        eps_root=eps_root,
        eps_before_debias=False,
        threshold=threshold,
        nesterov=nesterov,
    )


@_as_in_optax
def adagrad(
    learning_rate: Scalar, initial_accumulator_value: Scalar = 0.1, eps: Scalar = 1e-7
) -> Optimizer:
    """`optax.adagrad`, with ε under the root."""
    if isinstance(eps, int | float) and eps == 0:
        eps = float(np.finfo("float32").tiny)  # optax steps by 0, not 0/0, where the sum is zero
    return xo.Adagrad(
        learning_rate, initial_accumulator_value=initial_accumulator_value, eps=0.0, eps_root=eps
    )


@_as_in_optax
def adadelta(
    learning_rate: Scalar | None = None,
    rho: Scalar = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0.0,
    weight_decay_mask: Any = None,
) -> Optimizer:
    """`optax.adadelta`. With no learning rate it climbs: optax expects a `scale(-lr)` to follow."""
    rate = _NO_RATE if learning_rate is None else learning_rate
    return _decayed(xo.Adadelta(rate, rho=rho, eps=eps), weight_decay, weight_decay_mask)


@_as_in_optax
def rmsprop(
    learning_rate: Scalar,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Optimizer:
    """`optax.rmsprop`."""
    return xo.RMSprop(
        learning_rate,
        alpha=decay,
        eps=0.0 if eps_in_sqrt else eps,
        eps_root=eps if eps_in_sqrt else None,
        initial_square_avg=initial_scale,
        centered=centered,
        momentum=kept_on(momentum),
        nesterov=nesterov,
        debias=bias_correction,
        lr_in_momentum=True,
    )


@_as_in_optax
def rprop(
    learning_rate: Scalar,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: Scalar = 1e-6,
    max_step_size: Scalar = 50.0,
) -> Optimizer:
    """`optax.rprop`, which takes each step one update later than the paper does."""
    return xo.Rprop(
        learning_rate,
        eta_minus=eta_minus,
        eta_plus=eta_plus,
        step_size_min=min_step_size,
        step_size_max=max_step_size,
        clip_unadapted=False,
        delayed=True,
    )


@_as_in_optax
def lion(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    mu_dtype: DType = None,
    weight_decay: Scalar = 1e-3,
    mask: Any = None,
) -> Optimizer:
    """`optax.lion`."""
    _refuse_narrow("optax.lion", mu_dtype=mu_dtype)
    return _decayed(xo.Lion(learning_rate, beta1=b1, beta2=b2), weight_decay, mask)


@_as_in_optax
def lamb(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    eps_root: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    mask: Any = None,
) -> Optimizer:
    """`optax.lamb`."""
    rule = xo.LAMB(learning_rate, beta1=b1, beta2=b2, eps=eps, eps_root=eps_root)
    return _decayed(rule, weight_decay, mask)


@_as_in_optax
def lars(
    learning_rate: Scalar,
    weight_decay: Scalar = 0.0,
    weight_decay_mask: Any = True,
    trust_coefficient: Scalar = 0.001,
    eps: Scalar = 0.0,
    trust_ratio_mask: Any = True,
    momentum: Scalar = 0.9,
    nesterov: bool = False,
) -> Optimizer:
    """`optax.lars`."""
    ball = {"momentum": kept_on(momentum), "nesterov": nesterov}
    trusting = xo.LARS(learning_rate, trust_coefficient=trust_coefficient, eps=eps, **ball)
    plain = xo.SGD(learning_rate, lr_in_momentum=True, **ball)
    return masked(
        trust_ratio_mask,
        _decayed(trusting, weight_decay, weight_decay_mask),
        _decayed(plain, weight_decay, weight_decay_mask),
    )


@_as_in_optax
def adafactor(
    learning_rate: Scalar | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Scalar = 0.8,
    decay_offset: Scalar = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Scalar | None = 1.0,
    momentum: Scalar | None = None,
    dtype_momentum: DType = "float32",
    weight_decay_rate: Scalar | None = None,
    eps: Scalar = 1e-30,
    factored: bool = True,
    weight_decay_mask: Any = None,
) -> Optimizer:
    """`optax.adafactor`, whose weight decay is not scaled by the learning rate."""
    _refuse_narrow("optax.adafactor", dtype_momentum=dtype_momentum)
    rule = xo.Adafactor(
        1.0 if learning_rate is None else learning_rate,
        min_factored_size=_count("min_dim_size_to_factor", min_dim_size_to_factor),
        beta2_decay=-decay_rate,
        step_offset=decay_offset,
        scale_by_param=multiply_by_parameter_scale,
        d=kept_on(clipping_threshold),
        momentum=kept_on(momentum),
        eps1=eps,
        eps_mode="add",
        factored=factored,
        relative_step=False,
        decay_mode="unscaled",
    )
    return _decayed(rule, weight_decay_rate, weight_decay_mask)


@_as_in_optax
def adabelief(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-16,
    eps_root: Scalar = 1e-16,
    weight_decay: Scalar | None = None,
    weight_decay_mask: Any = None,
    *,
    nesterov: bool = False,
) -> Optimizer:
    """`optax.adabelief`."""
    rule = xo.AdaBelief(
        learning_rate, beta1=b1, beta2=b2, eps=eps, eps_root=eps_root, nesterov=nesterov
    )
    return _decayed(rule, weight_decay, weight_decay_mask)


@_as_in_optax
def adan(
    learning_rate: Scalar,
    b1: Scalar = 0.98,
    b2: Scalar = 0.92,
    b3: Scalar = 0.99,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    mask: Any = None,
) -> Optimizer:
    """`optax.adan`, which weights the change in the gradient by 1 − b2."""
    rule = xo.Adan(learning_rate, beta1=b1, beta2=b2, beta3=b3, eps=eps, eps_root=eps_root)
    return _decayed(rule, weight_decay, mask)


@_as_in_optax
def yogi(
    learning_rate: Scalar, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-3
) -> Optimizer:
    """`optax.yogi`."""
    return xo.Yogi(learning_rate, beta1=b1, beta2=b2, eps=eps)


@_as_in_optax
def novograd(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.25,
    eps: Scalar = 1e-6,
    eps_root: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
) -> Optimizer:
    """`optax.novograd`."""
    return xo.NovoGrad(
        learning_rate, beta1=b1, beta2=b2, eps=eps, eps_root=eps_root, weight_decay=weight_decay
    )


@_as_in_optax
def fromage(learning_rate: Scalar, min_norm: Scalar = 1e-6) -> Optimizer:
    """`optax.fromage`."""
    return xo.Fromage(learning_rate, min_norm=min_norm)


@_as_in_optax
def sm3(learning_rate: Scalar, momentum: Scalar = 0.9, eps: Scalar = 1e-8) -> Optimizer:
    """`optax.sm3`."""
    return xo.SM3(learning_rate, momentum=kept_on(momentum), eps=eps)


@_as_in_optax
def signum(learning_rate: Scalar, beta: Scalar = 0.9, accumulator_dtype: DType = None) -> Optimizer:
    """`optax.signum`."""
    _refuse_narrow("optax.signum", accumulator_dtype=accumulator_dtype)
    return xo.Signum(learning_rate, beta=kept_on(beta))


@_as_in_optax
def sign_sgd(learning_rate: Scalar) -> Optimizer:
    """`optax.sign_sgd`."""
    return xo.Signum(learning_rate, beta=None)


@_as_in_optax
def ademamix(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    b3: Scalar = 0.9999,
    alpha: Scalar = 5.0,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DType = None,
    weight_decay: Scalar = 0.0,
    mask: Any = None,
) -> Optimizer:
    """`optax.contrib.ademamix`."""
    _refuse_narrow("optax.ademamix", mu_dtype=mu_dtype)
    rule = xo.AdEMAMix(
        learning_rate, beta1=b1, beta2=b2, beta3=b3, alpha=alpha, eps=eps, eps_root=eps_root
    )
    return _decayed(rule, weight_decay, mask)


def _fourth_root(count: Array) -> Array:
    return count**0.25


@_as_in_optax
def adopt(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.9999,
    eps: Scalar = 1e-6,
    mu_dtype: DType = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Scalar = _fourth_root,
) -> Optimizer:
    """`optax.contrib.adopt`."""
    _refuse_narrow("optax.adopt", mu_dtype=mu_dtype)
    rule = xo.ADOPT(learning_rate, beta1=b1, beta2=b2, eps=eps, nesterov=nesterov)
    if not use_clipping:
        return rule.replace(clip_coef=None)
    if clip_value_fn is _fourth_root:
        return rule
    return rule.replace(clip_coef=kept_on(clip_value_fn), clip_exp=0.0)


@_as_in_optax
def prodigy(
    learning_rate: Scalar = 1.0,
    betas: Pair = (0.9, 0.999),
    beta3: Scalar | None = None,
    eps: Scalar = 1e-8,
    estim_lr0: Scalar = 1e-6,
    estim_lr_coef: Scalar = 1.0,
    weight_decay: Scalar = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: Any = None,
) -> Optimizer:
    """`optax.contrib.prodigy`, which corrects the bias, and goes on averaging at a rate of 0."""
    beta1, beta2 = halves("optax.prodigy", "betas", betas).values()
    rule = xo.Prodigy(
        learning_rate,
        beta1=kept_on(beta1),
        beta2=beta2,
        beta3=kept_on(beta3),
        eps=eps,
        d0=estim_lr0,
        d_coef=estim_lr_coef,
        safeguard_warmup=safeguard_warmup,
        use_bias_correction=True,
        rest_at_zero_lr=False,
    )
    return _decayed(rule, weight_decay, weight_decay_mask)


@_as_in_optax
def schedule_free_sgd(
    learning_rate: Scalar = 1.0,
    warmup_steps: int | None = None,
    b1: Scalar = 0.9,
    weight_decay: Scalar | None = None,
    weight_lr_power: Scalar = 2.0,
    state_dtype: DType = None,
) -> Optimizer:
    """`optax.contrib.schedule_free_sgd`, which weights its average by the next step's rate."""
    _refuse_narrow("optax.schedule_free_sgd", state_dtype=state_dtype)
    return xo.ScheduleFreeSGD(
        momentum=b1,
        weight_decay=weight_decay,
        weight_lr_power=weight_lr_power,
        **_rates_now_and_next(learning_rate, warmup_steps),
    )


@_as_in_optax
def schedule_free_adamw(
    learning_rate: Scalar = 0.0025,
    warmup_steps: int | None = None,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    weight_lr_power: Scalar = 2.0,
    state_dtype: DType = None,
) -> Optimizer:
    """`optax.contrib.schedule_free_adamw`, which weights its average by the next step's rate."""
    _refuse_narrow("optax.schedule_free_adamw", state_dtype=state_dtype)
    return xo.ScheduleFreeAdamW(
        beta1=b1,
        beta2=b2,
        eps=eps,
        weight_decay=weight_decay,
        weight_lr_power=weight_lr_power,
        **_rates_now_and_next(learning_rate, warmup_steps),
    )


_NS_PRESETS = {
    "standard": (3.4445, -4.775, 2.0315),
    "dion": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


@_as_in_optax
def muon(
    learning_rate: Scalar,
    ns_coeffs: Any = _NS_PRESETS["standard"],
    ns_steps: int = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: DType = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: Scalar = 0.9,
    adam_b2: Scalar = 0.999,
    adam_eps_root: Scalar = 0.0,
    adam_weight_decay: Scalar = 0.0,
    adam_learning_rate: Scalar | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Scalar | None = None,
) -> Optimizer:
    """`optax.contrib.muon`: Muon for matrices, stored as (in, out), and AdamW for the rest."""
    _refuse_narrow("optax.muon", mu_dtype=mu_dtype)
    if isinstance(ns_coeffs, str):
        if ns_coeffs not in _NS_PRESETS:
            raise ValueError(
                f"optax.muon: ns_coeffs must be numbers or one of {list(_NS_PRESETS)}, "
                f"found {ns_coeffs!r}"
            )
        ns_coeffs = _NS_PRESETS[ns_coeffs]
    coefficients, steps = np.asarray(ns_coeffs, float), _count("ns_steps", ns_steps)
    rule = xo.Muon(
        learning_rate,
        ns_coefficients=coefficients.tolist(),
        ns_steps=min(steps, len(coefficients)) if coefficients.ndim == 2 else steps,
        ns_norm=preconditioning,  # type: ignore[arg-type]
        scale_by_dual_norm=adaptive,
        momentum=beta,
        nesterov=nesterov,
        eps=1e-8 if preconditioning in ("aol", "schatten") else eps,  # optax passes those no eps
        eps_mode="add",
        debias=True,
        adjust_lr_fn="transposed",
        ns_dtype=None,
    )
    if consistent_rms is not None:
        rule = rule.replace(adjust_lr_fn="match_rms_adamw", rms=consistent_rms)
    rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    rest = adamw(
        rate, adam_b1, adam_b2, eps, adam_eps_root, None, adam_weight_decay, nesterov=nesterov
    )
    matrices = _decayed(rule, weight_decay, weight_decay_mask)
    if muon_weight_dimension_numbers is None:
        return Groups(by_ndim={2: matrices}, default=rest)
    assert isinstance(rest, PerArray)
    return by_axes(muon_weight_dimension_numbers, matrices, rest)


schedules = _optax_schedules
contrib = SimpleNamespace(
    ademamix=ademamix,
    adopt=adopt,
    muon=muon,
    prodigy=prodigy,
    schedule_free_adamw=schedule_free_adamw,
    schedule_free_sgd=schedule_free_sgd,
)


def _rates_now_and_next(rate: Scalar, warmup_steps: int | None) -> dict[str, Any]:
    if warmup_steps is None:
        return {"lr": rate, "weight_lr": _Next(rate) if callable(rate) else None}
    steps = _count("warmup_steps", warmup_steps)
    if steps < 1 or callable(rate):
        raise ValueError(
            "warmup_steps must be None, or positive beside a learning_rate that is a number, "
            f"found {steps} and {rate!r}"
        )
    ahead = xo.schedules.warmup(rate, steps - 1, start=rate / steps)
    return {"lr": xo.schedules.warmup(rate, steps), "weight_lr": ahead}


@stored("OptaxNextStep")
@dataclass(frozen=True)
class _Next:
    """A schedule, read one step ahead."""

    schedule: Callable[[Array], Array]

    def __call__(self, step: Array) -> Array:
        return self.schedule(step + 1)


def _decayed(rule: Rule, weight_decay: Scalar | None, mask: Any) -> PerArray:
    return masked(mask, rule.replace(weight_decay=weight_decay), rule.replace(weight_decay=None))


def _refuse_narrow(owner: str, **dtypes: DType) -> None:
    for name, dtype in dtypes.items():
        if dtype is not None and in_numpy(dtype).itemsize < 4:
            raise ValueError(
                f"{owner}: {name} of fewer than 32 bits is not supported in a dialect: give init "
                "state_dtype=, or use xpoptim.adapters.optax"
            )


def _count(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} must be a concrete integer, found {value!r}. "
            "Under optax.inject_hyperparams, list it in static_args."
        ) from None
