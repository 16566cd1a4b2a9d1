"""Stochastic gradient descent."""

from typing import ClassVar

from xpoptim._core.fields import Scalar
from xpoptim._rules.shared import EITHER, Descent, NonNegative, Update, heavy_ball, zeros
from xpoptim._util.typing import Array, Namespace, Slots


class SGD(Descent):
    """Gradient descent, with optional momentum.

        b ← μb + (1 − d)g
        w ← w − ηb, or with Nesterov momentum w − η(g + μb)

    Args:
        momentum: μ. Without it there is no buffer.
        dampening: d, which applies from the second step on.
        nesterov: Look ahead along the momentum.
        dampen_first_step: Apply d on the first step too.
        dampen_lookahead: Apply d to the g of Nesterov momentum too.
        lr_in_momentum: Accumulate ηg, so that a new η reaches only new gradients.

    Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.

    >>> import numpy as np
    >>> opt, w = SGD(0.5, momentum=0.9), np.ones(1)
    >>> opt.step(w, np.ones(1), opt.init(w))[0]
    array([0.5])
    """

    momentum: NonNegative | None = 0.0
    dampening: Scalar | None = 0.0
    nesterov: bool = False
    dampen_first_step: bool = False
    lr_in_momentum: bool = False
    dampen_lookahead: bool = False

    late_slots = ("momentum_buffer",)
    _complex_modes = EITHER

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return {} if self.momentum is None else zeros(xp, param, "momentum_buffer")

    def descend(
        self, xp: Namespace, param: Array, grad: Array, t: Array, momentum_buffer: Array = None
    ) -> Update:
        if self.momentum is None:
            return -self.lr * grad, {}
        admitted = None if self.dampening is None else 1 - self.dampening
        if admitted is not None and not self.dampen_first_step:
            admitted = xp.where(t == 1, 1.0, admitted)
        if admitted is not None and self.dampen_lookahead:
            grad, admitted = admitted * grad, None
        return heavy_ball(
            grad,
            momentum_buffer,
            self.lr,
            self.momentum,
            nesterov=self.nesterov,
            lr_in_momentum=self.lr_in_momentum,
            admitted=admitted,
        )


class ASGD(Descent):
    """Gradient descent with a decaying rate, which keeps an average of the weights in `ax`.

        w ← w − η_t(λ₀w + g), where η_{t+1} = η / (1 + λ₀ηt)^α
        ax ← ax + (w − ax) / max(1, t − 1 − t₀)

    Args:
        lambd: λ₀.
        alpha: α.
        t0: The step after which averaging starts.

    Polyak and Juditsky, "Acceleration of stochastic approximation by averaging", 1992.

    >>> import numpy as np
    >>> opt, w = ASGD(0.5, lambd=0.0), np.ones(1)
    >>> opt.step(w, np.ones(1), opt.init(w))[1]["slots"][""]["ax"]
    array([0.5])
    """

    lr: NonNegative = 1e-2
    lambd: NonNegative = 1e-4
    alpha: Scalar = 0.75
    t0: Scalar = 1e6

    wide_slots: ClassVar[tuple[str, ...]] = ("ax",)

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return {"eta": xp.full((), self.lr), "mu": xp.ones(()), "ax": xp.zeros_like(param)}

    def descend(
        self, xp: Namespace, param: Array, grad: Array, t: Array, eta: Array, mu: Array, ax: Array
    ) -> Update:
        change = -xp.where(t == 1, self.lr, eta) * (self.lambd * param + grad)
        weight = param + change
        return change, {
            "eta": self.lr / (1 + self.lambd * self.lr * t) ** self.alpha,
            "mu": 1 / xp.maximum(1.0, t - self.t0),
            "ax": xp.where(mu == 1, weight, ax + mu * (weight - ax)),
        }
