"""What a recorder asks of a framework: calls, and the problems to run them on."""

from __future__ import annotations

import bisect
import zlib
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING, Any, Iterable, Iterator, Mapping

import numpy as np

from . import _training

if TYPE_CHECKING:
    Arrays = dict[str, np.ndarray[Any, Any]]

STEPS = _training.STEPS


class Call:
    """A call of one of the framework's constructors. Its `repr` is what a case stores."""

    def __init__(self, function: str, /, **arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __repr__(self) -> str:
        return f"{self.function}({', '.join(f'{k}={v!r}' for k, v in self.arguments.items())})"

    def with_schedules(self, convert: Any) -> dict[str, Any]:
        """Return the arguments, with `convert` applied to each one that changes with the step."""
        return {k: convert(v) if isinstance(v, Changing) else v for k, v in self.arguments.items()}


class Changing:
    """A rate that jumps down and then up, which shows a schedule that is one step off."""

    boundaries = (4, 11)

    def __init__(self, start: float) -> None:
        self.values = (start, start / 4, start * 2)

    def __repr__(self) -> str:
        return f"piecewise({self.values}, {self.boundaries})"

    def __call__(self, completed: int) -> float:
        return self.values[bisect.bisect_right(self.boundaries, completed)]

    def table(self) -> list[float]:
        return [self(completed) for completed in range(STEPS)]


def rate_at(rate: float | Changing, completed: int) -> float:
    return rate(completed) if isinstance(rate, Changing) else rate


@dataclass(frozen=True)
class Problem:
    """Starting weights and a fixed gradient for each step, all exact in float32.

    Attributes:
        shapes: By parameter name. Most problems share them, since JAX compiles for each.
        weights: The scale of the starting weights. They are small, so that float32 can resolve
            the steps that default learning rates take.
        gradients: The scale of the first parameter's gradients, and that of the others'.
        idle: Steps, from 0, at which every gradient is zero.
        sparse: Whether each gradient lists only two rows.
    """

    name: str
    shapes: Mapping[str, tuple[int, ...]] = field(
        default_factory=lambda: {"dense.weight": (4, 3), "dense.bias": (3,)}
    )
    weights: float = 1 / 16
    gradients: tuple[float, float] = (1.0, 1.0)
    idle: tuple[int, ...] = ()
    sparse: bool = False

    def _random(self, purpose: str) -> np.random.RandomState:
        # NumPy promises this generator's stream for good, so every environment draws the same.
        return np.random.RandomState(zlib.crc32(purpose.encode()))

    def start(self, dtype: str) -> Arrays:
        random = self._random("start")
        drawn = {name: self.weights * random.normal(size=s) for name, s in self.shapes.items()}
        return {name: (w + 0.0).astype("float32").astype(dtype) for name, w in drawn.items()}

    def rows(self) -> list[Arrays]:
        """Return, for each step, the rows that each sparse gradient lists."""
        random, shapes = self._random("rows"), self.shapes if self.sparse else {}
        return [
            {name: np.sort(random.permutation(s[0])[:2]) for name, s in shapes.items()}
            for _ in range(STEPS)
        ]

    def grads(self, dtype: str) -> list[Arrays]:
        """Return dense gradients that drift one way, change sign often, and fade.

        Fading makes a running maximum differ from a running mean.
        """
        random, steps = self._random("grads"), []
        for step, rows in enumerate(self.rows()):
            grads = {}
            for position, (name, shape) in enumerate(self.shapes.items()):
                scale = self.gradients[min(position, 1)] * (1.0 if step < 12 else 1 / 16)
                grad = scale * random.normal(0.5, size=shape)
                if step in self.idle:
                    grad[...] = 0
                if name in rows:
                    grad[np.setdiff1d(np.arange(shape[0]), rows[name])] = 0
                grads[name] = grad.astype("float32").astype(dtype)
            steps.append(grads)
        return steps


def _layer(name: str) -> str:
    return name.partition(".")[0]


@dataclass(frozen=True)
class Training(Problem):
    """The gradients of the network in `_training.py`, and its initial weights times `weights`.

    Attributes:
        scales: What each layer's gradients are multiplied by, if not by 1. A layer whose gradients
            shrink starts from zero, since no other weight could hold its steps.
    """

    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=lambda: _training.SHAPES)
    scales: Mapping[str, float] = field(default_factory=dict)

    def _scale(self, name: str) -> float:
        return self.scales.get(_layer(name), 1.0)

    def start(self, dtype: str) -> Arrays:
        initial = _training.initial()
        sizes = {name: self.weights * (self._scale(name) >= 1) for name in self.shapes}
        return {name: (size * initial[name] + 0.0).astype(dtype) for name, size in sizes.items()}

    def grads(self, dtype: str) -> list[Arrays]:
        return [
            {k: (grads[k] * np.float32(self._scale(k))).astype(dtype) for k in self.shapes}
            for grads in _training.gradients()
        ]


TRAINING = Training("training")
_LAYERS = {"embedding": 1e10, "norm": 1e-20, "hidden": 1e-20, "head": 1e-10}
SPREAD = Training("training-spread", scales=_LAYERS)
HUGE = Training("training-huge", scales=dict.fromkeys(_LAYERS, 1e20))
UNIT = Problem("unit")
# Only where gradients are near eps does its place in the formula show.
TINY = Problem("tiny", gradients=(1e-6, 1e-4))
# For rules whose steps shrink with the gradient: only weights near zero can hold such steps.
TINY_FROM_ZERO = Problem("tiny-from-zero", weights=0.0, gradients=(1e-6, 1e-4))
SMALL_WEIGHTS = Problem("small-weights", weights=2**-16)
# The weights are still zero at step 2, and the gradient is zero at steps 1 and 8.
ZERO_NORMS = Problem("zero-norms", weights=0.0, idle=(0, 7))
MATRICES = Problem("matrices", {"tall": (4, 2), "wide": (2, 3)})
# Only where the first gradient has full rank along each axis does it fix SOAP's bases.
SQUARE = Problem("square", {"matrix": (3, 3), "kernel": (2, 3, 2), "bias": (3,)})
NAMED = Problem("named", {"dense.bias": (3,), "dense.weight": (2, 2), "LayerNorm.gamma": (3,)})


@dataclass(frozen=True)
class Run:
    """One case to record.

    Attributes:
        variant: Tells it from the other runs of the same function.
        source: "formula" if the recorder works the numbers out, since the framework cannot.
        note: What a reader should know of how it was recorded.
        tolerances: `(value, reason)` by dtype, where rounding alone does not explain the error.
            With None, the case is not replayed in that dtype.
        skips: Whether a gradient that is all zero is passed as None.
        evaluates: Whether to record the weights to evaluate, in place of those that are trained.
    """

    variant: str
    call: Call
    problem: Problem = UNIT
    source: str = "framework"
    note: str = ""
    tolerances: Mapping[str, tuple[float, str] | None] = field(default_factory=dict)
    skips: bool = False
    evaluates: bool = False

    @property
    def name(self) -> str:
        return f"{self.call.function}/{self.variant}"

    def within(self, tolerance: float, reason: str, *dtypes: str) -> Run:
        """Return this run with its own tolerance, for a framework that rounds more than it must."""
        return replace(self, tolerances=dict.fromkeys(dtypes, (tolerance, reason)))

    def in_float64_alone(self) -> Run:
        return replace(self, tolerances={**self.tolerances, "float32": None})


# The others keep g² in their state, which float32 cannot hold above 1.8e19.
_KEEP_NO_SQUARES = {"adamax", "adamaxw", "asgd", "lars", "lion", "momentumsgd", "rprop", "sgd"}
_KEEP_NO_SQUARES |= {"fromage", "schedule_free_sgd", "sign_sgd", "signum"}


def in_training(runs: Iterable[Run], *problems: Training, **layers: set[str]) -> Iterator[Run]:
    """Yield each run with default arguments again on each problem, from weights of the same size.

    Args:
        layers: For a function that cannot take them all, those that it gets.
    """
    for run, problem in product([run for run in runs if run.variant == "defaults"], problems):
        some = layers.get(run.call.function, set())
        shapes = {k: s for k, s in problem.shapes.items() if not some or _layer(k) in some}
        name = "-".join([problem.name, run.problem.name, *sorted(some)])
        fitted = replace(problem, name=name, shapes=shapes, weights=run.problem.weights)
        again = replace(run, variant=problem.name, problem=fitted)
        overflows = problem is HUGE and run.call.function.lower() not in _KEEP_NO_SQUARES
        yield again.in_float64_alone() if overflows else again


@dataclass(frozen=True)
class Spelling:
    """How a framework spells what its optimizers have in common.

    Attributes:
        rate: The name of the learning rate.
        decay: The arguments that switch weight decay on, if any do.
        schedules: Whether the rate can change between steps.
    """

    rate: str
    decay: Mapping[str, Any] = field(default_factory=lambda: {"weight_decay": 0.5})
    schedules: bool = True

    def runs(
        self,
        function: str,
        tuned: Mapping[str, Any],
        *,
        lr: float = 0.01,
        required: Mapping[str, Any] | None = None,
        unit: Problem = UNIT,
        tiny: Problem = TINY_FROM_ZERO,
        **variants: Mapping[str, Any],
    ) -> Iterator[Run]:
        """Yield the four runs that every optimizer gets, and one for each of `variants`.

        Args:
            tuned: Values other than the defaults, for as many arguments as go together.
            lr: The rate for the runs that do not use the default.
            required: Arguments that have no default.
            unit, tiny: The problems for the two runs with default arguments.
        """
        given = dict(required or {})
        yield Run("defaults", Call(function, **given), unit)
        yield Run("tiny-gradients", Call(function, **given), tiny)
        given[self.rate] = lr
        if self.decay:
            yield Run("decay", Call(function, **{**given, **self.decay}))
        if self.schedules:
            given[self.rate] = Changing(lr)
        yield Run("tuned", Call(function, **{**given, **self.decay, **tuned}))
        for variant, arguments in variants.items():
            yield Run(variant.replace("_", "-"), Call(function, **{**given, **arguments}))
