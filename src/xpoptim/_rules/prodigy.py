"""Prodigy."""

import math
from typing import Annotated, ClassVar

from xpoptim._core.fields import Scalar
from xpoptim._core.language import model_sum
from xpoptim._core.rule import bias_correction
from xpoptim._rules.inner_decay import InnerDecay
from xpoptim._rules.shared import (
    Beta,
    Fraction,
    NonNegative,
    Update,
    nonzero,
    squarable,
    zeros,
)
from xpoptim._util.typing import Array, Namespace, Slots


class Prodigy(InnerDecay):
    """Adam that finds its own rate, from an estimate d of the distance to a solution.

        m ← β₁m + (1 − β₁)dg and v ← β₂v + (1 − β₂)d²g²
        r ← β₃r + ηd²⟨g, w₀ − w⟩ and s ← β₃s + ηd²g
        d′ = max(d, κr / ‖s‖₁)
        w ← w − ηd (m / (√v + d′ε) + λw)

    The inner product and the norm are over the whole model, which shares d. Leave `lr` at 1, or
    give it a schedule that peaks there. Nothing moves until some gradient has been other than zero.

    Args:
        beta1: β₁. Without it m is d′g, and needs no slot.
        beta2: β₂.
        beta3: β₃. The default is √β₂.
        eps: ε.
        d0: Where d starts.
        d_coef: κ, the setting to tune.
        growth_rate: The largest factor by which d may grow in a step, once it has left `d0`.
        use_bias_correction: Multiply η by √(1 − β₂ᵏ) / (1 − β₁ᵏ) in the kth step that moves.
        safeguard_warmup: Leave η out of s, so that a warm-up does not inflate d.
        rest_at_zero_lr: While η is 0, keep a parameter's slots as they are and out of the sums.

    Mishchenko and Defazio, "Prodigy: an expeditiously adaptive parameter-free learner", 2024.

    >>> import numpy as np
    >>> opt, w = Prodigy(), np.zeros(1)
    >>> state = opt.init(w)
    >>> for _ in range(300):
    ...     w, state = opt.step(w, w - 1000.0, state)
    >>> w.round()
    array([1000.])
    """

    lr: NonNegative = 1.0
    beta1: Beta | None = 0.9
    beta2: Beta = 0.999
    beta3: Fraction | None = None
    eps: NonNegative = 1e-8
    d0: Annotated[Scalar, "(0, inf)"] = 1e-6
    d_coef: NonNegative = 1.0
    growth_rate: Annotated[Scalar, "[1, inf]"] = math.inf
    use_bias_correction: bool = False
    safeguard_warmup: bool = False
    rest_at_zero_lr: bool = True

    late_slots = ("exp_avg",)
    shared_slots: ClassVar[tuple[str, ...]] = ("d", "d_max", "d_numerator", "k")
    wide_slots: ClassVar[tuple[str, ...]] = ("p0", *shared_slots)

    def slots(self, xp: Namespace, param: Array) -> Slots:
        momentum = () if self.beta1 is None else ("exp_avg",)
        return zeros(xp, param, *momentum, "exp_avg_sq", "s") | {
            "p0": xp.asarray(param, copy=True),
            "d": xp.full((), self.d0),
            "d_max": xp.zeros(()),
            "d_numerator": xp.zeros(()),
            "k": xp.zeros(()),
        }

    def descend(
        self,
        xp: Namespace,
        param: Array,
        grad: Array,
        t: Array,
        exp_avg_sq: Array,
        s: Array,
        p0: Array,
        d: Array,
        d_max: Array,
        d_numerator: Array,
        k: Array,
        exp_avg: Array = None,
    ) -> Update:
        grad = squarable(xp, grad)
        p0 = xp.where(t == 1, param, p0)  # weights may be loaded after `init`
        beta3 = xp.sqrt(self.beta2) if self.beta3 is None else self.beta3
        rate = d * self.lr * self._correction(xp, k + 1)
        awake = xp.where(self.lr > 0, 1.0, 0.0) if self.rest_at_zero_lr else 1.0

        def accumulated(beta: Scalar, old: Array, gain: Array, new: Array) -> Array:
            return (awake * beta + (1 - awake)) * old + awake * gain * new

        scale = d / self.d0  # r and s are kept divided by d₀, which their ratio does not notice
        s = accumulated(beta3, s, scale * (d if self.safeguard_warmup else rate), grad)
        progress = model_sum(xp, scale * rate * grad * (p0 - param))
        size = model_sum(xp, awake * xp.abs(s))
        idle = size == 0
        # It grows as d³, and so is the first to overflow where the loss has no floor.
        total = xp.minimum(beta3 * d_numerator + progress, float(xp.finfo(grad.dtype).max) / 2)
        d_numerator = xp.where(idle, d_numerator, total)
        estimate = xp.maximum(d_max, self.d_coef * d_numerator / nonzero(xp, size))
        allowed = xp.where(d_max > self.d0, xp.minimum(estimate, d * self.growth_rate), estimate)
        new_d = xp.where(idle, d, xp.maximum(d, allowed))

        scaled = squarable(xp, d * grad)
        v = accumulated(self.beta2, exp_avg_sq, 1 - self.beta2, scaled * scaled)
        slots = {"exp_avg_sq": v, "s": s, "p0": p0, "d": new_d, "d_numerator": d_numerator}
        slots |= {"d_max": xp.where(idle, d_max, estimate), "k": xp.where(idle, k, k + 1)}
        if self.beta1 is None:
            m = new_d * grad
        else:
            m = slots["exp_avg"] = accumulated(self.beta1, exp_avg, 1 - self.beta1, scaled)
        direction = self._decayed(xp, m / (xp.sqrt(v) + new_d * self.eps), param)
        return xp.where(idle, 0.0, -rate) * direction, slots

    def _correction(self, xp: Namespace, k: Array) -> Array:
        if not self.use_bias_correction:
            return 1.0
        first = 1.0 if self.beta1 is None else bias_correction(xp, self.beta1, k)
        return xp.sqrt(bias_correction(xp, self.beta2, k)) / first
