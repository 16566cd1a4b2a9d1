"""The checks of narrow storage. It is rounded at random, so a run is right only on average."""

from itertools import pairwise
from typing import Any

import numpy as np

from xpoptim._backends import NUMPY
from xpoptim._core.rule import is_made_of_rules
from xpoptim.conformance._backends import Cell, Values
from xpoptim.conformance._compare import Trajectory
from xpoptim.conformance._results import Finding
from xpoptim.conformance._trials import Problem, Run, Trial, blaming, failure, not_run

_SHAPE = (128, 32)  # the fewest elements that get 8 bits
_TOLERANCE = 0.1  # of the distance that the reference goes
_DEVIATIONS = 5  # of the noise that rounding the weights adds to that


def precision(trial: Trial) -> Finding:
    """Rounded at random, bfloat16 weights go as far as float64's, even by tiny steps."""
    start, grads = _problem(trial)
    problem = Problem({name: 32 * x for name, x in start.items()}, grads)
    found = _follow(trial, problem, state_dtype="bfloat16", compensate="stochastic")
    expected = trial.reference_for(problem)
    for name, first in problem.start.items():
        # Rounding a change d at random, between numbers that are u apart, has a variance below ud.
        path = [first, *(params[name] for params in expected.values())]
        spacing = np.abs(np.spacing(first.astype(NUMPY.dtype("bfloat16"))).astype("float64"))
        variance = spacing * sum(abs(new - old) for old, new in pairwise(path))
        _expect_distance(name, first, found, expected, variance)
    return Finding()


def storage(trial: Trial) -> Finding:
    """With 8-bit state, the weights go as far as with float32 state, and the same way."""
    problem = _problem(trial)
    found, expected = _follow(trial, problem, state_dtype="int8"), _follow(trial, problem)
    for name, first in problem.start.items():
        variance = len(expected) * np.spacing(first.astype("float32")).astype("float64") ** 2
        _expect_distance(name, first, found, expected, variance)
        end, right = found[len(found)][name], expected[len(found)][name]
        noise = _DEVIATIONS * np.sqrt(variance.sum())
        if not np.linalg.norm(end - right) <= np.linalg.norm(right - first) / 2 + noise:
            message = "is off by over half of its way: should a slot be among the wide_slots?"
            raise failure(message, len(found), name)
    return Finding()


def has_narrow_storage(cell: Cell) -> bool:
    """Select the kernels, and NumPy for the eager path: elsewhere the codecs take long."""
    return cell.path == "fused" or cell.library.name == "numpy"


def _problem(trial: Trial) -> Problem:
    if not is_made_of_rules(trial.opt):
        raise not_run("it keeps a state of its own")
    matrices = {name: _SHAPE for name, shape in trial.shapes.items() if len(shape) == 2}
    vectors = dict.fromkeys(trial.shapes, (_SHAPE[0] * _SHAPE[1],))
    return Problem.random(trial.accepted(matrices or vectors), trial.cell.dtype)


def _follow(trial: Trial, problem: Problem, **options: Any) -> Trajectory:
    run = Run(trial.opt, trial.cell, trial.cell.put(problem.start))
    with blaming(None, "init raised "):
        run.state = trial.opt.init(run.params, **options)
    return run.through(problem.grads)


def _expect_distance(
    name: str,
    first: Values,
    found: Trajectory,
    expected: Trajectory,
    variance: Values,
) -> None:
    """Raise unless a parameter has gone as far as the reference, along the reference's way."""
    step = len(found)
    moved, right = found[step][name] - first, expected[step][name] - first
    along, whole = np.sum(moved * right), np.sum(right * right)
    allowed = _TOLERANCE * whole + _DEVIATIONS * np.sqrt(np.sum(variance * right * right))
    if not abs(along - whole) <= allowed:
        raise failure(f"went {along / whole:.0%} as far as with wide storage", step, name)
