"""Advancing the count of steps and each parameter's count of updates."""

from collections.abc import Sequence

import numpy as np

from xpoptim._backends import NUMPY, Backend
from xpoptim._engine.call import Call, Commit, Leaf
from xpoptim._engine.checks import check_writable, owner, spec_of
from xpoptim._typing import Array, Namespace

LARGEST = 2**31 - 1


def ticked(xp: Namespace, step: Array, counts: Array, updated: Array) -> tuple[Array, Array]:
    """Add one to `step`, and to `counts` where `updated`. Both stick at the top of int32."""
    return (
        step + xp.astype(step < LARGEST, step.dtype),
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

    def _views(self, call: Call) -> list[Array]:
        return [b.host_view(x) for b, x in zip(self._backends, call.counters, strict=True)]

    def prepare(self, call: Call) -> Commit:
        """Set `call.counts`, and return the function that updates `call.counters`."""
        old, backend = call.counters, self._backends[1]
        if self.on_host:
            views = self._views(call)
            step, counts = views
            new = [np.array(min(int(step) + 1, LARGEST), step.dtype)]
            new.append(counts + ((counts < LARGEST) & self._updated))
            call.counts = new[1]
            if self._mutable and step.flags.writeable and counts.flags.writeable:
                old, backend = views, NUMPY
            else:
                new = [
                    b.from_host(*pair) for b, *pair in zip(self._backends, new, old, strict=True)
                ]
        else:
            updated = True if self._all else backend.from_host(self._updated, old[1])
            new = list(backend.compiled(ticked)(old[0], old[1], updated))
            call.counts = new[1]

        def commit() -> None:
            if self._mutable:
                backend.write(old[0], new[0])
                backend.write(old[1], new[1])
            else:
                call.counters = new

        return commit
