"""Parameters that are DTensors.

Every process must make the same collective calls in the same order. So what decides on one is
only ever a fact of the whole tensors, never the size or the layout of this process's part.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from xpoptim._backends import dtensor
from xpoptim._backends.dealing import Cuts, Deal
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._backends.torch import TORCH
from xpoptim._ir import sparsity
from xpoptim._ir.constants import lift_unless_elementwise
from xpoptim._ir.graph import Graph
from xpoptim._ir.passes import Pass, find_trailing
from xpoptim._targets import cpu, cuda, foreach, staged
from xpoptim._targets.compiled import batch_maker
from xpoptim._targets.eager import Eager, eagerly
from xpoptim._targets.foreach.runner import Columns, Uniforms
from xpoptim._targets.job import Commit, Job, Leaf, Refusal, Route, Runner
from xpoptim._targets.kernel import Kernel
from xpoptim._targets.refusals import (
    broadcast_refusal,
    graph_refusal,
    kernel_refusal,
    layout_refusal,
)
from xpoptim._targets.staged.runner import Results, Stack, Staged, find_maker
from xpoptim._util.typing import Array

SEES_SPARSE = True  # to refuse it


def route(leaf: Leaf, job: Job) -> Route:
    """Never refuse: no other target can take a DTensor."""
    _check(leaf, job)
    param, moved = job.arrays[leaf.index], _find_misplaced(leaf, job)
    refused = kernel_refusal(leaf, job) or broadcast_refusal(leaf, job)
    graph = leaf.graph if isinstance(leaf.graph, Graph) else None
    if slots := [position for position in moved if position != leaf.arrays[1]]:
        refused = Refusal(f"{leaf.label(slots[0])} is not sharded as its parameter is")
    elif graph is not None and graph.has_integers and (lack := _storage_refusal(leaf, job)):
        refused = lack
    elif staged.refusal(leaf, job) is None and all(_find_cuts(leaf, job)):
        make = find_maker(leaf, job, dtensor.local(param), "whole")
        held = tuple((x.shape, dtensor.placement(x)) for x in (param, *leaf.take(job)[2:]))
        summary = f"{staged.summary(make)}, with each parameter in one process"
        return Route(Dealt, "staged", summary, (held, param.device, leaf.graph))
    elementwise = graph is not None and sparsity.is_elementwise(graph)
    if refused is not None:
        if elementwise and not moved and not leaf.traced.has_integers:
            return eagerly(refused.reason)
        summary = f"eager on the whole tensor, since {refused.reason}"
        return Route(Gathered, "gathered", summary, mixes_formulas=True)
    where = ", on the local shard" + ("" if elementwise else ", with reductions all-reduced")
    batch = (dtensor.split_of(param), param.device, leaf.graph)
    lifted = lift_unless_elementwise(leaf.traced)
    if not moved and (make := batch_maker(leaf, job, dtensor.local(param), [lifted])):
        return Route(
            Fused, "fused", (cpu if make is cpu.Batch else cuda).summary(leaf) + where, batch
        )
    return Route(Sharded, "foreach", foreach.summary(leaf) + where, batch)


def _storage_refusal(leaf: Leaf, job: Job) -> Refusal | None:
    """Refuse where no kernel can decode and encode the local parts. Nothing else can."""
    param, graph = job.arrays[leaf.index], leaf.traced
    if graph.has_blocks and dtensor.splits_blocks(param):
        return Refusal("its shards cut through blocks of 8 bits")
    if _find_misplaced(leaf, job) or not all(x.is_contiguous() for x in leaf.take(job)):
        return Refusal("one of its tensors is not contiguous, or not sharded as the parameter is")
    if refused := graph_refusal(leaf, job):
        return refused
    if "cond" in graph.ops:
        return Refusal("it branches")
    like = dtensor.local(param)
    if staged.refusal(leaf, job) is None:
        make = find_maker(leaf, job, like, "whole")
    else:
        make = batch_maker(leaf, job, like, [lift_unless_elementwise(graph)])
    return None if make else Refusal("there is no kernel for its storage")


def _check(leaf: Leaf, job: Job) -> None:
    """Raise unless the arrays of a leaf, of which one is a DTensor, describe one whole update."""
    param, label = job.arrays[leaf.index], leaf.label(leaf.index)
    if leaf.index in job.sparse:
        raise TypeError(f"{label} is a DTensor, which cannot take a sparse gradient")
    home = dtensor.placement(param)
    for position in leaf.arrays:
        x, name = job.arrays[position], leaf.label(position)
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


def _find_cuts(leaf: Leaf, job: Job) -> list[Any]:
    """Return how each of a leaf's arrays is cut, once its gradient is placed like the parameter."""
    param, _, *slots = leaf.take(job)
    return [dtensor.find_cuts(x, param.device_mesh) for x in (param, param, *slots)]


def _find_misplaced(leaf: Leaf, job: Job) -> list[int]:
    """List the arrays of a leaf whose parts do not line up with the parameter's."""
    param = job.arrays[leaf.index]
    return [
        position
        for position, x in zip(leaf.arrays, leaf.take(job), strict=True)
        if x.shape == param.shape or position in leaf.scales
        if dtensor.placement(x) != dtensor.placement(param)
    ]


def _describe_shards(leaves: Sequence[Leaf], whole: Job) -> dtensor.Shards:
    return dtensor.Shards([whole.arrays[leaf.index] for leaf in leaves])


class ForeachOnShards(foreach.Foreach):
    def __init__(self, leaves: Sequence[Leaf], job: Job, shards: dtensor.Shards) -> None:
        super().__init__(leaves, job)
        self._shards = shards
        self.sizes = np.array(shards.sizes)

    def _reduce(self, work: Pass, sources: Columns, uniforms: Uniforms) -> list[Array]:
        ops = [self.graph.nodes[node].op for node in work.reductions]
        return self._shards.combine_totals(super()._reduce(work, sources, uniforms), ops)


class Sharded(Runner):
    """Runs a graph on the local parts, and all-reduces the totals of each pass together.

    The leaves share a formula, a graph and a device, and are cut alike over a mesh.
    """

    def __init__(self, leaves: Sequence[Leaf], job: Job) -> None:
        self._positions = [position for leaf in leaves for position in leaf.arrays]
        self._written = [position for leaf in leaves for position in leaf.written]
        # Such as the unreduced gradient of a norm's weight under tensor parallelism.
        self._moved = [
            (leaf.arrays[1], leaf.index) for leaf in leaves if _find_misplaced(leaf, job)
        ]
        local = self._local(job)
        parts = [replace(leaf, size=local.arrays[leaf.index].numel()) for leaf in leaves]
        self._runner = self._local_runner(parts, local, job)

    def _local_runner(self, leaves: Sequence[Leaf], job: Job, whole: Job) -> Runner:
        return ForeachOnShards(leaves, job, _describe_shards(leaves, whole))

    def _local(self, job: Job) -> Job:
        arrays = list(job.arrays)
        for position in self._positions:
            arrays[position] = dtensor.local(arrays[position])
        return replace(job, arrays=arrays, results={}, terms=None)

    def prepare(self, job: Job) -> Commit:
        local = self._local(job)
        for grad, param in self._moved:
            placed = dtensor.placed_like(job.arrays[grad].detach(), job.arrays[param])
            local.arrays[grad] = dtensor.local(placed)
        finish = self._runner.prepare(local)

        def commit() -> None:
            finish()
            if job.inplace:
                TORCH.mark_written([job.arrays[position] for position in self._written])
            for position, part in local.results.items():
                job.results[position] = dtensor.from_part(part, job.arrays[position])

        return commit


class Fused(Sharded):
    """Prefers a compiled kernel. Both runners make the same collective calls."""

    def _local_runner(self, leaves: Sequence[Leaf], job: Job, whole: Job) -> Runner:
        if refused := next(filter(None, (layout_refusal(leaf, job) for leaf in leaves)), None):
            graph = leaves[0].traced
            if graph.has_integers or find_trailing(graph):  # another way takes other collectives
                raise ValueError(f"in this process's part, {refused.reason}")
            return super()._local_runner(leaves, job, whole)
        gpu = TORCH.gpu(job.arrays[leaves[0].index])
        make = cpu.Batch if isinstance(gpu, str) else partial(cuda.Batch, gpu)
        return Kernel(make, leaves, job, _describe_shards(leaves, whole))


class StagedOnShards(Staged):
    """Its kernels work on the local parts. In between, each stack is dealt out to the processes.

    Args:
        whole: The job with the DTensors themselves.
    """

    reach = "whole"

    def __init__(self, leaves: Sequence[Leaf], job: Job, whole: Job) -> None:
        param = whole.arrays[leaves[0].index]
        self._mesh, self._first = param.device_mesh, dtensor.Shards([param])
        self._cuts: list[Cuts] = _find_cuts(leaves[0], whole)
        super().__init__(leaves, job, [cuts.shape for cuts in self._cuts])

    def _shards(self, count: int) -> dtensor.Shards:
        shards = copy.copy(self._first)
        shards.sizes, shards.firsts = shards.sizes * count, shards.firsts * count
        return shards

    def _deal(self, job: Job, count: int, turn: int) -> Deal:
        return Deal(self._mesh.get_all_groups(), count, turn)

    def _compute_dealt(self, xp: EagerNamespace, stack: Stack, job: Job, deal: Deal) -> Results:
        home, given = stack.old[0][0].device, self._find_inputs(stack)

        def move(how: Callable[[Array, Cuts], Array], x: Array, like: int | None) -> Array:
            cuts = Cuts(x.shape[1:], self._mesh.shape) if like is None else self._cuts[like]
            x = x if how == deal.collect else x.reshape(len(x), *cuts.shape)
            return how(x.to(self._mesh.device_type), cuts).to(home)  # a part may be offloaded

        for index in given:
            node = self._cut.graph.nodes[index]
            like = node.value if node.op == "array" else 0 if node.axes else None
            given[index] = move(deal.collect, given[index], like)
        count, each = deal.span.stop - deal.span.start, []
        for start in range(0, max(count, 1), self._height):  # with none, for the results' shapes
            some = {index: x[start : start + self._height] for index, x in given.items()}
            each.append(self._run_library(xp, stack, some, min(self._height, count - start)))
        given.clear()
        results = {index: torch.cat([x.pop(index) for x in each]) for index in self._cut.results}
        return lambda index, like: move(deal.give_back, results[index], like)


class Dealt(Sharded):
    """For a rule that needs whole tensors: one process does that part of each parameter."""

    def _local_runner(self, leaves: Sequence[Leaf], job: Job, whole: Job) -> Runner:
        return StagedOnShards(leaves, job, whole)


class Gathered(Runner):
    """Runs any rule on the whole tensors, a parameter at a time, and keeps this process's part."""

    def __init__(self, leaves: Sequence[Leaf], job: Job) -> None:
        self._leaves = leaves

    def prepare(self, job: Job) -> Commit:
        inplace = job.inplace
        pure = replace(job, mode="pure" if inplace else job.mode, arrays=list(job.arrays))
        results: dict[int, Array] = {}
        with torch.no_grad() if inplace else nullcontext():
            for leaf in self._leaves:
                pure.results = {}
                for position in leaf.arrays:
                    pure.arrays[position] = dtensor.gather_tensor(job.arrays[position])
                Eager([leaf], pure).prepare(pure)()
                for position in leaf.arrays:
                    pure.arrays[position] = None
                for position, new in pure.results.items():
                    results[position] = dtensor.placed_like(new, job.arrays[position])

        def commit() -> None:
            if not inplace:
                job.results.update(results)
                return
            for position, new in results.items():
                TORCH.write(dtensor.local(job.arrays[position]), dtensor.local(new))
            TORCH.mark_written([job.arrays[position] for position in results])

        return commit
