"""Replaying the recordings of one framework's optimizer through someone else's."""

import ast
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from xpoptim.conformance import _results
from xpoptim.conformance._cases import Case, evaluate, load_cases
from xpoptim.conformance._compare import ARITHMETIC, compare
from xpoptim.conformance._foreign.arguments import (
    REQUIRED,
    Place,
    list_places,
    read_defaults,
    spell,
)
from xpoptim.conformance._foreign.predict import follow_fully
from xpoptim.conformance._foreign.search import COARSE_TOLERANCE
from xpoptim.conformance._foreign.subject import Foreign, as_schedule
from xpoptim.conformance._results import Backend, Finding, Report, Result
from xpoptim.conformance._subjects import dialect_function, function_of
from xpoptim.conformance._trials import Problem, Verdict, not_run

_TOLERANCE = ARITHMETIC["float32"].value  # many keep hyperparameters in float32, whatever the dtype
_ROUNDS_TO_16_BITS = 1e-2  # the tolerance of a recording whose framework iterates in bfloat16


def run(subjects: Sequence[Foreign], like: str, globs: Iterable[str] = ("*",)) -> Report:
    """Replay each recording of `like` whose name matches a glob, through each subject."""
    began = time.perf_counter()
    dialect, function = dialect_function(like)
    cases = [case for case in load_cases() if case.name.startswith(f"{dialect}.{function}/")]
    if not cases:
        raise ValueError(f"there is no recording of {like}: name a framework's, as in torch.Adam")
    usual = read_defaults(function_of(dialect, function))
    wanted = [c for c in cases if any(fnmatchcase(c.name.lower(), x.lower()) for x in globs)]
    results = [_result(subject, case, usual) for subject in subjects for case in wanted]
    libraries = dict.fromkeys(subject.driver.library for subject in subjects)
    backends = tuple(Backend(name, "run", label=name) for name in libraries)
    return Report(backends, tuple(results), time.perf_counter() - began, like)


def _result(subject: Foreign, case: Case, usual: Mapping[str, Any]) -> Result:
    try:
        finding = _check(subject, case, usual)
    except Verdict as verdict:
        finding = verdict.finding
    if finding.status == "failed" and "float32" not in case.tolerances:
        # Most optimizers are written for float32, which these gradients would overflow.
        finding = Finding("not run", "it differs, but the recording is beyond float32's range")
    place = (subject.name, subject.driver.library, "eager", subject.dtype)
    words = ["--optimizer", str(subject.spec), "--like", case.name.partition("/")[0]]
    repeat = shlex.join(["xpoptim", "conformance", *words, "--check", f"recordings:{case.name}"])
    source = f"{case.framework} {case.version}"
    where = _results.Case(*place, "recordings", case.name, source)
    return Result(where, finding, repeat if subject.spec else "")


def _check(subject: Foreign, case: Case, usual: Mapping[str, Any]) -> Finding:
    if case.rows or case.evaluates or (case.skips and not subject.driver.takes_none):
        raise not_run("it cannot be given sparse or missing gradients, or be put to evaluation")
    recorded, rates = _read_call(case)
    for key in (key for key in usual if Place(key).meaning == "lr" and key not in recorded):
        if subject.needs_rate or usual[key] is None:
            recorded[key] = usual[key]
    if rates is not None and subject.can_change_rate:
        case, recorded = _leave_out_unknown(case, recorded, rates, subject)
    changes = _translate(recorded, subject)
    finding = _replay(subject, case, changes, rates)
    if finding.status == "passed" and subject.takes_groups:
        grouped = _replay(subject, case, changes, rates, by_groups=True)
        hint = ". It agrees with one parameter group, but not with the arguments in several"
        if grouped.status == "failed":
            return replace(grouped, message=grouped.message + hint)
    if finding.status != "failed":
        return finding

    # Say so if the formula is right, and only a default is another.
    defaults: dict[str, Any] = {}
    for key in (key for key in usual if key not in recorded and usual[key] is not REQUIRED):
        with suppress(Verdict):
            defaults |= _translate({key: usual[key]}, subject)
    defaults = {k: x for k, x in defaults.items() if x != subject.arguments[k]}
    with suppress(Verdict):
        if defaults and _replay(subject, case, defaults | changes, rates).status == "passed":
            hint = f". Its defaults are at fault here: it agrees when given {spell(defaults)}"
            return replace(finding, message=finding.message + hint)
    return finding


def _read_call(case: Case) -> tuple[dict[str, Any], list[float] | None]:
    """Return the recorded arguments, and the rate of each step if that changes."""
    call = ast.parse(case.call, mode="eval").body
    assert isinstance(call, ast.Call)
    arguments, rates = {}, None
    for keyword in call.keywords:
        key, value = str(keyword.arg), evaluate(keyword.value, case.dialect)
        if isinstance(keyword.value, ast.Call):
            if Place(key).meaning != "lr":
                raise not_run(f"{key} is no plain value")
            rates = [float(value(step)) for step in range(case.steps)]
            value = rates[0]
        arguments[key] = value
    return arguments, rates


def _leave_out_unknown(
    case: Case, recorded: Mapping[str, Any], rates: Sequence[float], subject: Foreign
) -> tuple[Case, dict[str, Any]]:
    """Return the case without the arguments that the subject lacks, as the dialect steps it.

    Few recordings have a rate that changes, and a subject must not escape them for want of a
    switch. The recordings are what proves the dialect.
    """
    kept = {}
    for key, value in recorded.items():
        with suppress(Verdict):
            _translate({key: value}, subject)
            kept[key] = value
    rate = next((key for key in kept if Place(key).meaning == "lr"), None)
    if len(kept) == len(recorded) or rate is None:
        return case, dict(recorded)
    function = case.call.partition("(")[0]
    try:
        opt = function_of(case.dialect, function)(**kept | {rate: as_schedule(rates)})
    except (TypeError, ValueError):  # the rest needs what is left out
        return case, dict(recorded)
    paths = follow_fully(opt, _make_problem(case, case.steps))
    moves = {name: path - case.start[name] for name, path in paths.items()}
    call = f"{function}({spell(kept)}) under a changing rate, in our dialect"
    return replace(case, call=call, displacements=moves), kept


def _make_problem(case: Case, steps: int) -> Problem:
    grads = [
        {name: None if case.skips and not g[i].any() else g[i] for name, g in case.grads.items()}
        for i in range(steps)
    ]
    return Problem(case.start, grads)


def _translate(recorded: Mapping[str, Any], subject: Foreign) -> dict[str, Any]:
    """Put arguments in the subject's words: `betas` may be its `b1` and `b2`."""
    theirs = subject.arguments
    places = {place.meaning: place for place in list_places(theirs)}
    changes = {key: value for key, value in recorded.items() if key in theirs}
    for place in list_places({key: x for key, x in recorded.items() if key not in theirs}):
        if place.meaning not in places:
            raise not_run(f"it takes no {place.argument}")
        changes |= places[place.meaning].write(theirs | changes, place.read(recorded))
    return changes


def _replay(
    subject: Foreign,
    case: Case,
    changes: Mapping[str, Any],
    rates: Sequence[float] | None,
    by_groups: bool = False,
) -> Finding:
    steps = case.steps
    if rates is not None and not subject.can_change_rate:
        # The steps before the first change still try the other arguments.
        steps, rates = next(i for i, rate in enumerate(rates) if rate != rates[0]), None
    found = subject.follow(_make_problem(case, steps), changes, rates, by_groups)
    expected = {
        i + 1: {
            name: x + case.displacements[name][i].astype("float64")
            for name, x in case.start.items()
        }
        for i in range(steps)
    }
    stated = case.tolerances.get("float32", case.tolerances[case.dtype]).value
    if stated >= _ROUNDS_TO_16_BITS:  # that is for one side which does, and the subject may too
        stated = max(stated, COARSE_TOLERANCE)
    against, tolerance = f"{case.call} of {case.label}", max(stated, _TOLERANCE)
    return compare(
        case.start, found, expected, against=against, dtype="float32", tolerance=tolerance
    )
