"""Rules that divide each array's gradient by its norm."""

import math
from typing import ClassVar

from xpoptim._rules.inner_decay import InnerDecay
from xpoptim._rules.layerwise import _ratio_or_one
from xpoptim._rules.shared import (
    EITHER,
    Beta,
    Descent,
    NonNegative,
    Update,
    average,
    clip_factor,
    norm,
    root,
)
from xpoptim._util.typing import Array, Namespace, Slots


class NovoGrad(InnerDecay):
    """Momentum on gradients that are normalised by one second moment per array.

        v ← β₂v + (1 − β₂)‖g‖², from ‖g‖² at first
        m ← β₁m + g / (√v + ε) + λw
        w ← w − ηm

    Args:
        beta1: β₁.
        beta2: β₂.
        eps: ε, added to the root.
        eps_root: Added under the root.

    Ginsburg et al., "Stochastic gradient methods with layer-wise adaptive moments for training of
    deep networks", 2019.

    >>> import numpy as np
    >>> opt, w = NovoGrad(1.0), np.ones(2)
    >>> opt.step(w, np.array([30.0, 40.0]), opt.init(w))[0].round(6)
    array([0.4, 0.2])
    """

    beta1: Beta = 0.9
    beta2: Beta = 0.25
    eps: NonNegative = 1e-6
    eps_root: NonNegative | None = 0.0

    _complex_modes = EITHER

    wide_slots: ClassVar[tuple[str, ...]] = ("exp_avg_sq",)

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return {"exp_avg": xp.zeros_like(param), "exp_avg_sq": xp.zeros(())}

    def descend(
        self, xp: Namespace, param: Array, grad: Array, t: Array, exp_avg: Array, exp_avg_sq: Array
    ) -> Update:
        # An infinite v would stop the array for good, so g is scaled to where ‖g‖² is finite.
        size, largest = norm(xp, grad), math.sqrt(float(xp.finfo(grad.dtype).max)) / 2
        v = average(xp.where(t == 1, 0.0, self.beta2), exp_avg_sq, xp.minimum(size, largest) ** 2)
        scale = clip_factor(xp, size, largest) / root(xp, v, self.eps, self.eps_root)
        m = self.beta1 * exp_avg + self._decayed(xp, scale * grad, param)
        return -self.lr * m, {"exp_avg": m, "exp_avg_sq": v}


class Fromage(Descent):
    """Frobenius matched gradient descent: each step is the share η of the array's own norm.

        w ← (w − η (‖w‖ / ‖g‖) g) / √(1 + η²)

    Args:
        min_norm: A lower bound on both norms. If either is still zero, their ratio counts as 1.

    Bernstein et al., "On the distance between two neural networks and the stability of learning",
    2020.

    >>> import numpy as np
    >>> opt, w = Fromage(0.75), np.array([5.0, 0.0])
    >>> opt.step(w, np.array([0.0, -100.0]), opt.init(w))[0].round(6)
    array([4., 3.])
    """

    lr: NonNegative = 1e-2
    min_norm: NonNegative = 1e-6

    _complex_modes = EITHER

    def descend(self, xp: Namespace, param: Array, grad: Array, t: Array) -> Update:
        weight, size = (xp.maximum(norm(xp, x), self.min_norm) for x in (param, grad))
        ratio = _ratio_or_one(xp, weight, size, weight, size)
        shrink = xp.expm1(-xp.log1p(self.lr * self.lr) / 2)  # 1 / √(1 + η²) − 1, in full
        return shrink * param - self.lr * (1 + shrink) * ratio * grad, {}
