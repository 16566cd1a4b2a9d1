"""Running one compiled graph over many tensors in host memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from xpoptim._backends import Backend
from xpoptim._backends.numpy import addresses
from xpoptim._ir.graph import Graph
from xpoptim._ir.passes import Pass
from xpoptim._targets.cpu import threads
from xpoptim._targets.cpu.emit import Compiled, Field
from xpoptim._targets.kernel import Shards

_CHUNK = 1 << 15  # elements that a thread claims at a time
_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}

Table = npt.NDArray[Any]


class _Argument:
    """A kernel's argument, with the tables that it points to. One step at a time uses it."""

    def __init__(self, tables: Sequence[Table], uniforms: Table, partials: int, t: int) -> None:
        self.uniforms, self.partials = uniforms, np.empty(partials)
        self.counts = uniforms[:, t]
        self.scalars: object = None
        self.fields = np.zeros(len(Field), np.int64)
        self.fields[[Field.CHUNK_COUNT, Field.TENSOR_COUNT]] = len(tables[0]), len(uniforms)
        self.fields[Field.CHUNKS : Field.ADDRESSES] = addresses([*tables, uniforms, self.partials])
        (self.address,) = addresses([self.fields])


class Batch:
    """A `kernel.Batch`: how its tensors are cut into chunks for threads."""

    def __init__(
        self,
        graph: Graph,
        sizes: Sequence[int] | Table,
        sources: Table,
        targets: Table,
        backend: Backend,
        shards: Shards | None = None,
    ) -> None:
        from xpoptim._targets.cpu import machine  # which loads LLVM

        self._nodes = graph.nodes
        self._kernels = machine.compile_graph(graph, machine.host())
        self._backend, self._shards = backend, shards
        self._idle: list[_Argument] = []

        lengths = np.array(sizes, np.int64)
        self._size = int(lengths.sum())
        pieces = np.maximum(1, -(-lengths // _CHUNK))  # an empty tensor still has its reductions
        self._first_chunks = pieces.cumsum() - pieces
        tensors = np.repeat(np.arange(len(sizes), dtype=np.int64), pieces)
        starts = (np.arange(len(tensors)) - self._first_chunks[tensors]) * _CHUNK
        stops = np.minimum(starts + _CHUNK, lengths[tensors])
        self._chunks = np.stack([tensors, starts, stops], axis=1)
        self._tables = [np.ascontiguousarray(x, np.int64) for x in (self._chunks, sources, targets)]
        self._partials = len(tensors) * max(len(kernel.work.reductions) for kernel in self._kernels)

        self._t = graph.inputs["t"]  # the rule's scalars come before it
        self._uniforms = np.zeros((len(sizes), len(graph.nodes)))
        self._uniforms[:, graph.inputs["size"]] = lengths if shards is None else shards.sizes

    def start(
        self,
        scalars: tuple[float, ...],
        t: Any,
        located: bytes,
        owners: object,
        used: int | None = None,
    ) -> Callable[[], None]:
        """`used` is how many of the tensors there are this time, for a graph with no reduction."""
        try:
            argument = self._idle.pop()
        except IndexError:  # the first step, or one beside another thread's
            argument = _Argument(self._tables, self._uniforms.copy(), self._partials, self._t)
        if scalars is not argument.scalars:
            argument.uniforms[:, : self._t] = argument.scalars = scalars
        argument.counts[...] = t
        if used is not None:
            chunks = np.searchsorted(self._chunks[:, 0], used)
            argument.fields[Field.TENSOR_COUNT], argument.fields[Field.CHUNK_COUNT] = used, chunks
        for kernel in self._kernels[:-1]:
            self._run(kernel, argument, located, owners)
            self._combine(kernel.work, argument.partials, argument.uniforms)

        def finish() -> None:
            self._run(self._kernels[-1], argument, located, owners)
            self._idle.append(argument)

        return finish

    def _run(self, kernel: Compiled, argument: _Argument, located: bytes, owners: object) -> None:
        kernel.prepare(argument.address, located)
        if not kernel.work.varying:
            return
        if self._size < threads.SERIAL_BELOW:
            kernel.sweep(argument.address)
            return

        # A helper thread keeps the code and the arrays alive, even if this one is interrupted.
        def sweep(owners: object = (owners, located)) -> None:
            kernel.sweep(argument.address)

        threads.spread(
            sweep, kernel.sweep_address, argument.address, self._size, self._backend.threads()
        )

    def _combine(self, work: Pass, partials: Table, uniforms: Table) -> None:
        width = len(work.reductions)
        columns = partials[: len(self._chunks) * width].reshape(-1, width).T
        with np.errstate(all="ignore"):
            for node, column in zip(work.reductions, columns, strict=True):
                combine = _COMBINE[self._nodes[node].op]
                uniforms[:, node] = combine.reduceat(column, self._first_chunks)
        if self._shards is not None:
            ops = [self._nodes[node].op for node in work.reductions]
            self._shards.combine(uniforms, work.reductions, ops)
