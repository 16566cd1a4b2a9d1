"""What MindSpore's two sets of optimizers share with TensorLayer, which wraps one of them."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import xpoptim as xo
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array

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
    if isinstance(opt, dict):
        return {key: each_rule(member, change) for key, member in opt.items()}
    if not isinstance(opt, xo.Groups | xo.Clipped):
        return opt
    if callable(select := getattr(opt, "members", None)):
        return xo.Groups(_Then(select, change))
    return opt._with(each_rule(opt._values(), change))


@stored("MappedSelector")
@dataclass(frozen=True)
class _Then:
    select: Callable[[str, Array], xo.Optimizer | None]
    change: Callable[[Any], xo.Rule]

    def __call__(self, name: str, param: Array) -> Any:
        return each_rule(self.select(name, param), self.change)


@stored("TrustedRule")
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


@stored("undecayed")
def _undecayed(rule: xo.Rule) -> xo.Rule:
    return rule.replace(weight_decay=0.0) if "weight_decay" in rule._fields else rule


@stored("FilteredSelector")
@dataclass(frozen=True)
class _Filtered:
    """Chooses by a MindSpore filter, which expects something with a name."""

    accepts: Callable[[Any], bool]
    accepted: xo.Optimizer
    refused: xo.Optimizer

    def __call__(self, name: str, param: Array) -> xo.Optimizer:
        described = SimpleNamespace(name=name, shape=tuple(param.shape), ndim=len(param.shape))
        return self.accepted if self.accepts(described) else self.refused
