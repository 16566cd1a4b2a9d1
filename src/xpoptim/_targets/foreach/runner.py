"""Taking a batch through a graph's passes, with no value read back from its device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from xpoptim._backends import NUMPY, Backend
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir.passes import Pass, Stage, split, stages
from xpoptim._targets.job import Commit, Ints, Job, Leaf, Runner
from xpoptim._util.typing import Array

Columns = dict[int, list[Array]]
"""Arrays by their position in the graph, and then by parameter."""


class Uniforms:
    """The uniform values of one step, for all of a runner's parameters.

    Parameters with equal counts make a *cohort*, and there is usually only one. A value on the
    CPU is a number for each cohort. A value on the device is a vector, with an item for each
    parameter. Both are float64, where the device has it.

    Attributes:
        cohorts: Each parameter's cohort.
    """

    def __init__(self, runner: "DeviceRunner", scalars: Sequence[float], counts: Ints, like: Array):
        self._runner, self._like = runner, like
        distinct, self.cohorts = np.unique(counts, return_inverse=True)
        self.cohort_count = len(distinct)
        self.dtype = runner.backend.name_of(runner.backend.widest_float(like))
        self._xp = EagerNamespace(runner.backend, like, self.dtype)
        self._device: dict[int, Array] = {}
        xp, graph = EagerNamespace(NUMPY, None, "float64"), runner.graph
        nodes = [node for work in runner.passes for node in work.uniform if self.is_on_cpu(node)]
        given = graph.given(map(xp.number, scalars), t=distinct.astype(float))
        values = map(xp.operand, graph.evaluate(xp, given, nodes))
        self._numbers = {n: np.full(len(distinct), x) for n, x in zip(nodes, values, strict=True)}

    def is_on_cpu(self, node: int) -> bool:
        return self._runner.stages[node] <= Stage.COUNT

    def number(self, node: int, dtype: str, cohort: int) -> Any:
        """Return a value on the CPU as a NumPy scalar. One too large for `dtype` is infinite."""
        return np.dtype(dtype).type(self._numbers[node][cohort])

    def vector(self, node: int, dtype: str) -> Array:
        """Return any value as a vector on the device."""
        backend = self._runner.backend
        if not self.is_on_cpu(node):
            return backend.astype(self._device[node], backend.dtype(dtype))
        if self.cohort_count > 1:
            return backend.from_numpy(self._numbers[node][self.cohorts].astype(dtype), self._like)
        value, options = self.number(node, dtype, 0).item(), backend.at(self._like)
        return backend.xp.full(self.cohorts.shape, value, dtype=backend.dtype(dtype), **options)

    def add_totals(self, nodes: Sequence[int], totals: Sequence[Array]) -> None:
        self._device.update(zip(nodes, totals, strict=True))

    def evaluate(self, nodes: Sequence[int], sources: Columns) -> None:
        """Compute those of `nodes` that are on the device."""
        runner, xp, graph = self._runner, self._xp, self._runner.graph
        wanted = [n for n in nodes if not self.is_on_cpu(n) and n not in self._device]
        values = {node: xp.wrap(x) for node, x in self._device.items()}
        for index in wanted:
            node = graph.nodes[index]
            if node.op == "size":
                values[index] = runner.backend.from_numpy(
                    runner.sizes.astype(self.dtype), self._like
                )
            elif node.op == "array":
                values[index] = xp.astype(xp.stack(sources[node.value]), xp.working)
            for arg in filter(self.is_on_cpu, node.args):
                dtype = "bool" if graph.nodes[arg].dtype == "bool" else self.dtype
                values[arg] = xp.wrap(self.vector(arg, dtype))
        computed = map(xp.array, graph.evaluate(xp, values, wanted))
        self._device.update(zip(wanted, computed, strict=True))


class DeviceRunner(Runner):
    """The leaves share a device, a formula and a graph.

    Attributes:
        sizes: The number of elements of each parameter, as the rule should see it.
    """

    def __init__(self, leaves: Sequence[Leaf], job: Job) -> None:
        self.graph = leaves[0].traced
        self.passes, self.stages = split(self.graph, may_trail=False), stages(self.graph)
        self.backend: Backend = leaves[0].backend
        self.sizes = np.array([leaf.size for leaf in leaves])
        self._formula = job.choices[leaves[0].index]
        self._positions = list(zip(*(leaf.arrays for leaf in leaves), strict=True))
        self._counts = np.array([leaf.count for leaf in leaves])

    def prepare(self, job: Job) -> Commit:
        take, inplace = job.arrays.__getitem__, job.inplace
        sources = {array: list(map(take, column)) for array, column in enumerate(self._positions)}
        like = sources[0][0]
        targets = {array: sources[array] for array, _ in self.graph.outputs}
        if not inplace:
            with self.backend.on_device(like), self.backend.untracked():
                targets = {array: self._new_like(old) for array, old in targets.items()}
        with self._computing(like), np.errstate(all="ignore"):
            uniforms = Uniforms(
                self, job.formulas[self._formula].scalars, job.counts[self._counts], like
            )
            for work in self.passes:
                uniforms.evaluate(work.uniform, sources)
                if work.reductions:
                    uniforms.add_totals(work.reductions, self._reduce(work, sources, uniforms))

        def commit() -> None:
            with self._computing(like), np.errstate(all="ignore"):
                self._write(self.passes[-1], sources, targets, uniforms)
            for array, new in targets.items():
                if inplace:
                    self.backend.mark_written(new)
                else:
                    job.results.update(zip(self._positions[array], new, strict=True))

        return commit

    def _computing(self, like: Array) -> AbstractContextManager[Any]:
        return self.backend.on_device(like)

    def _new_like(self, arrays: list[Array]) -> list[Array]:
        """Allocate the targets of a pure step."""
        return list(map(self.backend.empty_like, arrays))

    def _reduce(self, work: Pass, sources: Columns, uniforms: Uniforms) -> list[Array]:
        """Return a vector for each reduction of a pass."""
        raise NotImplementedError

    def _write(self, work: Pass, sources: Columns, targets: Columns, uniforms: Uniforms) -> None:
        raise NotImplementedError
