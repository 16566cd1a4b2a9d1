"""Norms that several gradients share, and how their factors reach a step."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xpoptim._backends import require_array
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir.formula import Formula
from xpoptim._ir.norm import two_norm
from xpoptim._ir.sums import Key
from xpoptim._util.lists import pick
from xpoptim._util.typing import Array


class Clip(NamedTuple):
    """A norm that some parameters' gradients share.

    Attributes:
        apply: Takes their names and gradients, the step, this, and any loss scale. It returns the
            gradients, a factor for them if it may leave that to the rules, and their norm.
            If their norm is known, it is given that as `whole`.
        last: Whether no other clip follows for any of them.
        formulas: The positions of the formulas that only these parameters have. A factor goes into
            those, which saves a pass over the gradients.
        scope: Its place in the nest of optimizers, which is the same for any part of the model.
        is_watched: Whether a wrapper around it must learn its factor.
    """

    apply: Callable[..., tuple[list[Any], Any, Any]]
    positions: Sequence[int]
    last: bool
    formulas: Sequence[int] = ()
    scope: tuple[Hashable, ...] = ()
    is_watched: bool = False

    def run(
        self,
        names: Sequence[str],
        grads: Sequence[Any],
        step: Array,
        formulas: list[Formula],
        loss_scale: Array,
        whole: Any = None,
    ) -> tuple[Sequence[Any], Any]:
        """Return all the gradients, and the norm. Either its own or `formulas` are now scaled."""
        own_names, own_grads = names, list(grads)
        if len(self.positions) < len(grads):
            own_names, own_grads = pick(names, self.positions), pick(grads, self.positions)
        clipped, factor, norm = self.apply(own_names, own_grads, step, self, loss_scale, whole)
        if factor is not None:
            for choice in self.formulas:
                formulas[choice] = formulas[choice].scaled(factor, self.is_watched)
            return grads, norm
        grads = list(grads)
        for position, grad in zip(self.positions, clipped, strict=True):
            grads[position] = grad
        return grads, norm


def read_norm(sums: Mapping[Key, Any], scope: Hashable, skip: Array) -> Any:
    """Return the norm that a `Clipped` has taken within a step, which is 0 if it did not act.

    Args:
        skip: The job's own: None, or whether the step is skipped, as a 0-d array.
    """
    total, rescaled = sums.get((scope, 0), 0.0), sums.get((scope, 1), 0.0)
    arrays = [x for x in (total, skip) if x is not None and type(x) is not float]
    like = arrays[0] if arrays else np.zeros(())
    backend = require_array(like, "a sum")
    xp = EagerNamespace(backend, like, backend.name_of(backend.widest_float(like)))
    with np.errstate(all="ignore"), backend.on_device(like):
        norm = two_norm(xp, "float32", xp.number(total), lambda _: xp.number(rescaled))
        norm = xp.array(norm if skip is None else xp.where(xp.number(skip) != 0, 0.0, norm))
    return norm if arrays else float(norm)
