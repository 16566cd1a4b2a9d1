"""What MindSpore's two sets of optimizers share with TensorLayer, which wraps one of them."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import xpoptim as xo
from xpoptim._rule import PerArray
from xpoptim._typing import Array

NORM_NAMES = ("*beta*", "*gamma*")


def require_positive(owner: str, **values: Any) -> None:
    """Refuse the zeros that the rules allow. Schedules and arrays are the rule's to check."""
    for name, value in values.items():
        if isinstance(value, numbers.Real) and value <= 0:
            raise ValueError(f"{owner}: {name} must be greater than 0, found {value}")


def require_float(owner: str, **values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, numbers.Integral):
            raise TypeError(f"{owner}: {name} must be a float, found the integer {value}")


def check_nesterov(nesterov: bool, momentum: Any, dampening: Any) -> None:
    if nesterov and (momentum == 0 or dampening != 0):
        raise ValueError(
            "SGD: nesterov needs a momentum above 0 and a dampening of 0, "
            f"found {momentum} and {dampening}"
        )


def grad_scale(loss_scale: float) -> float | None:
    if not 0 < loss_scale < float("inf"):
        raise ValueError(f"loss_scale must be greater than 0 and finite, found {loss_scale}")
    return None if loss_scale == 1 else 1 / loss_scale


def sparing(rule: xo.Rule, patterns: Sequence[str] = NORM_NAMES) -> xo.Optimizer:
    """Return `rule`, without its weight decay for the names that match."""
    plain = rule.replace(weight_decay=0.0)
    if plain == rule:
        return rule
    return xo.Groups(dict.fromkeys(patterns, plain), default=rule, require_match=False)


def lamb(lr: Any, beta1: Any, beta2: Any, eps: Any, weight_decay: Any) -> xo.LAMB:
    return xo.LAMB(
        lr,
        beta1=beta1,
        beta2=beta2,
        eps=eps,
        weight_decay=weight_decay,
        max_ratio=10.0,
        ratio_eps_in_root=True,
        ratio_guard="grad",
    )


def each_rule(opt: Any, change: Callable[[Any], xo.Rule]) -> Any:
    """Return `opt` with every rule that it may choose passed through `change`."""
    if isinstance(opt, xo.Rule):
        return change(opt)
    if isinstance(opt, xo.Clipped):
        return xo.Clipped(each_rule(opt.inner, change), opt.max_norm)
    if not isinstance(opt, xo.Groups):
        return opt
    if callable(opt.members):
        return xo.Groups(_Then(opt.members, change))
    return xo.Groups(
        {pattern: each_rule(member, change) for pattern, member in opt.members.items()},
        by_ndim={ndim: each_rule(member, change) for ndim, member in opt.by_ndim.items()},
        default=each_rule(opt.default, change),
        require_match=opt.require_match,
    )


@dataclass(frozen=True)
class _Then:
    select: Callable[[str, Array], xo.Optimizer | None]
    change: Callable[[Any], xo.Rule]

    def __call__(self, name: str, param: Array) -> Any:
        return each_rule(self.select(name, param), self.change)


@dataclass(frozen=True)
class _Trusted:
    """Puts LARS in front of a rule, and hands it that rule's weight decay and gradient scale."""

    template: xo.LARS

    def __call__(self, rule: Any) -> xo.Rule:
        moved = {key: getattr(rule, key, None) for key in ("weight_decay", "grad_scale")}
        clips = {key: getattr(rule, key, None) for key in ("clip_norm", "clip_value")}
        inner = rule.replace(**{key: None for key in moved | clips if key in rule._fields})
        outer = self.template.replace(lr=getattr(rule, "lr", 1.0), **moved, **clips)
        return outer.replace(inner=inner)


def _undecayed(rule: xo.Rule) -> xo.Rule:
    return rule.replace(weight_decay=0.0) if "weight_decay" in rule._fields else rule


@dataclass(frozen=True)
class _Filtered:
    """Chooses by a MindSpore filter, which expects something with a name."""

    accepts: Callable[[Any], bool]
    accepted: xo.Optimizer
    refused: xo.Optimizer

    def __call__(self, name: str, param: Array) -> xo.Optimizer:
        described = SimpleNamespace(name=name, shape=tuple(param.shape), ndim=len(param.shape))
        return self.accepted if self.accepts(described) else self.refused


def lars(
    optimizer: xo.Optimizer,
    epsilon: Any,
    coefficient: Any,
    use_clip: bool,
    lars_filter: Callable[[Any], bool] | None,
) -> xo.Optimizer:
    if not isinstance(optimizer, PerArray):
        raise TypeError(f"LARS needs one of this library's optimizers first, found {optimizer!r}")
    if isinstance(optimizer, xo.Clipped):  # the norm has to stay that of the whole model
        inner = lars(optimizer.inner, epsilon, coefficient, use_clip, lars_filter)
        return xo.Clipped(inner, optimizer.max_norm)
    template = xo.LARS(
        trust_coefficient=coefficient,
        eps=epsilon,
        momentum=None,
        decay_mode="trust",
        guard_zero_norms=False,
        clip_ratio=use_clip,
    )
    scaled, plain = each_rule(optimizer, _Trusted(template)), each_rule(optimizer, _undecayed)
    if lars_filter is not None:
        return xo.Groups(_Filtered(lars_filter, scaled, plain))
    return xo.Groups({"*LayerNorm*": plain, "*bias*": plain}, default=scaled, require_match=False)
