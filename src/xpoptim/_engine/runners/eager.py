"""The reference: the rule's own code on the library's own arrays."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from xpoptim import _sparse
from xpoptim._engine.advance import advance
from xpoptim._engine.call import Call, Commit, Leaf
from xpoptim._engine.namespace import EagerNamespace
from xpoptim._messages import parameter
from xpoptim._typing import Array


@contextmanager
def computing(leaf: Leaf, call: Call) -> Iterator[EagerNamespace]:
    """Yield the namespace for a leaf. As in a kernel, overflow and 0/0 give no warning."""
    backend, param = leaf.backend, call.arrays[leaf.index]
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(backend.on_device(param))
        if call.outline.inplace:
            stack.enter_context(backend.untracked())
        try:
            yield EagerNamespace(backend, param, backend.working_dtype(param))
        except Exception as error:
            error.add_note(f"while updating {parameter(leaf.name)}")
            raise


class Eager:
    """Computes every result before it writes one, since a rule may raise on any parameter."""

    def __init__(self, leaves: Sequence[Leaf], call: Call) -> None:
        self._leaves = leaves
        self._overwritten = [
            (leaf.backend, leaf.written)
            for leaf in leaves
            if call.outline.inplace and leaf.backend.is_mutable(call.arrays[leaf.index])
        ]

    def prepare(self, call: Call) -> Commit:
        results: dict[int, Array] = {}
        for leaf in self._leaves:
            results.update(zip(leaf.written, _update(leaf, call), strict=True))

        def commit() -> None:
            for backend, positions in self._overwritten:
                for position in positions:
                    backend.write(call.arrays[position], results.pop(position))
            call.results.update(results)

        return commit


def _update(leaf: Leaf, call: Call) -> list[Array]:
    backend, arrays, lazy = leaf.backend, leaf.take(call), call.sparse.get(leaf.index)
    with computing(leaf, call) as xp:
        if lazy is not None:
            arrays[1] = _sparse.dense(backend, lazy, arrays[0])
        rule = call.outline.forms[leaf.rule].bind(map(xp.number, call.scalars[leaf.rule]))
        t = xp.number(call.counts[leaf.count])
        given = [xp.hand_over(x) for x in arrays]
        new = advance(rule, xp, t, leaf.slot_names, given, call.outline.additive)
        results: list[Array] = []
        listed = None if lazy is None else _sparse.listed_rows(backend, lazy, arrays[0])
        for x, old in zip(map(xp.array, new), (arrays[0], *arrays[2:]), strict=True):
            if listed is not None and old.shape == arrays[0].shape:
                is_change = call.outline.additive and not results
                x = backend.xp.where(listed, x, backend.xp.zeros_like(old) if is_change else old)
            results.append(backend.result(x, [*arrays, *results]))
    return results
