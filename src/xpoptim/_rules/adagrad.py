"""Adagrad and Adadelta."""

from xpoptim._rules.shared import (
    EITHER,
    Descent,
    Fraction,
    NonNegative,
    Update,
    accumulate,
    average,
    root,
    squarable,
    zeros,
)
from xpoptim._util.typing import Array, Namespace, Slots


class Adagrad(Descent):
    """Steps that shrink with the sum of all squared gradients so far.

        s ← s + g²
        w ← w − η g / ((1 + (t − 1)δ)(√s + ε))

    Args:
        lr_decay: δ.
        initial_accumulator_value: Where s starts.
        eps: ε, added to the root.
        eps_root: Added under the root.
        accumulate: Whether g² is added to s. Otherwise s stays as it is.

    Duchi et al., "Adaptive subgradient methods for online learning and stochastic
    optimization", 2011.

    >>> import numpy as np
    >>> opt, w = Adagrad(0.5, initial_accumulator_value=16.0), np.ones(1)
    >>> opt.step(w, np.full(1, 3.0), opt.init(w))[0].round(6)
    array([0.7])
    """

    lr: NonNegative = 1e-2
    lr_decay: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 0.0
    eps: NonNegative = 1e-10
    eps_root: NonNegative | None = None
    accumulate: bool = True

    _complex_modes = EITHER

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return {"sum": xp.full_like(self._each(xp, param), self.initial_accumulator_value)}

    def descend(self, xp: Namespace, param: Array, grad: Array, t: Array, sum: Array) -> Update:
        grad = squarable(xp, grad) if self.accumulate else grad
        total = accumulate(xp, sum, self._square(xp, grad)) if self.accumulate else sum
        rate = self.lr / (1 + (t - 1) * self.lr_decay)
        return -rate * grad / root(xp, total, self.eps, self.eps_root), {"sum": total}


class Adadelta(Descent):
    """Steps scaled by the ratio of recent steps to recent gradients.

        v ← ρv + (1 − ρ)g²
        u = g √((x + ε) / (v + ε))
        x ← ρx + (1 − ρ)u²
        w ← w − ηu

    Args:
        rho: ρ.
        eps: ε.

    Zeiler, "ADADELTA: an adaptive learning rate method", 2012.

    >>> import numpy as np
    >>> opt, w = Adadelta(), np.ones(1)
    >>> opt.step(w, np.ones(1), opt.init(w))[0].round(6)
    array([0.996838])
    """

    lr: NonNegative = 1.0
    rho: Fraction = 0.9
    eps: NonNegative = 1e-6

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return zeros(xp, param, "square_avg", "acc_delta")

    def descend(
        self,
        xp: Namespace,
        param: Array,
        grad: Array,
        t: Array,
        square_avg: Array,
        acc_delta: Array,
    ) -> Update:
        grad = squarable(xp, grad)
        v = average(self.rho, square_avg, grad * grad)
        # One root of the ratio would underflow for a large gradient.
        u = xp.sqrt(acc_delta + self.eps) / xp.sqrt(v + self.eps) * grad
        return -self.lr * u, {"square_avg": v, "acc_delta": average(self.rho, acc_delta, u * u)}
