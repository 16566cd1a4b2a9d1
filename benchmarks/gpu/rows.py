"""What a stage is made of, and what comes of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

Figures: TypeAlias = dict[str, str | float | tuple[float, float]]
"""Values by their column in the summary. A pair is xpoptim's value and then torch's."""

Status: TypeAlias = Literal["passed", "failed", "skipped", "unfinished"]


class Setting(NamedTuple):
    """Where the rows run.

    Attributes:
        device: As torch names it.
        on_gpu: Whether the CUDA kernel is expected, and `torch.cuda` may be called.
        is_small: Whether models and runs are cut down, as they are for a rehearsal.
        layers: Those of the largest model.
        scratch: A folder that the workers of one run share.
    """

    device: str
    on_gpu: bool
    is_small: bool
    layers: int
    scratch: str | None = None


class Row(NamedTuple):
    """One check.

    Attributes:
        run: Yields figures as it finds them, so that a later failure does not lose them. It
            passes unless it raises.
        line: The line of the summary that adds up several rows, if this is one of those.
    """

    name: str
    run: Callable[[Setting], Iterator[Figures]]
    line: str = ""


class Stage(NamedTuple):
    """Rows that share a process and a time limit.

    Attributes:
        rows: "module:function". Given the setting, it lists them, the most valuable first.
        weight: Its claim on the time that is left, against those of the later stages.
        caption: What its table shows.
        must_finish: Whether the run proves nothing if one of its rows is out of time.
    """

    name: str
    rows: str
    weight: float
    caption: str = ""
    must_finish: bool = False
    needs_torch: bool = True
    is_parallel: bool = False


@dataclass
class Result:
    """One line of results.jsonl."""

    stage: str
    row: str
    status: Status
    note: str = ""
    seconds: float = 0.0
    figures: Figures = field(default_factory=dict)
    line: str = ""


class SkippedError(Exception):
    """The machine lacks what a row needs. The message says what."""


class CheckError(Exception):
    """A row ran soundly and found something wrong, so its process can go on to the next."""


def require(condition: object, message: str) -> None:
    """Stand in for `assert`, which `python -O` would remove."""
    if not condition:
        raise CheckError(message)
