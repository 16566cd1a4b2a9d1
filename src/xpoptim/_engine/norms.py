"""The two halves of global clipping as CPU kernels: the sum of squares, and the scaling."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from xpoptim._backends import BACKENDS, FLOATS, NUMPY, Backend
from xpoptim._compiler.graph import Graph
from xpoptim._compiler.trace import Tracer
from xpoptim._engine import routing
from xpoptim._engine.cache import cached
from xpoptim._engine.memory import NEAR_NULL
from xpoptim._typing import Array


@cache
def _graphs(dtype: str, working: str) -> tuple[Graph, Graph]:
    xp = Tracer((2,), working, scalars=1)
    x = xp.array(0, dtype, (2,))
    wide = xp.astype(x, working)
    scaling = xp.graph([(x, xp.multiply(wide, xp.scalars[0]))])
    total = xp.sum(xp.square(xp.astype(wide, "float64")))  # float32 would overflow from 2e19 on
    return xp.graph([(xp.array(1, "float64", ()), total)]), scaling


class Norms:
    """Kernels for dense arrays of one backend in host memory, one pair per dtype."""

    def __init__(self, backend: Backend, arrays: Sequence[Array]) -> None:
        from xpoptim._compiler.cpu.batch import Batch

        self.backend = backend
        self.working = max(map(backend.working_dtype, arrays))
        by_dtype = defaultdict(list)
        for position, x in enumerate(arrays):
            by_dtype[backend.dtype_name(x), backend.working_dtype(x)].append(position)
        self._filled = np.array([0 not in x.shape for x in arrays])
        self._groups = []
        for dtypes, positions in by_dtype.items():
            sizes = [math.prod(arrays[position].shape) for position in positions]
            squares, scaling = (Batch(graph, sizes, backend) for graph in _graphs(*dtypes))
            self._groups.append((np.array(positions), squares, scaling))

    def sum_of_squares(self, arrays: Sequence[Array]) -> float | None:
        """Return the total, or None if an array turns out to have no memory."""
        found = self.backend.addresses(arrays)
        addresses = np.array(found, np.int64)
        doubtful = min(found) < NEAR_NULL
        for position in np.flatnonzero((addresses < NEAR_NULL) & self._filled) if doubtful else ():
            if self.backend.is_freed(arrays[int(position)]):
                raise ValueError("the storage of a gradient has been freed")
            if not addresses[position]:
                return None
        total = 0.0
        for positions, squares, _ in self._groups:
            totals, sources = np.empty(len(positions)), addresses[positions].repeat(2)
            (first,) = NUMPY.addresses([totals])
            targets = np.arange(first, first + totals.nbytes, totals.itemsize, dtype=np.int64)
            squares.start((0,), 0, sources, targets, (arrays, totals))()
            total += sum(totals.tolist())
        return total

    def scaled(self, arrays: Sequence[Array], factor: float) -> list[Array]:
        results = list(map(self.backend.empty_like, arrays))
        old, new = (np.array(self.backend.addresses(x), np.int64) for x in (arrays, results))
        for positions, _, scaling in self._groups:
            scaling.start((factor,), 0, old[positions], new[positions], (arrays, results))()
        return results


def norms_for(arrays: Sequence[Array]) -> Norms | None:
    """Return kernels for `arrays`, or None unless they can take them all."""
    backends = set(map(BACKENDS.get, set(map(type, arrays))))
    if len(backends) != 1 or (backend := backends.pop()) is None:
        return None
    if os.environ.get("XPOPTIM_FUSE", "1") != "1":
        return None
    return cached(Norms, arrays, lambda: Norms(backend, arrays) if _fits(backend, arrays) else None)


def _fits(backend: Backend, arrays: Sequence[Array]) -> bool:
    for x in arrays:
        layout = None if backend.refusal(x) else backend.layout(x)
        if layout is None or layout.order() is None or backend.dtype_name(x) not in FLOATS:
            return False
        if backend.route([x], inplace=False)[0] != "cpu":
            return False
    return not backend.any_sharded(arrays) and routing.missing_compiler() is None
