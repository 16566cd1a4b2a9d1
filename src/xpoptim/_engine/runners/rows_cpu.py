"""The CPU kernel on the listed rows, each taken as a tensor of its own. This loads LLVM."""

import math
from collections.abc import Sequence

import numpy as np

from xpoptim._backends import NUMPY
from xpoptim._compiler.cpu.batch import Batch
from xpoptim._compiler.graph import Graph
from xpoptim._engine.call import Call, Commit, Leaf


class RowsKernel:
    """Takes one leaf, whose arrays are all shaped like the parameter and in row-major order."""

    def __init__(self, leaves: Sequence[Leaf], call: Call) -> None:
        (self._leaf,) = leaves
        param = call.arrays[self._leaf.index]
        self._width = math.prod(param.shape[1:])
        self._dtype = np.dtype(self._leaf.backend.working_dtype(param))
        self._row_bytes = np.array([self._width * x.itemsize for x in self._leaf.take(call)])
        self._outputs = [0, *range(2, len(self._leaf.arrays))]
        self._batches: dict[int, Batch] = {}

    def _batch(self, rows: int) -> Batch:
        """Return a batch with room for `rows`. Doubling keeps their number small."""
        room = 1 << rows.bit_length()
        if room not in self._batches:
            assert isinstance(self._leaf.graph, Graph)
            self._batches[room] = Batch(self._leaf.graph, [self._width] * room, self._leaf.backend)
        return self._batches[room]

    def prepare(self, call: Call) -> Commit:
        leaf, grad = self._leaf, call.sparse[self._leaf.index]
        with leaf.backend.untracked():
            indices, values = map(leaf.backend.host_view, (grad.indices, grad.values))
        assert indices is not None
        assert values is not None
        rows, firsts, positions = np.unique(indices, return_index=True, return_inverse=True)
        totals = np.ascontiguousarray(values.take(firsts, axis=0), self._dtype)
        if len(rows) < len(indices):
            repeats = np.flatnonzero(firsts[positions] != np.arange(len(indices)))
            with np.errstate(all="ignore"):
                np.add.at(totals, positions[repeats], values[repeats].astype(self._dtype))

        sources = call.addresses[list(leaf.arrays)] + rows[:, None] * self._row_bytes
        offsets = np.arange(len(rows)) * self._width * totals.itemsize
        sources[:, 1] = NUMPY.addresses([totals])[0] + offsets
        targets = sources.take(self._outputs, axis=1)
        scalars, t, owners = call.scalars[leaf.rule], call.counts[leaf.count], (call.arrays, totals)
        write = self._batch(len(rows)).start(scalars, t, sources, targets, owners, len(rows))

        def commit() -> None:
            leaf.backend.mark_written([call.arrays[position] for position in leaf.written])
            write()

        return commit
