"""The matrix: optimizers × backends × paths × dtypes × checks."""

import gc
import multiprocessing
import os
import pickle
import shlex
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple, TypeAlias

from xpoptim import Groups
from xpoptim.conformance import _adapters, _backends, _checks, _paths, _recorded
from xpoptim.conformance._backends import DTYPES, KNOWN, PATHS, REFERENCE, Cell, Library
from xpoptim.conformance._recorded import Recording
from xpoptim.conformance._results import Backend, Case, Finding, Report, Result
from xpoptim.conformance._subjects import Subject
from xpoptim.conformance._trials import TrainingTrial, Trial, Verdict, blaming

DESCRIPTIONS = {
    name: (function.__doc__ or "").replace("`", "")
    for name, function in (
        ("recordings", Recording.check),
        *((check.name, check.function) for check in _checks.CHECKS),
        ("adapters", _adapters.Host.check),
    )
}
"""What each check asserts."""

Progress: TypeAlias = Callable[[float, str], None]
"""Takes the share of the work that is done, and the name of an optimizer."""


@dataclass(frozen=True)
class Selection:
    """The part of the matrix to run.

    Attributes:
        backends: Those that must run.
        if_installed: Those that run if they can.
        checks: Names, each of which may end in a colon and a glob for its variants.
    """

    subjects: Sequence[Subject]
    backends: Sequence[str] = ()
    if_installed: Sequence[str] = ()
    paths: Sequence[str] = PATHS
    dtypes: Sequence[str] = DTYPES
    checks: Sequence[str] = tuple(DESCRIPTIONS)

    def patterns(self, check: str) -> list[str]:
        """Return the globs given for a check, with "" where it was named without one."""
        parts = (item.partition(":") for item in self.checks)
        return [pattern.lower() for name, _, pattern in parts if name == check]

    def wants(self, check: str, variant: str = "") -> bool:
        return any(fnmatchcase(variant.lower(), glob or "*") for glob in self.patterns(check))


class Job(NamedTuple):
    case: Case
    subject: Subject
    cell: Cell
    trial: Callable[[Cell], Trial]
    check: Callable[[Trial], Finding]

    def run(self) -> Result:
        try:
            with blaming(None), self.cell.active():
                trial = self.trial(self.cell)
                if trial.eager is None:
                    trial.eager = _paths.left_eager(trial, self.subject.opt)
                finding = replace(self.check(trial), eager=trial.eager)
        except Verdict as verdict:
            finding = verdict.finding
        return Result(self.case, finding, self._repeat())

    def _repeat(self) -> str:
        case, spec = self.case, self.subject.spec
        if spec is None:
            return f"xpoptim.conformance.check({self.subject.opt!r}, backends=[{case.backend!r}])"
        check = f"{case.check}:{case.variant}" if case.variant else case.check
        words = ["xpoptim", "conformance", "--optimizer", spec, "--backend", case.backend]
        return shlex.join([*words, "--path", case.path, "--dtype", case.dtype, "--check", check])


def _silent(share: float, name: str) -> None:
    pass


def run(selection: Selection, progress: Progress = _silent, workers: int = 1) -> Report:
    """Run every selected case, one optimizer to a process if there are `workers` to spare."""
    began = time.perf_counter()
    parts = [replace(selection, subjects=[subject]) for subject in selection.subjects]
    if min(workers, len(parts)) > 1 and _can_pickle(parts):
        reports = _in_processes(parts, progress, workers)
    else:
        reports = [_run(selection, progress)]
    results = tuple(result for report in reports for result in report.results)
    asked = selection.subjects if selection.patterns("recordings") else ()
    unrecorded = tuple(x.name for x in asked if x.recorded and not _recorded.recordings_of(x))
    return Report(reports[0].backends, results, time.perf_counter() - began, unrecorded=unrecorded)


def _run(selection: Selection, progress: Progress = _silent) -> Report:
    backends, libraries = _load(selection)
    jobs = [job for subject in selection.subjects for job in _jobs(subject, libraries, selection)]
    results: list[Result] = []
    for job in jobs:
        progress(len(results) / len(jobs), job.subject.name)
        results.append(job.run())
    return Report(tuple(backends), tuple(results))


def _in_processes(parts: Sequence[Selection], progress: Progress, workers: int) -> list[Report]:
    # Neither JAX nor CUDA survives a fork.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _prepare_worker)
    try:
        futures = {pool.submit(_run, part): part.subjects[0].name for part in parts}
        for done, future in enumerate(as_completed(futures), 1):
            progress(done / len(parts), futures[future])
        return [future.result() for future in futures]
    except BrokenProcessPool:
        raise ChildProcessError("a worker process died: --jobs 1 shows where") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, with no traceback
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share a GPU
    gc.set_threshold(20_000)  # frameworks keep millions of objects, which each collection walks


def _can_pickle(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (AttributeError, TypeError, pickle.PicklingError):
        return False
    return True


def _load(selection: Selection) -> tuple[list[Backend], list[Library]]:
    asked = list(map(_backends.canonical, selection.backends))
    backends, libraries = [], []
    for name in dict.fromkeys([*KNOWN, *asked]):
        if name not in asked and name not in selection.if_installed:
            backends.append(Backend(name, "not run", "not asked for"))
            continue
        try:
            library = _backends.load(name)
        except _backends.UnavailableError as error:
            backends.append(Backend(name, "failed" if name in asked else "not run", str(error)))
        else:
            backends.append(Backend(name, "run", version=library.version, label=library.label))
            libraries.append(library)
    return backends, libraries


def _jobs(subject: Subject, libraries: Sequence[Library], selection: Selection) -> Iterator[Job]:
    opt = subject.opt
    if any(isinstance(member, Groups) for member in opt._walk()):
        opt = opt.replace(require_match=False)  # some checks use only a few of the parameters
    trials = {kind: kind(opt, REFERENCE, {}).within for kind in (Trial, TrainingTrial)}
    recorded = selection.patterns("recordings") or selection.patterns("finite")
    recordings = _recorded.recordings_of(subject) if recorded else []
    settings = _recorded.settings(recordings)

    def job(
        cell: Cell,
        name: str,
        trial: Callable[[Cell], Trial],
        check: Callable[[Trial], Finding],
        *details: str,
    ) -> Job:
        case = Case(subject.name, cell.library.name, cell.path, cell.dtype, name, *details)
        return Job(case, subject, cell, trial, check)

    for library in libraries:
        dtypes = [dtype for dtype in library.dtypes if dtype in selection.dtypes]
        for path in (path for path in library.paths if path in selection.paths):
            for cell in (Cell(library, path, dtype) for dtype in dtypes):
                for check in _checks.CHECKS:
                    if check.applies(cell) and selection.wants(check.name):
                        yield job(cell, check.name, trials[check.trial], check.function)
                for host in _adapters.HOSTS:
                    if host.applies(cell) and selection.wants("adapters", host.name):
                        yield job(cell, "adapters", trials[Trial], host.check, host.name)
                if _checks.takes_real_gradients(cell):
                    for one in _chosen("finite", settings, library, path, selection):
                        trial = partial(one.trial, kind=TrainingTrial)
                        yield job(cell, "finite", trial, _checks.finite, one.case.name)
            for one in _chosen("recordings", recordings, library, path, selection):
                if (dtype := one.dtype_among(dtypes)) is not None:
                    cell, details = Cell(library, path, dtype), (one.case.name, one.source)
                    yield job(cell, "recordings", one.trial, one.check, *details)


def _chosen(
    check: str, recordings: Sequence[Recording], library: Library, path: str, selection: Selection
) -> list[Recording]:
    """Choose the recordings for one column: all of them only where that is cheap, or asked for.

    JAX compiles each case afresh, and a slow eager path runs the very code that NumPy's does.
    """
    wanted = [one for one in recordings if selection.wants(check, one.case.name)]
    if path == "fused" or any(selection.patterns(check)):
        return wanted
    if check == "finite":  # no kernel takes a factored matrix, so the fused path cannot stand in
        return [one for one in wanted if one.case.name.endswith("-factored")]
    if library.name == "numpy":
        return wanted
    return _recorded.sample(one for one in wanted if not one.case.in_training)
