"""Follow the regularized leader."""

from typing import Annotated, ClassVar

from xpoptim._core.fields import Scalar
from xpoptim._rules.shared import DecayMode, Descent, NonNegative, Update, nonzero, squarable
from xpoptim._util.typing import Array, Namespace, Slots


class FTRL(Descent):
    """FTRL-Proximal, which gives exactly sparse weights under an L1 penalty.

        n′ = n + g²
        z ← z + g + 2λ_s·w − (n′ᵏ − nᵏ) w / η
        w ← (clip(z, ±λ₁) − z) / ((n′ᵏ + β) / η + 2λ₂)

    The weight is computed afresh from z, not stepped. So a zero first gradient sends an
    initialised weight to 0, and a schedule on η rescales the weights. At η = 0 nothing changes.

    Args:
        lr_power: −k.
        initial_accumulator_value: Where n starts.
        l1: λ₁.
        l2: λ₂.
        l2_shrinkage: λ_s, a penalty that stays out of n.
        beta: β.

    McMahan et al., "Ad click prediction: a view from the trenches", 2013.

    >>> import numpy as np
    >>> opt, w = FTRL(0.1, l1=1.0), np.zeros(2)
    >>> opt.step(w, np.array([0.5, -3.0]), opt.init(w))[0].round(4)
    array([0.    , 0.0663])
    """

    lr_power: Annotated[Scalar, "(-inf, 0]"] = -0.5
    initial_accumulator_value: NonNegative = 0.1
    l1: NonNegative = 0.0
    l2: NonNegative = 0.0
    l2_shrinkage: NonNegative = 0.0
    beta: NonNegative = 0.0
    decay_mode: DecayMode = "shrink"

    wide_slots: ClassVar[tuple[str, ...]] = ("accumulator", "linear")  # the weights come from these

    def slots(self, xp: Namespace, param: Array) -> Slots:
        accumulator = xp.full_like(param, self.initial_accumulator_value)
        return {"accumulator": accumulator, "linear": xp.zeros_like(param)}

    def descend(
        self, xp: Namespace, param: Array, grad: Array, t: Array, accumulator: Array, linear: Array
    ) -> Update:
        paused, inverse_lr = self.lr == 0, 1 / nonzero(xp, self.lr)
        grad = squarable(xp, grad)
        n = xp.minimum(accumulator + grad * grad, float(xp.finfo(grad.dtype).max))
        new, old = n**-self.lr_power, accumulator**-self.lr_power
        z = linear + grad + (2 * self.l2_shrinkage - (new - old) * inverse_lr) * param
        curvature = (new + self.beta) * inverse_lr + 2 * self.l2
        weight = (xp.clip(z, -self.l1, self.l1) - z) / nonzero(xp, curvature)
        return xp.where(paused | (curvature == 0), 0.0, weight - param), {
            "accumulator": xp.where(paused, accumulator, n),
            "linear": xp.where(paused, linear, z),
        }
