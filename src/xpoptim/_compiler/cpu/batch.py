"""Running one compiled graph over many tensors in host memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from xpoptim._backends import Backend
from xpoptim._backends.numpy import addresses
from xpoptim._compiler.cpu import machine, threads
from xpoptim._compiler.graph import Graph
from xpoptim._compiler.passes import Pass

_CHUNK = 1 << 15  # elements that a thread claims at a time
_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}

Table = npt.NDArray[Any]


class Batch:
    """A kernel, and how tensors of the given sizes are cut into chunks for it."""

    def __init__(self, graph: Graph, sizes: Sequence[int], backend: Backend) -> None:
        self._nodes = graph.nodes
        self._stages = machine.compile_graph(graph, machine.host())
        self._backend = backend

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
        self, scalars: Sequence[float], t: Any, sources: Table, targets: Table, owners: object
    ) -> tuple[Table, Callable[[], None]]:
        """Run the passes that only read.

        Args:
            sources: Each tensor's input addresses, as a C-ordered int64 table.
            targets: Its output addresses, likewise.
            owners: Whatever keeps that memory alive.

        Returns:
            The table of uniform values by tensor and node, and the function that writes.
        """
        uniforms = self._uniforms.copy()
        uniforms[:, : self._t] = scalars
        uniforms[:, self._t] = t
        partials = np.empty(self._partials)
        tables = [self._chunks, sources, targets, uniforms, partials]
        job = np.array([0, len(self._chunks), len(uniforms), *addresses(tables)], np.int64)
        (address,) = addresses([job])

        def run(stage: machine.Stage, memory: object = (job, tables, owners)) -> None:
            stage.prepare(address)
            if self._size < threads.SERIAL_BELOW:
                stage.sweep(address)
                return

            # A helper thread keeps the code and the arrays alive, even if this one is interrupted.
            def sweep(memory: object = memory) -> None:
                stage.sweep(address)

            threads.spread(sweep, stage.sweep_address, address, self._size, self._backend.threads())

        for stage in self._stages[:-1]:
            run(stage)
            self._combine(stage.work, partials, uniforms)
        return uniforms, lambda: run(self._stages[-1])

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
