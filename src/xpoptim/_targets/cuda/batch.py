"""Packing many tensors into the arguments of a few launches, and queueing those.

A step's kernels share one workspace of float64. It holds, in this order:

1. a row for each tensor, with the uniform value of each node;
2. a row for each block, with its total of each reduction;
3. each tensor's buffers, if the graph works along axes.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from xpoptim._backends import NUMPY, Backend
from xpoptim._ir.graph import Graph
from xpoptim._ir.grid import list_spanned_axes, merge_axes
from xpoptim._ir.passes import split
from xpoptim._targets.cuda import emit, structs
from xpoptim._targets.job import Commit, Ints
from xpoptim._targets.kernel import Shards
from xpoptim._util.typing import Array, Shape

_WORD = 8  # bytes in a pointer, and in an element of the workspace


class _Call(NamedTuple):
    """One function on the tensors of one launch."""

    function: Any
    blocks: int
    launch: int


class _Packing:
    """Where each tensor lies in the launches and in the workspace. No step changes it.

    Tensors fill the launches in order, so only the last launch has seats to spare. No kernel reads
    those: it stops at `tensor_count`.

    Attributes:
        template: Each `Launch`, but for addresses, scalars and counts. Its `uniforms` and
            `partials` are offsets in the workspace, in bytes.
        seats: The number of tensors in the fullest launch.
        blocks: For each launch, the number of blocks in a sweep.
        workspace_size: In elements.
    """

    def __init__(
        self, graph: Graph, sizes: Ints, grid: Ints, shards: Shards | None, constants: npt.ArrayLike
    ) -> None:
        macros = emit.define_macros(graph)
        self.tensor_count = len(sizes)
        self.seats = min(macros["CAPACITY"], self.tensor_count)
        launch_of = np.arange(self.tensor_count) // self.seats
        first_tensors = np.arange(0, self.tensor_count, self.seats)

        # An empty tensor has a block too, since it still has reductions.
        blocks = np.maximum(1, _divide_up(sizes, emit.CHUNK))
        blocks_before = blocks.cumsum() - blocks
        first_blocks = blocks_before[first_tensors]
        self.blocks: list[int] = np.add.reduceat(blocks, first_tensors).tolist()

        # A kernel numbers tensors and blocks from 0, so each launch points at its own first rows.
        totals_per_block = max(len(work.reductions) for work in split(graph))
        partials_start = self.tensor_count * len(graph.nodes)
        uniforms = first_tensors * len(graph.nodes)
        partials = partials_start + first_blocks * totals_per_block
        self.workspace_size = partials_start + int(blocks.sum()) * totals_per_block

        tensors = np.zeros(self.tensor_count, structs.tensor_dtype(macros))
        tensors["size"] = sizes
        tensors["whole_size"] = sizes if shards is None else shards.sizes
        tensors["first_block"] = blocks_before - first_blocks[launch_of]
        if graph.index is not None and shards is not None:
            tensors["first_index"] = shards.firsts
        if graph.own:
            tensors["constants"] = constants
        if graph.needs_shapes:
            buffer_sizes = _size_buffers(graph, grid)
            buffer_ends = self.workspace_size + buffer_sizes.cumsum().reshape(buffer_sizes.shape)
            # A kernel finds a buffer from its launch's `uniforms`, so only that pointer varies.
            buffer_offsets = buffer_ends - buffer_sizes - uniforms[launch_of, None]
            tensors["grid"] = np.hstack([grid, buffer_offsets])
            self.workspace_size += int(buffer_sizes.sum())

        self.template = np.zeros(len(first_tensors), structs.launch_dtype(macros))
        self.template["tensor_count"] = np.bincount(launch_of)
        self.template["uniforms"] = _WORD * uniforms
        self.template["partials"] = _WORD * partials
        self.template["tensors"][:, : self.seats] = self.seat_rows(tensors)

    def seat_rows(self, rows: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """Arrange a row for each tensor by launch and by seat. Spare seats get zeros."""
        seated = np.zeros((len(self.blocks) * self.seats, *rows.shape[1:]), rows.dtype)
        seated[: self.tensor_count] = rows
        return seated.reshape(len(self.blocks), self.seats, *rows.shape[1:])


def _divide_up(dividends: Ints, divisor: int) -> Ints:
    return (dividends + divisor - 1) // divisor


def _size_buffers(graph: Graph, grid: Ints) -> Ints:
    """Return the number of elements in each buffer, with a row for each tensor."""
    buffers = emit.buffers(graph)
    sizes = np.zeros((len(grid), len(buffers)), np.int64)
    for column, (index, pass_axes) in enumerate(buffers):
        result_axes = graph.nodes[index].axes
        results = grid[:, list_spanned_axes(graph, result_axes)].prod(axis=1)
        terms = grid[:, list_spanned_axes(graph, pass_axes & ~result_axes)].prod(axis=1)
        layers = _divide_up(terms, emit.layer_depth(pass_axes, result_axes))
        sizes[:, column] = results * layers
    return sizes


class _Arguments:
    """The launches of one step at a time. Addresses and scalars are written only if they are new.

    The driver copies a `Launch` as it is queued, so the next step may overwrite it at once.

    Attributes:
        calls: For each pass, what `driver.launch` takes.
        scalars: The tuple whose values the launches hold, if they need not be written again.
    """

    def __init__(
        self, packing: _Packing, sources: Ints, targets: Ints, calls: list[list[_Call]]
    ) -> None:
        launches = packing.template.copy()
        tensors = launches["tensors"][:, : packing.seats]
        self._uniforms_offsets = packing.template["uniforms"]
        self._partials_offsets = packing.template["partials"]

        # Views of `launches`, which keep it alive. Taking a field costs as much as writing it.
        self._tensor_counts = tensors["count"]
        self._uniforms = launches["uniforms"]
        self._partials = launches["partials"]
        self._counts = launches["counts"]
        self._scalar_values = launches["scalars"]["value"]
        self._scalar_addresses = launches["scalars"]["on_device"]

        # A tensor starts with `sources` and `targets`. NumPy copies them much faster as one item.
        self._address_indices = packing.seat_rows(np.hstack([sources, targets]))
        self._address_item = np.dtype((np.void, _WORD * self._address_indices.shape[-1]))
        self._addresses = tensors.getfield(self._address_item)[..., None]

        # Two views of one buffer, which takes counts in the tensors' order and gives them seats.
        self._seated_counts = np.zeros(tensors.shape, np.int32)
        self._ordered_counts = self._seated_counts.reshape(-1)[: packing.tensor_count]

        # The driver takes the address of a list of pointers to a function's arguments. Each
        # function has one argument, so each element of this vector is such a list.
        (first_launch,) = NUMPY.addresses([launches])
        self._pointers = first_launch + launches.itemsize * np.arange(len(launches))
        (first_list,) = NUMPY.addresses([self._pointers])
        self.calls = [
            [(call.function, call.blocks, first_list + _WORD * call.launch) for call in of_pass]
            for of_pass in calls
        ]

        # What was written last.
        self.scalars: Sequence[Any] | None = None
        self._located: bytes | None = None
        self._workspace: int | None = None
        self._counts_address = 0
        self._has_device_scalars = False

    def write_addresses(self, located: bytes, workspace: int) -> None:
        if located is not self._located:
            addresses = np.frombuffer(located, np.int64).take(self._address_indices)
            self._addresses[...] = addresses.view(self._address_item)
            self._located = located
        if workspace != self._workspace:
            self._uniforms[...] = self._uniforms_offsets + workspace
            self._partials[...] = self._partials_offsets + workspace
            self._workspace = workspace

    def write_counts(self, counts: Ints | int, address: int = 0) -> None:
        """Write each tensor's count or, with the address of a vector, its place in that."""
        self._ordered_counts[...] = counts
        self._tensor_counts[...] = self._seated_counts
        if address != self._counts_address:
            self._counts[...] = address
            self._counts_address = address

    def write_scalars(self, scalars: Sequence[Any], addresses: dict[int, int]) -> None:
        """Write the floats. `addresses` has, by position, where the others are on the device."""
        if self._has_device_scalars:
            self._scalar_addresses[...] = 0  # or an old address would overrule a new value
        self._has_device_scalars = bool(addresses)
        values = list(scalars)
        for position, address in addresses.items():
            values[position] = 0.0
            self._scalar_addresses[:, position] = address
        self._scalar_values[...] = values
        # An array may be a copy that lives for one step, so its address is never used again.
        self.scalars = None if addresses else scalars


class Batch:
    """A `kernel.Batch` on one GPU. Nothing is copied to it or read from it, and nothing waits."""

    def __init__(
        self,
        gpu: int,
        graph: Graph,
        sizes: Sequence[int] | Ints,
        sources: Ints,
        targets: Ints,
        backend: Backend,
        shards: Shards | None = None,
        shapes: Sequence[Shape] | None = None,
        constants: npt.ArrayLike = (),
    ) -> None:
        from xpoptim._targets.cuda import driver  # which loads NVIDIA's libraries

        graph, grid = merge_axes(graph, sizes, shapes)
        self._gpu = gpu
        self._graph = graph
        self._backend = backend
        self._shards = shards
        self._launch = partial(driver.launch, gpu)
        self._passes = split(graph)
        # The passes that write come last, so a step that fails before them has changed nothing.
        self._reading_passes = sum(not work.writes for work in self._passes)
        self._packing = _Packing(graph, np.array(sizes, np.int64), grid, shards, constants)

        # Functions come in the order in which they must run.
        calls: list[list[_Call]] = [[] for _ in self._passes]
        for name, function in driver.loaded(*emit.emit(graph), gpu).items():
            number, has_many_blocks = emit.parse_name(name)
            for launch, blocks in enumerate(self._packing.blocks):
                calls[number].append(_Call(function, blocks if has_many_blocks else 1, launch))
        self._make_arguments = partial(_Arguments, self._packing, sources, targets, calls)
        # A step owns its arguments from `start` to its commit, so two steps never share any.
        self._idle: list[_Arguments] = []

    def start(self, scalars: Any, t: Any, located: bytes, owners: tuple[Any, ...]) -> Commit:
        try:
            arguments = self._idle.pop()
        except IndexError:  # the first step, or one beside another thread's
            arguments = self._make_arguments()
        like = owners[0]
        workspace = self._backend.scratch(self._packing.workspace_size, like)
        temporaries = [workspace]
        arguments.write_addresses(located, self._backend.addresses(temporaries)[0])

        if type(t) is tuple:
            vector, places = t
            arguments.write_counts(places, self._locate(vector, "int32", like, temporaries))
        else:
            arguments.write_counts(t)

        if scalars is not arguments.scalars:
            addresses = {}
            for position, scalar in enumerate(scalars):
                if type(scalar) is not float:
                    addresses[position] = self._locate(scalar, "float64", like, temporaries)
            arguments.write_scalars(scalars, addresses)

        stream = self._backend.stream(self._gpu)

        def launch(numbers: range) -> None:
            for number in numbers:
                self._launch(stream, emit.THREADS, arguments.calls[number])
                if self._shards is not None and (reductions := self._passes[number].reductions):
                    self._combine_totals(self._shards, workspace, reductions)

        launch(range(self._reading_passes))

        # The default holds all the memory that the launches point to, until the last is queued.
        # From then on, the library hands it out again only to later work on the same stream.
        def commit(keep: object = (temporaries, owners)) -> None:
            launch(range(self._reading_passes, len(self._passes)))
            self._idle.append(arguments)

        return commit

    def _locate(self, x: Array, dtype: str, like: Array, temporaries: list[Array]) -> int:
        """Return the address of `x` as `dtype` on the GPU. `temporaries` keeps that memory."""
        backend = self._backend
        with backend.untracked(), backend.on_device(like):
            converted = backend.astype(backend.beside(x, like), backend.dtype(dtype))
        temporaries.append(converted)
        return backend.addresses([converted])[0]

    def _combine_totals(self, shards: Shards, workspace: Array, reductions: Sequence[int]) -> None:
        """Reduce a pass's totals over all processes, before the next pass reads them."""
        rows = self._packing.tensor_count
        columns = len(self._graph.nodes)
        uniforms = workspace[: rows * columns].reshape(rows, columns)
        ops = [self._graph.nodes[index].op for index in reductions]
        shards.combine(uniforms, reductions, ops)
