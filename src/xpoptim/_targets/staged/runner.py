"""Taking stacks of parameters through the pieces of a cut graph."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir.constants import Lifted
from xpoptim._ir.cut import Piece, Reach, cut
from xpoptim._ir.shapes import shape_of
from xpoptim._targets import job as jobs
from xpoptim._targets.compiled import batch_maker
from xpoptim._targets.eager import computing
from xpoptim._targets.job import Commit, Job, Leaf, Runner
from xpoptim._targets.kernel import Batch, Shards
from xpoptim._targets.staged.library import Library
from xpoptim._util.typing import Array, Shape

STACK_ELEMENTS = {True: 1 << 21, False: 1 << 25}
"""The size of a stack, by whether it is on a CPU. There, a larger one leaves the cache."""

_Column: TypeAlias = list[Array]
"""The same array, such as the gradient, of each leaf in a stack."""


def find_maker(leaf: Leaf, job: Job, like: Array, reach: Reach) -> Callable[..., Batch] | None:
    """Return what compiles the pieces of a leaf's graph, if anything can."""

    def list_kernels() -> Iterator[Lifted]:  # the graph is cut only if a target asks for them
        for piece in cut(leaf.traced, reach).kernels:
            yield Lifted(piece.graph, piece.constants)

    return batch_maker(leaf, job, like, list_kernels())


class Stack(NamedTuple):
    """Leaves that go through the library together, with their arrays at this step.

    Attributes:
        old: Each of a leaf's arrays, as a column.
        dense: Those that kernels read, in row-major order, by their nodes.
        t: The counts, as a kernel takes them.
        updates: The count, as the library takes it.
    """

    leaves: Sequence[Leaf]
    old: list[_Column]
    dense: dict[int, _Column]
    scalars: Sequence[Any]
    t: Any
    updates: Any


Results: TypeAlias = Callable[[int, int | None], Array]
"""Gives a stack of the library's, by its node and the leaf's array that it is to be placed like."""


class Staged(Runner):
    """The leaves share a device, a formula, a graph and their shapes. Any strides will do.

    Args:
        shapes: Those of a leaf's whole arrays, if the job has only parts of them.
    """

    reach: Reach = "axes"

    def __init__(self, leaves: Sequence[Leaf], job: Job, shapes: Sequence[Shape] = ()) -> None:
        self._leaves, self._backend, param = leaves, leaves[0].backend, job.arrays[leaves[0].index]
        shapes = shapes or [tuple(x.shape) for x in leaves[0].take(job)]
        self._make = find_maker(leaves[0], job, param, self.reach)
        self._cut = cut(leaves[0].traced, "nothing" if self._make is None else self.reach)
        self._library, self._size = Library(self._cut, shapes), math.prod(shapes[0])
        room = STACK_ELEMENTS["cpu" in self._backend.targets([param])]
        self._share = max(1, *map(math.prod, shapes)) / room  # what one leaf takes of that
        # A power of two, since a library gives each of its threads whole matrices.
        self._height = 1 << max(0, int(1 / self._share).bit_length() - 1)
        self._batches: dict[tuple[Piece, int], Batch] = {}

    # What differs for parameters that are sharded

    def _shards(self, count: int) -> Shards | None:
        return None

    def _deal(self, job: Job, count: int, turn: int) -> Any:
        """Return how processes divide the work on `count` leaves, or None if this does it all."""
        if job.replicas is None or not self._cut.graph.multiplies:
            return None
        return self._backend.deal(job.replicas, count, turn)

    def _compute_dealt(self, xp: EagerNamespace, stack: Stack, job: Job, deal: Any) -> Results:
        """Compute this process's share of the results, and receive the rest."""
        own, like = stack.leaves[deal.span], stack.old[0][0]
        results = {}
        for index in self._cut.results:
            shape, dtype = self._library.describe(xp, index)
            whole = (len(stack.leaves), *shape)
            results[index] = self._backend.xp.empty(whole, dtype=dtype, **self._backend.at(like))
        for start in range(0, len(own), self._height):
            some = self._take_stack(own[start : start + self._height], job)
            for index, x in self._compute(xp, some).items():
                rows = results[index][deal.span][start : start + self._height]
                rows[...] = self._backend.xp.reshape(x, rows.shape)
        for x in results.values():
            deal.share(x)
        return lambda index, like: results[index]

    def prepare(self, job: Job) -> Commit:
        backlog, commits = job.backlog, []
        assert backlog is not None
        for cohort in self._cohorts(job):
            deal = self._deal(job, len(cohort), backlog.turn)
            backlog.turn += len(cohort)
            # Processes exchange a whole cohort at once, so that depth costs no more collectives.
            height = self._height if deal is None else len(cohort)
            for start in range(0, len(cohort), height):
                leaves = cohort[start : start + height]
                prepare = partial(self._prepare_stack, leaves, job, deal)
                commits.append(backlog.add(leaves, len(leaves) * self._share, prepare))
        return jobs.in_turn(commits)

    def _cohorts(self, job: Job) -> list[Sequence[Leaf]]:
        """Group the leaves that may share a stack, for which the library has only one count."""
        if not job.counts_on_cpu:  # where nobody can tell which are equal without waiting
            return [[x] for x in self._leaves] if self._library.needs_count else [self._leaves]
        by_count = defaultdict(list)
        for leaf in self._leaves:
            by_count[int(job.counts[leaf.count])].append(leaf)
        return list(by_count.values())

    def _prepare_stack(self, leaves: Sequence[Leaf], job: Job, deal: Any) -> Commit:
        with computing(leaves[0], job) as xp:
            stack = self._take_stack(leaves, job)
            if deal is not None:
                return self._prepare_writes(stack, self._compute_dealt(xp, stack, job, deal), job)
            results = self._compute(xp, stack)
            return self._prepare_writes(stack, lambda index, like: results[index], job)

    def _take_stack(self, leaves: Sequence[Leaf], job: Job) -> Stack:
        graph = self._cut.graph
        t: Any
        if job.counts_on_cpu:
            t = updates = int(job.counts[leaves[0].count])
        else:
            t = (job.counts, np.array([leaf.count for leaf in leaves]))
            updates = job.counts[leaves[0].count] if self._library.needs_count else 0
        old = [list(column) for column in zip(*(leaf.take(job) for leaf in leaves), strict=True)]
        dense = {
            index: list(map(self._backend.row_major, old[graph.nodes[index].value]))
            for index in graph.arrays
            if any(index in piece.holds for piece in self._cut.kernels)
        }
        return Stack(leaves, old, dense, job.formula(leaves[0]).scalars, t, updates)

    # Before and in the library

    def _compute(self, xp: EagerNamespace, stack: Stack) -> dict[int, Array]:
        return self._run_library(xp, stack, self._find_inputs(stack), len(stack.leaves))

    def _find_inputs(self, stack: Stack) -> dict[int, Array]:
        """Return the stacks that the library reads."""
        parts = self._cut
        given = {} if parts.head is None else self._run_kernel(stack, parts.head, {})
        for index in (index for index in parts.given if index not in given):
            column = stack.old[parts.graph.nodes[index].value]
            given[index] = column[0][None] if len(column) == 1 else self._backend.xp.stack(column)
        return given

    def _run_kernel(self, stack: Stack, piece: Piece, given: dict[int, Array]) -> dict[int, Array]:
        """Run a kernel on the leaves' arrays and on stacks. Return the stacks that it writes."""
        backend, params, new = self._backend, stack.old[0], {}
        for index in piece.writes:
            node, param = self._cut.graph.nodes[index], params[0]
            shape = shape_of(node.axes, tuple(param.shape)) or (1,) * param.ndim
            dtype = backend.dtype(node.dtype if node.axes else "float64")
            new[index] = backend.xp.empty((len(params), *shape), dtype=dtype, **backend.at(param))
        rows = stack.dense | {i: _rows(backend.row_major(x)) for i, x in (given | new).items()}
        self._start(stack, piece, [rows[i] for i in piece.holds], [rows[i] for i in piece.writes])()
        return new

    def _run_library(
        self, xp: EagerNamespace, stack: Stack, given: dict[int, Array], count: int
    ) -> dict[int, Array]:
        graph, wanted = self._cut.graph, self._library.scalars
        t, size = xp.number(stack.updates), xp.number(self._size)
        known = graph.given(map(xp.number, stack.scalars), t=t, size=size)
        numbers = dict(zip(wanted, graph.evaluate(xp, known, wanted), strict=True))
        results = self._library.run(xp, numbers, given, count, partial(self._run_kernel, stack))
        # An input may be overwritten before what shares its memory is read.
        return {i: self._backend.copy(x) if i in self._cut.views else x for i, x in results.items()}

    # After it

    def _prepare_writes(self, stack: Stack, results: Results, job: Job) -> Commit:
        backend, parts = self._backend, self._cut
        new = {
            a: stack.old[a] if job.inplace else list(map(backend.empty_like, stack.old[a]))
            for a, _ in parts.graph.outputs
        }
        copies: list[tuple[Array, Array]] = []
        for a, node in parts.copied:
            values = backend.xp.reshape(results(node, a), (len(stack.leaves), *new[a][0].shape))
            copies += zip(new[a], _rows(values), strict=True)
        finish = None
        if parts.tail is not None:
            sources, targets = self._find_sources(stack, parts.tail, results), []
            for position, _ in parts.tail.graph.outputs:
                wanted = new[parts.graph.nodes[parts.tail.holds[position]].value]
                written = sources[position] if job.inplace else list(map(backend.row_major, wanted))
                targets.append(written)
                copies += [(x, y) for x, y in zip(wanted, written, strict=True) if x is not y]
            finish = self._start(stack, parts.tail, sources, targets)

        def commit() -> None:
            if finish is not None:
                finish()
            for target, value in copies:
                backend.write(target, value)
            for a, arrays in new.items():
                if job.inplace:
                    backend.mark_written(arrays)
                else:
                    positions = (leaf.arrays[a] for leaf in stack.leaves)
                    job.results.update(zip(positions, arrays, strict=True))

        return commit

    def _find_sources(self, stack: Stack, tail: Piece, results: Results) -> list[_Column]:
        """Return what the last kernel reads: the leaves' arrays, and the library's results."""

        def unstacked(index: int) -> _Column:
            like = 0 if self._cut.graph.nodes[index].axes else None
            return _rows(self._backend.row_major(results(index, like)))

        return [stack.dense.get(index) or unstacked(index) for index in tail.holds]

    def _start(
        self, stack: Stack, piece: Piece, sources: list[_Column], targets: list[_Column]
    ) -> Commit:
        """Run the passes of a kernel that only read, and return the function that writes."""
        arrays = [x for column in (*sources, *targets) for x in column]
        param, count = arrays[0], len(sources[0])
        if (piece, count) not in self._batches:
            assert self._make is not None
            places = np.arange(len(arrays)).reshape(-1, count).T
            self._batches[piece, count] = self._make(
                piece.graph,
                [math.prod(param.shape)] * count,
                places[:, : len(sources)],
                places[:, len(sources) :],
                self._backend,
                shards=self._shards(count),
                shapes=[tuple(param.shape)] * count,
                constants=piece.constants,
            )
        located = array("Q", self._backend.addresses(arrays)).tobytes()
        return self._batches[piece, count].start(stack.scalars, stack.t, located, (param, arrays))


def _rows(stack: Array) -> _Column:
    return [stack[i, ...] for i in range(stack.shape[0])]
