"""Repeating a step that was one jitted call, with JAX's own quick way to take trees apart."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import jax

from xpoptim._backends.jax import JAX, is_traced
from xpoptim._ir.formula import Formula
from xpoptim._targets.jax.program import Program
from xpoptim._targets.job import Shortcut
from xpoptim._util.lists import picker
from xpoptim._util.typing import Array, Tree

_AVAL, _IS_COMMITTED = attrgetter("aval"), attrgetter("committed")
_UNLIKE = (TypeError, ValueError)  # JAX's errors for another structure, and for unsortable keys


def make_shortcut(
    program: Program, held: Sequence[int], grads: Sequence[int], arrays: Sequence[Array], nest: Tree
) -> Shortcut | None:
    """Return the shortcut to a step that `program` has just taken, if that used all of `arrays`.

    Args:
        held, grads: The positions in `arrays` of those that it writes, and of the gradients.
    """
    size, counters = len(grads), sorted(set(range(len(arrays))) - {*held, *grads})
    if len(counters) > 2 or len(set(map(type, arrays))) > 1 or is_traced(arrays[0]):
        return None
    try:
        leaves = jax.tree.leaves(nest)
    except _UNLIKE:
        return None
    # Only the arrays themselves tell where JAX's order has put each.
    found = {id(x): place for place, x in enumerate(leaves, size)}
    if len(found) < len(leaves) or found.keys() != set(map(id, arrays[size:])):
        return None
    places = [*range(size), *(found[id(x)] for x in arrays[size:])]
    return _Repeat(program, arrays[:size], nest, places, (held, grads, counters))


class _Repeat(Shortcut):
    """It lists the parameters, and then the other arrays in JAX's order.

    Args:
        places: Where each array of the job is in that list.
        inputs: The positions in the job of what is written, the gradients and the counters.
    """

    def __init__(
        self,
        program: Program,
        params: Sequence[Array],
        nest: Tree,
        places: Sequence[int],
        inputs: Sequence[Sequence[int]],
    ) -> None:
        leaves, structure = jax.tree.flatten(nest)
        self._structure: Any = structure
        self._program, self._modes = program, JAX.modes()
        self._avals = list(map(_AVAL, [*params, *leaves]))
        self._types, self._is_deleted = {type(params[0])}, type(params[0]).is_deleted
        self._pickers = [picker([places[position] for position in own]) for own in inputs]
        returned = [*inputs[0], *inputs[2]]
        self._sort_results = picker(sorted(range(len(returned)), key=returned.__getitem__))

    def list_arrays(self, params: Sequence[Array], nest: Tree, inplace: bool) -> list[Array] | None:
        try:
            arrays = [*params, *self._structure.flatten_up_to(nest)]
        except _UNLIKE:
            return None
        is_alike = (
            set(map(type, arrays)) == self._types
            and list(map(_AVAL, arrays)) == self._avals
            and not any(map(self._is_deleted, arrays))
            and not any(map(_IS_COMMITTED, arrays))  # which would tie the counters to its devices
            and not (inplace and len(set(map(id, arrays))) < len(arrays))
            and JAX.modes() == self._modes
        )
        return arrays if is_alike else None

    def run(self, arrays: Sequence[Array], formula: Formula) -> Sequence[Array]:
        held, grads, counters = self._pickers
        call = self._program.prepare((formula,), held(arrays), grads(arrays), [*counters(arrays)])
        new, counted = call()
        return self._sort_results(new + counted)
