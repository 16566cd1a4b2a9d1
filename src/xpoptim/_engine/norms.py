"""The two halves of global clipping as CPU kernels: the norm, and the scaling."""

import math
import os
from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from xpoptim._backends import NUMPY, Backend, Guard, guard, sole_backend
from xpoptim._cache import Cache
from xpoptim._dtypes import FLOATS, working
from xpoptim._engine.memory import NEAR_NULL
from xpoptim._ir.graph import Graph
from xpoptim._ir.trace import Tracer
from xpoptim._targets.cpu import missing_compiler
from xpoptim._targets.cpu.batch import Batch
from xpoptim._typing import Array

_Kind = tuple[str, int]  # a dtype, or "" for what no kernel can take, and a number of elements
_CACHE = Cache()
_RECENT = 4


@cache
def _graphs(dtype: str) -> tuple[Graph, Graph]:
    xp = Tracer((2,), working(dtype), scalars=1)
    x = xp.array("param", dtype, (2,))
    wide = xp.astype(x, xp.working)
    scaling = xp.graph([(x, xp.multiply(wide, xp.scalars[0]))])
    norm = xp.linalg.vector_norm(wide)
    return xp.graph([(xp.array("total", "float64", ()), norm)]), scaling


class Norms:
    """Kernels for dense arrays of one backend in host memory, one pair per dtype."""

    def __init__(self, backend: Backend, kinds: Sequence[_Kind]) -> None:
        self.backend = backend
        self.uses = 0
        by_dtype = defaultdict(list)
        for position, (dtype, _) in enumerate(kinds):
            by_dtype[dtype].append(position)
        self.working = max(map(working, by_dtype))
        sizes = np.array([size for _, size in kinds])
        self._filled, self._offsets = sizes > 0, 8 * np.arange(len(kinds), dtype=np.int64)
        self._groups = []
        for dtype, positions in by_dtype.items():
            # The addresses of the arrays are followed by those of their totals, or of their copies.
            own = np.array(positions)[:, None]
            new, (squares, scaling) = own + len(kinds), _graphs(dtype)
            self._groups.append(
                (
                    Batch(squares, sizes[positions], np.hstack([own, new]), new, backend),
                    Batch(scaling, sizes[positions], own, new, backend),
                )
            )

    def norm(self, arrays: Sequence[Array]) -> float | None:
        """Return the norm of them all, or None if an array turns out to have no memory."""
        found = self.backend.addresses(arrays)
        for position in np.flatnonzero(self._filled).tolist() if min(found) < NEAR_NULL else ():
            if found[position] < NEAR_NULL and self.backend.is_freed(arrays[position]):
                raise ValueError("the storage of a gradient has been freed")
            if not found[position]:
                return None
        totals = np.zeros(len(found))
        (first,) = NUMPY.addresses([totals])
        located = array("q", found).tobytes() + (first + self._offsets).tobytes()
        for squares, _ in self._groups:
            squares.start((0,), 0, located, (arrays, totals))()
        return math.hypot(*totals.tolist())

    def scaled(self, arrays: Sequence[Array], factor: float) -> list[Array]:
        results = list(map(self.backend.empty_like, arrays))
        located = array("q", self.backend.addresses([*arrays, *results])).tobytes()
        for _, scaling in self._groups:
            scaling.start((factor,), 0, located, (arrays, results))()
        return results


def norms_for(arrays: Sequence[Array]) -> Norms | None:
    """Return kernels for `arrays`, or None unless they can take them all."""
    backend = sole_backend(arrays)
    if backend is None or os.environ.get("XPOPTIM_FUSE", "1") != "1":
        return None
    if "cpu" not in backend.targets(arrays) or missing_compiler() is not None:
        return None
    modes = backend.modes()
    recent: list[tuple[Guard, Norms]] = _CACHE.get((backend, modes, len(arrays)), list)
    for fits, norms in recent:
        if fits(*arrays):
            return norms
    descriptions = list(map(backend.describe, arrays))
    samples = dict(zip(descriptions, arrays, strict=True))
    by_description = {description: _kind(backend, x) for description, x in samples.items()}
    if not all(dtype for dtype, _ in by_description.values()):
        return None
    kinds = tuple(map(by_description.__getitem__, descriptions))
    norms = _CACHE.get((backend, kinds), lambda: Norms(backend, kinds), len(kinds))
    norms.uses += 1
    if norms.uses > 1:  # a guard pays only for gradients that come again
        recent[:] = [(guard(arrays), norms), *recent][:_RECENT]
    return norms


def _kind(backend: Backend, x: Array) -> _Kind:
    layout = None if backend.refusal(x) else backend.layout(x)
    if layout is None or layout.order() is None or backend.dtype_name(x) not in FLOATS:
        return "", 0
    if "cpu" not in backend.targets([x]) or backend.obstacle([x], inplace=False):
        return "", 0
    return backend.dtype_name(x), math.prod(layout.shape)
