"""SM3."""

import functools
from typing import Any, ClassVar

from xpoptim._rules.shared import (
    Beta,
    Descent,
    NonNegative,
    Update,
    accumulate,
    average,
    nonzero,
    squarable,
    zeros,
)
from xpoptim._util.typing import Array, Namespace, Shape, Slots


class SM3(Descent):
    """Adagrad with one accumulator per index of each axis, not per element. For a matrix:

        ν_ij = min(row_i, column_j) + g_ij²
        row_i ← max_j ν_ij and column_j ← max_i ν_ij
        m ← μm + (1 − μ) g / √(ν + ε)
        w ← w − ηm

    Args:
        momentum: μ. Without it there is no m, and no slot as large as a matrix.
        eps: ε.

    Anil et al., "Memory-efficient adaptive optimization", 2019.

    >>> import numpy as np
    >>> opt, w = SM3(0.5, momentum=0), np.ones((1, 2))
    >>> opt.step(w, np.array([[3.0, -40.0]]), opt.init(w))[0].round(6)
    array([[0.5, 1.5]])
    """

    lr: NonNegative = 0.1
    momentum: Beta | None = 0.9
    eps: NonNegative = 1e-8

    late_slots = ("exp_avg",)
    _complex_modes = ()

    wide_slots: ClassVar[tuple[str, ...]] = tuple(f"sum_{axis}" for axis in range(64))

    def slots(self, xp: Namespace, param: Array) -> Slots:
        slots = {} if self.momentum is None else zeros(xp, param, "exp_avg")
        for name, others in _covers(param.shape).items():
            shape = tuple(1 if axis in others else n for axis, n in enumerate(param.shape))
            slots[name] = xp.zeros(shape) if others else xp.zeros_like(param)
        return slots

    def descend(
        self,
        xp: Namespace,
        param: Array,
        grad: Array,
        t: Array,
        exp_avg: Array = None,
        **sums: Any,
    ) -> Update:
        covers = _covers(param.shape)
        grad = squarable(xp, grad)
        least = functools.reduce(xp.minimum, (sums[name] for name in covers))
        total = accumulate(xp, least, grad * grad)
        slots = {
            name: xp.max(total, axis=others, keepdims=True) if others else total
            for name, others in covers.items()
        }
        u = grad / xp.sqrt(nonzero(xp, total + self.eps))
        if self.momentum is not None:
            u = slots["exp_avg"] = average(self.momentum, exp_avg, u)
        return -self.lr * u, slots


def _covers(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Name each accumulator, with the axes over which it is a maximum."""
    axes = range(len(shape))
    if not axes or 0 in shape:
        return {"sum_0": ()}
    return {f"sum_{axis}": tuple(other for other in axes if other != axis) for axis in axes}
