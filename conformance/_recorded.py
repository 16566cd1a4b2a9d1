"""The check against outside truth: replaying what the real frameworks did."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import count
from typing import Any, NamedTuple

from xpoptim import LARS, Optimizer
from xpoptim._core.optimizer import map_rules
from xpoptim._core.rule import is_made_of_rules
from xpoptim.conformance._backends import Cell
from xpoptim.conformance._cases import Case, load_cases
from xpoptim.conformance._replay import replay
from xpoptim.conformance._results import Finding
from xpoptim.conformance._stepping import step
from xpoptim.conformance._subjects import RULES, Subject
from xpoptim.conformance._trials import (
    Problem,
    Trial,
    blaming,
    not_run,
)

_SAMPLE = 3


class Recording(NamedTuple):
    """A recorded case, and the subject's rules by the built-in class that each stands in for."""

    case: Case
    stand_ins: Mapping[type, Optimizer]

    @property
    def source(self) -> str:
        case = self.case
        return f"{case.framework} {case.version}" + " (formula)" * (case.source == "formula")

    def dtype_among(self, dtypes: Iterable[str]) -> str | None:
        """Choose the one dtype to replay in: the recording's own if that is on offer."""
        usable = [dtype for dtype in dtypes if dtype in self.case.tolerances]
        return self.case.dtype if self.case.dtype in usable else next(iter(usable), None)

    def trial(self, cell: Cell, kind: type[Trial] = Trial) -> Trial:
        """Make the recorded call on the subject's rules."""
        opt = _swapped(self.case.optimizer(), self.stand_ins)
        if cell.path != "eager" and not is_made_of_rules(opt):
            raise not_run(f"{self.case.framework}'s operator runs only eagerly")
        trial = kind(opt, cell, {})
        if kind is Trial:
            first = {name: grads[0] for name, grads in self.case.grads.items()}
            trial.problem = Problem(self.case.start, [first])
        return trial

    def check(self, trial: Trial) -> Finding:
        """Every step equals what the real framework did with the same arguments and gradients."""
        case, cell, library = self.case, trial.cell, trial.cell.library
        outcome = replay(
            case,
            library.put,
            library.get,
            cell.dtype,
            inplace=True,
            optimizer=trial.opt,
            transform=lambda _: _watched(trial.opt, cell),
        )
        curve = tuple(enumerate(outcome.curve.tolist(), 1))
        limit, reason = outcome.tolerance
        if outcome.first_difference is None:
            return Finding(error=outcome.worst, tolerance=limit, curve=curve, reason=reason)
        step, name = outcome.first_difference
        message = (
            f"{case.call} differs from {case.label} by {outcome.errors[name][step - 1]:.1e} of "
            f"its displacement, where {limit:.0e} is allowed"
        )
        return Finding("failed", message, step, name, outcome.worst, limit, curve, reason)


def recordings_of(subject: Subject) -> list[Recording]:
    """Return the recordings of each built-in rule that the subject holds or derives from."""
    if not subject.recorded:
        return []
    stand_ins: dict[type, Optimizer] = {}
    for member in subject.opt._walk():
        base = next((kind for kind in type(member).__mro__ if kind in RULES.values()), None)
        if base is not None and type(stand_ins.get(base)) in (base, type(None)):
            stand_ins[base] = member
    names = {kind.__name__ for kind in stand_ins}
    # Caffe2 has an operator and no rule. Its cases go with the rule that it belongs to.
    operator = type(stand_ins.get(LARS)) is LARS
    return [
        Recording(case, stand_ins)
        for case, rules in (_rules_by_case().items() if names else ())
        if rules & names or (operator and not rules)
    ]


def settings(recordings: Iterable[Recording]) -> list[Recording]:
    """Return one recording for each call that a framework made on the real gradients."""
    found: dict[tuple[str, str], Recording] = {}
    for recording in (one for one in recordings if one.case.in_training):
        found.setdefault((recording.case.dialect, recording.case.call), recording)
    return list(found.values())


def sample(recordings: Iterable[Recording]) -> list[Recording]:
    """Return one recording from each of a few sources. One that has few rules comes first."""
    pairs = {(Recording(case, {}).source, rules) for case, rules in _rules_by_case().items()}
    sizes = Counter(source for source, _ in pairs)
    by_source = {recording.source: recording for recording in recordings}
    return [by_source[source] for source in sorted(by_source, key=sizes.__getitem__)[:_SAMPLE]]


@cache
def _rules_by_case() -> dict[Case, frozenset[str]]:
    return {case: case.rules() for case in load_cases()}


def _swapped(opt: Optimizer, stand_ins: Mapping[type, Optimizer]) -> Optimizer:
    """Rebuild each rule in `opt` as its stand-in, which keeps only the fields that it adds."""

    def rebuild(member: Optimizer, inner: Mapping[str, Any]) -> Optimizer:
        model = stand_ins.get(type(member), member)
        return type(model)(**{**model._values(), **member._values(), **inner})

    return map_rules(opt, lambda member: {}, rebuild)


def _watched(opt: Optimizer, cell: Cell) -> Callable[..., Any]:
    numbers = count(1)

    def watched(params: Any, grads: Any, state: Any) -> Any:
        with blaming(next(numbers)):
            return step(opt, cell, params, grads, state, inplace=True)

    return watched
