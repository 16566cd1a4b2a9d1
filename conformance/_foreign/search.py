"""A local search among the rules for one that does what some experiments show."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import xpoptim as xo
from xpoptim._core.rule import needs_layout
from xpoptim.conformance._backends import Values
from xpoptim.conformance._compare import ARITHMETIC
from xpoptim.conformance._foreign import guesses
from xpoptim.conformance._foreign.experiments import KERNEL, Experiment
from xpoptim.conformance._foreign.fit import fit, scale_rate
from xpoptim.conformance._foreign.guesses import Guess
from xpoptim.conformance._foreign.predict import follow_fully, follow_quickly
from xpoptim.conformance._foreign.subject import Foreign
from xpoptim.conformance._subjects import RULES
from xpoptim.conformance._trials import Verdict

# Work is counted in updates of a small array, so that a search ends alike on every machine.
_WORK = 150_000
_SLOWER = 12  # an update through the engine
_SECONDS = 10.0  # of CPU time, the subject's included, in case that work is too much
_SMALL = 12  # rules
_PRICE = 0.04  # of a switch that departs from the first guess, in the digits that a score counts
_WORTHWHILE = 0.3  # what a departure must gain, to be shown in a guess that is only the nearest

TOLERANCE = ARITHMETIC["float32"].value
"""Many optimizers keep their hyperparameters in float32, whatever the weights are."""
COARSE_TOLERANCE = 3e-2
"""Between two iterations in bfloat16, which rounds by 4e-3 at each operation."""

_REFUSED: Values = np.array([math.inf])
_Moves: TypeAlias = Callable[[Guess, Mapping[str, Any]], Iterable[Guess]]


class Search:
    """Looks for a guess that explains every experiment in `evidence`.

    Args:
        is_coarse: Whether the subject was seen to round as 16 bits do.
        began: The thread's CPU time when the work on it began.
    """

    def __init__(self, subject: Foreign, is_coarse: bool, began: float) -> None:
        self.evidence: list[Experiment] = []
        self._arguments = subject.arguments
        kinds = [kind for kind in RULES.values() if not is_preset(kind)]
        self._errors: dict[tuple[Guess, Experiment], Values] = {}
        self._work = self._limit = 0.0
        self._deadline = began + _SECONDS
        named = [kind for kind in kinds if kind.__name__.lower() in subject.name.lower()]
        self._namesake = max(named, key=lambda kind: len(kind.__name__), default=None)
        # Sixteen bits widen the tolerance, which must not draw a subject away from its namesake.
        self._first = {
            kind: guesses.first_guess(
                kind, self._arguments, is_coarse and self._namesake in (None, kind)
            )
            for kind in kinds
        }
        if subject.takes(KERNEL):  # so the rule must take one too, with no `Layout`
            for kind in (kind for kind in kinds if needs_layout(kind(), KERNEL)):
                self._first[kind] = self._first[kind].setting({"any_rank": True})

    def tolerance(self, guess: Guess) -> float:
        pair = guess, self._first[guess.kind]
        is_coarse = all(guesses.COARSE in x.values.values() for x in pair)
        return COARSE_TOLERANCE if is_coarse else TOLERANCE

    def explains(self, guess: Guess) -> bool:
        return all(self._measure(guess, one).max() <= 1 for one in self.evidence)

    def run(self, lead: Guess | None = None) -> Guess:
        """Return a guess that explains the evidence, or else the nearest.

        Args:
            lead: The guess that explained all but the last experiment.
        """
        # Until something explains the first experiment, there is no later one to save work for.
        self._limit = self._work + max(_WORK - self._work, _WORK / 4) * (0.5 if lead else 0.85)
        best = dict(self._first)
        for starts, moves in self._plan(lead, best):
            reached = [self._descend(start, moves) for start in starts]
            if matches := [self._simplify(x, 0.0) for x in reached if self.explains(x)]:
                return min(matches, key=self._complexity)
            for guess in reached:
                best[guess.kind] = min(best[guess.kind], guess, key=self._score)
            if self._is_spent:
                break
        # Among rules that are all far off, the one that the subject is named after tells most.
        nearest = min(best.values(), key=lambda x: self._score(x) - (x.kind is self._namesake))
        return self._simplify(nearest, _WORTHWHILE)

    def polish(self, guess: Guess) -> Guess:
        """Change a switch of a guess that is within the tolerance, if it is then far better.

        Or a default ε of 1e-8 could stay beside the subject's larger one, where it has none.
        """

        def worst(guess: Guess) -> float:
            return max(float(self._measure(guess, one).max()) for one in self.evidence)

        others = () if self._is_spent else guesses.flip_one(guess, self._arguments)
        best = min(filter(self.explains, others), key=worst, default=guess)
        return best if worst(best) < worst(guess) / 5 else guess

    def _plan(
        self, lead: Guess | None, best: dict[type[xo.Rule], Guess]
    ) -> Iterator[tuple[list[Guess], Sequence[_Moves]]]:
        """Yield where to start and which changes to try, the cheap and the likely first."""
        first, namesake = self._first, self._namesake
        quick: list[_Moves] = [guesses.flip_one, guesses.relink]
        thorough = [*quick, guesses.flip_several, self._fit, guesses.try_constants]
        # A change that helps a little can lead away from one of another kind that helps much.
        openings: list[_Moves] = [
            guesses.flip_several,
            guesses.change_anything,
            self._change_and_fit,
        ]

        def rank(count: int | None = None) -> list[type[xo.Rule]]:
            return sorted(best, key=lambda k: (k is not namesake, self._score(best[k])))[:count]

        if lead is not None:
            yield [lead], [guesses.flip_one]
            yield from (([lead], [moves, *thorough]) for moves in (self._fit, *openings[:2]))
            yield [first[lead.kind]], thorough
        elif namesake is not None:
            yield [first[namesake]], thorough
            yield from (([first[namesake]], [moves, *thorough]) for moves in openings[:2])
        has_rate = any("lr" in guess.links for guess in first.values())
        if has_rate:
            yield list(first.values()), []
        else:  # its numbers are in its code, so no rule may win before the simple ones are fitted
            best |= {kind: scale_rate(guess, self._residuals) for kind, guess in first.items()}
        # A rule with few terms is quickly tried, however far off its first guess is.
        small = sorted(first, key=lambda kind: self._complexity(first[kind]))[:_SMALL]
        kinds = list(dict.fromkeys([*small, *rank(8)]))
        if has_rate:
            yield [best[kind] for kind in kinds], [guesses.flip_one]
        starts = [first[kind] for kind in kinds]
        starts += [x for guess in starts for x in guesses.turn_on(guess, ["momentum"])]
        yield starts, [self._fit]
        yield [best[kind] for kind in rank(3)], [*thorough, self._change_and_fit]
        for kind in rank():
            yield from (([first[kind]], [moves, *thorough]) for moves in openings)

    def _complexity(self, guess: Guess) -> int:
        """Count what is on, since one rule can be bent into another: ASGD into SGD, for one."""
        terms = sum(bool(x.interval and guess.value(key)) for key, x in guess.fields.items())
        return guess.surprise(self._first[guess.kind]) + 2 * terms

    @property
    def _is_spent(self) -> bool:
        return self._work > self._limit or self.is_late

    @property
    def is_late(self) -> bool:
        return time.thread_time() > self._deadline

    def _descend(self, guess: Guess, moves: Sequence[_Moves]) -> Guess:
        """Take the best change of the first kind that helps, for as long as any does."""
        position = 0
        while position < len(moves) and not (self._is_spent or self.explains(guess)):
            best, lowest = guess, self._score(guess) - _PRICE / 4
            for other in moves[position](guess, self._arguments):
                if self.explains(other):
                    return other
                if (score := self._score(other, lowest)) < lowest:
                    best, lowest = other, score
                if self._is_spent:
                    break
            guess, position = best, position + 1 if best is guess else 0
        return guess

    def _simplify(self, guess: Guess, slack: float) -> Guess:
        """Undo each departure from the first guess that is not needed, or gains under `slack`."""
        first = self._first[guess.kind]
        for key in guess.fields:
            simpler = guess.setting({key: first.value(key)})
            is_as_near = slack and self._score(simpler) < self._score(guess) + slack
            if is_as_near or self.explains(simpler):
                guess = simpler
        return guess

    def _score(self, guess: Guess, bound: float = math.inf) -> float:
        """Count the digits by which a guess is off, and stop once there are `bound`.

        A logarithm rewards being exact on some steps, as a formula that is nearly right is.
        """
        score = _PRICE * guess.surprise(self._first[guess.kind])
        for experiment in self.evidence:
            if score >= bound:
                break
            score += float(np.log10(np.clip(10 * self._measure(guess, experiment), 1, 1e10)).mean())
        return score

    def _measure(self, guess: Guess, experiment: Experiment) -> Values:
        """Return the error of each parameter and step, in units of the tolerance."""
        if (guess, experiment) not in self._errors:
            paths = self._predict(guess, experiment)
            errors = [experiment.errors(name, path) for name, path in paths.items()]
            joined = np.concatenate(errors if experiment.is_covered_by(paths) else [_REFUSED])
            self._errors[guess, experiment] = joined / self.tolerance(guess)
        return self._errors[guess, experiment]

    def _predict(self, guess: Guess, experiment: Experiment) -> dict[str, Values]:
        problem = experiment.problem
        work = len(problem.grads) * sum(1 + x.size / 200 for x in problem.start.values())
        try:
            opt = guess.build(experiment.arguments)
            if (paths := follow_quickly(opt, problem)) is None:
                work *= _SLOWER
                paths = follow_fully(opt, problem)
        except (TypeError, ValueError, Verdict):  # the rule refuses these values
            paths = {}
        self._work += work
        return paths

    def _residuals(self, guess: Guess) -> Values:
        parts = [
            experiment.residuals(name, path).ravel()
            for experiment in ([] if self._is_spent else self.evidence)
            for name, path in self._predict(guess, experiment).items()
        ]
        return np.concatenate(parts or [_REFUSED])

    def _fit(self, guess: Guess, arguments: Mapping[str, Any]) -> Iterator[Guess]:
        return fit(guess, self._residuals)

    def _change_and_fit(self, guess: Guess, arguments: Mapping[str, Any]) -> Iterator[Guess]:
        """A change may show its worth only once the numbers have followed it."""
        for other in (*guesses.turn_on(guess, guess.fields), *guesses.flip_one(guess, arguments)):
            yield from self._fit(other, arguments)


def is_preset(kind: type[xo.Rule]) -> bool:
    """Tell whether a rule is its base with other defaults, as AdamW is."""
    return kind.__mro__[1] in RULES.values() and not any(map(callable, vars(kind).values()))
