"""The schedulers of torch that depend only on the step, made of `xo.schedules`.

Each takes an optimizer first, as in torch, and returns a copy that follows the schedule. Given a
rate in its place, it returns the schedule. An epoch is one step of the optimizer.

>>> import xpoptim as xo
>>> opt = xo.like.torch.lr_scheduler.StepLR(xo.like.torch.SGD(1.0), step_size=30, gamma=0.5)
>>> opt.lr(29), opt.lr(30)
(1.0, 0.5)
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from xpoptim import Optimizer
from xpoptim import schedules as _xo
from xpoptim._compose.groups import find_as_given
from xpoptim._core.optimizer import map_rules
from xpoptim._util.stored import pickle_as
from xpoptim.like._options import joined, through

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "PolynomialLR",
    "SequentialLR",
    "StepLR",
]


def StepLR(optimizer: Any, step_size: int, gamma: float = 0.1) -> Any:
    """torch's `StepLR`."""
    return LambdaLR(optimizer, _xo.exponential(1.0, step_size, gamma, staircase=True))


def MultiStepLR(optimizer: Any, milestones: Iterable[int], gamma: float = 0.1) -> Any:
    """torch's `MultiStepLR`."""
    turns = sorted(milestones)
    return LambdaLR(optimizer, joined([gamma**n for n in range(len(turns) + 1)], turns))


def ConstantLR(optimizer: Any, factor: float = 1 / 3, total_iters: int = 5) -> Any:
    """torch's `ConstantLR`."""
    return LambdaLR(optimizer, _xo.piecewise([factor, 1.0], [total_iters]))


def LinearLR(
    optimizer: Any, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
) -> Any:
    """torch's `LinearLR`."""
    return LambdaLR(optimizer, _xo.linear(start_factor, end_factor, total_iters))


def ExponentialLR(optimizer: Any, gamma: float) -> Any:
    """torch's `ExponentialLR`."""
    return LambdaLR(optimizer, _xo.exponential(1.0, 1, gamma))


def PolynomialLR(optimizer: Any, total_iters: int = 5, power: float = 1.0) -> Any:
    """torch's `PolynomialLR`."""
    return LambdaLR(optimizer, _xo.polynomial(1.0, 0.0, power, total_iters))


def LambdaLR(optimizer: Any, lr_lambda: Callable[[Any], Any]) -> Any:
    """torch's `LambdaLR`. A function of your own is code, which a checkpoint does not hold."""
    return _with_rates(optimizer, lambda rate: _xo.product([rate, lr_lambda]))


def CosineAnnealingLR(optimizer: Any, T_max: int, eta_min: float = 0.0) -> Any:
    """torch's `CosineAnnealingLR`, which rises again after `T_max`."""

    def wave(rate: float) -> Any:
        down_and_up = through([rate, eta_min, rate], [T_max, 2 * T_max], cosine=True)
        return _xo.repeat(down_and_up, 2 * T_max)

    return _with_rates(optimizer, wave)


def CosineAnnealingWarmRestarts(
    optimizer: Any, T_0: int, T_mult: int = 1, eta_min: float = 0.0
) -> Any:
    """torch's `CosineAnnealingWarmRestarts`."""
    return _with_rates(optimizer, lambda x: _xo.cosine_restarts(x, T_0, end=eta_min, growth=T_mult))


def CyclicLR(
    optimizer: Any,
    base_lr: float,
    max_lr: float,
    step_size_up: int = 2000,
    step_size_down: int | None = None,
    mode: Literal["triangular", "triangular2", "exp_range"] = "triangular",
    gamma: float = 1.0,
    *,
    cycle_momentum: bool = True,
    base_momentum: float = 0.8,
    max_momentum: float = 0.9,
) -> Any:
    """torch's `CyclicLR`, without `scale_fn`."""
    _refuse_lists(base_lr=base_lr, max_lr=max_lr)
    steps = step_size_up + (step_size_up if step_size_down is None else step_size_down)
    scales: dict[str, Any] = {
        "triangular": 1.0,
        "triangular2": _xo.exponential(1.0, steps, 0.5, staircase=True),
        "exp_range": _xo.exponential(1.0, 1, gamma),
    }
    if mode not in scales:
        raise ValueError(f"CyclicLR: mode must be one of {list(scales)}, found {mode!r}")
    teeth = _xo.repeat(through([0.0, 1.0, 0.0], [step_size_up, steps], cosine=False), steps)

    def between(rest: float, peak: float) -> Any:
        return _xo.product([peak - rest, teeth, scales[mode]], plus=rest)

    momentum = between(max_momentum, base_momentum) if cycle_momentum else None
    return _with_momentum(_with_rate(optimizer, between(base_lr, max_lr)), momentum)


def OneCycleLR(
    optimizer: Any,
    max_lr: float,
    total_steps: int | None = None,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    pct_start: float = 0.3,
    anneal_strategy: Literal["cos", "linear"] = "cos",
    cycle_momentum: bool = True,
    base_momentum: float = 0.85,
    max_momentum: float = 0.95,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
    three_phase: bool = False,
) -> Any:
    """torch's `OneCycleLR`. Past its last step, where torch's raises, it keeps its last values."""
    _refuse_lists(max_lr=max_lr)
    steps = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
    if steps < 1:
        raise ValueError("OneCycleLR needs a positive total_steps, or epochs and steps_per_epoch")
    if anneal_strategy not in ("cos", "linear") or not 0 <= pct_start <= 1:
        raise ValueError(
            "OneCycleLR: anneal_strategy must be 'cos' or 'linear', and pct_start in [0, 1], "
            f"found {anneal_strategy!r} and {pct_start}"
        )
    top = max(pct_start * steps - 1, math.nextafter(-1, 0))  # a boundary comes after step -1
    turns = [top, *[2 * top] * three_phase, steps - 1]

    def curve(start: float, peak: float, end: float) -> Any:
        values = [start, peak, *[start] * three_phase, end]
        return through(values, turns, cosine=anneal_strategy == "cos")

    rate = curve(max_lr / div_factor, max_lr, max_lr / div_factor / final_div_factor)
    momentum = curve(max_momentum, base_momentum, max_momentum) if cycle_momentum else None
    return _with_momentum(_with_rate(optimizer, rate), momentum)


def SequentialLR(optimizer: Any, schedulers: Sequence[Any], milestones: Sequence[int]) -> Any:
    """torch's `SequentialLR`, of what the other functions here have made of `optimizer`."""
    return _combined(optimizer, schedulers, lambda rates: _xo.join(rates, milestones))


def ChainedScheduler(schedulers: Sequence[Any], optimizer: Any = None) -> Any:
    """torch's `ChainedScheduler`, of those that multiply the rate: not the cosines or cycles."""

    def multiplied(rates: Sequence[Any]) -> Any:
        if not all(isinstance(rate, _xo.product) and len(rate.schedules) == 2 for rate in rates):
            raise ValueError("ChainedScheduler takes only schedulers that multiply the rate")
        return _xo.product([rates[0].schedules[0], *(rate.schedules[1] for rate in rates)])

    return _combined(schedulers[0] if optimizer is None else optimizer, schedulers, multiplied)


def _with_rates(optimizer: Any, schedule_of: Callable[[Any], Any]) -> Any:
    """Return `optimizer` with a schedule for each rate in it. It may be a bare rate."""
    if not isinstance(optimizer, Optimizer):
        return schedule_of(optimizer)
    if not any("lr" in member._fields for member in optimizer._walk()):
        raise ValueError(f"{type(optimizer).__name__} has no rate that a scheduler can reach")
    return map_rules(
        optimizer, lambda x: {"lr": schedule_of(vars(x)["lr"])} if "lr" in x._fields else {}
    )


def _with_rate(optimizer: Any, schedule: Any) -> Any:
    """Give all one schedule, as torch does. The members of `for_model` keep their ratios to it."""
    if isinstance(optimizer, Optimizer) and find_as_given(optimizer):
        return optimizer.replace(lr=schedule)
    return _with_rates(optimizer, lambda _: schedule)


def _refuse_lists(**rates: Any) -> None:
    for name, rate in rates.items():
        if isinstance(rate, list | tuple):
            raise TypeError(f"{name} must be one number: give each member of Groups its scheduler")


def _combined(optimizer: Any, schedulers: Sequence[Any], combine: Callable[[Any], Any]) -> Any:
    def rates_of(scheduler: Any) -> list[Any]:
        found: list[Any] = []
        if _with_rates(scheduler, lambda rate: found.append(rate) or 0.0) != stripped:  # type: ignore[func-returns-value]
            raise ValueError(
                "the schedulers must be made of one optimizer, and change only its rate: "
                "pass cycle_momentum=False"
            )
        return found

    stripped = _with_rates(optimizer, lambda _: 0.0)
    each = zip(*map(rates_of, schedulers), strict=True)
    return _with_rates(optimizer, lambda _: combine(next(each)))


def _with_momentum(optimizer: Any, schedule: Any) -> Any:
    def changes(member: Optimizer) -> dict[str, Any]:
        key = "beta1" if "beta1" in member._fields else "momentum"
        return {key: schedule} if key in member._fields else {}

    if schedule is None:
        return optimizer
    if not (isinstance(optimizer, Optimizer) and any(map(changes, optimizer._walk()))):
        raise ValueError("there is no momentum or beta1 to cycle: pass cycle_momentum=False")
    return map_rules(optimizer, changes)


for _name in __all__:
    pickle_as(globals()[_name], "xpoptim.like.torch", f"lr_scheduler.{_name}")
