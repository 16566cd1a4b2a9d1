"""An in-place step that reads and writes only the rows that a sparse gradient lists."""

from collections.abc import Sequence

from xpoptim import _sparse
from xpoptim._compiler.graph import Graph
from xpoptim._engine.call import Call, Commit, Leaf
from xpoptim._engine.runners.eager import computing
from xpoptim._typing import Array


class Rows:
    """Evaluates the graph, not the rule: a rule may look at shapes, and must see the whole one."""

    def __init__(self, leaves: Sequence[Leaf], call: Call) -> None:
        self._leaves = leaves

    def prepare(self, call: Call) -> Commit:
        updates = [(leaf, _new_rows(leaf, call)) for leaf in self._leaves]

        def commit() -> None:
            for leaf, rows in updates:
                backend, indices = leaf.backend, call.sparse[leaf.index].indices
                for position, new in zip(leaf.written, rows, strict=True):
                    old = call.arrays[position]
                    if old.shape:
                        with backend.on_device(old):
                            new = backend.put_rows(old, indices, new)
                    elif backend.is_mutable(old):
                        backend.write(old, new)
                        new = old
                    if new is not old:
                        call.results[position] = new

        return commit


def _new_rows(leaf: Leaf, call: Call) -> list[Array]:
    assert isinstance(leaf.graph, Graph)
    backend, grad = leaf.backend, call.sparse[leaf.index]
    with computing(leaf, call) as xp:
        # Repeats of an index all get the same total, so they write the same values.
        totals, positions = _sparse.merged(backend, grad, xp.working)
        param, _, *slots = map(backend.argument, leaf.take(call))
        rows = [backend.take_rows(x, grad.indices) if x.shape else x for x in (param, *slots)]
        rows.insert(1, backend.take_rows(totals, positions))
        scalars = map(xp.number, (*call.scalars[leaf.rule], call.counts[leaf.count], 0))
        values = leaf.graph.evaluate(xp, list(scalars), xp.wrap(rows))
        return [xp.array(values[node]) for _, node in leaf.graph.outputs]
