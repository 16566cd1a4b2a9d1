"""The format of a recorded case: one optimizer call, its inputs, and where a framework went.

`recordings/<name>.json` labels the recording and lists its cases. `recordings/<name>.npz`
holds their arrays, in which each step's parameters lie end to end in one row.
"""

import ast
import importlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xpoptim import schedules
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import Rule
from xpoptim.conformance._local_rate import LocalRateDescent
from xpoptim.conformance._references import translated

RECORDINGS = Path(__file__).with_name("recordings")
FORMAT = 1

Arrays: TypeAlias = Mapping[str, NDArray[Any]]


class Tolerance(NamedTuple):
    """The largest error that passes, relative to the displacement, and why."""

    value: float
    reason: str


_ROUNDING = {
    "float32": Tolerance(1e-5, "float32 rounds each weight, slot and hyperparameter by 6e-8"),
    "float64": Tolerance(1e-10, "float64 rounding, with the operations in another order"),
}


@dataclass(frozen=True, eq=False)
class Case:
    """One run of one optimizer on fixed gradients.

    Attributes:
        name: Unique, as in "torch.Adam/tiny-gradients".
        dialect: The module of `xpoptim.like` that should reproduce it, "caffe2", or "references"
            for a package that has no dialect.
        call: The call that built the optimizer, in the framework's own words.
        framework, version: What produced the numbers.
        recorder: The script that ran it.
        source: "framework" if the real thing ran, "formula" if the recorder worked out the
            framework's formula instead.
        note: Anything else that the recorder did, or "".
        dtype: The dtype that it ran in.
        start: The parameters before the first step.
        grads: Their dense gradients, with the step as first axis.
        rows: For each parameter whose gradient is row-sparse, the rows listed at each step.
        skips: Whether a gradient that is all zero was passed as None.
        evaluates: Whether the weights to evaluate were recorded, and not those that are trained.
        displacements: Parameter minus start after each step, with the step as first axis.
        tolerances: By dtype, for each dtype in which the case can be replayed.
    """

    name: str
    dialect: str
    call: str
    framework: str
    version: str
    recorder: str
    source: Literal["framework", "formula"]
    note: str
    dtype: str
    start: Arrays = field(repr=False)
    grads: Arrays = field(repr=False)
    rows: Arrays = field(repr=False)
    skips: bool = field(repr=False)
    evaluates: bool = field(repr=False)
    displacements: Arrays = field(repr=False)
    tolerances: Mapping[str, Tolerance] = field(repr=False)

    @property
    def steps(self) -> int:
        return len(next(iter(self.grads.values())))

    @property
    def in_training(self) -> bool:
        """Whether its gradients are those of a real network."""
        return "/training" in self.name

    @property
    def label(self) -> str:
        """Where the expected numbers come from, for a report."""
        origin = f"{self.framework} {self.version}"
        return origin if self.source == "framework" else f"the formula of {origin}, not a recording"

    def optimizer(self) -> Optimizer:
        """Make the recorded call on the dialect."""
        built: Optimizer = evaluate(ast.parse(self.call, mode="eval").body, self.dialect)
        return built

    def rules(self) -> frozenset[str]:
        """Return the names of the rules that the case exercises, such as {"Adam"}."""
        members = self.optimizer()._walk()
        return frozenset(type(one).__name__ for one in members if isinstance(one, Rule))


def evaluate(node: ast.expr, dialect: str) -> Any:
    """Evaluate literals, and calls of the dialect's functions and of `piecewise`: nothing else."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        return ast.literal_eval(node)
    function: Any
    if node.func.id == "piecewise":
        function = schedules.piecewise
    elif dialect == "caffe2":
        function = LocalRateDescent
    elif dialect == "references":
        function = partial(translated, node.func.id)
    else:
        function = getattr(importlib.import_module(f"xpoptim.like.{dialect}"), node.func.id)
    arguments = [evaluate(argument, dialect) for argument in node.args]
    keywords = {str(keyword.arg): evaluate(keyword.value, dialect) for keyword in node.keywords}
    return function(*arguments, **keywords)


@cache
def load_cases(folder: Path = RECORDINGS) -> tuple[Case, ...]:
    """Return every case in `folder`, file by file. Their arrays are read-only."""
    paths = sorted(folder.glob("*.json"))
    if not paths:
        raise FileNotFoundError(f"there are no recordings in {folder}")
    return tuple(case for path in paths for case in _read(path))


def _read(path: Path) -> Iterator[Case]:
    index = json.loads(path.read_text(encoding="utf-8"))
    if index["format"] != FORMAT:
        raise ValueError(f"{path} has format {index['format']!r}, expected {FORMAT}")
    with np.load(path.with_suffix(".npz")) as archive:
        arrays = dict(archive)
    for array in arrays.values():
        array.flags.writeable = False
    for entry in index["cases"]:
        problem = entry["problem"]
        shapes = index["problems"][problem]
        stated = entry.get("tolerances", {})
        tolerances = {"float32": _ROUNDING["float32"], entry["dtype"]: _ROUNDING[entry["dtype"]]}
        tolerances |= {dtype: Tolerance(*pair) for dtype, pair in stated.items() if pair}
        rows = {name: arrays.get(f"{problem}/rows/{name}") for name in shapes}
        yield Case(
            name=f"{path.stem}.{entry['name']}",
            dialect=index["dialect"],
            call=entry["call"],
            framework=index["framework"],
            version=index["version"],
            recorder=index["recorder"],
            source=entry["source"],
            note=entry.get("note", ""),
            dtype=entry["dtype"],
            start=_split(arrays[f"{problem}/start"], shapes),
            grads=_split(arrays[f"{problem}/grads"], shapes),
            rows={name: listed for name, listed in rows.items() if listed is not None},
            skips=entry.get("skips", False),
            evaluates=entry.get("evaluates", False),
            displacements=_split(arrays[entry["name"]], shapes),
            tolerances={dtype: t for dtype, t in tolerances.items() if stated.get(dtype, True)},
        )


def _split(packed: NDArray[Any], shapes: Mapping[str, list[int]]) -> Arrays:
    """Cut the last axis of `packed` into named arrays."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    pieces = np.split(packed, ends[:-1], axis=-1)
    return {
        name: piece.reshape(*packed.shape[:-1], *shape)
        for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
    }
