"""Runs a recorder's table, and writes it in the format that `conformance/_cases.py` reads."""

from __future__ import annotations

import json
import sys
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterable, Sequence

import numpy as np

from ._runs import STEPS, Problem, Run

if TYPE_CHECKING:
    from ._runs import Arrays

FORMAT = 1
# Twenty roundings of a float32 weight come to about 2e-7 of it, which is 1e-5 of a move this size.
SMALLEST_MOVE = 0.02


def write(
    name: str,
    runs: Sequence[Run],
    trajectory: Callable[[Run, str], Iterable[Arrays]],
    *,
    framework: str,
    distribution: str,
    dtype: str,
    dialect: str | None = None,
) -> None:
    """Record `runs` as `<name>.json` and `<name>.npz`, in the folder named on the command line.

    Args:
        trajectory: Given a run and a dtype, yields the parameters after each step.
        distribution: The installed package whose version labels the recording.
        dialect: The dialect that should reproduce it, if that is not `name`.
    """
    if "xpoptim" in sys.modules:
        raise RuntimeError("a recorder must not import the library that it checks")
    arrays: dict[str, Any] = {}
    problems: dict[str, Problem] = {}
    cases = []
    for run in runs:
        problem = run.problem
        if run.name in arrays or problems.setdefault(problem.name, problem) != problem:
            raise ValueError(f"{run.name}, or its problem, has the name of another")
        start, rows = problem.start("float64"), problem.rows()
        arrays[f"{problem.name}/start"] = _packed(start, "float32")
        arrays[f"{problem.name}/grads"] = [_packed(g, "float32") for g in problem.grads("float32")]
        for key in rows[0]:
            arrays[f"{problem.name}/rows/{key}"] = np.array([step[key] for step in rows], "int8")

        used = "float64" if run.source == "formula" else dtype
        moves = [_moves(run, start, params, used) for params in trajectory(run, used)]
        arrays[run.name] = np.array([_packed(move, used) for move in moves])
        if len(moves) != STEPS or not np.isfinite(arrays[run.name]).all():
            raise ValueError(f"{run.name} did not give {STEPS} finite steps")
        cases.append(_entry(run, used, _float32_resolves(start, moves)))

    index = {
        "format": FORMAT,
        "dialect": dialect or name,
        "framework": framework,
        "version": metadata.version(distribution).partition("+")[0],
        "recorder": f"recorders/{name}.py",
        "problems": {key: problem.shapes for key, problem in problems.items()},
    }
    # One case a line, so that a diff shows which ones changed.
    lines = [f"{json.dumps(key)}: {json.dumps(value)}," for key, value in index.items()]
    lines += ['"cases": [', ",\n".join(map(json.dumps, cases)), "]"]
    folder = Path(sys.argv[1])
    np.savez_compressed(folder / f"{name}.npz", **arrays)
    (folder / f"{name}.json").write_text("\n".join(["{", *lines, "}\n"]), encoding="utf-8")
    print(f"{name}: {len(cases)} cases from {framework} {index['version']}")


def _packed(arrays: Arrays, dtype: str) -> Any:
    return np.concatenate([array.ravel() for array in arrays.values()]).astype(dtype)


def _moves(run: Run, start: Arrays, params: Arrays, dtype: str) -> Arrays:
    for key, array in params.items():
        if array.dtype != dtype:
            raise TypeError(f"{run.name}: {key} came back as {array.dtype}, expected {dtype}")
    return {key: params[key] - start[key] for key in start}


def _float32_resolves(start: Arrays, moves: list[Arrays]) -> bool:
    farthest = {key: max(float(np.linalg.norm(move[key])) for move in moves) for key in start}
    return not any(0 < farthest[k] < SMALLEST_MOVE * np.linalg.norm(start[k]) for k in start)


def _entry(run: Run, dtype: str, float32_resolves: bool) -> dict[str, Any]:
    tolerances: dict[str, Any] = dict(run.tolerances)
    if not float32_resolves:
        if dtype == "float32":
            raise ValueError(f"{run.name} moves too little for float32: start from smaller weights")
        tolerances["float32"] = None
    entry = {"name": run.name, "call": repr(run.call), "problem": run.problem.name, "dtype": dtype}
    rest = {"source": run.source, "note": run.note, "tolerances": tolerances, "skips": run.skips}
    rest["evaluates"] = run.evaluates
    return {**entry, **{key: value for key, value in rest.items() if value}}
