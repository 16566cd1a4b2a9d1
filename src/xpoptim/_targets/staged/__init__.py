"""A rule that calls the array library: parameters of one shape go through those calls as a stack.

What comes before the calls is one kernel, which writes the stacks. What comes after is another,
which writes the parameters. Elementwise work between two calls is a kernel too.
Where there are no kernels, all of it is done on stacks.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir.cut import Cut, Piece, Reach, cut
from xpoptim._ir.shapes import shape_of
from xpoptim._targets import job as jobs
from xpoptim._targets import refusals
from xpoptim._targets.compiled import batch_maker
from xpoptim._targets.eager import computing
from xpoptim._targets.job import Commit, Job, Leaf, Refusal, Route, Runner
from xpoptim._targets.kernel import Batch, Shards
from xpoptim._targets.staged.library import Library
from xpoptim._util.typing import Array, Shape

STACK_ELEMENTS = {True: 1 << 21, False: 1 << 25}
"""The size of a stack, by whether it is on a CPU. There, a larger one leaves the cache."""

_Column: TypeAlias = list[Array]
"""The same array, such as the gradient, of each leaf in a stack."""

_NO_KERNEL = Refusal("it needs a kernel, and there is none", is_routine=True)


def route(leaf: Leaf, job: Job) -> Route | Refusal:
    # The CUDA kernel reads counts that are on the device, as they are for a CUDA graph.
    may_be_cuda = "cuda" in leaf.backend.targets(leaf.take(job))
    refused = refusal(leaf, job, reads_counts=may_be_cuda)
    if refused and not refused.is_routine:
        return refused
    # Only a kernel can work on bits. Here it gets row-major copies, whatever the layout.
    graph = leaf.traced
    if refused and not (graph.has_integers and graph.is_plain):
        return refused
    _, make = planned(leaf, job, job.arrays[leaf.index], "axes")
    if make is None and not job.counts_on_cpu:
        return refusals.graph_refusal(leaf, job) or _NO_KERNEL
    if graph.has_integers and (make is None or refusals.block_refusal(leaf, job)):
        return refusals.block_refusal(leaf, job) or _NO_KERNEL
    if graph.is_plain and not graph.has_integers and make is not None:
        return Refusal("the kernel has refused its layout", is_routine=True)
    shapes = tuple(tuple(x.shape) for x in leaf.take(job))
    how = "a kernel on row-major copies" if graph.is_plain and make else summary(make)
    return Route(Staged, "staged", how, (jobs.kernel_of(leaf, job), shapes))


def refusal(leaf: Leaf, job: Job, reads_counts: bool = False) -> Refusal | None:
    has_counts = reads_counts or job.counts_on_cpu
    on_device = "cpu" not in leaf.backend.targets(leaf.take(job)) and has_counts
    if refused := refusals.graph_refusal(leaf, job, on_device):
        return refused
    is_simple = leaf.traced.is_plain and not refusals.broadcast_refusal(leaf, job)
    if is_simple or "cond" in leaf.traced.ops:
        return Refusal("it needs no stacks, or it branches", is_routine=True)
    return None


def summary(make: object) -> str:
    return "library calls on stacks of equal shapes" + ", between kernels" * (make is not None)


def planned(
    leaf: Leaf, job: Job, like: Array, reach: Reach
) -> tuple[Cut, Callable[..., Batch] | None]:
    """Cut a leaf's graph, and find what compiles its pieces."""
    parts = cut(leaf.traced, reach)
    make = batch_maker(leaf, job, like, [x.graph for x in parts.kernels])
    return (cut(leaf.traced, "nothing") if make is None else parts), make


class Staged(Runner):
    """The leaves share a device, a formula, a graph and their shapes. Any strides will do.

    Args:
        shapes: Those of a leaf's whole arrays, if the job has only parts of them.
    """

    reach: Reach = "axes"

    def __init__(self, leaves: Sequence[Leaf], job: Job, shapes: Sequence[Shape] = ()) -> None:
        self._leaves, self._backend, param = leaves, leaves[0].backend, job.arrays[leaves[0].index]
        shapes = shapes or [tuple(x.shape) for x in leaves[0].take(job)]
        self._shapes = shapes
        self._cut, self._make = planned(leaves[0], job, param, self.reach)
        self._library, self._size = Library(self._cut, shapes[0]), math.prod(shapes[0])
        room = STACK_ELEMENTS["cpu" in self._backend.targets([param])]
        # A power of two, since a library gives each of its threads whole matrices.
        self._height = 1 << max(0, (room // max(1, *map(math.prod, shapes))).bit_length() - 1)
        self._batches: dict[tuple[Piece, int], Batch] = {}

    # What differs for parameters that are sharded

    def _shards(self, count: int) -> Shards | None:
        return None

    def _collected(self, stack: Array, array: int | None) -> Array:
        """Return the whole arrays that are this process's to compute, given its parts of all.

        Args:
            array: Which of a leaf's arrays they are placed like. None is for scalars.
        """
        return stack

    def _returned(self, stack: Array, array: int | None, count: int) -> Array:
        """Undo that."""
        return stack

    def _share(self, count: int) -> int:
        """Say how many of `count` parameters are this process's to compute."""
        return count

    def prepare(self, job: Job) -> Commit:
        commits = []
        for cohort in self._cohorts(job):
            for start in range(0, len(cohort), self._height):
                with computing(cohort[start], job) as xp:
                    commits.append(self._stack(xp, cohort[start : start + self._height], job))
        return jobs.in_turn(commits)

    def _cohorts(self, job: Job) -> list[Sequence[Leaf]]:
        """Group the leaves that may share a stack, for which the library has only one count."""
        if not job.counts_on_cpu:  # where nobody can tell which are equal without waiting
            return [[x] for x in self._leaves] if self._library.needs_count else [self._leaves]
        by_count = defaultdict(list)
        for leaf in self._leaves:
            by_count[int(job.counts[leaf.count])].append(leaf)
        return list(by_count.values())

    def _stack(self, xp: EagerNamespace, leaves: Sequence[Leaf], job: Job) -> Commit:
        backend, parts, count = self._backend, self._cut, len(leaves)
        scalars = job.formula(leaves[0]).scalars
        t: Any  # the counts as a kernel takes them
        if job.counts_on_cpu:
            t = updates = int(job.counts[leaves[0].count])
        else:
            t = (job.counts, np.array([leaf.count for leaf in leaves]))
            updates = job.counts[leaves[0].count] if self._library.needs_count else 0
        positions = list(zip(*(leaf.arrays for leaf in leaves), strict=True))
        old = [[job.arrays[position] for position in column] for column in positions]
        dense = {
            index: list(map(backend.row_major, old[parts.graph.nodes[index].value]))
            for index in parts.graph.arrays
            if any(index in piece.holds for piece in parts.kernels)
        }
        kernel = partial(self._stored, old[0], dense, scalars, t)
        given = {} if parts.head is None else kernel(parts.head, {})
        for index in (index for index in parts.given if index not in given):
            column = old[parts.graph.nodes[index].value]
            given[index] = column[0][None] if count == 1 else backend.xp.stack(column)
        results = self._middle(xp, given, scalars, updates, count, kernel)
        new = {
            a: old[a] if job.inplace else list(map(backend.empty_like, old[a]))
            for a, _ in parts.graph.outputs
        }
        copies: list[tuple[Array, Array]] = []
        for a, node in parts.copied:
            stack = backend.xp.reshape(results[node], (results[node].shape[0], *self._shapes[a]))
            copies += zip(new[a], _rows(self._returned(stack, a, count)), strict=True)
        finish = None
        if parts.tail is not None:
            sources = self._sources(parts.tail, dense, results, count)
            targets = []
            for position, _ in parts.tail.graph.outputs:
                wanted = new[parts.graph.nodes[parts.tail.holds[position]].value]
                written = sources[position] if job.inplace else list(map(backend.row_major, wanted))
                targets.append(written)
                copies += [(x, y) for x, y in zip(wanted, written, strict=True) if x is not y]
            finish = self._start(parts.tail, sources, targets, scalars, t)

        def commit() -> None:
            if finish is not None:
                finish()
            for target, value in copies:
                backend.write(target, value)
            for a, arrays in new.items():
                if job.inplace:
                    backend.mark_written(arrays)
                else:
                    job.results.update(zip(positions[a], arrays, strict=True))

        return commit

    def _sources(
        self, tail: Piece, dense: dict[int, _Column], results: dict[int, Array], count: int
    ) -> list[_Column]:
        """Return what the last kernel reads: the leaves' arrays, and the library's results."""

        def unstacked(index: int) -> _Column:
            like = 0 if self._cut.graph.nodes[index].axes else None
            return _rows(self._backend.row_major(self._returned(results[index], like, count)))

        return [dense.get(index) or unstacked(index) for index in tail.holds]

    def _stored(
        self,
        params: _Column,
        dense: dict[int, _Column],
        scalars: Sequence[Any],
        t: Any,
        piece: Piece,
        stacks: dict[int, Array],
    ) -> dict[int, Array]:
        """Run a kernel on the leaves' arrays and on `stacks`. Return the stacks it writes."""
        backend, param, new = self._backend, params[0], {}
        for index in piece.writes:
            node = self._cut.graph.nodes[index]
            shape = shape_of(node.axes, tuple(param.shape)) or (1,) * param.ndim
            dtype = backend.dtype(node.dtype if node.axes else "float64")
            new[index] = backend.xp.empty((len(params), *shape), dtype=dtype, **backend.at(param))
        rows = dense | {i: _rows(backend.row_major(x)) for i, x in (stacks | new).items()}
        self._start(
            piece, [rows[i] for i in piece.holds], [rows[i] for i in piece.writes], scalars, t
        )()
        return new

    def _middle(
        self,
        xp: EagerNamespace,
        given: dict[int, Array],
        scalars: Sequence[Any],
        t: Any,
        count: int,
        kernel: Callable[[Piece, dict[int, Array]], dict[int, Array]],
    ) -> dict[int, Array]:
        graph, wanted = self._cut.graph, self._library.scalars
        for index in given:
            node = graph.nodes[index]
            like = node.value if node.op == "array" else 0 if node.axes else None
            given[index] = self._collected(given[index], like)
        known = graph.given(map(xp.number, scalars), t=xp.number(t), size=xp.number(self._size))
        numbers = dict(zip(wanted, graph.evaluate(xp, known, wanted), strict=True))
        results = self._library.run(xp, numbers, given, self._share(count), kernel)
        # An input may be overwritten before what shares its memory is read.
        return {i: self._backend.copy(x) if i in self._cut.views else x for i, x in results.items()}

    def _start(
        self,
        piece: Piece,
        sources: list[_Column],
        targets: list[_Column],
        scalars: Sequence[Any],
        t: Any,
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
            )
        located = array("Q", self._backend.addresses(arrays)).tobytes()
        return self._batches[piece, count].start(scalars, t, located, (param, arrays))


def _rows(stack: Array) -> _Column:
    return [stack[i, ...] for i in range(stack.shape[0])]
