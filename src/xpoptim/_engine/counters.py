"""Advancing the count of steps and each parameter's count of updates."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpoptim._backends import NUMPY, Backend
from xpoptim._engine.call import Call, Commit, Leaf
from xpoptim._engine.checks import check_writable, owner, spec_of
from xpoptim._typing import Array, Namespace

LARGEST = 2**31 - 1


def ticked(xp: Namespace, step: Array, counts: Array, updated: Array) -> tuple[Array, Array]:
    """Add one to `step`, and to `counts` where `updated`. Both stick at the top of int32."""
    return (
        step + xp.astype(xp.asarray(step < LARGEST), step.dtype),
        counts + xp.astype((counts < LARGEST) & updated, counts.dtype),
    )


class Counters:
    def __init__(self, leaves: Sequence[Leaf], call: Call) -> None:
        shapes = {"step": (), "counts": (len(call.outline.counted),)}
        self._backends: list[Backend] = []
        for (key, shape), x in zip(shapes.items(), call.counters, strict=True):
            self._backends.append(owner(x, f"state[{key!r}]"))
            if spec_of(x) not in (("int32", shape), ("int64", shape)):
                raise ValueError(
                    f"state[{key!r}] must be int32 of shape {shape}, found {spec_of(x)}. "
                    "Is this the state of another model?"
                )
        backend = self._backends[1]
        self._updated = np.zeros(shapes["counts"], bool)
        self._updated[[leaf.count for leaf in leaves]] = True
        self._all = bool(self._updated.all())
        # Counters that are overwritten while the slots are replaced would spoil the old state.
        holders = {leaf.backend: call.arrays[leaf.index] for leaf in leaves}
        holders[backend] = call.counters[1]
        self._mutable = call.outline.inplace and all(b.is_mutable(x) for b, x in holders.items())
        if self._mutable:
            for key, x in zip(shapes, call.counters, strict=True):
                check_writable(x, f"state[{key!r}]")
        foreign = [leaf for leaf in leaves if leaf.backend is not backend]
        # Reading JAX's counts would stall its queue, even on the CPU.
        self.on_host = bool(foreign) or backend.route(call.counters[1:], False)[0] != "jit"
        self.on_host &= all(view is not None for view in self._views(call))
        if foreign and not self.on_host:
            raise TypeError(
                f"the state's counts are {backend.name} arrays that are traced or on a device, "
                f"but {foreign[0].label(foreign[0].index)} is a {foreign[0].backend.name} array"
            )
        self._addressable = self.on_host and self._mutable and self._is_plain(call)
        self._increments = self._updated.astype(np.int32)
        self._ceilings = LARGEST - self._increments
        self._mapped: tuple[list[int], Any, Any] = ([], None, None)

    def _is_plain(self, call: Call) -> bool:
        first, second = self._backends
        layouts = [first.layout(x) for x in call.counters] if first is second else [None]
        return all(
            x and x.itemsize == 4 and x.order() is not None and 0 not in x.shape for x in layouts
        )

    def _views(self, call: Call) -> list[Array]:
        return [b.host_view(x) for b, x in zip(self._backends, call.counters, strict=True)]

    def prepare(self, call: Call) -> Commit:
        """Set `call.counts`, and return the function that updates `call.counters`."""
        if self._addressable:
            return self._prepare_in_memory(call)
        old, backend = call.counters, self._backends[1]
        if self.on_host:
            step, counts = self._views(call)
            new = list(ticked(NUMPY.xp, step, counts, self._updated))
            call.counts = new[1]
            pairs = zip(self._backends, map(np.asarray, new), old, strict=True)
            new = [holder.from_host(values, like) for holder, values, like in pairs]
        else:
            updated = self._all or backend.from_host(self._updated, old[1])
            new = list(backend.compiled(ticked)(old[0], old[1], updated))
            call.counts = new[1]

        def commit() -> None:
            if self._mutable:
                for holder, target, value in zip(self._backends, old, new, strict=True):
                    holder.write(target, value)
            else:
                call.counters = new

        return commit

    def _prepare_in_memory(self, call: Call) -> Commit:
        """Do the same through addresses, since a library's own calls are slow for a tiny step."""
        where = self._backends[1].addresses(call.counters)
        known, step, counts = self._mapped
        if where != known:
            step = ctypes.c_int32.from_address(where[0])
            counts = np.asarray((ctypes.c_int32 * len(self._updated)).from_address(where[1]))
            self._mapped = (where, step, counts)
        call.counts = new = np.minimum(counts, self._ceilings) + self._increments

        def commit() -> None:
            step.value += step.value < LARGEST
            counts[:] = new

        return commit
