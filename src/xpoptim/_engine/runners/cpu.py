"""One compiled kernel for many arrays in host memory."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from xpoptim._backends import NUMPY
from xpoptim._compiler.cpu import machine, threads
from xpoptim._compiler.graph import Graph
from xpoptim._compiler.passes import Pass
from xpoptim._engine.call import Call, Commit, Leaf

_CHUNK = 1 << 15  # elements that a thread claims at a time
_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class Kernel:
    """The leaves share a backend, a rule and a graph. Each one's arrays share a dense layout."""

    def __init__(self, leaves: Sequence[Leaf], call: Call) -> None:
        graph = leaves[0].graph
        assert isinstance(graph, Graph)
        self._nodes = graph.nodes
        self._stages = machine.compile_graph(graph, machine.host())
        self._backend, self._rule = leaves[0].backend, leaves[0].rule
        self._sources = np.array([leaf.arrays for leaf in leaves])
        self._targets = np.array([leaf.written for leaf in leaves])
        self._written: list[int] = self._targets.ravel().tolist()
        self._counts = np.array([leaf.count for leaf in leaves])

        sizes = np.array([math.prod(call.arrays[leaf.index].shape) for leaf in leaves], np.int64)
        self._size = int(sizes.sum())
        pieces = np.maximum(1, -(-sizes // _CHUNK))  # an empty tensor still has its reductions
        self._first_chunks = pieces.cumsum() - pieces
        tensors = np.repeat(np.arange(len(leaves), dtype=np.int64), pieces)
        starts = (np.arange(len(tensors)) - self._first_chunks[tensors]) * _CHUNK
        stops = np.minimum(starts + _CHUNK, sizes[tensors])
        self._chunks = np.stack([tensors, starts, stops], axis=1)

        # The graph begins with the rule's scalars, then t, then the size.
        self._t = call.outline.forms[self._rule].size
        self._uniforms = np.zeros((len(leaves), len(graph.nodes)))
        self._uniforms[:, self._t + 1] = sizes
        self._widest = max(len(stage.work.reductions) for stage in self._stages)

    def prepare(self, call: Call) -> Commit:
        backend, inplace = self._backend, call.outline.inplace
        written = list(map(call.arrays.__getitem__, self._written))
        if inplace:
            targets = call.addresses[self._targets]
        else:
            written = list(map(backend.empty_like, written))
            targets = np.array(backend.addresses(written), np.int64)
        uniforms = self._uniforms.copy()
        uniforms[:, : self._t] = call.scalars[self._rule]
        uniforms[:, self._t] = call.counts[self._counts]
        partials = np.empty(len(self._chunks) * self._widest)
        tables = [self._chunks, call.addresses[self._sources], targets, uniforms, partials]
        job = np.array([0, len(self._chunks), len(uniforms), *NUMPY.addresses(tables)], np.int64)
        run = partial(self._run, NUMPY.addresses([job])[0], (job, tables, call.arrays, written))

        for stage in self._stages[:-1]:
            run(stage)
            reductions = stage.work.reductions
            columns = partials[: len(self._chunks) * len(reductions)].reshape(-1, len(reductions)).T
            with np.errstate(all="ignore"):
                for node, column in zip(reductions, columns, strict=True):
                    combine = _COMBINE[self._nodes[node].op]
                    uniforms[:, node] = combine.reduceat(column, self._first_chunks)
            self._reduced(stage.work, uniforms)

        def commit() -> None:
            if inplace:
                backend.mark_written(written)
            run(self._stages[-1])
            if not inplace:
                call.results.update(zip(self._written, written, strict=True))

        return commit

    def _reduced(self, work: Pass, uniforms: npt.NDArray[np.float64]) -> None:
        """See the totals of a pass, one row per tensor, before anything uses them."""

    def _run(self, job: int, memory: Any, stage: machine.Stage) -> None:
        stage.prepare(job)
        if self._size < threads.SERIAL_BELOW:
            stage.sweep(job)
            return

        # A helper thread keeps the code and the arrays alive, even if this one is interrupted.
        def sweep(memory: Any = memory) -> None:
            stage.sweep(job)

        threads.spread(sweep, stage.sweep_address, job, self._size, self._backend.threads())
