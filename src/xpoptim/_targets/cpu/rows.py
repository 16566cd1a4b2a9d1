"""The CPU kernel on the listed rows, each taken as a tensor of its own."""

import math
from collections.abc import Sequence

import numpy as np

from xpoptim._backends import NUMPY
from xpoptim._targets.cpu.batch import Batch
from xpoptim._targets.job import Commit, Job, Leaf, Runner


class RowsKernel(Runner):
    """Takes one leaf, whose arrays are in row-major order and have its rows, but for a seed."""

    def __init__(self, leaves: Sequence[Leaf], job: Job) -> None:
        (self._leaf,) = leaves
        param = job.arrays[self._leaf.index]
        self._row = (1, *param.shape[1:])
        self._width = math.prod(self._row)
        self._dtype = np.dtype(self._leaf.backend.working_dtype(param))
        self._row_bytes = np.array(
            [math.prod(x.shape[1:]) * x.itemsize * bool(x.shape) for x in self._leaf.take(job)]
        )
        self._places = job.address_indices[list(self._leaf.arrays)]
        self._batches: dict[int, Batch] = {}

    def _batch(self, rows: int) -> Batch:
        """Return a batch with room for `rows`. Doubling keeps their number small."""
        room = 1 << rows.bit_length()
        if room not in self._batches:
            leaf, places = self._leaf, np.arange(room * len(self._places)).reshape(room, -1)
            targets = np.delete(places, 1, axis=1)
            self._batches[room] = Batch(
                leaf.traced,
                [self._width] * room,
                places,
                targets,
                leaf.backend,
                None,
                [self._row] * room,
            )
        return self._batches[room]

    def prepare(self, job: Job) -> Commit:
        leaf, grad = self._leaf, job.sparse[self._leaf.index]
        with leaf.backend.untracked():
            indices, values = map(leaf.backend.numpy_view, (grad.indices, grad.values))
        assert indices is not None
        assert values is not None
        rows, firsts, positions = np.unique(indices, return_index=True, return_inverse=True)
        totals = np.ascontiguousarray(values.take(firsts, axis=0), self._dtype)
        if len(rows) < len(indices):
            repeats = np.flatnonzero(firsts[positions] != np.arange(len(indices)))
            with np.errstate(all="ignore"):
                np.add.at(totals, positions[repeats], values[repeats].astype(self._dtype))

        sources = (
            np.frombuffer(job.addresses, np.int64)[self._places] + rows[:, None] * self._row_bytes
        )
        offsets = np.arange(len(rows)) * self._width * totals.itemsize
        sources[:, 1] = NUMPY.addresses([totals])[0] + offsets
        scalars, t, owners = job.formula(leaf).scalars, job.counts[leaf.count], (job.arrays, totals)
        write = self._batch(len(rows)).start(
            scalars, t, sources.tobytes(), owners, rows * self._width
        )

        def commit() -> None:
            leaf.backend.mark_written([job.arrays[position] for position in leaf.written])
            write()

        return commit
