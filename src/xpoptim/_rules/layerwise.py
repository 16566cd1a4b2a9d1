"""Rules that scale each array's step by a trust ratio: its norm over the step's."""

from typing import Any, Literal, TypeAlias

from xpoptim._core.rule import Rule, bias_correction
from xpoptim._rules.adam import Moments
from xpoptim._rules.shared import (
    EITHER,
    DecayMode,
    Descent,
    Limit,
    NonNegative,
    Update,
    heavy_ball,
    nonzero,
    norm,
    squarable,
    zeros,
)
from xpoptim._util.typing import Array, Namespace, Slots

TrustDecayMode: TypeAlias = Literal[DecayMode, "trust"]


def _ratio(xp: Namespace, above: Array, below: Array) -> Array:
    """Return above / below, which stays finite while a direction without gradients fades away."""
    ceiling = float(xp.finfo(above.dtype).max) / 2**16
    return above / xp.maximum(below, above / ceiling)


def _ratio_or_one(xp: Namespace, above: Array, below: Array, *norms: Array) -> Array:
    """Return above / below, or 1 if either of two norms is zero."""
    idle = (norms[0] == 0) | (norms[1] == 0)
    return xp.where(idle, 1.0, _ratio(xp, above, xp.where(idle, 1.0, below)))


def clipped_local_rate(
    xp: Namespace,
    param: Array,
    grad: Array,
    *,
    weight_decay: Array,
    trust: Array,
    offset: Array,
    lowest: Array,
    highest: Array,
) -> Array:
    """Return trust / (‖g‖ / ‖w‖ + λ + offset), or 1 unless ‖w‖² > 0, clipped.

    The clipping is C's `fmax(fmin(rate, highest), lowest)`: a NaN gives way to the other operand.
    """
    weight = norm(xp, param)
    rate = trust / (norm(xp, grad) / nonzero(xp, weight) + weight_decay + offset)
    rate = xp.where(weight * weight > 0, rate, 1.0)
    rate = xp.where((rate < highest) | xp.isnan(highest), rate, highest)
    return xp.where(rate > lowest, rate, lowest)


class LAMB(Moments):
    """Adam with a trust ratio per array, for large batches.

        u = m̂ / (√v̂ + ε) + λw
        w ← w − η (‖w‖ / ‖u‖) u, with a ratio of 1 if either norm is zero

    Args:
        decay_mode: The default, "trust", puts λw inside u as above.
        max_ratio: An upper bound on the trust ratio.
        ratio_eps_in_root: For the norm alone, compute u with √(v̂ + ε).
        ratio_guard: With "grad", the ratio is 1 where ‖g‖ is zero, not where ‖u‖ is.

    You et al., "Large batch optimization for deep learning: training BERT in 76 minutes", 2020.

    >>> import numpy as np
    >>> opt, w = LAMB(0.1), np.full(2, 10.0)
    >>> opt.step(w, np.array([1.0, -5.0]), opt.init(w))[0].round(4)
    array([ 9., 11.])
    """

    eps: NonNegative = 1e-6
    decay_mode: TrustDecayMode = "trust"  # type: ignore[assignment]
    max_ratio: Limit | None = None
    ratio_eps_in_root: bool = False
    ratio_guard: Literal["update", "grad"] = "update"

    def descend(
        self, xp: Namespace, param: Array, grad: Array, t: Array, exp_avg: Array, exp_avg_sq: Array
    ) -> Update:
        m, v = self._moments(xp, squarable(xp, grad), exp_avg, exp_avg_sq)
        debias = 1 / bias_correction(xp, self.beta1, t)

        def with_decay(u: Array) -> Array:
            return u + self.weight_decay * param if self._decay_mode == "trust" else u

        u = measured = with_decay(self._adapt(xp, debias, m, v, t))
        if self.ratio_eps_in_root:
            v_hat = v * (1 / bias_correction(xp, self.beta2, t))
            measured = with_decay(debias * m / xp.sqrt(v_hat + self.eps))
        size = norm(xp, measured)
        guard = norm(xp, grad) if self.ratio_guard == "grad" else size
        weight = norm(xp, param)
        ratio = _ratio_or_one(xp, weight, size, weight, guard)
        if self.max_ratio is not None:
            ratio = xp.minimum(ratio, self.max_ratio)
        return -self.lr * ratio * u, {"exp_avg": m, "exp_avg_sq": v}


class LARS(Descent):
    """Momentum with a trust ratio per array, for large batches.

        u = g + λw
        τ = c‖w‖ / (‖u‖ + ε), or 1 if either norm is zero
        b ← μb + ητu
        w ← w − b

    Args:
        trust_coefficient: c.
        eps: ε.
        momentum: μ. Without it there is no buffer.
        nesterov: Look ahead along the momentum.
        decay_mode: "trust" takes ‖g‖ + λ‖w‖ in place of ‖u‖, as the paper does.
        guard_zero_norms: Whether a zero norm gives τ = 1. Otherwise the formula stands.
        clip_ratio: Use min(τ / η, 1) in place of τ, so that no array's rate exceeds η.
        inner: A rule that gets τu as its gradient, in place of the last two lines above. Its own
            `lr` is then η, and `momentum` and `nesterov` here have no effect.
        ratio_guard: With "grad", τ is 1 where ‖g‖ is zero, even if "trust" decay leaves u a norm.
        lr_in_momentum: Without it, b ← μb + τu and w ← w − ηb, so a new η acts at once.

    You et al., "Large batch training of convolutional networks", 2017.

    >>> import numpy as np
    >>> opt, w = LARS(1.0, trust_coefficient=0.1), np.array([3.0, 4.0])
    >>> opt.step(w, np.array([0.0, 100.0]), opt.init(w))[0]
    array([3. , 3.5])
    """

    trust_coefficient: NonNegative = 1e-3
    eps: NonNegative = 0.0
    momentum: NonNegative | None = 0.9
    nesterov: bool = False
    decay_mode: TrustDecayMode = "l2"  # type: ignore[assignment]
    guard_zero_norms: bool = True
    clip_ratio: bool = False
    inner: Rule | None = None
    ratio_guard: Literal["update", "grad"] = "update"
    lr_in_momentum: bool = True

    late_slots = ("momentum_buffer",)
    _complex_modes = EITHER

    def __post_init__(self) -> None:
        if not isinstance(self.inner, Rule | None):
            raise TypeError(f"LARS: inner must be a rule, found {self.inner!r}")

    def slots(self, xp: Namespace, param: Array) -> Slots:
        if self.inner is not None:
            return self.inner.slots(xp, param)
        return {} if self.momentum is None else zeros(xp, param, "momentum_buffer")

    def descend(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        weight, length = norm(xp, param), norm(xp, grad)
        size = length
        if self._decay_mode == "trust":
            size, grad = size + self.weight_decay * weight, grad + self.weight_decay * param
        above, below = self.trust_coefficient * weight, size + self.eps
        if self.guard_zero_norms:
            guard = length if self.ratio_guard == "grad" else size
            ratio = _ratio_or_one(xp, above, below, weight, guard)
        else:
            ratio = _ratio(xp, above, nonzero(xp, below))
        if self.clip_ratio:
            lr = getattr(self.inner, "lr", self.lr)
            ratio = xp.where(ratio >= lr, 1.0, ratio / nonzero(xp, lr))
        if self.inner is not None:
            return self.inner.update(xp, param, ratio * grad, t, **slots)
        if self.momentum is None:
            return -self.lr * ratio * grad, {}
        grad, rate = (grad, self.lr * ratio) if self.lr_in_momentum else (ratio * grad, self.lr)
        return heavy_ball(
            grad,
            slots["momentum_buffer"],
            rate,
            self.momentum,
            nesterov=self.nesterov,
            lr_in_momentum=self.lr_in_momentum,
        )
