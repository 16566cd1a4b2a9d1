"""RMSprop."""

from xpoptim._core.rule import bias_correction
from xpoptim._rules.shared import (
    EITHER,
    Descent,
    Fraction,
    NonNegative,
    Update,
    average,
    heavy_ball,
    root,
    squarable,
    zeros,
)
from xpoptim._util.typing import Array, Namespace, Slots


class RMSprop(Descent):
    """Steps divided by a moving root mean square of the gradient.

        v ← αv + (1 − α)g²
        b ← μb + g / (√v + ε)
        w ← w − ηb

    Args:
        alpha: α.
        eps: ε, added to the root.
        eps_root: Added under the root.
        momentum: μ. Without it there is no buffer.
        centered: Subtract the square of the gradient's moving average from v.
        initial_square_avg: Where v starts.
        debias: Divide the moving averages by 1 − αᵗ.
        nesterov: Look ahead along the momentum.
        lr_in_momentum: Accumulate steps with their η, so that a new η reaches only new gradients.

    Tieleman and Hinton, "Neural networks for machine learning", lecture 6.5, 2012.

    >>> import numpy as np
    >>> opt, w = RMSprop(0.01), np.ones(1)
    >>> opt.step(w, np.ones(1), opt.init(w))[0].round(6)
    array([0.9])
    """

    lr: NonNegative = 1e-2
    alpha: Fraction = 0.99
    eps: NonNegative = 1e-8
    eps_root: NonNegative | None = None
    momentum: NonNegative | None = 0.0
    centered: bool = False
    initial_square_avg: NonNegative = 0.0
    debias: bool = False
    nesterov: bool = False
    lr_in_momentum: bool = False

    late_slots = ("momentum_buffer", "grad_avg")
    _complex_modes = EITHER

    @property
    def wide_slots(self) -> tuple[str, ...]:  # type: ignore[override]
        """Under a steady gradient, the variance is a small difference of these two."""
        return ("square_avg", "grad_avg") if self.centered else ()

    def _takes_dial(self, key: str) -> bool:
        return key != "alpha" and super()._takes_dial(key)

    def __post_init__(self) -> None:
        if self.debias and isinstance(self.alpha, int | float) and self.alpha == 1:
            raise ValueError("RMSprop: debias divides by 1 − αᵗ, so alpha must be below 1, found 1")

    def slots(self, xp: Namespace, param: Array) -> Slots:
        extra = ["momentum_buffer"] * (self.momentum is not None) + ["grad_avg"] * self.centered
        start = xp.full_like(self._each(xp, param), self.initial_square_avg)
        return {"square_avg": start} | zeros(xp, param, *extra)

    def descend(
        self,
        xp: Namespace,
        param: Array,
        grad: Array,
        t: Array,
        square_avg: Array,
        momentum_buffer: Array = None,
        grad_avg: Array = None,
    ) -> Update:
        def debiased(mean: Array) -> Array:
            return mean / bias_correction(xp, self.alpha, t) if self.debias else mean

        grad = squarable(xp, grad)
        slots = {"square_avg": average(self.alpha, square_avg, self._square(xp, grad))}
        variance = debiased(slots["square_avg"])
        if self.centered:
            slots["grad_avg"] = average(self.alpha, grad_avg, grad)
            # Under a steady gradient, rounding can take the difference below zero.
            variance = xp.maximum(variance - self._square(xp, debiased(slots["grad_avg"])), 0.0)
        direction = grad / root(xp, variance, self.eps, self.eps_root)
        if self.momentum is None:
            return -self.lr * direction, slots
        change, buffer = heavy_ball(
            direction,
            momentum_buffer,
            self.lr,
            self.momentum,
            nesterov=self.nesterov,
            lr_in_momentum=self.lr_in_momentum,
        )
        return change, slots | buffer
