"""Writing results down as they come, and the summary of them."""

import json
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.gpu.rows import Figures, Result, Setting
from benchmarks.gpu.stages import STAGES

VERSIONS = "versions"
"""In place of a stage, for the result that starts every run."""

_WIDTH = 110
_NOTES = 8  # reasons in the summary. Any more are only in the files.
_REHEARSAL = (
    "A rehearsal on the CPU with tiny models: it captures no graph, and its times mean little."
)


class Journal:
    """Adds to its two files, so that a second run cannot cost the results of the first."""

    def __init__(self, folder: Path, device: str) -> None:
        self.file, self.log = folder / "results.jsonl", folder / "log.txt"
        self.results: list[Result] = []
        self._run = {"run": datetime.now(UTC).isoformat(timespec="seconds"), "device": device}
        folder.mkdir(parents=True, exist_ok=True)
        for path in (self.file, self.log):
            _append(path, "")

    def add(self, result: Result) -> None:
        self.results.append(result)
        record = self._run | asdict(result) | {"seconds": round(result.seconds, 2)}
        record["figures"] = {key: _finite(x) for key, x in result.figures.items()}
        _append(self.file, json.dumps(record) + "\n")
        line = f"{result.status:10} {result.seconds:5.1f} s  {result.stage}: {result.row}"
        if result.status == "skipped":  # a hundred may have one reason
            if all(x.note != result.note for x in self.results[:-1]):
                self.say(f"{line} (and any others): {result.note}")
        elif result.status != "unfinished" or result.seconds:  # or may never have begun
            self.say(line)

    def say(self, text: str) -> None:
        _append(self.log, text + "\n")
        with suppress(OSError):  # the run is worth finishing when its terminal has gone
            print(text.encode("ascii", "replace").decode(), flush=True)


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


def _finite(value: Any) -> Any:
    """JSON has no NaN, so a run that blew up gets null."""
    if isinstance(value, tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _grouped(results: Sequence[Result], key: Callable[[Result], Any]) -> dict[Any, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        if result.stage != VERSIONS:
            groups[key(result)].append(result)
    return groups


def verdict(results: Sequence[Result]) -> tuple[int, str]:
    """Return the exit status, and a sentence that gives its reason."""
    by_stage = {
        stage: Counter(x.status for x in own)
        for stage, own in _grouped(results, lambda x: x.stage).items()
    }
    total = sum(by_stage.values(), Counter())
    counts = ", ".join(f"{total[x]} {x}" for x in ("passed", "failed", "skipped", "unfinished"))
    if total["failed"]:
        return 1, f"FAILED: {counts}."
    essential = {stage.name for stage in STAGES if stage.must_finish}
    cut_short = [
        stage
        for stage, own in by_stage.items()
        if own["unfinished"] and (stage in essential or not own["passed"])
    ]
    if cut_short:
        cure = f"give more --seconds, or run again with --only {' '.join(cut_short)}"
        return 1, f"INCOMPLETE: {counts}. Too little ran of {', '.join(cut_short)}: {cure}."
    if not total["passed"]:
        return 2, "NOTHING RAN: no library here can reach the device. --device cpu rehearses."
    return 0, f"PASSED: {counts}."


def summary(results: Sequence[Result], setting: Setting) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results[0].figures.items())
    lines = textwrap.wrap(versions, _WIDTH, break_on_hyphens=False)
    lines += [] if setting.on_gpu else [_REHEARSAL]
    for name, own in _grouped(results, lambda x: x.stage).items():
        caption = next((stage.caption for stage in STAGES if stage.name == name), "")
        if table := _table(own):
            lines += ["", f"{name}: {caption}", *table]
    if notes := _notes(results):
        lines += ["", *notes]
    return "\n".join(lines)


def _table(results: Sequence[Result]) -> list[str]:
    """Leave out the lines that have nothing to show. The notes account for them."""
    lines = {
        line: (_status(own), _added(own))
        for line, own in _grouped(results, lambda x: x.line or x.row).items()
        if any(x.status in ("passed", "failed") for x in own)
    }
    columns = list(dict.fromkeys(key for _, figures in lines.values() for key in figures))
    cells = [["", "", *columns]] if columns else []
    for line, (status, figures) in lines.items():
        cells.append([line, status, *(_cell(figures.get(key, "")) for key in columns)])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _status(results: Sequence[Result]) -> str:
    statuses = Counter(x.status for x in results)
    if statuses["failed"]:
        return "FAILED"
    return "ok" if len(statuses) == 1 else f"{statuses['passed']} of {len(results)}"


def _added(results: Sequence[Result]) -> Figures:
    """Merge the figures of one line's rows. Whole numbers are counts, and add up."""
    total: dict[str, Any] = {}
    for result in results:
        for key, value in result.figures.items():
            total[key] = total.get(key, 0) + value if isinstance(value, int) else value
    return total


def _cell(value: Any) -> str:
    if isinstance(value, tuple):
        return " / ".join(map(_cell, value))
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)


def _notes(results: Sequence[Result]) -> list[str]:
    """Give each reason once, however many rows share it, and the failures first."""
    others = [x for x in results if x.status != "passed"]
    others.sort(key=lambda x: x.status != "failed")
    groups = _grouped(others, lambda x: (x.status, x.note))
    lines = []
    for (status, note), own in list(groups.items())[:_NOTES]:
        which = f"{own[0].stage}, {own[0].row}"
        if len(own) > 1:
            counts = Counter(x.stage for x in own)
            which += f", and {len(own) - 1} more in {', '.join(counts)}"
        text = " ".join(f"{status}: {which}: {note}".split())
        lines += textwrap.wrap(text, _WIDTH, subsequent_indent="    ", max_lines=3)
    if len(groups) > _NOTES:
        lines.append(f"and {len(groups) - _NOTES} more reasons")
    return lines
