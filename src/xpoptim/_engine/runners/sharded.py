"""Parameters that are DTensors.

Every process must make the same collective calls in the same order. So what decides on one is
only ever a fact of the whole tensors, never the size or the layout of this process's part.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch

from xpoptim._backends import dtensor
from xpoptim._backends.torch import TORCH
from xpoptim._compiler.passes import Pass
from xpoptim._engine.call import Call, Commit, Leaf, Runner
from xpoptim._engine.runners.dense import misfit
from xpoptim._engine.runners.device import Columns, Uniforms
from xpoptim._engine.runners.eager import Eager
from xpoptim._engine.runners.foreach import Foreach
from xpoptim._typing import Array


def check(leaf: Leaf, call: Call) -> None:
    """Raise unless the arrays of a leaf, of which one is a DTensor, describe one whole update."""
    param, label = call.arrays[leaf.index], leaf.label(leaf.index)
    if leaf.index in call.sparse:
        raise TypeError(f"{label} is a DTensor, which cannot take a sparse gradient")
    home = dtensor.placement(param)
    for position in leaf.arrays:
        x, name = call.arrays[position], leaf.label(position)
        if (place := dtensor.placement(x)) is None:
            # Nothing says whether the processes agree on it. A slot they have computed alike.
            if position == leaf.arrays[1] and home is not None:
                raise TypeError(f"{name} is a plain tensor, expected a DTensor")
        elif home is None:
            raise TypeError(f"{name} is a DTensor, but {label} is a plain tensor")
        elif place[0] != home[0]:
            raise ValueError(f"{name} is on {place[0]}, expected {home[0]}")
        elif dtensor.is_partial(x) and position != leaf.arrays[1]:
            raise ValueError(f"{name} is placed as {place[1]}, expected shards or replicas")


def misplaced(leaf: Leaf, call: Call) -> list[int]:
    """List the arrays of a leaf whose parts do not line up with the parameter's."""
    param = call.arrays[leaf.index]
    return [
        position
        for position, x in zip(leaf.arrays, leaf.take(call), strict=True)
        if x.shape == param.shape and dtensor.placement(x) != dtensor.placement(param)
    ]


class ForeachOnShards(Foreach):
    def __init__(self, leaves: Sequence[Leaf], call: Call, shards: dtensor.Shards) -> None:
        super().__init__(leaves, call)
        self._shards = shards
        self.sizes = np.array(shards.sizes)

    def _reduce(self, work: Pass, sources: Columns, uniforms: Uniforms) -> list[Array]:
        ops = [self.graph.nodes[node].op for node in work.reductions]
        return self._shards.combined(super()._reduce(work, sources, uniforms), ops)


class Sharded:
    """Runs a graph on the local parts, and all-reduces the totals of each pass together.

    The leaves share a rule, a graph and a device, and are cut along the same dimensions of a mesh.
    """

    def __init__(self, leaves: Sequence[Leaf], call: Call) -> None:
        self._positions = [position for leaf in leaves for position in leaf.arrays]
        self._written = [position for leaf in leaves for position in leaf.written]
        # Such as the unreduced gradient of a norm's weight under tensor parallelism.
        self._moved = [(leaf.arrays[1], leaf.index) for leaf in leaves if misplaced(leaf, call)]
        shards = dtensor.Shards([call.arrays[leaf.index] for leaf in leaves])
        self._runner = self._local_runner(leaves, self._local(call), shards)

    def _local_runner(self, leaves: Sequence[Leaf], call: Call, shards: dtensor.Shards) -> Runner:
        return ForeachOnShards(leaves, call, shards)

    def _local(self, call: Call) -> Call:
        arrays = list(call.arrays)
        for position in self._positions:
            arrays[position] = dtensor.local(arrays[position])
        return replace(call, arrays=arrays, results={})

    def prepare(self, call: Call) -> Commit:
        local = self._local(call)
        local.addresses = call.addresses
        for grad, param in self._moved:
            placed = dtensor.placed_like(call.arrays[grad].detach(), call.arrays[param])
            local.arrays[grad] = dtensor.local(placed)
        finish = self._runner.prepare(local)

        def commit() -> None:
            finish()
            if call.outline.inplace:
                TORCH.mark_written([call.arrays[position] for position in self._written])
            for position, part in local.results.items():
                call.results[position] = dtensor.from_part(part, call.arrays[position])

        return commit


class ShardedOnCpu(Sharded):
    """Prefers the compiled kernel. Both runners make the same collective calls."""

    def _local_runner(self, leaves: Sequence[Leaf], call: Call, shards: dtensor.Shards) -> Runner:
        if any(misfit(leaf, call) for leaf in leaves):
            return super()._local_runner(leaves, call, shards)
        from xpoptim._engine.runners.sharded_cpu import KernelOnShards

        return KernelOnShards(leaves, call, shards)


class Gathered:
    """Runs any rule on the whole tensors, a parameter at a time, and keeps this process's part."""

    def __init__(self, leaves: Sequence[Leaf], call: Call) -> None:
        self._leaves = leaves

    def prepare(self, call: Call) -> Commit:
        inplace = call.outline.inplace
        pure = replace(call, outline=call.outline._replace(inplace=False), arrays=list(call.arrays))
        results: dict[int, Array] = {}
        with torch.no_grad() if inplace else nullcontext():
            for leaf in self._leaves:
                pure.results = {}
                for position in leaf.arrays:
                    pure.arrays[position] = dtensor.whole(call.arrays[position])
                Eager([leaf], pure).prepare(pure)()
                for position in leaf.arrays:
                    pure.arrays[position] = None
                for position, new in pure.results.items():
                    results[position] = dtensor.placed_like(new, call.arrays[position])

        def commit() -> None:
            if not inplace:
                call.results.update(results)
                return
            for position, new in results.items():
                TORCH.write(dtensor.local(call.arrays[position]), dtensor.local(new))
            TORCH.mark_written([call.arrays[position] for position in results])

        return commit
