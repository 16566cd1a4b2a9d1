"""What a target is given, and what it gives back."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from xpoptim._backends import Backend
from xpoptim._ir.constants import lift_unless_elementwise
from xpoptim._ir.encoding import SCALES
from xpoptim._ir.formula import Formula
from xpoptim._ir.graph import Graph
from xpoptim._ir.passes import split
from xpoptim._ir.shapes import ALL_AXES
from xpoptim._state.sparse import RowSparse
from xpoptim._util.messages import parameter, some
from xpoptim._util.typing import Array, Tree

Ints = npt.NDArray[np.int64]
Commit = Callable[[], None]

Mode = Literal["inplace", "pure", "delta"]
"""With "delta", a step is pure, and the result for a parameter is its change."""

Terms = list[tuple[list[int], Array]]
"""Vectors of float64, each after the positions of the 0-d results that it stands for."""

IDLE = -1
"""In place of a formula's position: the parameter is frozen, or has no gradient."""

NO_MEMORY = "no memory"
"""A value of `Job.fuse`, for when an array has turned out to have none of its own."""


@dataclass(slots=True)
class Job:
    """The data of one step. A plan keeps none of it.

    Attributes:
        arrays: The parameters, their gradients, and the state's arrays. An empty slice of its
            values stands for a sparse gradient. Those of an idle parameter are never looked at.
        counters: The state's count of steps, and its vector of counts per parameter.
        choices: For each parameter, the position of its formula, or `IDLE`.
        sparse: The sparse gradients, by the position of their parameter.
        fuse: The value of XPOPTIM_FUSE.
        complete: Whether every parameter that has a rule has a gradient too.
        recurs: Whether this choice of parameters is likely to come again, and so worth compiling.
        counts_on_cpu: Whether Python can read the counters without waiting.
        skip: A 0-d array on a device. Where it is true, nothing is counted.
        results: Where runners put each new array, under the position of the old one.
        terms: It is there in a measurement, whose results a runner may put here instead.
        counts: The vector of counts after this step: a NumPy array if it is on the CPU.
        addresses: A list of int64 that starts with 0, and has the address of every array with one.
        address_indices: Each array's index in that list. It is there while runners are being built.
        backlog: It is there if a runner calls the array library.
        replicas: The library's group of processes that all take this very step, if it was given.
        sums: Those over the model that have been measured for this step, if any.
    """

    arrays: list[Array]
    counters: list[Array]
    formulas: list[Formula]
    choices: tuple[int, ...]
    sparse: dict[int, RowSparse]
    mode: Mode
    fuse: str
    complete: bool = True
    recurs: bool = True
    counts_on_cpu: bool = True
    skip: Array = None
    results: dict[int, Array] = field(default_factory=dict)
    terms: Terms | None = None
    counts: Array = None
    addresses: bytes = b""
    address_indices: Any = None
    backlog: "Backlog | None" = None
    replicas: Any = None
    sums: dict[Any, Any] | None = None

    @property
    def inplace(self) -> bool:
        return self.mode == "inplace"

    def formula(self, leaf: "Leaf") -> Formula:
        return self.formulas[self.choices[leaf.index]]


@dataclass(frozen=True, slots=True)
class Leaf:
    """One parameter, validated.

    Attributes:
        index: Its position among the parameters, and so in `Job.arrays`.
        count: Its position in `Job.counts`.
        size: Its number of elements.
        arrays: The positions of the parameter, its gradient, its slots and any residual.
        kind: The same object for leaves whose slots and arrays are alike.
        graph: The trace of its update, or the reason why there is none.
        outputs: Which of `arrays` are written.
        row: `count`, `size` and `arrays` as int64, which join into a table in no time.
    """

    name: str
    index: int
    count: int
    size: int
    backend: Backend
    slot_names: tuple[str, ...]
    arrays: tuple[int, ...]
    kind: object = None
    graph: Graph | str = ""
    outputs: tuple[int, ...] = ()
    row: bytes = field(init=False)

    def __post_init__(self) -> None:
        row = array("q", (self.count, self.size, *self.arrays))
        object.__setattr__(self, "row", row.tobytes())

    @property
    def written(self) -> tuple[int, ...]:
        return tuple([self.arrays[i] for i in self.outputs])

    @property
    def scales(self) -> list[int]:
        """The positions of the arrays with a scale for each block."""
        pairs = zip(self.slot_names, self.arrays[2:], strict=False)
        return [position for name, position in pairs if name.endswith(SCALES)]

    @property
    def traced(self) -> Graph:
        assert isinstance(self.graph, Graph)
        return self.graph

    def label(self, position: int) -> str:
        """Refer to one of its arrays in a message."""
        kinds = ["", "the gradient of ", *(f"slot {n!r} of " for n in self.slot_names)]
        kinds.append("the rounding residual of ")
        return kinds[self.arrays.index(position)] + parameter(self.name)

    def take(self, job: Job) -> list[Array]:
        return [job.arrays[position] for position in self.arrays]


def join_rows(rows: Sequence[bytes], width: int) -> Ints:
    """Make a table of rows of int64."""
    return np.frombuffer(b"".join(rows), np.int64).reshape(-1, width)


def in_turn(commits: Sequence[Commit]) -> Commit:
    def commit() -> None:
        for finish in commits:
            finish()

    return commit


class Backlog:
    """Lets a step compute some parameters only when it writes them, and so hold few results.

    After a failure there, whatever else was put off is left untouched, and the step finishes.

    Args:
        may_defer: Whether the step overwrites its arrays. Otherwise it needs all results anyway.

    Attributes:
        turn: The parameters dealt out so far, by which processes take turns with a remainder.
    """

    def __init__(self, may_defer: bool) -> None:
        self._may_defer, self._is_empty, self._fill = may_defer, True, 0.0
        self._failure: Exception | None = None
        self.untouched: list[Leaf] = []
        self.turn = 0

    def add(self, leaves: Sequence[Leaf], share: float, prepare: Callable[[], Commit]) -> Commit:
        """Prepare some leaves now or later. Their results take `share` of all the room."""
        self._fill += share
        if self._is_empty or self._fill <= 1 or not self._may_defer:
            self._is_empty = False
            return prepare()

        def commit() -> None:
            if self._failure is None:
                try:
                    finish = prepare()
                except Exception as error:
                    self._failure = error
                else:
                    return finish()
            self.untouched += leaves
            return None

        return commit

    def raise_failure(self) -> None:
        """Raise what has failed, if anything has, once the rest of the step is written."""
        failure, self._failure = self._failure, None
        if failure is not None:
            names = [leaf.name for leaf in self.untouched]
            failure.add_note(
                f"The step was taken in part. It left {some(names)} untouched, with their slots "
                "and counts, and `error.untouched` lists them. All others are wholly stepped."
            )
            vars(failure)["untouched"] = names
            raise failure


class Shortcut:
    """A quicker way to take a whole step again, with one formula whose scalars may change."""

    def list_arrays(self, params: Sequence[Array], nest: Tree, inplace: bool) -> list[Array] | None:
        """Return what `run` takes, or None unless all arrays are as at the step that made this."""
        raise NotImplementedError

    def run(self, arrays: Sequence[Array], formula: Formula) -> Sequence[Array]:
        """Return the new parameters, and then the state's arrays."""
        raise NotImplementedError


class Runner:
    """Updates a fixed set of parameters, in two phases so that a step is all or nothing."""

    advances_counters = False
    """Whether it sets `Job.counters` itself, and needs no `Job.counts`."""

    def prepare(self, job: Job) -> Commit:
        """Do whatever may fail, writing to no input, and return the function that finishes."""
        raise NotImplementedError

    def make_shortcut(self, arrays: Sequence[Array], nest: Tree) -> Shortcut | None:
        """Return any shortcut to the step that it alone has just taken, with one formula.

        Args:
            arrays: Those of that step's job.
            nest: The trees in which the caller gave all of them but the parameters.
        """
        return None


class Route(NamedTuple):
    """A target's offer to take a leaf. Leaves with equal routes go to one runner.

    Attributes:
        build: Makes the runner. If it raises `UntraceableError`, the leaves run eagerly.
        path: A word for the way taken.
        reason: Why, as `explain` prints it.
        batch: Whatever else the leaves of one runner must have in common.
        mixes_formulas: Whether one runner takes leaves with different formulas.
    """

    build: Callable[[Sequence[Leaf], Job], Runner]
    path: str
    reason: str
    batch: Hashable = None
    mixes_formulas: bool = False


class Refusal(NamedTuple):
    """A target's answer when it will not take a leaf. A check that finds nothing returns None.

    Attributes:
        reason: Why, as `explain` prints it.
        is_routine: The target is not meant for such a leaf, so this explains no slower path.
    """

    reason: str
    is_routine: bool = False


# What the targets that lower a graph have in common


def kernel_of(leaf: Leaf, job: Job, graph: Graph | None = None) -> Hashable:
    """Return what is equal for leaves that can share a kernel: of `graph`, or else of their own."""
    return leaf.backend, leaf.backend.place(leaf.take(job)), graph or leaf.graph


def passes_of(leaf: Leaf) -> str:
    graph = lift_unless_elementwise(leaf.traced).graph  # so that all shapes share the answer
    count = sum(work.axes == ALL_AXES and bool(work.varying) for work in split(graph))
    return f"{count} pass{'es' * (count > 1)}"
