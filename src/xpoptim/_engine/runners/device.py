"""What the runners for accelerators share: a graph's passes, with no value read back."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from xpoptim._backends import NUMPY, Backend
from xpoptim._compiler.graph import Graph
from xpoptim._compiler.passes import Pass, split
from xpoptim._compiler.uniforms import on_device
from xpoptim._engine.call import Call, Commit, Ints, Leaf
from xpoptim._typing import Array

IDENTITY = {"sum": 0.0, "max": -math.inf, "min": math.inf}

Columns = dict[int, list[Array]]
"""Arrays by their position in the graph, and then by parameter."""


class Uniforms:
    """The uniform values of one step, for all of a runner's parameters.

    Parameters with equal counts make a *cohort*, and there is usually only one. A value on the
    host is a number for each cohort. A value on the device is a vector, with an item for each
    parameter. Both are float64, where the device has it.

    Attributes:
        cohorts: Each parameter's cohort.
    """

    def __init__(self, runner: "DeviceRunner", scalars: Sequence[float], counts: Ints, like: Array):
        self._runner, self._like = runner, like
        distinct, self.cohorts = np.unique(counts, return_inverse=True)
        self.cohort_count = len(distinct)
        self._inputs = [*scalars, distinct]
        self._host: dict[int, Any] = {}
        self._device: dict[int, Array] = {}
        self.dtype = runner.backend.name_of(runner.backend.widest_float(like))

    def is_on_host(self, node: int) -> bool:
        return node not in self._runner.on_device

    def number(self, node: int, dtype: str, cohort: int) -> Any:
        """Return a value on the host as a NumPy scalar. One too large for `dtype` is infinite."""
        return np.dtype(dtype).type(self._host[node][cohort])

    def vector(self, node: int, dtype: str) -> Array:
        """Return any value as a vector on the device."""
        backend = self._runner.backend
        if not self.is_on_host(node):
            return backend.astype(self._device[node], backend.dtype(dtype))
        if self.cohort_count > 1:
            return backend.from_host(self._host[node][self.cohorts].astype(dtype), self._like)
        value, options = self.number(node, dtype, 0).item(), backend.at(self._like)
        return backend.xp.full(self.cohorts.shape, value, dtype=backend.dtype(dtype), **options)

    def add_totals(self, nodes: Sequence[int], totals: Sequence[Array]) -> None:
        self._device.update(zip(nodes, totals, strict=True))

    def evaluate(self, nodes: Sequence[int], sources: Columns) -> None:
        for index in nodes:
            if self.is_on_host(index) and index not in self._host:
                self._host[index] = self._on_host(index)
            elif not self.is_on_host(index) and index not in self._device:
                self._device[index] = self._on_device(index, sources)

    def _on_host(self, index: int) -> Any:
        node = self._runner.graph.nodes[index]
        args = [self._host[arg] for arg in node.args]
        if node.op in ("scalar", "constant"):
            value = self._inputs[node.value] if node.op == "scalar" else node.value
            return np.full(self.cohort_count, value, bool if node.dtype == "bool" else float)
        return args[0].astype(float) if node.op == "astype" else getattr(NUMPY.xp, node.op)(*args)

    def _on_device(self, index: int, sources: Columns) -> Array:
        runner, backend, nodes = self._runner, self._runner.backend, self._runner.graph.nodes
        node = nodes[index]
        if node.op == "scalar":
            return backend.from_host(runner.sizes.astype(self.dtype), self._like)
        if node.op == "array":
            return backend.astype(backend.xp.stack(sources[node.value]), backend.dtype(self.dtype))
        if node.op == "astype":
            return self.vector(node.args[0], self.dtype)
        dtypes = ("bool" if nodes[a].dtype == "bool" else self.dtype for a in node.args)
        return backend.function(node.op)(*map(self.vector, node.args, dtypes))


class DeviceRunner:
    """The leaves share a device, a rule and a graph.

    Attributes:
        sizes: The number of elements of each parameter, as the rule should see it.
    """

    def __init__(self, leaves: Sequence[Leaf], call: Call) -> None:
        graph = leaves[0].graph
        assert isinstance(graph, Graph)
        self.graph, self.passes, self.on_device = graph, split(graph), on_device(graph)
        self.backend: Backend = leaves[0].backend
        self.sizes = np.array([math.prod(call.arrays[leaf.index].shape) for leaf in leaves])
        self._rule = leaves[0].rule
        self._positions = list(zip(*(leaf.arrays for leaf in leaves), strict=True))
        self._counts = np.array([leaf.count for leaf in leaves])

    def prepare(self, call: Call) -> Commit:
        take, inplace = call.arrays.__getitem__, call.outline.inplace
        sources = {array: list(map(take, column)) for array, column in enumerate(self._positions)}
        like = sources[0][0]
        targets = {array: sources[array] for array, _ in self.graph.outputs}
        if not inplace:
            with self.backend.on_device(like), self.backend.untracked():
                targets = {array: self._new_like(old) for array, old in targets.items()}
        with self._computing(like), np.errstate(all="ignore"):
            uniforms = Uniforms(self, call.scalars[self._rule], call.counts[self._counts], like)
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
                    call.results.update(zip(self._positions[array], new, strict=True))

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
