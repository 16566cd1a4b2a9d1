"""The optimizers of optax 0.2.9, with its names, defaults and numbers.

A mask is a tree of booleans that is named like the parameters, or a function that returns one.

>>> import xpoptim as xo
>>> xo.like.optax.rmsprop(0.1)
RMSprop(lr=0.1, alpha=0.9, eps=0.0, eps_root=1e-08, lr_in_momentum=True)
"""

import operator
from typing import Any

import numpy as np

import xpoptim as xo
from xpoptim import Groups, Optimizer, Rule, Scalar
from xpoptim._rule import PerArray
from xpoptim._typing import DType
from xpoptim.like._masks import masked
from xpoptim.like._options import kept_on, refuse

__all__ = [
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "amsgrad",
    "lamb",
    "lars",
    "lion",
    "muon",
    "nadam",
    "nadamw",
    "radam",
    "rmsprop",
    "rprop",
    "sgd",
]


def sgd(
    learning_rate: Scalar,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: DType = None,
) -> Optimizer:
    """`optax.sgd`."""
    refuse("optax.sgd", accumulator_dtype=accumulator_dtype is not None)
    return xo.SGD(learning_rate, momentum=kept_on(momentum), nesterov=nesterov)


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
    refuse("optax.adam", mu_dtype=mu_dtype is not None)
    rule = xo.NAdam(warm_up=False) if nesterov else xo.Adam()
    return rule.replace(lr=learning_rate, beta1=b1, beta2=b2, eps=eps, eps_root=eps_root)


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
    refuse("optax.adamw", mu_dtype=mu_dtype is not None)
    rule = xo.NAdam(warm_up=False, decay_mode="decoupled") if nesterov else xo.AdamW()
    rule = rule.replace(lr=learning_rate, beta1=b1, beta2=b2, eps=eps, eps_root=eps_root)
    return _decayed(rule, weight_decay, mask)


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
    asked = {
        "mu_dtype": mu_dtype is not None,
        "bias_correction_mu=False": not bias_correction_mu,
        "bias_correction_nu=False": not bias_correction_nu,
    }
    refuse("optax.amsgrad", **asked)
    return adam(learning_rate, b1, b2, eps, eps_root).replace(amsgrad=True, debiased_max=True)


def adamax(
    learning_rate: Scalar, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> Optimizer:
    """`optax.adamax`."""
    return xo.Adamax(learning_rate, beta1=b1, beta2=b2, eps=eps)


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


def adagrad(
    learning_rate: Scalar, initial_accumulator_value: Scalar = 0.1, eps: Scalar = 1e-7
) -> Optimizer:
    """`optax.adagrad`, with ε under the root."""
    if isinstance(eps, int | float) and eps == 0:
        eps = float(np.finfo("float32").tiny)  # optax steps by 0, not 0/0, where the sum is zero
    return xo.Adagrad(
        learning_rate, initial_accumulator_value=initial_accumulator_value, eps=0.0, eps_root=eps
    )


def adadelta(
    learning_rate: Scalar | None = None,
    rho: Scalar = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0.0,
    weight_decay_mask: Any = None,
) -> Optimizer:
    """`optax.adadelta`. With no learning rate it climbs: optax expects a `scale(-lr)` to follow."""
    if learning_rate is not None:
        return _decayed(
            xo.Adadelta(learning_rate, rho=rho, eps=eps), weight_decay, weight_decay_mask
        )
    decays = not (isinstance(weight_decay, int | float) and weight_decay == 0)
    refuse("optax.adadelta", **{"weight_decay without a learning_rate": decays})
    return xo.Adadelta(1.0, rho=rho, eps=eps, maximize=True)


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


def lion(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    mu_dtype: DType = None,
    weight_decay: Scalar = 1e-3,
    mask: Any = None,
) -> Optimizer:
    """`optax.lion`."""
    refuse("optax.lion", mu_dtype=mu_dtype is not None)
    return _decayed(xo.Lion(learning_rate, beta1=b1, beta2=b2), weight_decay, mask)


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
    narrow = dtype_momentum is not None and np.dtype(dtype_momentum).itemsize < 4
    refuse("optax.adafactor", dtype_momentum=narrow)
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


def muon(
    learning_rate: Scalar,
    ns_coeffs: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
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
    asked = {
        "mu_dtype": mu_dtype is not None,
        "adaptive": adaptive,
        f"preconditioning={preconditioning!r}": preconditioning != "frobenius",
        "muon_weight_dimension_numbers": muon_weight_dimension_numbers is not None,
        "ns_coeffs other than three numbers": np.shape(ns_coeffs) != (3,),
    }
    refuse("optax.muon", **asked)
    a, b, c = map(float, ns_coeffs)
    rule = xo.Muon(
        learning_rate,
        ns_coefficients=(a, b, c),
        ns_steps=_count("ns_steps", ns_steps),
        momentum=beta,
        nesterov=nesterov,
        eps=eps,
        eps_mode="add",
        debias=True,
        adjust_lr_fn="transposed",
    )
    if consistent_rms is not None:
        rule = rule.replace(adjust_lr_fn="match_rms_adamw", rms=consistent_rms)
    rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    rest = adamw(
        rate, adam_b1, adam_b2, eps, adam_eps_root, None, adam_weight_decay, nesterov=nesterov
    )
    return Groups(by_ndim={2: _decayed(rule, weight_decay, weight_decay_mask)}, default=rest)


def _decayed(rule: Rule, weight_decay: Scalar | None, mask: Any) -> PerArray:
    return masked(mask, rule.replace(weight_decay=weight_decay), rule.replace(weight_decay=None))


def _count(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} must be a concrete integer, found {value!r}. "
            "Under optax.inject_hyperparams, list it in static_args."
        ) from None
