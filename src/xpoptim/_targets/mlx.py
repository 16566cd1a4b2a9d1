"""A rule's graph as one `mx.compile`d function, which all parameters of a kind share.

What depends only on hyperparameters and the count is worked out once a step, and passed in. So a
new rate compiles nothing, and a kernel holds nothing but the work on the elements.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from xpoptim._backends.mlx import BACKEND
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir.graph import REDUCTIONS, Graph, Node
from xpoptim._ir.passes import Stage, stages
from xpoptim._ir.shapes import ALL_AXES
from xpoptim._targets.eager import Eager
from xpoptim._targets.job import Job, Leaf, Refusal, Route
from xpoptim._targets.refusals import kernel_refusal
from xpoptim._util.lists import pick
from xpoptim._util.typing import Array

_LARGE = 1 << 13  # elements, from which a quicker loop makes up for one more operation


def route(leaf: Leaf, job: Job) -> Route | Refusal:
    if refused := kernel_refusal(leaf, job, on_device=True):
        return refused
    return Route(Compiled, "jit", "compiled by mx.compile", leaf.graph)


class Compiled(Eager):
    """The leaves share a formula and a graph. Their results are written as eager ones are."""

    def __init__(self, leaves: Sequence[Leaf], job: Job) -> None:
        super().__init__(leaves, job)
        self._graph = leaves[0].traced
        self._uniforms = _list_uniforms(self._graph)
        self._working = BACKEND.working_dtype(job.arrays[leaves[0].index])
        self._update = mx.compile(partial(_update, self._graph, self._uniforms, self._working))
        self._written = [position for position, _ in self._graph.outputs]
        self._rows = [leaf.count for leaf in leaves]

    def _compute(self, job: Job) -> dict[int, Array]:
        results: dict[int, Array] = {}
        for leaf, uniforms in zip(self._leaves, self._evaluate_uniforms(job), strict=True):
            new = self._update(uniforms, leaf.take(job))
            results.update(zip(pick(leaf.arrays, self._written), new, strict=True))
        return results

    def _evaluate_uniforms(self, job: Job) -> list[Sequence[Array]]:
        """Return those of each leaf. Where Python can read their inputs, they are from float64."""
        xp = EagerNamespace(BACKEND, job.arrays[self._leaves[0].index], self._working)
        scalars = list(map(xp.number, job.formula(self._leaves[0]).scalars))

        def evaluate(count: Any) -> list[Array]:
            given = self._graph.given(scalars, t=count)
            with np.errstate(all="ignore"):
                return list(map(xp.array, self._graph.evaluate(xp, given, self._uniforms)))

        if job.counts_on_cpu:
            counts = job.counts[self._rows].tolist()
            by_count = {count: evaluate(xp.number(count)) for count in set(counts)}
            return list(map(by_count.__getitem__, counts))

        # The counts are traced, so whatever depends on them is one vector for all the leaves.
        size = len(self._rows)
        vectors = evaluate(xp.wrap(job.counts[mx.array(self._rows)].astype(xp.working)))
        columns = [_unstack(x) if x.ndim else [x] * size for x in vectors]
        return list(zip(*columns, strict=True)) or [()] * size


def _unstack(x: Array) -> list[Array]:
    """Cut a vector into its items. `mx.split` is one operation only for up to ten parts."""
    if x.size == 1:
        return [x]
    stride = -(-x.size // 10)
    return [y for part in mx.split(x, list(range(stride, x.size, stride))) for y in _unstack(part)]


def _list_uniforms(graph: Graph) -> list[int]:
    """List the nodes that need no array, and that the work on arrays reads."""
    stage = stages(graph)
    read = {node for _, node in graph.outputs}
    for index, node in enumerate(graph.nodes):
        if stage[index] > Stage.COUNT:
            read.update(node.args)
    return sorted(i for i in read if stage[i] <= Stage.COUNT and graph.nodes[i].op != "constant")


def _update(
    graph: Graph, nodes: list[int], working: str, uniforms: Sequence[Array], arrays: list[Array]
) -> list[Array]:
    """Return the new arrays of one parameter, given the values of the uniform `nodes`."""
    param, outputs = arrays[0], [node for _, node in graph.outputs]
    xp, is_large = EagerNamespace(BACKEND, param, working), param.size >= _LARGE
    is_flat = graph.ops.isdisjoint(REDUCTIONS) and all(x.ndim for x in arrays)
    if is_large or not is_flat:  # else a vector of one item will do for a scalar
        uniforms = [x.squeeze() for x in uniforms]
    values = graph.given((), map(xp.wrap, arrays), size=xp.number(param.size))
    values.update(zip(nodes, map(xp.wrap, uniforms), strict=True))

    ends = _find_ends(graph) if is_large else set()
    for index in graph.needed_for(outputs, values.__contains__):
        if index not in values:
            node = graph.nodes[index]
            x = graph.apply(xp, node, _cast_operands(xp, graph, node, values), param.shape)
            values[index] = xp.contiguous(x) if index in ends else x
    return [xp.array(values[node]).astype(arrays[i].dtype) for i, node in graph.outputs]


def _find_ends(graph: Graph) -> set[int]:
    """Return the nodes that must end a kernel, because MLX would fuse them at a loss."""
    nodes = graph.nodes
    # It would compute what is then broadcast, such as the root of a row's mean, for each element.
    wide = (node for node in nodes if node.axes == ALL_AXES)
    ends = {i for node in wide for i in node.args if nodes[i].axes != ALL_AXES and nodes[i].args}
    if mx.default_device() == mx.cpu:  # its C++ vectorises only a short loop
        ends.update(node for _, node in graph.outputs)
    return ends


def _cast_operands(
    xp: EagerNamespace, graph: Graph, node: Node, values: dict[int, Any]
) -> list[Any]:
    """Square in the widest dtype, and let no total in that dtype widen an array."""
    args = [values[arg] for arg in node.args]
    if node.op in REDUCTIONS and node.value:
        return [xp.astype(args[0], BACKEND.widest_float(xp.like))]
    for i, arg in enumerate(node.args):
        if node.axes and not graph.nodes[arg].axes and args[i].dtype == mx.float64:
            args[i] = xp.astype(args[i], xp.dtype(graph.operand_dtype(node, arg)))
    return args
