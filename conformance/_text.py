"""A report as text: the matrix for a terminal, and the failures in words."""

from collections.abc import Callable, Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from xpoptim.conformance._results import Case, Report, Tally, grouped

_STYLES = {"passed": "green", "failed": "bold red", "not run": "dim"}
_GAP = 2


def show(report: Report, console: Console, *, verbose: bool = False) -> None:
    """Print the whole report. Names are given to rich as `Text`, so none is read as markup."""
    for title, key in (
        ("Worst error, relative to the displacement", lambda case: case.optimizer),
        ("The recordings among them, by source", lambda case: case.source),
    ):
        tables = list(_tables(report, key, console.width))
        if tables:
            console.print(Text(title, "bold"))
        for table in tables:
            console.print(table)
            console.print()
    for line in omissions(report):
        console.print(Text(line, "dim"))
    for headline, detail, repeat in failures(report, verbose=verbose):
        console.print(Text.assemble("\n", ("FAIL ", _STYLES["failed"]), (headline, "bold")))
        for line in Text(detail).wrap(console, console.width - 2):
            line.rstrip()
            console.print(Text("  ") + line)
        if repeat:
            console.print(Text(f"  {repeat}", "cyan"), soft_wrap=True)  # unbroken, to be copied
    console.print(Text(f"\n{report.summary}", "bold green" if report.passed else "bold red"))


def plain(report: Report) -> str:
    """Return the failures and the counts, for an exception's message."""
    blocks = ("\n  ".join(filter(None, parts)) for parts in failures(report))
    return "\n\n".join([report.summary, *blocks])


def failures(report: Report, *, verbose: bool = False) -> Iterator[tuple[str, str, str]]:
    """Yield a headline, the details and the command that repeats it, for each failure.

    One fault fails the same check in many cells, so unless `verbose` only the first is given.
    """
    for backend in report.backends:
        if backend.status == "failed":
            yield f"backend {backend.name}", f"asked for, but cannot run: {backend.reason}", ""
    key: Callable[[Case], object] = str if verbose else lambda case: (case.optimizer, case.check)
    for (case, finding, repeat), *others in grouped(report.failures, key).values():
        detail = str(finding)
        if others:
            places = ", ".join(dict.fromkeys(other.case.backend for other in others))
            cases = "case" if len(others) == 1 else "cases"
            detail += f". The check fails in {len(others)} more {cases}, on {places}."
        yield str(case), detail, repeat


def omissions(report: Report) -> Iterator[str]:
    """Yield a line for each reason why something was not run."""
    reasons: dict[str, dict[str, None]] = {}
    for backend in report.backends:
        if backend.status == "not run":
            reasons.setdefault(backend.reason, {})[backend.name] = None
    for case, finding, _ in report.results:
        if finding.status == "not run":
            what = f"the {case.variant} adapter" if case.check == "adapters" else case.optimizer
            reasons.setdefault(finding.message, {})[what] = None
    for reason, names in reasons.items():
        yield f"not run: {', '.join(names)} ({reason})"


def _tables(report: Report, key: Callable[[Case], str], width: int) -> Iterator[Table]:
    """Yield the matrix in as many pieces as it takes to fit `width`."""
    rows = report.rows(key)
    if not rows:
        return
    names = [Text(name) for name in rows]
    columns = []
    for index, (backend, path) in enumerate(report.columns):
        tallies = [Tally.of(cells[index]) for cells in rows.values()]
        entries = [Text(str(tally), _STYLES[tally.status]) for tally in tallies]
        columns.append([Text(f"{report.label(backend)}\n{path}"), *entries])
    first = min(max(map(len, names)), width // 3)
    while columns:
        table = Table(box=None, pad_edge=False, padding=(0, _GAP // 2))
        table.add_column(width=first, overflow="fold")
        taken, used = [], first
        for column in columns:
            used += _GAP + max(len(line) for text in column for line in text.split())
            if used > width and taken:
                break
            table.add_column(column[0], justify="right", no_wrap=True)
            taken.append(column[1:])
        for row in zip(names, *taken, strict=True):
            table.add_row(*row)
        yield table
        columns = columns[len(taken) :]
