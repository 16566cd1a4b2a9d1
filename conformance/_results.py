"""What a run of the suite found."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from xpoptim import __version__

Status: TypeAlias = Literal["passed", "failed", "not run"]
_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Finding:
    """The outcome of one check. Only a comparison of two runs has an error.

    Attributes:
        message: Why it failed or was not run. In a pass, something that the user should know.
        step: For a failure, the first step that differs, from 1.
        parameter: For a failure, the parameter that differs there.
        curve: The error at each step that was compared.
        reason: Why a recording has its tolerance.
        eager: The parameters that did not take the compiled path of their case, and why.
    """

    status: Status = "passed"
    message: str = ""
    step: int | None = None
    parameter: str | None = None
    error: float | None = None
    tolerance: float | None = None
    curve: tuple[tuple[int, float], ...] = ()
    reason: str = ""
    eager: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        places = [] if self.step is None else [f"step {self.step}"]
        places += [] if self.parameter is None else [f"parameter {self.parameter!r}"]
        return f"{', '.join(places)}: {self.message}" if places else self.message


@dataclass(frozen=True)
class Case:
    """One check of one optimizer in one cell.

    Attributes:
        variant: Which recording or which adapter, for the checks that have several.
        source: The framework and version that a recording came from.
    """

    optimizer: str
    backend: str
    path: str
    dtype: str
    check: str
    variant: str = ""
    source: str = ""

    def __str__(self) -> str:
        what = f"{self.check} ({self.variant})" if self.variant else self.check
        return f"{self.optimizer}: {what} on {self.backend} {self.path} {self.dtype}"


class Result(NamedTuple):
    case: Case
    finding: Finding
    repeat: str
    """The command that runs this case again."""


Rows: TypeAlias = dict[str, list[list[Result]]]
"""Results by the name of their row, and then by their place in `Report.columns`."""


class Backend(NamedTuple):
    """Whether a backend took part: its status is "failed" if it was asked for and is missing."""

    name: str
    status: Literal["run", "not run", "failed"]
    reason: str = ""
    version: str = ""
    label: str = ""


class Tally(NamedTuple):
    """Several results in one: an entry of a table, `partial` if some parameters were eager."""

    status: Status
    error: float | None
    partial: bool = False

    @classmethod
    def of(cls, results: Iterable[Result]) -> "Tally":
        findings = [result.finding for result in results]
        failed = [finding for finding in findings if finding.status == "failed"]
        error = max((f.error for f in failed or findings if f.error is not None), default=None)
        if failed:
            return cls("failed", error)
        passed = [finding for finding in findings if finding.status == "passed"]
        return cls("passed" if passed else "not run", error, any(f.eager for f in passed))

    def __str__(self) -> str:
        prefix = "FAIL " if self.status == "failed" else "part " * self.partial
        if self.error is None:
            return prefix.strip() or {"passed": "ok", "not run": "not run"}[self.status]
        return prefix + short(self.error)

    @property
    def style(self) -> str:
        return "partial" if self.partial else self.status.replace(" ", "-")


@dataclass(frozen=True)
class Report:
    """Every result of a run.

    Attributes:
        like: The optimizer whose recordings were replayed through others, if that was the run.
        unrecorded: The optimizers that were compared only with themselves.
    """

    backends: tuple[Backend, ...]
    results: tuple[Result, ...]
    seconds: float = 0.0
    like: str = ""
    unrecorded: tuple[str, ...] = ()

    @property
    def counts(self) -> Counter[Status]:
        counts = Counter(result.finding.status for result in self.results)
        counts["failed"] += sum(backend.status == "failed" for backend in self.backends)
        return counts

    @property
    def passed(self) -> bool:
        """Whether nothing failed. A run that checked nothing has not passed."""
        return self.counts["passed"] > 0 and not self.counts["failed"]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.finding.status == "failed"]

    @property
    def summary(self) -> str:
        counts = self.counts
        text = f"{counts['passed']} passed, {counts['failed']} failed, {counts['not run']} not run"
        idle = "" if counts["passed"] or counts["failed"] else ": nothing was checked"
        return f"{text} in {self.seconds:.0f} s{idle}"

    @property
    def columns(self) -> list[tuple[str, str]]:
        """The backends and paths of the matrix."""
        pairs = dict.fromkeys((case.backend, case.path) for case, _, _ in self.results)
        order = [backend.name for backend in self.backends]
        return sorted(pairs, key=lambda pair: (order.index(pair[0]), pair[1]))

    @property
    def by_optimizer(self) -> Rows:
        return self._rows(lambda case: case.optimizer)

    @property
    def by_source(self) -> Rows:
        """The replayed recordings alone."""
        rows = self._rows(lambda case: case.source)
        return {source: rows[source] for source in sorted(rows, key=str.lower) if source}

    def _rows(self, key: Callable[[Case], str]) -> Rows:
        columns, rows = self.columns, {}
        for name, results in grouped(self.results, key).items():
            cells = grouped(results, lambda case: (case.backend, case.path))
            rows[name] = [cells.get(column, []) for column in columns]
        return rows

    def label(self, backend: str) -> str:
        return next(item.label for item in self.backends if item.name == backend)

    def to_json(self) -> str:
        document = {
            "xpoptim": __version__,
            "passed": self.passed,
            "counts": {status: self.counts[status] for status in ("passed", "failed", "not run")},
            "seconds": round(self.seconds, 1),
            "backends": [
                {key: getattr(backend, key) for key in ("name", "version", "status", "reason")}
                for backend in self.backends
            ],
            "results": [
                asdict(case) | _finite(vars(finding)) | {"repeat": repeat}
                for case, finding, repeat in self.results
            ],
        }
        return json.dumps(document, allow_nan=False) + "\n"


def grouped(results: Iterable[Result], key: Callable[[Case], _Key]) -> dict[_Key, list[Result]]:
    groups: dict[_Key, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result.case), []).append(result)
    return groups


def short(error: float) -> str:
    """Write an error with one digit.

    >>> [short(error) for error in (0.0, 3.2e-7, 1e-16, 0.96, math.inf)]
    ['0', '3e-7', '1e-16', '1', 'inf']
    """
    if error == 0 or not math.isfinite(error):
        return f"{error:g}"
    digit, _, exponent = f"{error:.0e}".partition("e")
    return f"{digit}e{int(exponent)}" if int(exponent) else digit


def _finite(value: Any) -> Any:
    """JSON has no infinity, so a run that blew up gets null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
