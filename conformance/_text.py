"""A report as text: the matrix for a terminal, and the failures in words."""

from collections.abc import Callable, Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from xpoptim.conformance._results import Case, Report, Rows, Tally, grouped

_STYLES = {"passed": "green", "partial": "yellow", "failed": "bold red", "not-run": "dim"}
_GAP = 2


def show(report: Report, console: Console, *, verbose: bool = False) -> None:
    """Print the whole report. Names are given to rich as `Text`, so none is read as markup."""
    for title, rows in (
        ("Worst error, relative to the displacement", report.by_optimizer),
        ("The recordings among them, by source", report.by_source),
    ):
        tables = list(_tables(report, rows, console.width))
        if tables:
            console.print(Text(title, "bold"))
        for table in tables:
            console.print(table)
            console.print()
    for omission in omissions(report):
        console.print(Text(omission, "dim"))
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
    """Yield a line for each reason why something was not run, or ran for only some parameters."""
    backends: dict[str, list[str]] = {}
    for backend in report.backends:
        if backend.status == "not run":
            backends.setdefault(backend.reason, []).append(backend.name)
    for reason, names in backends.items():
        yield f"not run: {', '.join(names)} ({reason})"
    cases: dict[str, list[str]] = {}
    for case, finding, _ in report.results:
        if finding.status == "not run" and report.like:
            yield f"not run: {case.variant} ({finding.message})"
        elif finding.status == "not run":
            adapter = f"the {case.variant} adapter: " * (case.check == "adapters")
            cases.setdefault(adapter + finding.message, []).append(case.optimizer)
    for reason, names in cases.items():
        distinct = dict.fromkeys(names)
        whose = ", ".join(distinct) if len(distinct) < 4 else f"{len(distinct)} optimizers"
        yield f"not run: {_cases(len(names))} of {whose} ({reason})"
    yield from notes(report)
    for name in report.unrecorded:
        yield (
            f"note: no recording applies to {name}, so its formula was not checked. "
            "Use --like or `xpoptim identify` for that."
        )
    partial = (result for result in report.results if result.finding.eager)
    for (name, path), results in grouped(partial, lambda case: (case.optimizer, case.path)).items():
        parameter, reason = next(iter(results[0].finding.eager.items()))
        yield (
            f"part: {_cases(len(results))} of {name} did not show the {path} path for every "
            f"parameter ({parameter!r}: {reason})"
        )


def notes(report: Report) -> Iterator[str]:
    """Yield what a check found that is no failure, once for each optimizer."""
    noted = (x for x in report.results if x.finding.status == "passed" and x.finding.message)
    for name, results in grouped(noted, lambda case: case.optimizer).items():
        yield f"note: {name}: {results[0].finding}"


def _cases(count: int) -> str:
    return f"{count} case{'s' * (count > 1)}"


def _tables(report: Report, rows: Rows, width: int) -> Iterator[Table]:
    """Yield the matrix in as many pieces as it takes to fit `width`."""
    if not rows:
        return
    names = [Text(name) for name in rows]
    columns = []
    for index, (backend, path) in enumerate(report.columns):
        tallies = [Tally.of(cells[index]) for cells in rows.values()]
        entries = [Text(str(tally), _STYLES[tally.style]) for tally in tallies]
        columns.append([Text(f"{report.label(backend)}\n{path}"), *entries])
    first = min(max(map(len, names)), width * 3 // 10)
    while columns:
        table = Table(box=None, pad_edge=False, padding=(0, _GAP // 2))
        table.add_column(width=first, overflow="fold")
        taken: list[list[Text]] = []
        used = first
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
