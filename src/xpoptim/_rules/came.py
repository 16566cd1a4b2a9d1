"""CAME."""

import math
from typing import Any

from xpoptim._rules.shared import (
    Beta,
    DecayMode,
    Descent,
    Limit,
    NonNegative,
    Update,
    average,
    clip_factor,
    norm,
    squarable,
    zeros,
)
from xpoptim._util.typing import Array, Namespace, Slots


class CAME(Descent):
    """Adafactor with momentum, which steps further where the momentum has been a good guess.

        U = g / √F(g² + ε₁, β₂), scaled down to rms(U) ≤ d
        m ← β₁m + (1 − β₁)U
        w ← w − η (m / √F((U − m)² + ε₂, β₃) + λw)

    F(x, β) is RC / mean(R), where R and C are moving averages of the row and column means of x at
    the rate β. They are over the last two axes. A vector keeps the average of g² + ε₁ itself, and
    steps by ηm.

    Args:
        beta1, beta2, beta3: β₁, β₂ and β₃.
        eps1, eps2: ε₁ and ε₂.
        clip_threshold: d. `None` leaves U unbounded.

    Luo et al., "CAME: confidence-guided adaptive memory efficient optimization", 2023.

    >>> import numpy as np
    >>> slots = CAME().init(np.ones((300, 200)))["slots"][""]
    >>> [slot.shape for slot in slots.values()]
    [(300, 200), (300, 1), (1, 200), (300, 1), (1, 200)]
    """

    lr: NonNegative = 2e-4
    beta1: Beta = 0.9
    beta2: Beta = 0.999
    beta3: Beta = 0.9999
    eps1: NonNegative = 1e-30
    eps2: NonNegative = 1e-16
    clip_threshold: Limit | None = 1.0
    decay_mode: DecayMode = "decoupled"

    _complex_modes = ()

    def slots(self, xp: Namespace, param: Array) -> Slots:
        if param.ndim < 2 or 0 in param.shape:
            return zeros(xp, param, "exp_avg", "exp_avg_sq")
        *stack, rows, columns = param.shape
        return zeros(xp, param, "exp_avg") | {
            f"{name}_{side}": xp.zeros(shape, dtype=param.dtype)
            for name in ("exp_avg_sq", "exp_avg_res")
            for side, shape in (("row", (*stack, rows, 1)), ("col", (*stack, 1, columns)))
        }

    def descend(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        floor, factored = float(xp.finfo(param.dtype).smallest_normal), "exp_avg_sq" not in slots

        def root(name: str, beta: Array, square: Array) -> Array:
            if not factored:
                slots[name] = average(beta, slots[name], square)
                return xp.maximum(xp.sqrt(slots[name]), floor)
            for key, axis in ((f"{name}_row", -1), (f"{name}_col", -2)):
                slots[key] = average(beta, slots[key], xp.mean(square, axis=axis, keepdims=True))
            row, column = slots[f"{name}_row"], slots[f"{name}_col"]
            overall = xp.maximum(xp.mean(row, axis=-2, keepdims=True), floor)
            return xp.maximum(xp.sqrt(row) / xp.sqrt(overall) * xp.sqrt(column), floor)

        grad = squarable(xp, grad, max(param.shape) if factored else 1)
        u = grad / root("exp_avg_sq", self.beta2, grad * grad + self.eps1)
        if self.clip_threshold is not None:
            u = u * clip_factor(
                xp, norm(xp, u), self.clip_threshold * math.sqrt(math.prod(u.shape))
            )
        m = slots["exp_avg"] = average(self.beta1, slots["exp_avg"], u)
        if factored:
            m = m / root("exp_avg_res", self.beta3, (u - m) * (u - m) + self.eps2)
        return -self.lr * m, slots
