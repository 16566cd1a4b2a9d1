"""Packing many tensors into the arguments of a few launches, and queueing those."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from xpoptim._backends import NUMPY, Backend
from xpoptim._ir.graph import Graph
from xpoptim._ir.grid import merged, spanned
from xpoptim._ir.passes import split
from xpoptim._targets.cuda import emit
from xpoptim._targets.cuda.emit import WORDS, Word
from xpoptim._targets.job import Commit, Ints
from xpoptim._targets.kernel import Shards
from xpoptim._util.typing import Array, Shape

_TABLES = slice(Word.UNIFORMS, Word.PARTIALS + 1)


class _Arguments:
    """The `Launch` of each group of tensors, with what it was last filled from.

    The driver copies one as it is queued, so the next step may change it. One step at a time does.
    """

    def __init__(self, template: Ints, calls: list[list[tuple[Any, int, int]]]) -> None:
        self.words = template.copy()
        self.halves = self.words.reshape(-1).view(np.int32)
        self._lists = NUMPY.addresses([self.words])[0] + 8 * WORDS * np.arange(len(template))
        (first,) = NUMPY.addresses([self._lists])
        self.calls = [[(f, grid, first + 8 * launch) for f, grid, launch in x] for x in calls]
        self.located: object = None
        self.scalars: object = None
        self.workspace: object = None


def _buffer_sizes(graph: Graph, lengths: Ints) -> Ints:
    """Return a table of float64 counts, by tensor and by buffer."""
    sizes = np.zeros((len(lengths), len(emit.buffers(graph))), np.int64)
    for column, (index, axes) in enumerate(emit.buffers(graph)):
        mask = graph.nodes[index].axes
        results, terms = (lengths[:, spanned(graph, x)].prod(axis=1) for x in (mask, axes & ~mask))
        sizes[:, column] = results * -(-terms // emit.layer_depth(axes, mask))
    return sizes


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
    ) -> None:
        from xpoptim._targets.cuda import driver  # which loads NVIDIA's libraries

        graph, grid = merged(graph, sizes, shapes)
        self._gpu, self._graph, self._backend, self._shards = gpu, graph, backend, shards
        self._launch = partial(driver.launch, gpu)
        functions, self._passes = driver.loaded(*emit.emit(graph), gpu), split(graph)

        lengths, room, header = np.array(sizes, np.int64), emit.capacity(graph), emit.header(graph)
        launches, seats = np.divmod(np.arange(len(lengths)), room)
        blocks = np.maximum(1, -(-lengths // emit.CHUNK))  # an empty tensor still has reductions
        earlier = blocks.cumsum() - blocks
        self._template = np.zeros((launches[-1] + 1, WORDS), np.int64)
        self._template[:, Word.TENSOR_COUNT] = np.bincount(launches)
        firsts = launches * WORDS + header + seats * emit.width(graph)
        self._places = np.hstack([sources, targets]).ravel()
        self._pointers = (firsts[:, None] + np.arange(len(self._places) // len(firsts))).ravel()
        tails, flat = firsts + emit.width(graph) - 3, self._template.reshape(-1)
        flat[tails], flat[tails + 1] = lengths, lengths if shards is None else shards.sizes
        flat.view(np.int32)[2 * tails + 4] = earlier - earlier[::room][launches]
        self._counts = 2 * tails + 5
        if graph.index is not None:
            tails = tails - 1
            flat[tails] = 0 if shards is None else shards.firsts

        # One allocation holds each tensor's uniform values, and then each block's totals.
        self._table = (len(lengths), len(graph.nodes))
        reductions, rows = max(len(work.reductions) for work in self._passes), np.prod(self._table)
        self._room = int(rows + blocks.sum() * reductions)
        self._template[:, Word.UNIFORMS] = 8 * np.arange(0, rows, room * len(graph.nodes))
        self._template[:, Word.PARTIALS] = 8 * (rows + earlier[::room] * reductions)
        if graph.needs_shapes:  # and then its buffers
            words = _buffer_sizes(graph, grid)
            starts = self._room + words.cumsum().reshape(words.shape) - words
            own = np.hstack([grid, starts - self._template[launches, Word.UNIFORMS, None] // 8])
            flat[tails[:, None] + np.arange(-own.shape[1], 0)] = own
            self._room += int(words.sum())
        grids = np.add.reduceat(blocks, np.arange(0, len(blocks), room)).tolist()
        self._calls: list[list[tuple[Any, int, int]]] = [[] for _ in self._passes]
        for name, function in functions.items():
            kind, number = re.findall(r"[a-z]+|\d+", name)[:2]
            self._calls[int(number)] += [
                (function, count if kind in ("sweep", "across") else 1, launch)
                for launch, count in enumerate(grids)
            ]
        self._reading = sum(not work.writes for work in self._passes)
        self._idle: list[_Arguments] = []

    def start(self, scalars: Any, t: Any, located: bytes, owners: tuple[Any, ...]) -> Commit:
        try:
            arguments = self._idle.pop()
        except IndexError:  # the first step, or one beside another thread's
            arguments = _Arguments(self._template, self._calls)
        backend, like, words = self._backend, owners[0], arguments.words
        held = [workspace := backend.scratch(self._room, like)]

        def address(x: Array, dtype: str) -> Any:
            with backend.untracked(), backend.on_device(like):
                held.append(backend.astype(backend.beside(x, like), backend.dtype(dtype)))
            return backend.addresses(held[-1:])[0]

        if located is not arguments.located:
            words.reshape(-1)[self._pointers] = np.frombuffer(located, np.int64)[self._places]
            arguments.located = located
        if (found := backend.addresses(held)) != arguments.workspace:
            words[:, _TABLES], arguments.workspace = self._template[:, _TABLES] + found[0], found
        if type(t) is tuple:
            words[:, Word.COUNTS], t = address(t[0], "int32"), t[1]
        arguments.halves[self._counts] = t
        if scalars is not arguments.scalars:
            # A value, and the address that overrules it if there is one.
            pairs = [(x, 0) if type(x) is float else (0.0, address(x, "float64")) for x in scalars]
            packed = np.array(pairs, "float64, int64").view(np.int64)
            words[:, len(Word) : len(Word) + len(packed)] = packed
            arguments.scalars = None if any(at for _, at in pairs) else scalars
        stream = backend.stream(self._gpu)

        for calls, work in zip(arguments.calls[: self._reading], self._passes, strict=False):
            self._launch(stream, emit.THREADS, calls)
            if self._shards is not None:
                table = workspace[: self._table[0] * self._table[1]].reshape(self._table)
                ops = [self._graph.nodes[node].op for node in work.reductions]
                self._shards.combine(table, work.reductions, ops)

        def finish(keep: object = (held, owners)) -> None:
            for calls in arguments.calls[self._reading :]:
                self._launch(stream, emit.THREADS, calls)
            self._idle.append(arguments)

        return finish
