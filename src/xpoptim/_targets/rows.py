"""An in-place step that reads and writes only the rows that a sparse gradient lists."""

from collections.abc import Sequence

from xpoptim._backends import integers
from xpoptim._ir import sparsity
from xpoptim._ir.encoding import SEED, rule_slots
from xpoptim._ir.formula import trace_formula
from xpoptim._ir.graph import Graph
from xpoptim._state import sparse
from xpoptim._targets import cpu
from xpoptim._targets.cpu.rows import RowsKernel
from xpoptim._targets.eager import computing
from xpoptim._targets.job import Commit, Job, Leaf, Refusal, Route, Runner
from xpoptim._targets.refusals import broadcast_refusal
from xpoptim._util.typing import Array

SEES_SPARSE = True
_SUMMARY = "only the rows that the gradient lists are touched"


def route(leaf: Leaf, job: Job) -> Route | Refusal:
    grad, graph = job.sparse.get(leaf.index), leaf.graph
    if not (grad and job.inplace and isinstance(graph, Graph) and sparsity.is_elementwise(graph)):
        return Refusal("it is no elementwise step in place, with sparse rows", is_routine=True)
    is_timed = job.formula(leaf).is_timed  # an average or a pull-back is for all rows
    if is_timed or broadcast_refusal(leaf, job) or not (grad.lazy or _rests(leaf, job)):
        return Refusal("the step reaches the other rows too", is_routine=True)
    if graph.has_blocks and len(job.arrays[leaf.index].shape) < 2:
        return Refusal("a block of 8 bits has several rows", is_routine=True)
    on_cpu = "cpu" in leaf.backend.targets(leaf.take(job))
    if on_cpu and cpu.refusal(leaf, job) is None and _row_major(leaf, job):
        return Route(RowsKernel, "rows", f"{_SUMMARY}, by a compiled CPU kernel", leaf.index)
    return Route(Rows, "rows", _SUMMARY)


def _row_major(leaf: Leaf, job: Job) -> bool:
    """Tell whether each row of each written array is one block, as it is in the gradient's copy."""
    arrays = dict(zip(("", *leaf.slot_names, "residual"), leaf.written, strict=False))
    layouts = (leaf.backend.layout(job.arrays[i]) for name, i in arrays.items() if name != SEED)
    return all(x is not None and x.shape and x.is_row_major() for x in layouts)


def _rests(leaf: Leaf, job: Job) -> bool:
    """Ask about the rule alone, without the rounding of narrow arrays, which changes no row."""
    (param, _, *slots), names = leaf.take(job), rule_slots(leaf.slot_names)
    held: dict[str, Array] = dict.fromkeys(names, param)
    held.update(zip(leaf.slot_names, slots, strict=False))
    shapes = [param.shape, param.shape, *(held[x].shape for x in names)]
    specs = tuple((leaf.backend.working_dtype(param), tuple(shape)) for shape in shapes)
    graph = trace_formula(job.formula(leaf), names, specs, dtypes=leaf.backend)
    return isinstance(graph, Graph) and sparsity.rests_without_gradient(graph)


class Rows(Runner):
    """Evaluates the graph, not the rule: a rule may look at shapes, and must see the whole one."""

    def __init__(self, leaves: Sequence[Leaf], job: Job) -> None:
        self._leaves = leaves

    def prepare(self, job: Job) -> Commit:
        updates = [(leaf, _new_rows(leaf, job)) for leaf in self._leaves]

        def commit() -> None:
            for leaf, rows in updates:
                backend, indices = leaf.backend, job.sparse[leaf.index].indices
                for position, new in zip(leaf.written, rows, strict=True):
                    old = job.arrays[position]
                    if len(old.shape):
                        with backend.on_device(old):
                            new = backend.put_rows(old, indices, new)
                    elif backend.is_mutable(old):
                        backend.write(old, new)
                        new = old
                    if new is not old:
                        job.results[position] = new

        return commit


def _new_rows(leaf: Leaf, job: Job) -> list[Array]:
    backend, grad = leaf.backend, job.sparse[leaf.index]
    with computing(leaf, job) as xp:
        # Repeats of an index all get the same total, so they write the same values.
        totals, positions = sparse.merge_rows(backend, grad, xp.working)
        param, _, *slots = map(backend.argument, leaf.take(job))
        rows = [backend.take_rows(x, grad.indices) if len(x.shape) else x for x in (param, *slots)]
        rows.insert(1, backend.take_rows(totals, positions))
        graph, scalars = leaf.traced, map(xp.number, job.formula(leaf).scalars)
        given = graph.given(scalars, xp.wrap(rows), t=xp.number(job.counts[leaf.count]))
        if graph.index is not None:
            given[graph.index] = xp.wrap(integers.indices(backend, grad.indices, rows[0]))
        new = graph.evaluate(xp, given, [node for _, node in graph.outputs])
        return [
            xp.array(xp.astype(x, old.dtype)) for x, old in zip(new, (param, *slots), strict=True)
        ]
