"""One compiled kernel for many parameters in host memory. Importing this loads LLVM."""

import math
from collections.abc import Sequence

import numpy as np

from xpoptim._compiler.cpu.batch import Batch
from xpoptim._compiler.graph import Graph
from xpoptim._engine.call import Call, Commit, Leaf


class Kernel(Batch):
    """The leaves share a backend, a rule and a graph. Each one's arrays share a dense layout."""

    def __init__(self, leaves: Sequence[Leaf], call: Call) -> None:
        graph = leaves[0].graph
        assert isinstance(graph, Graph)
        sizes = [math.prod(call.arrays[leaf.index].shape) for leaf in leaves]
        super().__init__(graph, sizes, leaves[0].backend)
        self._rule = leaves[0].rule
        self._sources = np.array([leaf.arrays for leaf in leaves])
        self._targets = np.array([leaf.written for leaf in leaves])
        self._written: list[int] = self._targets.ravel().tolist()
        self._counts = np.array([leaf.count for leaf in leaves])
        self._last = (self._counts, self._sources, self._targets)  # addresses, and their tables

    def prepare(self, call: Call) -> Commit:
        backend, inplace = self._backend, call.outline.inplace
        written = list(map(call.arrays.__getitem__, self._written))
        known, sources, targets = self._last
        if known is not call.addresses:
            sources, targets = call.addresses[self._sources], call.addresses[self._targets]
            self._last = (call.addresses, sources, targets)
        if not inplace:
            written = list(map(backend.empty_like, written))
            targets = np.array(backend.addresses(written), np.int64)
        t = call.counts[self._counts]
        write = self.start(call.scalars[self._rule], t, sources, targets, (call.arrays, written))

        def commit() -> None:
            if inplace:
                backend.mark_written(written)
            else:
                call.results.update(zip(self._written, written, strict=True))
            write()

        return commit
