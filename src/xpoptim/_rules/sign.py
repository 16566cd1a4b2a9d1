"""Rules that use only the sign of a direction."""

from typing import Annotated

from xpoptim._core.fields import Scalar
from xpoptim._rules.shared import (
    EITHER,
    Beta,
    DecayMode,
    Descent,
    Limit,
    NonNegative,
    Update,
    average,
    zeros,
)
from xpoptim._util.typing import Array, Namespace, Slots


class Lion(Descent):
    """Evolved sign momentum.

        w ← w − η (sign(β₁m + (1 − β₁)g) + λw)
        m ← β₂m + (1 − β₂)g

    Args:
        beta1: β₁.
        beta2: β₂.

    Chen et al., "Symbolic discovery of optimization algorithms", 2023.

    >>> import numpy as np
    >>> opt, w = Lion(0.1, weight_decay=0), np.ones(2)
    >>> opt.step(w, np.array([1e-6, -50.0]), opt.init(w))[0]
    array([0.9, 1.1])
    """

    lr: NonNegative = 1e-4
    beta1: Beta = 0.9
    beta2: Beta = 0.99
    weight_decay: NonNegative | None = 1e-3
    decay_mode: DecayMode = "decoupled"

    _complex_modes = EITHER

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return zeros(xp, param, "exp_avg")

    def descend(self, xp: Namespace, param: Array, grad: Array, t: Array, exp_avg: Array) -> Update:
        change = -self.lr * self._sign(xp, average(self.beta1, exp_avg, grad))
        return change, {"exp_avg": average(self.beta2, exp_avg, grad)}


class Rprop(Descent):
    """Resilient backpropagation: a step size per element, adapted to the gradient's sign.

        s ← clip(s·η₊ if g·prev > 0, s·η₋ if g·prev < 0, else s)
        prev ← 0 if g·prev < 0, else g
        w ← w − s·sign(prev)

    Args:
        lr: Where s starts. It has no effect after a parameter's first update.
        eta_minus: η₋.
        eta_plus: η₊.
        step_size_min: The lower bound on s.
        step_size_max: The upper bound on s.
        clip_unadapted: Apply the bounds also where g·prev = 0, and so to the first s.
        delayed: Take each step one update late, and drop it if the sign has flipped by then.

    Riedmiller and Braun, "A direct adaptive method for faster backpropagation learning", 1993.

    >>> import numpy as np
    >>> opt, w = Rprop(0.1), np.ones(1)
    >>> opt.step(w, np.full(1, 7.0), opt.init(w))[0]
    array([0.9])
    """

    lr: NonNegative = 1e-2
    eta_minus: Annotated[Scalar, "(0, 1)"] = 0.5
    eta_plus: Annotated[Scalar, "(1, inf)"] = 1.2
    step_size_min: NonNegative = 1e-6
    step_size_max: Limit = 50.0
    clip_unadapted: bool = True
    delayed: bool = False

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return {"prev": xp.zeros_like(param), "step_size": xp.full_like(param, self.lr)}

    def descend(
        self, xp: Namespace, param: Array, grad: Array, t: Array, prev: Array, step_size: Array
    ) -> Update:
        agreement = grad * xp.sign(prev)  # g·prev itself can underflow
        factor = xp.where(
            agreement > 0, self.eta_plus, xp.where(agreement < 0, self.eta_minus, 1.0)
        )
        old = xp.where(t == 1, self.lr, step_size)
        size = xp.clip(old * factor, self.step_size_min, self.step_size_max)
        if not self.clip_unadapted:
            size = xp.where(agreement == 0, old, size)
        grad = xp.where(agreement < 0, 0.0, grad)
        if self.delayed:
            change = xp.where(agreement < 0, 0.0, -old * xp.sign(prev))
        else:
            change = -size * xp.sign(grad)
        return change, {"prev": grad, "step_size": size}
