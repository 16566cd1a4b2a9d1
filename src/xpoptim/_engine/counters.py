"""Advancing the count of steps and each parameter's count of updates."""

import ctypes
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpoptim._backends import NUMPY, require_array
from xpoptim._engine.checks import write_refusal
from xpoptim._state.layout import COUNTER_LABELS, LARGEST, advance_counters, as_count
from xpoptim._targets.job import Commit, Job, Leaf
from xpoptim._util.typing import Array

_HIGH_BYTES = slice(3 if sys.byteorder == "little" else 0, None, 4)  # of a vector of int32

_MADE = weakref.WeakValueDictionary[int, Array]()
"""Counters that a step has returned. Reading them would wait for that step."""

_CAPTURED: dict[tuple[object, ...], Array] = {}
"""Masks that a CUDA graph reads, which may be replayed after its plan has been dropped."""


class Counters:
    def __init__(self, leaves: Sequence[Leaf], job: Job) -> None:
        self._backends = [require_array(x, "a counter") for x in job.counters]
        backend = self._backends[1]
        self._updated = np.zeros(job.counters[1].shape, bool)
        counted = leaves
        if not all(formula.is_counted for formula in job.formulas):
            counted = [leaf for leaf in leaves if job.formula(leaf).is_counted]
        self._updated[[leaf.count for leaf in counted]] = True
        self._all = bool(self._updated.all())
        # Counters that are overwritten while the slots are replaced would spoil the old state.
        holders = {leaf.backend: leaf for leaf in leaves}
        samples = {b: job.arrays[leaf.index] for b, leaf in holders.items()}
        samples[backend] = job.counters[1]
        self.are_overwritten = job.inplace and all(b.is_mutable(x) for b, x in samples.items())
        for label, x in zip(COUNTER_LABELS, job.counters, strict=True):
            if self.are_overwritten and (refusal := write_refusal(x, label)):
                raise ValueError(refusal)
        foreign = [leaf for b, leaf in holders.items() if b is not backend]
        self._readable = job.counts_on_cpu
        self._on_gpu: Array = None
        self._in_numpy = job.counts_on_cpu and bool(foreign or not backend.queues)
        if foreign and not self._in_numpy:
            raise TypeError(
                f"the state's counts are {backend.name} arrays that are traced or on a device, "
                f"but {foreign[0].label(foreign[0].index)} is a {foreign[0].backend.name} array"
            )
        self._addressable = self._in_numpy and self.are_overwritten and self._is_plain(job)
        self._increments = self._updated.astype(np.int32)
        self._ceilings = LARGEST - self._increments
        self._mapped: tuple[list[int], Any, Any] = ([], None, None)

    def _is_plain(self, job: Job) -> bool:
        first, second = self._backends
        is_native = first is second and not first.obstacle(job.counters, inplace=True)
        layouts = [first.layout(x) for x in job.counters] if is_native else [None]
        return all(
            x and x.itemsize == 4 and x.order() is not None and 0 not in x.shape for x in layouts
        )

    def _views(self, job: Job) -> list[Array]:
        return [b.numpy_view(x) for b, x in zip(self._backends, job.counters, strict=True)]

    def _mask(self, like: Array) -> Array:
        """Return which counts advance. A CUDA graph cannot capture its copy, so it is kept."""
        backend = self._backends[1]
        if isinstance(backend.gpu(like), str):
            return backend.from_numpy(self._updated, like)
        if self._on_gpu is None:
            if backend.is_capturing(like):
                raise ValueError(
                    "take a step with the same parameters before a CUDA graph captures one"
                )
            self._on_gpu = backend.from_numpy(self._updated, like)
        if backend.is_capturing(like):
            key = (backend, backend.gpu(like), self._updated.tobytes())
            return _CAPTURED.setdefault(key, self._on_gpu)
        return self._on_gpu

    def check(self, job: Job) -> None:
        """Raise for a negative count in CPU memory, unless a step has just made these."""
        if self._readable and not all(map(_MADE.__contains__, map(id, job.counters))):
            _refuse_negative(*self._views(job))

    def note(self, job: Job) -> None:
        if self._readable and self._backends[1].queues:
            for x in job.counters:
                _MADE[id(x)] = x

    def prepare(self, job: Job) -> Commit:
        """Set `job.counts`, and return the function that updates `job.counters`."""
        job.counts_on_cpu = self._readable  # a recalled selection has skipped validation
        if self._addressable:
            return self._prepare_in_memory(job)
        old, backend = job.counters, self._backends[1]
        if self._in_numpy:
            _refuse_negative(*(views := self._views(job)))
            step, counts = views
            new = list(advance_counters(NUMPY.xp, step, counts, self._updated))
            job.counts = new[1]
            pairs = zip(self._backends, map(np.asarray, new), old, strict=True)
            new = [holder.from_numpy(values, like) for holder, values, like in pairs]
        else:
            self.check(job)
            updated = self._all or self._mask(old[1])
            with backend.on_device(old[1]):
                new = list(backend.compiled(advance_counters)(old[0], old[1], updated))
            job.counts = new[1]  # even if they are not kept: a count of 0 would divide by zero
            if job.skip is not None:
                skip = backend.beside(job.skip, old[1])
                new = [backend.xp.where(skip, *pair) for pair in zip(old, new, strict=True)]

        def commit() -> None:
            if self.are_overwritten:
                for holder, target, value in zip(self._backends, old, new, strict=True):
                    holder.write(target, value)
            else:
                job.counters = new
                self.note(job)

        return commit

    def commit_all_but(self, untouched: Sequence[Leaf], commit: Commit, job: Job) -> None:
        """Call what `prepare` has returned, but leave the counts of some leaves as they are."""
        counts = job.counters[1]
        before = self._backends[1].copy(counts) if untouched else None
        commit()
        for leaf in untouched:
            counts[leaf.count] = before[leaf.count]  # type: ignore[index]

    def _prepare_in_memory(self, job: Job) -> Commit:
        """Do the same through addresses, since a library's own calls are slow for a tiny step."""
        where = self._backends[1].addresses(job.counters)
        known, step, counts = self._mapped
        if where != known:
            step = ctypes.c_int32.from_address(where[0])
            counts = np.asarray((ctypes.c_int32 * len(self._updated)).from_address(where[1]))
            self._mapped = (where, step, counts)
        # High bytes tell that no count is negative or near its limit, sooner than NumPy can.
        if step.value >= 0 and max(counts.tobytes()[_HIGH_BYTES]) < 127:
            job.counts = new = counts + self._increments
        else:
            _refuse_negative(step.value, counts)
            job.counts = new = np.minimum(counts, self._ceilings) + self._increments

        def commit() -> None:
            step.value += step.value < LARGEST
            counts[:] = new

        return commit


def _refuse_negative(step: Any, counts: Array) -> None:
    as_count(int(step), COUNTER_LABELS[0])
    as_count(int(counts.min(initial=0)), f"each of {COUNTER_LABELS[1]}")
