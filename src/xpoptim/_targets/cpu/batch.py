"""Running one compiled graph over many tensors in CPU memory."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from xpoptim._backends import Backend
from xpoptim._backends.numpy import addresses
from xpoptim._ir.graph import Graph
from xpoptim._ir.grid import merge_axes
from xpoptim._targets.cpu import threads, tiles
from xpoptim._targets.cpu.fields import Field
from xpoptim._targets.kernel import Shards
from xpoptim._util.typing import Shape

_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}

Table = npt.NDArray[Any]


class _Argument:
    """The argument of each pass, with the memory that they write. One step at a time uses it."""

    def __init__(self, fields: Table, uniforms: Table, partials: int, room: int, t: int) -> None:
        self.uniforms, self.partials, self._room = uniforms, np.empty(partials), np.empty(room)
        self.counts = uniforms[:, t]
        self.fields = fields
        self._t, self._has_own_scalars = t, False
        self._pack_first_row = partial(struct.Struct(f"{t}d").pack_into, uniforms.data, 0)
        own = addresses([uniforms, self.partials, self._room])
        fields[:, Field.UNIFORMS : Field.ADDRESSES] = own
        self.addresses = addresses(list(fields))

    def set_scalars(self, scalars: tuple[float, ...] | Table) -> None:
        """Take those of all tensors, or a row for each."""
        are_own = isinstance(scalars, np.ndarray)
        if are_own != self._has_own_scalars:
            self.fields[:, Field.OWN_SCALARS] = self._has_own_scalars = are_own
        if are_own:
            self.uniforms[:, : self._t] = scalars
        else:
            self._pack_first_row(*scalars)


class Batch:
    """A `kernel.Batch` on the CPU's threads."""

    def __init__(
        self,
        graph: Graph,
        sizes: Sequence[int] | Table,
        sources: Table,
        targets: Table,
        backend: Backend,
        shards: Shards | None = None,
        shapes: Sequence[Shape] | None = None,
        constants: npt.ArrayLike = (),
    ) -> None:
        from xpoptim._targets.cpu import machine  # which loads LLVM

        graph, lengths = merge_axes(graph, sizes, shapes)
        self._nodes, self._index = graph.nodes, graph.index
        self._kernels = machine.compile_graph(graph, machine.this_cpu())
        self._backend, self._shards = backend, shards
        self._idle: list[_Argument] = []

        self._reading = sum(not kernel.work.writes for kernel in self._kernels)
        self._tiles, grids, self._room = tiles.cut(graph, lengths)
        self._tables = [np.ascontiguousarray(x, np.int64) for x in (sources, targets, grids)]
        self._fields = np.zeros((len(self._kernels), len(Field)), np.int64)
        self._fields[:, Field.CHUNK_COUNT] = chunks = [len(x.table) for x in self._tiles]
        self._fields[:, Field.TENSOR_COUNT] = len(lengths)
        self._fields[:, Field.CHUNKS] = addresses([x.table for x in self._tiles])
        self._fields[:, Field.SOURCES : Field.UNIFORMS] = addresses(self._tables)
        self._whole = [
            [index for index in kernel.work.reductions if not graph.nodes[index].axes]
            for kernel in self._kernels
        ]
        self._partials = max(chunks) * max(map(len, self._whole))

        self._t = graph.inputs["t"]  # the rule's scalars come before it
        self._uniforms = np.zeros((len(sizes), len(graph.nodes)))
        self._uniforms[:, graph.inputs["size"]] = sizes if shards is None else shards.sizes
        if graph.own:
            self._uniforms[:, graph.own] = constants
        if graph.index is not None and shards is not None:
            self._uniforms[:, graph.index] = shards.firsts

    def start(
        self,
        scalars: tuple[float, ...] | Table,
        t: Any,
        located: bytes,
        owners: object,
        firsts: Table | None = None,
    ) -> Callable[[], None]:
        """With `firsts`, for a graph with no reduction, there are only so many tensors this time.

        They are parts of a larger one, and these are the indices at which they start.
        """
        try:
            argument = self._idle.pop()
        except IndexError:  # the first step, or one beside another thread's
            argument = _Argument(
                self._fields.copy(), self._uniforms.copy(), self._partials, self._room, self._t
            )
        argument.set_scalars(scalars)
        argument.counts[...] = t
        if firsts is not None:
            used = len(firsts)
            if self._index is not None:
                argument.uniforms[:used, self._index] = firsts
            argument.fields[0, Field.TENSOR_COUNT] = used
            argument.fields[0, Field.CHUNK_COUNT] = self._tiles[0].table[:, 0].searchsorted(used)
        for number in range(self._reading):
            self._run(number, argument, located, owners)

        def finish() -> None:
            for number in range(self._reading, len(self._kernels)):
                self._run(number, argument, located, owners)
            self._idle.append(argument)

        return finish

    def _run(self, number: int, argument: _Argument, located: bytes, owners: object) -> None:
        kernel, address = self._kernels[number], argument.addresses[number]
        kernel.prepare(address, located)
        if not kernel.work.varying:
            return
        if (size := self._tiles[number].size) < threads.SERIAL_BELOW:
            kernel.sweep(address)
        else:
            # A helper thread keeps the code and the arrays alive, even if this one is interrupted.
            def sweep(owners: object = (owners, located, argument, self)) -> None:
                kernel.sweep(address)

            threads.spread(sweep, kernel.sweep_address, address, size, self._backend.threads())
        if self._whole[number]:
            self._combine(number, argument.partials, argument.uniforms)

    def _combine(self, number: int, partials: Table, uniforms: Table) -> None:
        whole, chunks = self._whole[number], self._tiles[number]
        columns = partials[: len(chunks.table) * len(whole)].reshape(-1, len(whole)).T
        ops = [self._nodes[node].op for node in whole]
        with np.errstate(all="ignore"):
            for node, op, column in zip(whole, ops, columns, strict=True):
                uniforms[:, node] = _COMBINE[op].reduceat(column, chunks.firsts)
        if self._shards is not None:
            self._shards.combine(uniforms, whole, ops)
