"""Which rule a foreign optimizer is: guess, look for an experiment that refutes it, guess again."""

import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

import xpoptim as xo
from xpoptim._util.typing import Shape
from xpoptim.conformance._foreign.arguments import list_places
from xpoptim.conformance._foreign.experiments import DESIGNS, Experiment, Laboratory
from xpoptim.conformance._foreign.guesses import Guess
from xpoptim.conformance._foreign.predict import follow_fully
from xpoptim.conformance._foreign.search import TOLERANCE, Search, is_preset
from xpoptim.conformance._foreign.subject import Foreign
from xpoptim.conformance._results import short
from xpoptim.conformance._subjects import RULES
from xpoptim.conformance._trials import Verdict

_REVISIONS = 6
_SHOWN = 3
_FLOAT32_SPACING = 2.0**-23
_CHAOS = 100


class Outcome(NamedTuple):
    """How a guess did in one experiment.

    Attributes:
        step: The first that differs, if any does.
        skipped: The shapes that the subject steps and the guess refuses.
    """

    experiment: Experiment
    error: float
    step: int | None
    skipped: frozenset[Shape]


@dataclass(frozen=True)
class Identity:
    """What `identify` found. Printing it gives the report.

    Attributes:
        nearest: The optimizer that came nearest. It is also `opt` if it is a match.
    """

    nearest: xo.Optimizer
    tolerance: float = field(repr=False)
    outcomes: tuple[Outcome, ...] = field(repr=False)
    subject: Foreign = field(repr=False)
    guess: Guess = field(repr=False)

    @property
    def opt(self) -> xo.Optimizer | None:
        return None if self.differences else self.nearest

    @property
    def error(self) -> float:
        """The worst error of `nearest`, as a share of the displacement."""
        return max(outcome.error for outcome in self.outcomes)

    @property
    def step(self) -> int | None:
        """The first step that differs, in the first experiment in which one does."""
        return next((outcome.step for outcome in self.differences), None)

    @property
    def differences(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.step is not None]

    @property
    def skipped(self) -> list[Shape]:
        return sorted({shape for outcome in self.outcomes for shape in outcome.skipped})

    @property
    def code(self) -> str:
        """The expression that makes `nearest`."""
        text = re.sub(r"\b([A-Z]\w*)\(", r"xo.\1(", repr(self.nearest))
        return re.sub(r"=inf\b", '=float("inf")', text.replace("(inner=", "("))

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        total, differences = len(self.outcomes), self.differences
        if not differences:
            yield f"{self.subject} is\n\n  {self.code}\n"
            yield (
                f"In {total} experiments that the search did not use, the worst error is "
                f"{short(self.error)} of the displacement."
            )
        else:
            yield f"No rule matches {self.subject}. The nearest is\n\n  {self.code}\n"
            yield f"It differs in {len(differences)} of {total} experiments:"
            for experiment, error, step, _ in differences[:_SHOWN]:
                yield f"  from step {step}, by {short(error)} of the displacement, on {experiment}"
            if len(differences) > _SHOWN:
                yield "  ..."
            if differences[0].experiment.is_void:
                yield "On ordinary gradients it moves no weight, or its weights are not finite."
            if differences[0].experiment.changes:
                yield "It agrees only in the experiments that leave the arguments as they are."
        if self.tolerance > TOLERANCE:
            yield f"The subject rounds to 16 bits, so {short(self.tolerance)} was allowed."
        if self.skipped:
            shapes = " and ".join(map(str, self.skipped))
            yield f"The rule refuses vectors, such as {shapes}: give it only the other parameters."
        renamed = {key: link for key, link in self.guess.links.items() if str(link) != key}
        if renamed:
            yield "In its words: " + ", ".join(f"{key} is {x}" for key, x in renamed.items()) + "."
        arguments, used = self.subject.arguments, {x.place for x in self.guess.links.values()}
        numbers = (x for x in list_places(arguments) if isinstance(x.read(arguments), float))
        if unused := [str(x) for x in numbers if x.read(arguments) and x not in used]:
            yield f"No field follows its {', '.join(unused)}."


@np.errstate(all="ignore")
def identify(subject: Foreign) -> Identity:
    try:
        return _identify(subject)
    except Verdict as verdict:
        raise ValueError(f"{subject} cannot be watched: {verdict.finding}") from verdict


def _identify(subject: Foreign) -> Identity:
    began, laboratory = time.thread_time(), Laboratory(subject)
    first = laboratory.observe(DESIGNS[0])
    search = Search(subject, first.is_coarse, began)
    search.evidence.append(first)
    guess = search.run()

    # An experiment that changes the guess joins the evidence, and a new one takes its place. So
    # each that is left has only ever been asked whether a guess holds.
    held_out: dict[int, Experiment] = {}
    outcomes: list[Outcome] = []
    unexplained, revisions = set(), 0
    while (position := len(outcomes)) < len(DESIGNS):
        if search.is_late and any(outcome.step for outcome in outcomes):
            break  # it is no match, and more experiments would only add detail
        design = DESIGNS[position]
        if position not in unexplained and (design.varies or position not in held_out):
            places = [link.place for link in guess.links.values()]
            held_out[position] = laboratory.observe(design, places)
        outcomes.append(outcome := _test(guess, held_out[position], search.tolerance(guess)))
        if position in unexplained or revisions == _REVISIONS:
            continue
        if (revised := _revise(search, guess, outcome)) != guess:
            guess, outcomes, revisions = revised, [], revisions + 1
            del held_out[position]
        elif outcome.step is not None:  # the rest can still make the nearest guess nearer
            unexplained.add(position)
    tolerance = search.tolerance(guess)
    if not search.explains(guess):
        outcomes[0] = _test(guess, first, tolerance)
    nearest = _by_shortest_name(guess.build(subject.arguments))
    return Identity(nearest, tolerance, tuple(outcomes), subject, guess)


def _revise(search: Search, guess: Guess, outcome: Outcome) -> Guess:
    """Return a guess that does better in this experiment too, or else the same."""
    is_polished = outcome.error < TOLERANCE / 10 or search.tolerance(guess) > TOLERANCE
    if (outcome.step is None and is_polished) or not search.explains(guess):
        return guess
    search.evidence.append(outcome.experiment)
    revised = search.polish(guess) if outcome.step is None else search.run(guess)
    if revised != guess and search.explains(revised):
        return revised
    search.evidence.pop()
    return guess


def _test(guess: Guess, experiment: Experiment, tolerance: float) -> Outcome:
    try:
        opt = guess.build(experiment.arguments)
        paths = follow_fully(opt, experiment.problem)
    except (TypeError, ValueError, Verdict):
        paths = {}
    if not experiment.is_covered_by(paths):
        return Outcome(experiment, math.inf, 1, frozenset())
    errors = np.max([experiment.errors(name, path) for name, path in paths.items()], axis=0)
    if errors.max() > tolerance and tolerance == TOLERANCE:
        # Where both blow up the last digit of a float32, no two programs could agree.
        drift = experiment.drift(partial(follow_fully, opt), _FLOAT32_SPACING)
        if (errors <= _CHAOS * drift)[errors > tolerance].all():
            drift = np.minimum(drift, experiment.own_drift(_FLOAT32_SPACING))
            errors = np.where((tolerance < errors) & (errors <= _CHAOS * drift), 0.0, errors)
    step = int(np.argmax(errors > tolerance)) + 1 if errors.max() > tolerance else None
    skipped = (x.shape for name, x in experiment.problem.start.items() if name not in paths)
    return Outcome(experiment, float(errors.max()), step, frozenset(skipped))


def _by_shortest_name(opt: xo.Optimizer) -> xo.Optimizer:
    """Say AdamW for an Adam with decoupled decay."""
    if type(opt) not in RULES.values():
        return opt._with({"inner": _by_shortest_name(opt._values()["inner"])})
    if not getattr(opt, "weight_decay", None):
        return opt
    presets = [kind for kind in RULES.values() if kind.__mro__[1] is type(opt) and is_preset(kind)]
    return min([opt, *(kind(**opt._values()) for kind in presets)], key=lambda x: len(repr(x)))
