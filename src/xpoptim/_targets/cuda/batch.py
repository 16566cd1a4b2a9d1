"""Packing many tensors into the arguments of a few launches, and queueing those.

A step's kernels share one workspace of float64. It holds, in this order:

1. a row for each tensor, with the uniform value of each node;
2. a row for each block, with its total of each reduction;
3. the table of tensors;
4. each tensor's buffers, if the graph works along axes.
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
from xpoptim._targets.cuda import elements, emit, structs
from xpoptim._targets.job import Commit, Ints
from xpoptim._targets.kernel import Shards
from xpoptim._util.typing import Array, Shape

_WORD = 8  # bytes in a pointer, and in an element of the workspace


class _Call(NamedTuple):
    """One function, and the launch that has its argument."""

    function: Any
    blocks: int
    threads: int
    launch: int = 0


class _Packing:
    """Where each tensor lies in the launches and in the workspace. No step changes it.

    Tensors fill the launches in order, so only the last launch has seats to spare. No block reads
    those.

    Attributes:
        template: Each `Launch`, but for addresses, scalars and counts. The pointers in its `step`
            are offsets in the workspace, in bytes.
        seats: The number of tensors in the fullest launch.
        loads: The number in each.
        blocks: The number of blocks in a sweep.
        workspace_size: In elements.
    """

    def __init__(
        self,
        graph: Graph,
        macros: dict[str, int],
        sizes: Ints,
        grid: Ints,
        shards: Shards | None,
        constants: npt.ArrayLike,
    ) -> None:
        self.tensor_count = len(sizes)
        self.seats = min(macros["CAPACITY"], self.tensor_count)
        first_tensors = np.arange(0, self.tensor_count, self.seats)
        self.loads: list[int] = np.diff(first_tensors, append=self.tensor_count).tolist()

        # An empty tensor has a block too, since it still has reductions.
        blocks = np.maximum(1, _divide_up(sizes, emit.CHUNK))
        self.blocks = int(blocks.sum())

        tensors = np.zeros(self.tensor_count, structs.tensor_dtype(macros))
        totals_per_block = max(len(work.reductions) for work in split(graph))
        partials_start = self.tensor_count * len(graph.nodes)
        tensors_start = partials_start + self.blocks * totals_per_block
        self.workspace_size = tensors_start + tensors.nbytes // _WORD

        tensors["size"] = sizes
        tensors["whole_size"] = sizes if shards is None else shards.sizes
        tensors["first_block"] = blocks.cumsum() - blocks
        if graph.index is not None and shards is not None:
            tensors["first_index"] = shards.firsts
        if graph.own:
            tensors["constants"] = constants
        if graph.needs_shapes:
            buffer_sizes = _size_buffers(graph, grid)
            buffer_ends = self.workspace_size + buffer_sizes.cumsum().reshape(buffer_sizes.shape)
            tensors["grid"] = np.hstack([grid, buffer_ends - buffer_sizes])
            self.workspace_size += int(buffer_sizes.sum())

        self.template = np.zeros(len(first_tensors), structs.launch_dtype(macros))
        self.template["step"] = (
            self.tensor_count,
            0,
            _WORD * partials_start,
            _WORD * tensors_start,
        )
        self.template["first_tensor"] = first_tensors
        self.template["tensors"][:, : self.seats] = self.seat_rows(tensors)

    def seat_rows(self, rows: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """Arrange a row for each tensor by launch and by seat. Spare seats get zeros."""
        seated = np.zeros((len(self.loads) * self.seats, *rows.shape[1:]), rows.dtype)
        seated[: self.tensor_count] = rows
        return seated.reshape(len(self.loads), self.seats, *rows.shape[1:])


def _divide_up(dividends: Ints, divisor: int) -> Ints:
    return (dividends + divisor - 1) // divisor


def _size_buffers(graph: Graph, grid: Ints) -> Ints:
    """Return the number of elements in each buffer, with a row for each tensor."""
    buffers = elements.buffers(graph)
    sizes = np.zeros((len(grid), len(buffers)), np.int64)
    for column, (index, pass_axes) in enumerate(buffers):
        result_axes = graph.nodes[index].axes
        results = grid[:, list_spanned_axes(graph, result_axes)].prod(axis=1)
        terms = grid[:, list_spanned_axes(graph, pass_axes & ~result_axes)].prod(axis=1)
        layers = _divide_up(terms, elements.layer_depth(pass_axes, result_axes))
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

        # Views of `launches`, which keep it alive. Taking a field costs as much as writing it.
        self._tensor_counts = tensors["count"]
        # The three pointers of a `Step` follow its count.
        self._in_workspace: Any = launches["step"].getfield(np.dtype((np.int64, 3)), _WORD)
        self._workspace_offsets = self._in_workspace.copy()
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
            [(*call[:-1], first_list + _WORD * call.launch) for call in of_pass]
            for of_pass in calls
        ]

        # What was written last.
        self.scalars: Sequence[Any] | None = None
        self._located: bytes | None = None
        self._workspace: int | None = None
        self._counts_address = 0
        self._has_device_scalars = False

    def write_addresses(self, located: bytes, workspace: int) -> None:
        if located != self._located:
            addresses = np.frombuffer(located, np.int64).take(self._address_indices)
            self._addresses[...] = addresses.view(self._address_item)
            self._located = located
        if workspace != self._workspace:
            self._in_workspace[...] = self._workspace_offsets + workspace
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
        argument_bytes = driver.argument_bytes()
        macros = emit.define_macros(graph, argument_bytes)
        packing = _Packing(graph, macros, np.array(sizes, np.int64), grid, shards, constants)
        self._packing = packing

        # Functions come in the order in which they must run.
        calls: list[list[_Call]] = [[] for _ in self._passes]
        text, (first, *others) = emit.emit(graph, argument_bytes)
        loaded = driver.loaded(text, tuple(x.name for x in (first, *others)), gpu)
        for launch, load in enumerate(packing.loads):
            calls[0].append(_Call(loaded[first.name], load, first.threads, launch))
        for name, number, threads, by_chunks in others:
            blocks = packing.blocks if by_chunks else packing.tensor_count
            calls[number].append(_Call(loaded[name], blocks, threads))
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
                self._launch(stream, arguments.calls[number])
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
