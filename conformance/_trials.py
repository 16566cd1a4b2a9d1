"""Taking an optimizer through a problem in one cell."""

import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from xpoptim import Groups, Optimizer
from xpoptim._backends import NUMPY, backend_of
from xpoptim._backends.facade import LackingError
from xpoptim._core.fingerprint import is_ours
from xpoptim._core.rule import PerArray
from xpoptim._state.tree import flatten
from xpoptim._util.typing import Array, Shape, State, Tree
from xpoptim.conformance._backends import REFERENCE, Cell, Values
from xpoptim.conformance._compare import Trajectory, compare
from xpoptim.conformance._results import Finding
from xpoptim.conformance._stepping import step
from xpoptim.conformance.recorders import _training

STEPS = 10
"""Enough to pass RAdam's switch at step 6 and to let an error grow."""

# Lengths that leave a tail after a kernel's vectors, and two axes that cannot be confused.
SHAPES = {"weight": (5, 7), "bias": (19,)}


class Verdict(Exception):
    """Ends a check early with its finding."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


def failure(message: str, step: int | None = None, parameter: str | None = None) -> Verdict:
    return Verdict(Finding("failed", message, step, parameter))


def not_run(reason: str) -> Verdict:
    return Verdict(Finding("not run", reason))


@contextmanager
def blaming(step: int | None, what: str = "") -> Iterator[None]:
    """Turn whatever the optimizer raises into a failure at `step`."""
    try:
        yield
    except Verdict:
        raise
    except Exception as error:
        # The built-in rules keep to the standard. In a user's, the name itself may be at fault.
        if isinstance(error, LackingError) and all(is_ours(type(x)) for x, _ in _callers(error)):
            raise not_run(str(error)) from error
        first_line = str(error).strip().partition("\n")[0]
        notes = " ".join(getattr(error, "__notes__", ()))
        named = re.search(r"updating parameter '(.*?)'", notes)
        origin = "".join(f" ({place})" for _, place in _callers(error)[-1:])
        message = f"{what}{type(error).__name__}: {first_line}{origin}"
        raise failure(message, step, named[1] if named else None) from error


def _callers(error: Exception) -> list[tuple[Optimizer, str]]:
    """List the optimizers whose own code the error came through, each with its line."""
    return [
        (frame.f_locals["self"], f"{Path(frame.f_code.co_filename).name}:{line}")
        for frame, line in traceback.walk_tb(error.__traceback__)
        if isinstance(frame.f_locals.get("self"), Optimizer)
        and frame.f_globals.get("__name__") != PerArray.__module__
    ]


class Problem(NamedTuple):
    """Where the parameters start, and their gradients at each step."""

    start: Mapping[str, Values]
    grads: Sequence[Mapping[str, Values | None]]

    @classmethod
    def random(
        cls, shapes: Mapping[str, Shape], dtype: str, steps: int = STEPS, scale: float = 1.0
    ) -> "Problem":
        """Make the same problem every time, from float64 numbers that `dtype` holds exactly."""
        rng = np.random.default_rng(0)

        def draw(mean: float, size: float) -> dict[str, Values]:
            drawn = {name: size * rng.normal(mean, size=shape) for name, shape in shapes.items()}
            stored = NUMPY.dtype(dtype)
            return {name: np.array(x).astype(stored).astype("float64") for name, x in drawn.items()}

        # Gradients with a mean, so that the displacement adds up and signs still flip.
        return cls(draw(0.0, 0.1), [draw(0.3, scale) for _ in range(steps)])


class Run:
    """An optimizer on its way through a problem. The cell must be active."""

    def __init__(self, opt: Optimizer, cell: Cell, params: dict[str, Array]) -> None:
        self.opt, self.cell, self.params = opt, cell, params
        self.steps = 0
        self.trajectory: dict[int, dict[str, Values]] = {}
        with blaming(None, "init raised "):
            self.state: State = opt.init(params)

    def step(self, grads: Mapping[str, Array], inplace: bool = True) -> None:
        self.steps += 1
        with blaming(self.steps):
            self.params, self.state = step(
                self.opt, self.cell, self.params, grads, self.state, inplace
            )
            self.trajectory[self.steps] = self.cell.get(self.params)

    def through(self, grads: Sequence[Mapping[str, Any]], inplace: bool = True) -> Trajectory:
        for values in grads:
            self.step(self.cell.put(values), inplace)
        return self.trajectory


def follow(opt: Optimizer, cell: Cell, problem: Problem) -> Trajectory:
    """Take every step of `problem` in place."""
    with cell.active():
        return Run(opt, cell, cell.put(problem.start)).through(problem.grads)


def arrays(tree: Tree) -> dict[str, Array]:
    """Return the arrays of a tree by name."""
    flat = flatten(tree)
    pairs = zip(flat.names, flat.leaves, strict=True)
    return {name: leaf for name, leaf in pairs if backend_of(leaf) is not None}


@dataclass
class Trial:
    """One optimizer in one cell, with the runs that several checks share.

    Attributes:
        siblings: The same optimizer's trials in other cells.
        eager: The parameters that miss the cell's path, and why, once that is known.
    """

    opt: Optimizer
    cell: Cell
    siblings: dict[Cell, "Trial"]
    eager: Mapping[str, str] | None = None
    usual: ClassVar[Mapping[str, Shape]] = SHAPES
    matched: ClassVar[Shape] = (3, 2)

    def within(self, cell: Cell) -> "Trial":
        return self.siblings.setdefault(cell, type(self)(self.opt, cell, self.siblings))

    def accepted(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """Leave out what `init` refuses with a ValueError, as Muon does all but matrices."""
        kept, refusals = {}, []
        for name, shape in shapes.items():
            with blaming(None, "init raised "):
                try:
                    self.opt.init({name: np.ones(shape)})
                    kept[name] = shape
                except ValueError as error:
                    refusals.append(str(error))
        if not kept:
            raise failure(f"init refuses every parameter: {refusals[0]}")
        return kept

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The usual parameters, and more that are named to match each pattern of any `Groups`."""
        shapes = dict(self.usual)
        for member in self.opt._walk():
            if isinstance(member, Groups) and isinstance(member.members, Mapping):
                for pattern in member.members:
                    name = re.sub(r"\[([^!])[^]]*\]", r"\1", pattern)
                    shapes.setdefault(re.sub(r"\[![^]]*\]|[*?]", "_", name), self.matched)
        return self.accepted(shapes)

    @cached_property
    def problem(self) -> Problem:
        return Problem.random(self.shapes, self.cell.dtype)

    @cached_property
    def trajectory(self) -> Trajectory:
        return follow(self.opt, self.cell, self.problem)

    @cached_property
    def reference(self) -> Trajectory:
        """This trial's problem, solved by eager NumPy in float64."""
        first = self.within(Cell(REFERENCE.library, "eager", self.cell.dtype))
        return self.reference_for(self.problem) if first is self else first.reference

    def reference_for(self, problem: Problem) -> Trajectory:
        return follow(self.opt, REFERENCE, problem)

    def start(self, problem: Problem | None = None) -> Run:
        return Run(self.opt, self.cell, self.cell.put((problem or self.problem).start))

    def compare(
        self, found: Trajectory, expected: Trajectory, against: str, tolerance: float | None = None
    ) -> Finding:
        start, dtype = self.problem.start, self.cell.dtype
        return compare(start, found, expected, against=against, dtype=dtype, tolerance=tolerance)

    def agrees(self, found: Trajectory, problem: Problem) -> Finding:
        """Compare a run through `problem` with the reference."""
        expected = self.reference if problem is self.problem else self.reference_for(problem)
        against = "eager NumPy in float64"
        finding = compare(problem.start, found, expected, against=against, dtype=self.cell.dtype)
        if finding.status == "not run":
            raise failure(f"no parameter moves, even on {against}", 1)
        return finding


class TrainingTrial(Trial):
    """A trial on the gradients of a real network, which have zero rows, columns and phases."""

    usual = _training.SHAPES
    matched = usual["hidden.weight"]

    @cached_property
    def problem(self) -> Problem:
        def named(arrays: Mapping[str, Values]) -> dict[str, Values]:
            return {name: arrays.get(name, arrays["hidden.weight"]) for name in self.shapes}

        return Problem(named(_training.initial()), list(map(named, _training.gradients()[:STEPS])))
