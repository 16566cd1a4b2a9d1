"""The reference: the rule's own code on the library's own arrays."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir.formula import advance
from xpoptim._state import sparse
from xpoptim._targets.job import Commit, Job, Leaf, Route, Runner
from xpoptim._util.lists import pick
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array


def eagerly(reason: str) -> Route:
    return Route(Eager, "eager", reason, mixes_formulas=True)


@contextmanager
def computing(leaf: Leaf, job: Job) -> Iterator[EagerNamespace]:
    """Yield the namespace for a leaf. As in a kernel, overflow and 0/0 give no warning."""
    backend, param = leaf.backend, job.arrays[leaf.index]
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(backend.on_device(param))
        stack.enter_context(backend.exact(param))
        if job.inplace:
            stack.enter_context(backend.untracked())
        try:
            yield EagerNamespace(backend, param, backend.working_dtype(param))
        except Exception as error:
            error.add_note(f"while updating {parameter(leaf.name)}")
            raise


class Eager(Runner):
    """Computes every result before it writes one, since a rule may raise on any parameter."""

    def __init__(self, leaves: Sequence[Leaf], job: Job) -> None:
        self._leaves = leaves
        self._overwritten = [
            (leaf.backend, [i for i in leaf.written if leaf.backend.is_mutable(job.arrays[i])])
            for leaf in leaves
            if job.inplace and leaf.backend.is_mutable(job.arrays[leaf.index])
        ]

    def _compute(self, job: Job) -> dict[int, Array]:
        """Return each new array, under the position of the old one."""
        results: dict[int, Array] = {}
        for leaf in self._leaves:
            results.update(zip(leaf.written, _update(leaf, job), strict=True))
        return results

    def prepare(self, job: Job) -> Commit:
        results = self._compute(job)

        def commit() -> None:
            for backend, positions in self._overwritten:
                for position in filter(results.__contains__, positions):
                    backend.write(job.arrays[position], results.pop(position))
            job.results.update(results)

        return commit


def _update(leaf: Leaf, job: Job) -> list[Array]:
    backend, arrays, lazy = leaf.backend, leaf.take(job), job.sparse.get(leaf.index)
    with computing(leaf, job) as xp:
        formula, delta = job.formula(leaf), job.mode == "delta"
        if lazy is not None:
            arrays[1] = sparse.dense(backend, lazy, arrays[0])
        if lazy is not None and not formula.terms:
            listed = xp.wrap(sparse.listed_rows(backend, lazy, arrays[0]))
            formula = formula.only(listed, tuple(arrays[0].shape))
        *scalars, t = map(xp.number, (*formula.scalars, job.counts[leaf.count]))
        may_write = isinstance(leaf.graph, str) and not formula.is_pure  # a trace would have told

        def compute(*held: Array) -> list[Array]:
            given = [xp.hand_over(backend.lent(x) if may_write else x) for x in held]
            new = advance(formula, xp, scalars, t, leaf.slot_names, given, delta)
            return list(map(xp.array, new))

        results: list[Array] = []
        for x in backend.laid_out_freely(compute, arrays, pick(job.arrays, leaf.written)):
            results.append(backend.result(x, [*arrays, *results]))
    return results
