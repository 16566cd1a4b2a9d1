"""Successors of Adam that change one of its two averages, or add a third.

In the formulas, m ← β₁m + (1 − β₁)g and v ← β₂v + (1 − β₂)g² unless they say otherwise, and a hat
means divided by 1 − βᵗ.
"""

from xpoptim._core.rule import bias_correction
from xpoptim._rules.adam import Moments
from xpoptim._rules.shared import (
    EITHER,
    Beta,
    DecayMode,
    Descent,
    Fraction,
    Limit,
    NonNegative,
    Update,
    average,
    debiased_nesterov,
    root,
    squarable,
    zeros,
)
from xpoptim._util.typing import Array, Namespace, Slots


class AdEMAMix(Moments):
    """Adam with a second, much slower average of the gradients.

        n ← β₃n + (1 − β₃)g
        w ← w − η ((m̂ + αn) / (√v̂ + ε) + λw)

    Args:
        beta3: β₃.
        alpha: α. For long runs, the paper warms up both α and β₃: give them schedules.

    Pagliardini et al., "The AdEMAMix optimizer: better, faster, older", 2024.

    >>> import numpy as np
    >>> opt, w = AdEMAMix(0.1, beta3=0.9), np.ones(1)
    >>> opt.step(w, np.ones(1), opt.init(w))[0].round(6)
    array([0.85])
    """

    decay_mode: DecayMode = "decoupled"
    beta3: Fraction = 0.9999
    alpha: NonNegative = 5.0

    late_slots = ("exp_avg_slow",)

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return super().slots(xp, param) | zeros(xp, param, "exp_avg_slow")

    def descend(
        self,
        xp: Namespace,
        param: Array,
        grad: Array,
        t: Array,
        exp_avg: Array,
        exp_avg_sq: Array,
        exp_avg_slow: Array,
    ) -> Update:
        grad = squarable(xp, grad)
        m, v = self._moments(xp, grad, exp_avg, exp_avg_sq)
        n = average(self.beta3, exp_avg_slow, grad)
        mix = m * (1 / bias_correction(xp, self.beta1, t)) + self.alpha * n
        change = self._adapt(xp, -self.lr, mix, v, t)
        return change, {"exp_avg": m, "exp_avg_sq": v, "exp_avg_slow": n}


class AdaBelief(Descent):
    """Adam that divides by how far the gradient is from its average.

        s ← β₂s + (1 − β₂)(g − m)² + ε_root
        w ← w − η (m̂ / (√ŝ + ε) + λw)

    Args:
        beta1: β₁.
        beta2: β₂.
        eps: ε.
        eps_root: ε_root, which builds up in s.
        nesterov: Use m̂ one step ahead.

    Zhuang et al., "AdaBelief optimizer: adapting stepsizes by the belief in observed gradients",
    2020.

    >>> import numpy as np
    >>> opt, w = AdaBelief(0.09), np.ones(1)
    >>> opt.step(w, np.full(1, 50.0), opt.init(w))[0].round(6)
    array([0.9])
    """

    decay_mode: DecayMode = "decoupled"
    beta1: Beta = 0.9
    beta2: Beta = 0.999
    eps: NonNegative = 1e-16
    eps_root: NonNegative = 1e-16
    nesterov: bool = False

    _complex_modes = EITHER

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return zeros(xp, param, "exp_avg") | zeros(xp, self._each(xp, param), "exp_avg_var")

    def descend(
        self, xp: Namespace, param: Array, grad: Array, t: Array, exp_avg: Array, exp_avg_var: Array
    ) -> Update:
        grad = squarable(xp, grad, terms=4)  # g − m can be twice the largest gradient
        m = average(self.beta1, exp_avg, grad)
        s = average(self.beta2, exp_avg_var, self._square(xp, grad - m)) + self.eps_root
        if self.nesterov:
            step = self.lr * debiased_nesterov(xp, self.beta1, t, m, grad)
        else:
            step = self.lr / bias_correction(xp, self.beta1, t) * m
        s_hat = s * (1 / bias_correction(xp, self.beta2, t))
        return -step / (xp.sqrt(s_hat) + self.eps), {"exp_avg": m, "exp_avg_var": s}


class Yogi(Moments):
    """Adam whose second moment moves by addition, and so cannot fall quickly.

        v ← v − (1 − β₂) sign(v − g²) g²
        w ← w − η m̂ / (√v̂ + ε)

    Args:
        initial_accumulator_value: Where v starts.
        fill_mean: Start m there too, and not at 0.

    Zaheer et al., "Adaptive methods for nonconvex optimization", 2018.

    >>> import numpy as np
    >>> opt, w = Yogi(0.1), np.ones(1)
    >>> opt.step(w, np.full(1, 50.0), opt.init(w))[0].round(4)
    array([0.9])
    """

    eps: NonNegative = 1e-3
    initial_accumulator_value: NonNegative = 1e-6
    fill_mean: bool = False

    def slots(self, xp: Namespace, param: Array) -> Slots:
        mean = xp.full_like(param, self.initial_accumulator_value if self.fill_mean else 0.0)
        start = xp.full_like(self._each(xp, param), self.initial_accumulator_value)
        return {"exp_avg": mean, "exp_avg_sq": start}

    def descend(
        self, xp: Namespace, param: Array, grad: Array, t: Array, exp_avg: Array, exp_avg_sq: Array
    ) -> Update:
        grad = squarable(xp, grad)
        m, square = average(self.beta1, exp_avg, grad), self._square(xp, grad)
        v = exp_avg_sq - (1 - self.beta2) * xp.sign(exp_avg_sq - square) * square
        rate = self.lr / bias_correction(xp, self.beta1, t)
        return self._adapt(xp, -rate, m, v, t), {"exp_avg": m, "exp_avg_sq": v}


class ADOPT(Descent):
    """Adam that normalises before it averages, by a v that the gradient has not yet entered.

        m ← β₁m + (1 − β₁) clip(g / max(√v, ε), ±c(t − 1)ᵖ)
        w ← w − ηm
        v ← β₂v + (1 − β₂)g²

    The first update only sets v to g².

    Args:
        beta1: β₁.
        beta2: β₂.
        eps: ε.
        clip_coef: c. Without it there is no clipping.
        clip_exp: p.
        nesterov: Step along m as it would be after the same gradient once more.
        clip_counts_first: Clip at ctᵖ, which counts the update that only set v.

    Taniguchi et al., "ADOPT: modified Adam can converge with any β₂ with the optimal rate", 2024.

    >>> import numpy as np
    >>> opt, w = ADOPT(1.0), np.ones(1)
    >>> w, state = opt.step(w, np.full(1, 4.0), opt.init(w))
    >>> w, opt.step(w, np.full(1, 2.0), state)[0]
    (array([1.]), array([0.95]))
    """

    beta1: Beta = 0.9
    beta2: Beta = 0.9999
    eps: NonNegative = 1e-6
    clip_coef: Limit | None = 1.0
    clip_exp: NonNegative = 0.25
    nesterov: bool = False
    clip_counts_first: bool = False

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return zeros(xp, param, "exp_avg", "exp_avg_sq")

    def descend(
        self, xp: Namespace, param: Array, grad: Array, t: Array, exp_avg: Array, exp_avg_sq: Array
    ) -> Update:
        grad, first = squarable(xp, grad), t == 1
        beta1 = xp.where(first, 1.0, self.beta1)
        # 1 − β₂ is taken first: what depends on t may be computed in float32.
        v = self.beta2 * exp_avg_sq + xp.where(first, 1.0, 1 - self.beta2) * (grad * grad)
        u = grad / xp.maximum(xp.sqrt(exp_avg_sq), xp.where(first, 1.0, self.eps))
        if self.clip_coef is not None:
            age = t if self.clip_counts_first else xp.maximum(t - 1, 1.0)
            limit = self.clip_coef * age**self.clip_exp
            u = xp.clip(u, -limit, limit)
        m = average(beta1, exp_avg, u)
        change = -self.lr * (average(beta1, m, u) if self.nesterov else m)
        return change, {"exp_avg": m, "exp_avg_sq": v}


class Adan(Descent):
    """Adaptive Nesterov momentum, which looks ahead by the change δ in the gradient.

        v ← β₂v + (1 − β₂)δ, with δ = 0 at first
        n ← β₃n + (1 − β₃)(g + κδ)², where κ = 1 − β₂
        w ← w − η ((m̂ + κv̂) / (√(n̂ + ε_root) + ε) + λw)

    Args:
        beta1: β₁.
        beta2: β₂.
        beta3: β₃.
        eps: ε.
        eps_root: ε_root.
        weight_diff_by_beta2: Take κ = β₂, which looks much further ahead.
        proximal: With "decoupled" decay, divide the new weight by 1 + ηλ, as the paper does.

    Xie et al., "Adan: adaptive Nesterov momentum algorithm for faster optimizing deep models",
    2022.

    >>> import numpy as np
    >>> opt, w = Adan(0.1), np.ones(1)
    >>> opt.step(w, np.full(1, 50.0), opt.init(w))[0].round(6)
    array([0.9])
    """

    decay_mode: DecayMode = "decoupled"
    beta1: Beta = 0.98
    beta2: Beta = 0.92
    beta3: Beta = 0.99
    eps: NonNegative = 1e-8
    eps_root: NonNegative | None = 1e-8
    weight_diff_by_beta2: bool = False
    proximal: bool = False

    @property
    def _is_proximal(self) -> bool:
        return self.proximal and super()._decay_mode == "decoupled"

    @property
    def _decay_mode(self) -> str | None:
        return None if self._is_proximal else super()._decay_mode

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return zeros(xp, param, "exp_avg", "exp_avg_diff", "exp_avg_sq", "prev")

    def descend(
        self,
        xp: Namespace,
        param: Array,
        grad: Array,
        t: Array,
        exp_avg: Array,
        exp_avg_diff: Array,
        exp_avg_sq: Array,
        prev: Array,
    ) -> Update:
        grad = squarable(xp, grad, terms=9)  # g + κδ can be three times the largest gradient
        kappa = self.beta2 if self.weight_diff_by_beta2 else 1 - self.beta2
        diff = xp.where(t == 1, 0.0, 1.0) * (grad - prev)
        ahead = grad + kappa * diff
        m, v = average(self.beta1, exp_avg, grad), average(self.beta2, exp_avg_diff, diff)
        n = average(self.beta3, exp_avg_sq, ahead * ahead)
        first, second, third = (
            1 / bias_correction(xp, beta, t) for beta in (self.beta1, self.beta2, self.beta3)
        )
        step = self.lr * first * m + self.lr * kappa * second * v
        change = -step / root(xp, third * n, self.eps, self.eps_root)
        if self._is_proximal:
            rate = self.lr * self.weight_decay
            change = (change - rate * param) / (1 + rate)
        return change, {"exp_avg": m, "exp_avg_diff": v, "exp_avg_sq": n, "prev": grad}
