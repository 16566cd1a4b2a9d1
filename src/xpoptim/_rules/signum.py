"""Signum."""

from xpoptim._rules.shared import EITHER, Beta, DecayMode, Descent, Update, average, zeros
from xpoptim._util.typing import Array, Namespace, Slots


class Signum(Descent):
    """Gradient descent along the sign of the momentum.

        m ← βm + (1 − β)g
        w ← w − η (sign(m) + λw)

    Args:
        beta: β. Without it this is signSGD, which has no slot.

    Bernstein et al., "signSGD: compressed optimisation for non-convex problems", 2018.

    >>> import numpy as np
    >>> opt, w = Signum(0.1), np.ones(2)
    >>> opt.step(w, np.array([1e-6, -50.0]), opt.init(w))[0]
    array([0.9, 1.1])
    """

    decay_mode: DecayMode = "decoupled"
    beta: Beta | None = 0.9

    late_slots = ("exp_avg",)
    _complex_modes = EITHER

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return {} if self.beta is None else zeros(xp, param, "exp_avg")

    def descend(
        self, xp: Namespace, param: Array, grad: Array, t: Array, exp_avg: Array = None
    ) -> Update:
        if self.beta is None:
            return -self.lr * self._sign(xp, grad), {}
        m = average(self.beta, exp_avg, grad)
        return -self.lr * self._sign(xp, m), {"exp_avg": m}
