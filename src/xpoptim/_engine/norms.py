"""Kernels over all the gradients: their norm, whether they are finite, and scaling them."""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from xpoptim._backends import NUMPY, Backend, Guard, guard, sole_backend
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._compat.environment import read_fuse
from xpoptim._engine.memory import NEAR_NULL
from xpoptim._ir.constants import Lifted
from xpoptim._ir.graph import Graph
from xpoptim._ir.trace import Tracer
from xpoptim._targets import cpu, cuda
from xpoptim._targets.kernel import Batch
from xpoptim._util.cache import Cache
from xpoptim._util.dtypes import FLOATS, working
from xpoptim._util.typing import Array

_Kind = tuple[str, int, int | None]  # a dtype ("" if no kernel can take it), a size, and any GPU
_CACHE = Cache()
_RECENT = 4


@cache
def _graph(what: str, dtype: str) -> Graph:
    xp = Tracer((2,), working(dtype), scalars=1)
    x = xp.array("param", dtype, (2,))
    wide = xp.astype(x, xp.working)
    if what == "scaling":
        return xp.graph([(x, xp.multiply(wide, xp.scalars[0]))])
    total = xp.linalg.vector_norm(wide) if what == "the norm" else xp.sum(xp.multiply(wide, 0))
    return xp.graph([(xp.array("total", "float64", ()), total)])


class Norms:
    """Kernels for dense arrays of one backend, all in CPU memory or all on one GPU.

    A method returns None if an array turns out to have no memory, or a kernel fails its probe.
    """

    def __init__(self, backend: Backend, kinds: Sequence[_Kind]) -> None:
        self.backend, self.gpu, self.uses = backend, kinds[0][2], 0
        self._by_dtype = defaultdict(list)
        for position, (dtype, *_) in enumerate(kinds):
            self._by_dtype[dtype].append(position)
        self._working = max(map(working, self._by_dtype))
        self._sizes = np.array([size for _, size, _ in kinds])
        self._offsets = 8 * np.arange(len(kinds), dtype=np.int64)
        self._made: dict[str, list[Batch]] = {}

    def _batches(self, what: str, like: Array) -> list[Batch]:
        if what not in self._made:
            batches: list[Batch] = []
            for dtype, positions in self._by_dtype.items():
                graph, make = (
                    _graph(what, dtype),
                    cpu.Batch if self.gpu is None else partial(cuda.Batch, self.gpu),
                )
                if self.gpu is not None and cuda.probe.verdict(
                    Lifted(graph), what, self.backend, like
                ):
                    return []
                # The arrays' addresses are followed by those of their totals, or of their copies.
                own = np.array(positions)[:, None]
                new = own + len(self._sizes)
                sources = own if what == "scaling" else np.hstack([own, new])
                batches.append(make(graph, self._sizes[positions], sources, new, self.backend))
            self._made[what] = batches
        return self._made[what]

    def _totals(self, what: str, arrays: Sequence[Array]) -> Array:
        found = self.backend.addresses(arrays)
        for position in np.flatnonzero(self._sizes).tolist() if min(found) < NEAR_NULL else ():
            if found[position] < NEAR_NULL and self.backend.is_freed(arrays[position]):
                raise ValueError("the storage of a gradient has been freed")
            if not found[position]:
                return None
        if not (batches := self._batches(what, arrays[0])):
            return None
        holder = NUMPY if self.gpu is None else self.backend
        totals = holder.scratch(len(found), arrays[0])
        located = (
            array("Q", found).tobytes() + (holder.addresses([totals])[0] + self._offsets).tobytes()
        )
        for batch in batches:
            batch.start((0.0,), 0, located, (totals, arrays))()
        return totals

    def norm(self, arrays: Sequence[Array]) -> Array:
        """Return the norm of them all: a float, or a 0-d float64 array on the GPU."""
        totals = self._totals("the norm", arrays)
        if totals is None or self.gpu is None:
            return None if totals is None else math.hypot(*totals.tolist())
        xp = EagerNamespace(self.backend, totals, "float64")
        with self.backend.on_device(totals):
            squares = partial(self.backend.sum_of_squares, [totals])
            return xp.array(xp.norm(self._working, lambda x: xp.wrap(squares(xp.array(x)))))

    def all_finite(self, arrays: Sequence[Array]) -> Array:
        """A finite value times 0 is 0, and any other gives NaN."""
        if (totals := self._totals("all_finite", arrays)) is None:
            return None
        if self.gpu is None:
            return self.backend.from_numpy(np.array(not totals.any()), arrays[0])
        return self.backend.all_finite([totals])

    def scaled(self, arrays: Sequence[Array], factor: Any) -> list[Array] | None:
        if not (batches := self._batches("scaling", arrays[0])):
            return None
        results = list(map(self.backend.empty_like, arrays))
        located = array("Q", self.backend.addresses([*arrays, *results])).tobytes()
        for batch in batches:
            batch.start((factor,), 0, located, (results[0], arrays, results))()
        return results

    def as_array(self, norm: Any, like: Array) -> Array:
        """Return what `norm` gave as a 0-d array, in the dtype that the arrays are computed in."""
        if self.gpu is None:
            with np.errstate(over="ignore"):
                return self.backend.from_numpy(np.array(norm, self._working), like)
        with self.backend.on_device(like):
            return self.backend.astype(norm, self.backend.dtype(self._working))


def norms_for(arrays: Sequence[Array]) -> Norms | None:
    """Return kernels for `arrays`, or None unless they can take them all."""
    backend = sole_backend(arrays)
    if backend is None or read_fuse() != "1":
        return None
    if {"cpu", "cuda"}.isdisjoint(backend.targets(arrays)):
        return None
    modes = backend.modes()
    recent: list[tuple[Guard, Norms]] = _CACHE.get((backend, modes, len(arrays)), list)
    for fits, norms in recent:
        if fits(*arrays):
            return norms
    descriptions = list(map(backend.describe, arrays))
    samples = dict(zip(descriptions, arrays, strict=True))
    by_description = {description: _kind(backend, x) for description, x in samples.items()}
    found = by_description.values()
    if not all(dtype for dtype, *_ in found) or len({gpu for *_, gpu in found}) > 1:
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
        return "", 0, None
    gpu, targets = backend.gpu(x), backend.targets([x])
    missing = cpu.missing_compiler() if "cpu" in targets else cuda.missing(backend, x)
    if missing or "sharded" in targets or backend.obstacle([x], inplace=False):
        return "", 0, None
    return backend.dtype_name(x), math.prod(layout.shape), None if isinstance(gpu, str) else gpu
