"""Running one compiled graph over many tensors in host memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from xpoptim._backends import Backend
from xpoptim._backends.numpy import addresses
from xpoptim._compiler.cpu import machine, threads
from xpoptim._compiler.cpu.emit import Job
from xpoptim._compiler.graph import Graph
from xpoptim._compiler.passes import Pass

_CHUNK = 1 << 15  # elements that a thread claims at a time
_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}

Table = npt.NDArray[Any]


class _Job:
    """A kernel's argument, with the tables that it points to. One step at a time uses it."""

    def __init__(self, chunks: Table, uniforms: Table, partials: int) -> None:
        self.uniforms, self.partials, self._chunks = uniforms, np.empty(partials), chunks
        self.scalars: object = None
        self.sources = self.targets = chunks
        self._fields = np.zeros(len(Job), np.int64)
        self._fields[[Job.CHUNK_COUNT, Job.TENSOR_COUNT]] = len(chunks), len(uniforms)
        tables = addresses([chunks, uniforms, self.partials])
        self._fields[[Job.CHUNKS, Job.UNIFORMS, Job.PARTIALS]] = tables
        (self.address,) = addresses([self._fields])

    def shorten(self, tensors: int, chunks: Any) -> None:
        self._fields[Job.TENSOR_COUNT], self._fields[Job.CHUNK_COUNT] = tensors, chunks

    def point_at(self, sources: Table, targets: Table) -> None:
        self.sources, self.targets = sources, targets
        self._fields[Job.SOURCES], self._fields[Job.TARGETS] = addresses([sources, targets])


class Batch:
    """A kernel, and how tensors of the given sizes are cut into chunks for it."""

    def __init__(self, graph: Graph, sizes: Sequence[int], backend: Backend) -> None:
        self._nodes = graph.nodes
        self._stages = machine.compile_graph(graph, machine.host())
        self._backend = backend
        self._idle: list[_Job] = []

        lengths = np.array(sizes, np.int64)
        self._size = int(lengths.sum())
        pieces = np.maximum(1, -(-lengths // _CHUNK))  # an empty tensor still has its reductions
        self._first_chunks = pieces.cumsum() - pieces
        tensors = np.repeat(np.arange(len(sizes), dtype=np.int64), pieces)
        starts = (np.arange(len(tensors)) - self._first_chunks[tensors]) * _CHUNK
        stops = np.minimum(starts + _CHUNK, lengths[tensors])
        self._chunks = np.stack([tensors, starts, stops], axis=1)
        self._partials = len(tensors) * max(len(stage.work.reductions) for stage in self._stages)

        # The graph begins with the rule's scalars, then t, then the size.
        self._t = sum(node.op == "scalar" for node in graph.nodes) - 2
        self._uniforms = np.zeros((len(sizes), len(graph.nodes)))
        self._uniforms[:, self._t + 1] = lengths

    def start(
        self,
        scalars: tuple[float, ...],
        t: Any,
        sources: Table,
        targets: Table,
        owners: object,
        used: int | None = None,
    ) -> Callable[[], None]:
        """Run the passes that only read, and return the function that writes.

        Args:
            sources: Each tensor's input addresses, as a C-ordered int64 table.
            targets: Its output addresses, likewise.
            owners: Whatever keeps that memory alive.
            used: How many of the tensors there are this time, for a graph with no reduction.
        """
        try:
            job = self._idle.pop()
        except IndexError:  # the first step, or one beside another thread's
            job = _Job(self._chunks, self._uniforms.copy(), self._partials)
        if scalars is not job.scalars:
            job.uniforms[:, : self._t] = job.scalars = scalars
        job.uniforms[:, self._t] = t
        if sources is not job.sources or targets is not job.targets:
            job.point_at(sources, targets)
        if used is not None:
            job.shorten(used, np.searchsorted(self._chunks[:, 0], used))
        for stage in self._stages[:-1]:
            self._run(stage, job, owners)
            self._combine(stage.work, job.partials, job.uniforms)

        def finish() -> None:
            self._run(self._stages[-1], job, owners)
            self._idle.append(job)

        return finish

    def _run(self, stage: machine.Stage, job: _Job, owners: object) -> None:
        stage.prepare(job.address)
        if not stage.work.full:
            return
        if self._size < threads.SERIAL_BELOW:
            stage.sweep(job.address)
            return

        # A helper thread keeps the code and the arrays alive, even if this one is interrupted.
        def sweep(owners: object = owners) -> None:
            stage.sweep(job.address)

        threads.spread(sweep, stage.sweep_address, job.address, self._size, self._backend.threads())

    def _combine(self, work: Pass, partials: Table, uniforms: Table) -> None:
        width = len(work.reductions)
        columns = partials[: len(self._chunks) * width].reshape(-1, width).T
        with np.errstate(all="ignore"):
            for node, column in zip(work.reductions, columns, strict=True):
                combine = _COMBINE[self._nodes[node].op]
                uniforms[:, node] = combine.reduceat(column, self._first_chunks)
        self._reduced(work, uniforms)

    def _reduced(self, work: Pass, uniforms: Table) -> None:
        """See the totals of a pass, one row per tensor, before anything uses them."""
