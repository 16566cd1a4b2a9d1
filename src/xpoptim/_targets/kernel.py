"""What the CPU and CUDA targets share: one compiled graph that reaches many arrays by address."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from xpoptim._ir.constants import Lifted, lift_unless_elementwise
from xpoptim._ir.grid import renumber_axes
from xpoptim._targets.job import Commit, Job, Leaf, Runner, Terms, join_rows
from xpoptim._util.lists import picker
from xpoptim._util.typing import Array, Shape


class Shards(Protocol):
    """The whole tensors of which a kernel has this process's parts.

    Attributes:
        firsts: The index, in each, of the part's first element.
    """

    sizes: list[int]
    firsts: list[int]

    def combine(self, table: Any, columns: Sequence[int], ops: Sequence[str]) -> None:
        """Reduce some columns of a table, which has a row per tensor, over all processes."""


class Batch(Protocol):
    """A kernel, set up for tensors of fixed sizes.

    It is made from a graph, those sizes, the places of each tensor's inputs in a step's list of
    addresses, likewise those of its outputs, a backend, and any `Shards`. A graph that
    `needs_shapes` takes them as `shapes`, and its arrays must be in row-major order. One with `own`
    nodes takes `constants`: a row for each tensor, or one for all.
    """

    def start(self, scalars: Any, t: Any, located: bytes, owners: tuple[Any, ...]) -> Commit:
        """Run the passes that only read, and return the function that writes.

        Args:
            t: Each tensor's count; or a vector on the device, and where each is in it.
            located: The list of addresses, as int64.
            owners: Whatever keeps that memory alive. The first is one of the arrays.
        """


def in_memory_order(leaf: Leaf, job: Job) -> tuple[Lifted, Shape]:
    """Return a leaf's graph and shape, with the axes arranged to make its arrays row-major."""
    lifted, param = lift_unless_elementwise(leaf.traced), job.arrays[leaf.index]
    if not lifted.graph.broadcasts:
        return lifted, param.shape
    layout = leaf.backend.layout(param)
    assert layout is not None
    order = layout.order() or ()
    axes = tuple(len(layout.shape) - 1 - axis for axis in order)
    shape = tuple(layout.shape[axis] for axis in reversed(order))
    return Lifted(renumber_axes(lifted.graph, axes), lifted.constants), shape


def _list_constants(leaves: Sequence[Leaf]) -> list[tuple[float, ...]]:
    return [lift_unless_elementwise(leaf.traced).constants for leaf in leaves]


class Kernel(Runner):
    """The leaves, which are dense, share a backend and a graph `in_memory_order`.

    They share a formula too, unless the batch takes a row of scalars for each tensor.
    """

    def __init__(
        self,
        make: Callable[..., Batch],
        leaves: Sequence[Leaf],
        job: Job,
        shards: Shards | None = None,
    ) -> None:
        table = join_rows([leaf.row for leaf in leaves], 2 + len(leaves[0].arrays))
        written = table.take([2 + array for array, _ in leaves[0].traced.outputs], axis=1)
        sources, targets = job.address_indices[table[:, 2:]], job.address_indices[written]
        if not job.inplace:  # the new arrays' addresses follow the job's own
            targets = job.address_indices.max() + 1 + np.arange(written.size).reshape(written.shape)
        self._backend = leaves[0].backend
        graph = in_memory_order(leaves[0], job)[0].graph
        shapes = [in_memory_order(leaf, job)[1] for leaf in leaves] if graph.needs_shapes else None
        constants = _list_constants(leaves) if graph.own else ()
        self._batch = make(
            graph, table[:, 1], sources, targets, self._backend, shards, shapes, constants
        )
        self._counts = table[:, 0].copy()
        chosen = [job.choices[leaf.index] for leaf in leaves]
        self._formulas = sorted(set(chosen))
        self._rows = np.searchsorted(self._formulas, chosen) if len(self._formulas) > 1 else None
        self._counts_on_cpu = job.counts_on_cpu
        self._written: list[int] = written.ravel().tolist()
        self._pick_written = picker(self._written)

    def prepare(self, job: Job) -> Commit:
        if job.terms is not None:
            return self._prepare_terms(job, job.terms)
        backend, inplace = self._backend, job.mode == "inplace"
        written, located = self._pick_written(job.arrays), job.addresses
        if not inplace:
            written = tuple(map(backend.empty_like, written))
            located += array("Q", backend.addresses(written)).tobytes()
        write = self._start(job, located, written)

        def commit() -> None:
            if inplace:
                backend.mark_written(written)
            else:
                job.results.update(zip(self._written, written, strict=True))
            write()

        return commit

    def _prepare_terms(self, job: Job, terms: Terms) -> Commit:
        vector = self._backend.scratch(len(self._written), job.arrays[self._written[0]])
        (first,) = self._backend.addresses([vector])
        addresses = first + 8 * np.arange(len(self._written), dtype=np.int64)
        terms.append((self._written, vector))
        return self._start(job, job.addresses + addresses.tobytes(), (vector,))

    def _start(self, job: Job, located: bytes, written: tuple[Array, ...]) -> Commit:
        t = job.counts[self._counts] if self._counts_on_cpu else (job.counts, self._counts)
        scalars: Any = job.formulas[self._formulas[0]].scalars
        if len(self._formulas) > 1:
            scalars = np.array([job.formulas[i].scalars for i in self._formulas])[self._rows]
        return self._batch.start(scalars, t, located, (written[0], job.arrays, written))
