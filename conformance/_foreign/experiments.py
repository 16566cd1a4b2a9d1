"""The gradients and settings on which a foreign optimizer is watched."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from xpoptim._util.typing import Shape
from xpoptim.conformance._backends import Values
from xpoptim.conformance._compare import Trajectory
from xpoptim.conformance._foreign.arguments import Place, list_places, spell, write_all
from xpoptim.conformance._foreign.subject import Foreign, as_schedule
from xpoptim.conformance._trials import Problem, Verdict

_USUAL: Mapping[str, Shape] = {"matrix": (6, 5), "vector": (4,)}
KERNEL = (12, 7, 3, 2)  # enough elements for the noise of a bfloat16 Muon to average out
_SCHEDULED = ("lr", "beta1", "beta2", "momentum")
_NUDGE = 1e-4
_FAR = 10  # steps, or rows
_MANY = 500  # elements
_RUNAWAY = 1e10


class Design(NamedTuple):
    """A kind of experiment.

    Attributes:
        gradients, weights: The scale of the first parameter's, and of the others'.
        idle: The steps, from 1, at which every gradient is zero.
        varies: Whether the subject gets other arguments than the user's.
        by_groups: Whether each parameter is in a group of its own, which then has those.
        axis_limit: For an argument that limits an axis. One that is just an axis's length tells >
            from ≥. It may switch off what other changes bring about, so one design leaves it.
    """

    label: str
    gradients: tuple[float, float] = (1.0, 0.1)
    weights: tuple[float, float] = (0.1, 0.03)
    shapes: Mapping[str, Shape] = _USUAL
    steps: int = 10
    idle: tuple[int, ...] = ()
    changes_rate: bool = False
    varies: bool = False
    by_groups: bool = False
    axis_limit: int | None = None


DESIGNS = (
    Design("ordinary gradients"),
    # The place of ε shows only near it. Steps may shrink with the gradient, so the weights do too.
    Design("gradients of 1e-4 and 1e-7", (1e-4, 1e-7), (1e-5, 1e-8)),
    Design("gradients of 1e-10 and 1e-15", (1e-10, 1e-15), (1e-11, 1e-16)),
    Design("large gradients and weights", (1e4, 30.0), (30.0, 1.0)),
    Design("zero weights and idle steps", weights=(0.0, 0.0), idle=(1, 7)),
    Design("a changing rate", changes_rate=True),
    # Some factor only a matrix with 128 rows and columns, or keep only a large one in 8 bits.
    Design("a large matrix and a kernel", shapes={"wide": (130, 136), "kernel": KERNEL}, steps=4),
    # Shampoo starts late, and takes up to 512 elements for a vector.
    Design("a long run", shapes={"matrix": (26, 25)}, steps=120),
    Design("ordinary gradients", weights=(0.3, 0.3), varies=True),
    Design(
        "small gradients", (1e-2, 1e-3), (0.03, 1e-3), changes_rate=True, varies=True, axis_limit=5
    ),
    Design(
        "large weights, in groups",
        (30.0, 1.0),
        (30.0, 3.0),
        idle=(4,),
        varies=True,
        by_groups=True,
        axis_limit=4,
    ),
)
"""Those with the user's own arguments come first."""


@dataclass(frozen=True, eq=False)
class Experiment:
    """What the subject did on one problem.

    Attributes:
        changes: To the user's arguments.
        arguments: All that the subject had, with a schedule for a rate that changed.
        follow: Takes the subject through another problem, with the same arguments.
    """

    design: Design
    problem: Problem
    changes: Mapping[str, Any]
    arguments: Mapping[str, Any]
    observed: Mapping[str, Values]
    follow: Callable[[Problem], Trajectory]

    def __str__(self) -> str:
        return self.design.label + f" with {spell(self.changes)}" * bool(self.changes)

    @cached_property
    def is_void(self) -> bool:
        """Whether ordinary gradients moved nothing, or made weights NaN. No rule may match that."""
        paths, start = self.observed.items(), self.problem.start
        is_idle = all((path == start[name]).all() for name, path in paths)
        is_finite = all(np.isfinite(path).all() for _, path in paths)
        return self.design is DESIGNS[0] and (is_idle or not is_finite)

    @cached_property
    def _scales(self) -> dict[str, tuple[float, float]]:
        """For each parameter, the farthest that it got, and what rounding it may have cost."""
        scales = {}
        for name, path in self.observed.items():
            path = np.where(np.isfinite(path), path, self.problem.start[name])
            is_narrow = np.array_equal(path, path.astype("float32"))
            spacing = float(np.finfo("float32" if is_narrow else "float64").eps)
            rounding = math.sqrt(len(path)) * spacing * _lengths(path).max()
            scales[name] = max(_lengths(path - self.problem.start[name]).max(), rounding), rounding
        return scales

    def residuals(self, name: str, path: Values) -> Values:
        """Return how far a path is from the subject's, as a share of that one's displacement."""
        observed = self.observed[name]
        gaps = np.where(np.isfinite(path) | np.isfinite(observed), path - observed, 0.0)
        return np.where(gaps == 0, 0.0, gaps / self._scales[name][0])

    def drift(self, follow: Callable[[Problem], Mapping[str, Values]], share: float) -> Values:
        """Return how far a run moves at each step, once each gradient is off by this share."""
        paths, nudged = follow(self.problem), follow(_nudge(self.problem, share))
        drifts = [_lengths(x - nudged[k]) / self._scales[k][0] for k, x in paths.items()]
        worst: Values = np.nan_to_num(np.max(drifts, axis=0), posinf=0.0)
        return worst

    def own_drift(self, share: float) -> Values:
        return self.drift(lambda problem: stack(self.follow(problem)), share)

    @property
    def is_coarse(self) -> bool:
        """Whether the subject rounds as 16 bits do: a nudge then moves it far too much."""
        return not self.is_void and bool(self.own_drift(_NUDGE).max() > 10 * _NUDGE)

    def is_covered_by(self, paths: Mapping[str, Values]) -> bool:
        """Tell whether a rule steps enough to be compared. It may refuse only vectors."""
        left = (x for name, x in self.problem.start.items() if name not in paths)
        return bool(paths) and all(x.ndim < 2 for x in left)

    def errors(self, name: str, path: Values) -> Values:
        """Return the error after each step, less what the rounding of a weight accounts for."""
        if self.is_void:
            return np.full(len(path), np.inf)
        reach, rounding = self._scales[name]
        residuals = self.residuals(name, path).reshape(len(path), -1)
        if residuals.shape[1] > _MANY:  # among so many, rounding may decide the sign of one step
            residuals[:, np.argmax(abs(residuals[-1]))] = 0.0
        errors = _lengths(residuals) - (rounding / reach if reach else 0.0)
        return np.where(np.isnan(errors), np.inf, np.maximum(errors, 0.0))


def _lengths(path: Values) -> Values:
    lengths: Values = np.linalg.norm(path.reshape(len(path), -1), axis=1)
    return lengths


def stack(trajectory: Trajectory) -> dict[str, Values]:
    """Return each parameter's path, with the step as first axis."""
    return {name: np.stack([x[name] for x in trajectory.values()]) for name in trajectory[1]}


def _nudge(problem: Problem, share: float) -> Problem:
    """Return the problem with each gradient off by about this share."""
    random = np.random.default_rng(0)

    def nudged(arrays: Mapping[str, Any]) -> dict[str, Values]:
        return {name: x * random.normal(1, share, x.shape) for name, x in arrays.items()}

    return Problem(problem.start, list(map(nudged, problem.grads)))


class Laboratory:
    """Makes experiments on a subject. No two have the same numbers, yet every run is the same."""

    def __init__(self, subject: Foreign) -> None:
        self._subject, self._random = subject, np.random.default_rng(0)
        shapes = {shape for design in DESIGNS for shape in design.shapes.values()}
        self._shapes = set(filter(subject.takes, shapes))

    def observe(self, design: Design, places: Iterable[Place] = ()) -> Experiment:
        """Run the subject, with new values in `places` and with decay if the design varies it."""
        subject, problem = self._subject, self._draw_problem(design)
        changes = self._draw_changes(places, design.axis_limit) if design.varies else {}
        arguments, rates = subject.arguments | changes, None
        if design.changes_rate and subject.can_change_rate:
            factors = np.repeat([1.0, 0.25, 0.75], math.ceil(design.steps / 3))[: design.steps]
            rates = (arguments[str(subject.rate)] * factors).tolist()
            arguments[str(subject.rate)] = as_schedule(rates)
        follow = partial(subject.follow, changes=changes, rates=rates, by_groups=design.by_groups)
        observed = stack(follow(problem))
        # A rule that finds its own rate runs away on gradients that never turn, until it overflows.
        sizes = np.max(
            [_lengths(np.nan_to_num(x, posinf=0, neginf=0)) for x in observed.values()], axis=0
        )
        if steps := int(np.argmax(sizes > _RUNAWAY)):
            problem = Problem(problem.start, problem.grads[:steps])
            observed = {name: path[:steps] for name, path in observed.items()}
        return Experiment(design, problem, changes, arguments, observed, follow)

    def _draw_problem(self, design: Design) -> Problem:
        def draw(scales: Sequence[float], mean: float, factor: float = 1.0) -> dict[str, Values]:
            drawn = {
                name: factor * scale * self._random.normal(mean, size=shape)
                for (name, shape), scale in zip(design.shapes.items(), scales, strict=False)
                if shape in self._shapes
            }
            return {name: x.astype("float32").astype("float64") + 0.0 for name, x in drawn.items()}

        def loudness(step: int) -> float:
            """Gradients fade near the end, which tells a running maximum from a mean."""
            return 0.0 if step in design.idle else 1.0 if step <= 0.7 * design.steps else 0.02

        steps = range(1, design.steps + 1)
        grads = [draw(design.gradients, 0.3, loudness(step)) for step in steps]
        return Problem(draw(design.weights, 0.0), grads)

    def _draw_changes(self, places: Iterable[Place], axis_limit: int | None) -> dict[str, Any]:
        arguments, linked, values = self._subject.arguments, set(places), dict[Place, float]()
        for place in list_places(arguments):
            value = place.read(arguments)
            if place.meaning == "weightdecay" and not isinstance(value, bool):
                values[place] = self._draw_value(0.0)
            elif place.meaning in _SCHEDULED and isinstance(value, float) and value:
                values[place] = self._draw_value(value)  # or a constant could pass for it
            elif place in linked and (isinstance(value, float) or value in (0, None)):
                values[place] = self._draw_value(value or 0.0)
            elif type(value) is int and value >= _FAR:  # what it sets off may lie beyond the run
                if "dim" not in place.argument:
                    values[place] = int(self._random.integers(2, 7))
                elif axis_limit is not None:
                    values[place] = axis_limit
            elif type(value) is int and place in linked:
                values[place] = value + 1
        if self._accepts(changes := write_all(arguments, values), 1):
            return changes
        kept: dict[Place, float] = {}
        for place, value in values.items():
            steps = 0 if place.meaning == "weightdecay" else 1  # a decay that raises is a fault
            if self._accepts(write_all(arguments, kept | {place: value}), steps):
                kept[place] = value
        return write_all(arguments, kept)

    def _accepts(self, changes: Mapping[str, Any], steps: int) -> bool:
        """Tell whether the subject can be made with these changes, and then take some steps."""
        problem = Problem.random({"matrix": _USUAL["matrix"]}, "float32", steps)
        try:
            self._subject.follow(problem, changes)
        except Verdict:
            return False
        return True

    def _draw_value(self, value: float) -> float:
        """Return another value on the same side of 0 and of 1, at which its term shows."""
        share = self._random.uniform(0.6, 0.9)
        if value == 0:
            new = share / 2
        elif 0.9 <= value < 1:  # below 0.8, RAdam would not leave its first phase in ten steps
            new = (1 + share) / 2
        elif 0 < value < 0.05:
            new = share / 20
        else:
            new = 1 + (value - 1) / share if value > 1 else share * value
        return float(f"{new:.3g}")
