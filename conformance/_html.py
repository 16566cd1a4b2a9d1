"""A report as one HTML page that needs no other file, no script and no plotting library."""

import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from xpoptim import __version__
from xpoptim.conformance import _text
from xpoptim.conformance._compare import ARITHMETIC, ROUNDING
from xpoptim.conformance._results import Report, Result, Rows, Tally, grouped, short
from xpoptim.conformance._runner import DESCRIPTIONS

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2128; --faint: #626b76; --line: #d8dde3; --page: #fff;
  --good: #e2f4e6; --part: #fdf1cf;
  --bad: #c62828; --a: #0072b2; --b: #c77700; --c: #009e73; --d: #b0569b; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6eaef; --faint: #98a2ae; --line: #343b44;
  --page: #14181d; --good: #17351f; --part: #40350f;
  --bad: #ef5350; --a: #56b4e9; --b: #e69f00; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page);
  max-width: 68rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { margin-bottom: 0; } h2 { margin: 2.2rem 0 .3rem; } p { margin: .4rem 0; max-width: 48rem; }
a { color: inherit; } .note, td.not-run { color: var(--faint); }
.verdict { font-size: 1.15rem; } .verdict b { color: var(--c); }
.verdict.failed b { color: var(--bad); }
.scroll { overflow-x: auto; } table { border-collapse: collapse; margin: .6rem 0; }
th, td { padding: .15rem .7rem; text-align: left; vertical-align: top; }
.matrix td { text-align: right; font-variant-numeric: tabular-nums; min-width: 3.6rem;
  white-space: nowrap; border: 2px solid var(--page); }
.matrix thead th { text-align: right; }
.matrix thead span { font-weight: 400; color: var(--faint); }
.matrix tbody th { font-weight: 500; padding-left: 0; }
td.passed { background: var(--good); } td.partial { background: var(--part); }
td.failed { background: var(--bad); color: #fff; }
.list th { padding-left: 0; white-space: nowrap; } .list tr { border-top: 1px solid var(--line); }
.failure { border-left: 3px solid var(--bad); padding: .1rem .8rem; margin: .8rem 0; }
.failure code { display: block; font-size: .85em; color: var(--faint); }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)); gap: 1rem; }
figure { margin: 0; } figcaption { font-weight: 600; } svg { width: 100%; }
svg text { font-size: 10px; fill: var(--faint); } svg line { stroke: var(--line); }
polyline { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round; }
.key { max-width: none; } .key span { margin-right: 1.2rem; white-space: nowrap; }
"""
_SERIES = {
    "recordings, float64": "a",
    "recordings, float32": "b",
    "itself, float64": "c",
    "itself, float32 and 16-bit": "d",
    "failed": "bad",
}
_LEFT, _RIGHT, _TOP, _BOTTOM = 38, 312, 8, 158
_DECADES = range(-16, 1, 4)
_LOWEST, _HIGHEST = -17, 1


def page(report: Report) -> str:
    """Return the page. Every name and message is escaped, so none becomes markup."""
    verdict = "Passed" if report.passed else "Failed"
    ran = (f"{b.name} {b.version}".strip() for b in report.backends if b.status == "run")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>xpoptim conformance: {verdict.lower()}</title><style>{_STYLE}</style>",
        "<h1>xpoptim conformance</h1>",
        f'<p class="verdict {verdict.lower()}"><b>{verdict}.</b> {escape(report.summary)}.</p>',
        _note(", ".join([f"xpoptim {__version__}", *ran])),
        *_matrix(report, "Optimizers", report.by_optimizer),
        *map(_note, _text.omissions(report)),
        *_failures(report),
        *_matrix(report, "Recordings", report.by_source),
        *_plots(report),
        *_glossary(report),
        "</html>\n",
    ]
    return "\n".join(parts)


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _matrix(report: Report, title: str, rows: Rows) -> Iterator[str]:
    if not rows:
        return
    yield f"<h2>{title}</h2>"
    yield _note("The worst error of any case, as a share of the parameter's displacement.")
    yield '<div class="scroll"><table class="matrix"><thead><tr><th></th>'
    for backend, path in report.columns:
        yield f"<th>{escape(report.label(backend))}<br><span>{path}</span></th>"
    yield "<th><br><span>cases</span></th></tr></thead><tbody>"
    for name, cells in rows.items():
        yield f"<tr><th>{escape(name)}</th>"
        for results in cells:
            tally = Tally.of(results)
            by_dtype = grouped(results, lambda case: case.dtype).items()
            hover = ", ".join(f"{dtype}: {Tally.of(some)}" for dtype, some in by_dtype)
            yield f'<td class="{tally.style}" title="{hover}">{tally}</td>'
        ran = sum(result.finding.status != "not run" for results in cells for result in results)
        yield f"<td>{ran}</td></tr>"
    yield "</tbody></table></div>"


def _failures(report: Report) -> Iterator[str]:
    def block(headline: str, detail: str, repeat: str) -> str:
        lines = f"<b>{escape(headline)}</b><p>{escape(detail)}</p><code>{escape(repeat)}</code>"
        return f'<div class="failure">{lines}</div>'

    first, every = (list(_text.failures(report, verbose=verbose)) for verbose in (False, True))
    if first:
        yield "<h2>Failures</h2>"
        yield from (block(*failure) for failure in first)
    if len(every) > len(first):
        yield f"<details><summary>All {len(every)} failures</summary>"
        yield from (block(*failure) for failure in every)
        yield "</details>"


def _plots(report: Report) -> Iterator[str]:
    measured = [result for result in report.results if result.finding.curve]
    if not measured:
        return
    yield "<h2>Error against step</h2>"
    yield _note("Each line is the worst error at each step, over all backends and paths.")
    present = set(map(_series, measured))
    keys = (
        f'<span><b style="color: var(--{colour})">━</b> {name}</span>'
        for name, colour in _SERIES.items()
        if name in present
    )
    yield f'<p class="key">{" ".join(keys)}</p><div class="plots">'
    for name, results in grouped(measured, lambda case: case.optimizer).items():
        yield f"<figure><figcaption>{escape(name)}</figcaption>"
        yield from _plot(name, results)
        yield "</figure>"
    yield "</div>"


def _series(result: Result) -> str:
    if result.finding.status == "failed":
        return "failed"
    if result.case.check == "recordings":
        return f"recordings, {result.case.dtype}"
    return f"itself, {'float64' if result.case.dtype == 'float64' else 'float32 and 16-bit'}"


def _plot(name: str, results: Sequence[Result]) -> Iterator[str]:
    last = max(2, *(step for result in results for step, _ in result.finding.curve))

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * (step - 1) / (last - 1):.1f}"

    def y(error: float) -> str:
        decade = min(max(math.log10(error), _LOWEST), _HIGHEST) if error else _LOWEST
        return f"{_TOP + (_BOTTOM - _TOP) * (_HIGHEST - decade) / (_HIGHEST - _LOWEST):.1f}"

    label = escape(f"Error against step for {name}")
    yield f'<svg viewBox="0 0 320 186" role="img" aria-label="{label}">'
    for error in (10.0**decade for decade in _DECADES):
        yield f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(error)}" y2="{y(error)}"/>'
        yield f'<text x="{_LEFT - 5}" y="{y(error)}" dy="3" text-anchor="end">{short(error)}</text>'
    for step in sorted({1, last // 2, last}):
        yield f'<text x="{x(step)}" y="{_BOTTOM + 12}" text-anchor="middle">{step}</text>'
    yield f'<text x="{x((1 + last) / 2)}" y="{_BOTTOM + 24}" text-anchor="middle">step</text>'
    for series, colour in _SERIES.items():
        if curve := _envelope(result for result in results if _series(result) == series):
            points = " ".join(f"{x(step)},{y(error)}" for step, error in curve)
            yield f'<polyline style="color: var(--{colour})" points="{points}"/>'
    yield "</svg>"


def _envelope(results: Iterable[Result]) -> list[tuple[int, float]]:
    worst: dict[int, float] = {}
    for result in results:
        for step, error in result.finding.curve:
            worst[step] = max(error, worst.get(step, 0.0))
    return sorted(worst.items())


def _glossary(report: Report) -> Iterator[str]:
    yield '<h2>Checks</h2><table class="list">'
    by_check = grouped(report.results, lambda case: case.check)
    for name, description in DESCRIPTIONS.items():
        tally = Tally.of(by_check.get(name, ()))
        yield f"<tr><th>{name}</th><td>{escape(description)}</td><td>{tally.status}</td></tr>"
    yield '</table><h2>Tolerances</h2><table class="list">'
    for dtype, (value, reason) in ARITHMETIC.items():
        yield f"<tr><th>{dtype}: {short(value)}</th><td>{escape(reason)}</td></tr>"
    yield f"<tr><th>rounding</th><td>{escape(ROUNDING)}</td></tr>"
    stated = dict.fromkeys((f.tolerance, f.reason) for _, f, _ in report.results if f.reason)
    for limit, reason in sorted(stated):
        yield f"<tr><th>recordings: {limit:.0e}</th><td>{escape(reason)}</td></tr>"
    yield "</table>"
