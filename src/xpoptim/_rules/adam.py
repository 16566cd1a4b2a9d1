"""Adam and its variants.

In the formulas, m ← β₁m + (1 − β₁)g and v ← β₂v + (1 − β₂)g², and a hat means divided by 1 − βᵗ.
"""

from typing import Annotated

from xpoptim._core.fields import Scalar
from xpoptim._core.rule import bias_correction
from xpoptim._rules.shared import (
    EITHER,
    Beta,
    DecayMode,
    Descent,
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


class Moments(Descent):
    """A rule with Adam's two moving averages.

    Args:
        beta1: β₁.
        beta2: β₂.
        eps: ε, added to the root.
        eps_root: Added under the root, which keeps the step differentiable at v = 0.
        eps_before_debias: Add ε to √v and not to √v̂, which makes it larger in early steps.
        decoupled_weight_decay: Another way to say `decay_mode="decoupled"`.
    """

    beta1: Beta = 0.9
    beta2: Beta = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative | None = None
    eps_before_debias: bool = False
    decoupled_weight_decay: bool = False

    _complex_modes = EITHER

    @property
    def _decay_mode(self) -> str | None:
        mode = super()._decay_mode
        return "decoupled" if mode and self.decoupled_weight_decay else mode

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return zeros(xp, param, "exp_avg") | zeros(xp, self._each(xp, param), "exp_avg_sq")

    def _moments(self, xp: Namespace, grad: Array, m: Array, v: Array) -> tuple[Array, Array]:
        return average(self.beta1, m, grad), average(self.beta2, v, self._square(xp, grad))

    def _adapt(
        self, xp: Namespace, rate: Scalar, mean: Array, v: Array, t: Array, debias: bool = True
    ) -> Array:
        """Return rate · mean / (√v̂ + ε). Without `debias`, `v` stands for v̂.

        As in section 2 of Adam's paper, the scalars take v's correction, so no array needs it.
        """
        correction = bias_correction(xp, self.beta2, t)
        eps = self.eps / xp.sqrt(correction) if self.eps_before_debias else self.eps
        if not debias:
            return rate * mean / root(xp, v, eps, self.eps_root)
        scale = xp.sqrt(correction)
        eps_root = None if self.eps_root is None else correction * self.eps_root
        return scale * rate * mean / root(xp, v, scale * eps, eps_root)


class Adam(Moments):
    """Adaptive moment estimation.

        w ← w − η m̂ / (√v̂ + ε)

    Args:
        amsgrad: Use the running maximum of v in place of v.
        debiased_max: Take that maximum of v̂, not of v.
        nesterov: Use β₁m + (1 − β₁)g in place of m. `NAdam` also corrects its bias.
        debias_mean: Without it, m stands for m̂.
        debias_square: Without it, v stands for v̂.

    Kingma and Ba, "Adam: a method for stochastic optimization", 2015.

    >>> import numpy as np
    >>> opt, w = Adam(0.1), np.ones(1)
    >>> opt.step(w, np.full(1, 50.0), opt.init(w))[0].round(6)
    array([0.9])
    """

    amsgrad: bool = False
    debiased_max: bool = False
    nesterov: bool = False
    debias_mean: bool = True
    debias_square: bool = True

    late_slots = ("max_exp_avg_sq",)

    @property
    def wide_slots(self) -> tuple[str, ...]:  # type: ignore[override]
        """A running maximum would keep every peak of the noise that rounding adds to v."""
        return ("exp_avg_sq",) if self.amsgrad else ()

    def slots(self, xp: Namespace, param: Array) -> Slots:
        extra = zeros(xp, self._each(xp, param), "max_exp_avg_sq") if self.amsgrad else {}
        return super().slots(xp, param) | extra

    def descend(
        self,
        xp: Namespace,
        param: Array,
        grad: Array,
        t: Array,
        exp_avg: Array,
        exp_avg_sq: Array,
        max_exp_avg_sq: Array = None,
    ) -> Update:
        grad = squarable(xp, grad)
        m, v = self._moments(xp, grad, exp_avg, exp_avg_sq)
        slots = {"exp_avg": m, "exp_avg_sq": v}
        debias = self.debias_square
        if self.amsgrad:
            if debias and self.debiased_max:
                v, debias = v * (1 / bias_correction(xp, self.beta2, t)), False
            v = slots["max_exp_avg_sq"] = xp.maximum(max_exp_avg_sq, v)
        if self.nesterov:
            m = average(self.beta1, m, grad)
        rate = self.lr / bias_correction(xp, self.beta1, t) if self.debias_mean else self.lr
        return self._adapt(xp, -rate, m, v, t, debias), slots


class AdamW(Adam):
    """Adam with decoupled weight decay.

        w ← w − η (m̂ / (√v̂ + ε) + λw)

    Loshchilov and Hutter, "Decoupled weight decay regularization", 2019.

    >>> import numpy as np
    >>> opt, w = AdamW(0.1, weight_decay=0.5), np.ones(1)
    >>> opt.step(w, np.zeros(1), opt.init(w))[0]
    array([0.95])
    """

    weight_decay: NonNegative | None = 1e-2
    decay_mode: DecayMode = "decoupled"


class NAdam(Moments):
    """Adam with Nesterov momentum, which warms up.

        μ_t = β₁(1 − ½·0.96^(ψt)) and Π_t = μ₁ ⋯ μ_t
        w ← w − η (μ_{t+1} m / (1 − Π_{t+1}) + (1 − μ_t) g / (1 − Π_t)) / (√v̂ + ε)

    Args:
        momentum_decay: ψ.
        warm_up: Without it μ_t = β₁ and Π_t = β₁ᵗ, which needs no slot.

    Dozat, "Incorporating Nesterov momentum into Adam", 2016.

    >>> import numpy as np
    >>> opt, w = NAdam(0.1), np.ones(1)
    >>> opt.step(w, np.ones(1), opt.init(w))[0].round(4)
    array([0.8944])
    """

    lr: NonNegative = 2e-3
    momentum_decay: Limit = 4e-3
    warm_up: bool = True

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return super().slots(xp, param) | ({"mu_product": xp.ones(())} if self.warm_up else {})

    def descend(
        self,
        xp: Namespace,
        param: Array,
        grad: Array,
        t: Array,
        exp_avg: Array,
        exp_avg_sq: Array,
        mu_product: Array = None,
    ) -> Update:
        grad = squarable(xp, grad)
        m, v = self._moments(xp, grad, exp_avg, exp_avg_sq)
        slots = {"exp_avg": m, "exp_avg_sq": v}
        if self.warm_up:
            mu, mu_next = (
                self.beta1 * (1 - 0.5 * 0.96 ** (self.momentum_decay * s)) for s in (t, t + 1)
            )
            product = slots["mu_product"] = mu_product * mu
            m_hat = mu_next / (1 - product * mu_next) * m + (1 - mu) / (1 - product) * grad
        else:
            m_hat = debiased_nesterov(xp, self.beta1, t, m, grad)
        return self._adapt(xp, -self.lr, m_hat, v, t), slots


class RAdam(Moments):
    """Adam that rectifies the variance of its early steps, and so needs no warm-up.

        ρ∞ = 2 / (1 − β₂) − 1 and ρ = ρ∞ − 2tβ₂ᵗ / (1 − β₂ᵗ)
        r = √((ρ − 4)(ρ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρ))
        w ← w − η r m̂ / (√v̂ + ε) once ρ is over the threshold, and w − η m̂ until then

    Args:
        threshold: The ρ above which the variance counts as tractable.
        nesterov: Use m̂ one step ahead.
        rest_at_first: Take no step until ρ is over the threshold.

    Liu et al., "On the variance of the adaptive learning rate and beyond", 2020.

    >>> import numpy as np
    >>> opt, w = RAdam(0.1), np.ones(1)
    >>> opt.step(w, np.full(1, 2.0), opt.init(w))[0].round(6)
    array([0.8])
    """

    eps_before_debias: bool = True
    threshold: Annotated[Scalar, "[4, inf]"] = 5.0
    nesterov: bool = False
    rest_at_first: bool = False

    def descend(
        self, xp: Namespace, param: Array, grad: Array, t: Array, exp_avg: Array, exp_avg_sq: Array
    ) -> Update:
        grad = squarable(xp, grad)
        m, v = self._moments(xp, grad, exp_avg, exp_avg_sq)
        if self.nesterov:
            m_hat = debiased_nesterov(xp, self.beta1, t, m, grad)
        else:
            m_hat = m * (1 / bias_correction(xp, self.beta1, t))
        limit = 2 / (1 - self.beta2) - 1
        rho = self._rho(xp, limit, t)
        tractable = rho > self.threshold
        ratio = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        r = xp.sqrt(xp.where(tractable, ratio, 1.0))
        if self.rest_at_first:
            r = xp.where(tractable, r, 0.0)
        rate = -self.lr * r
        # Where it is not taken, this branch must still have a finite derivative.
        adapted = self._adapt(xp, rate, m_hat, xp.where(tractable, v, 1.0), t)
        return xp.where(tractable, adapted, rate * m_hat), {"exp_avg": m, "exp_avg_sq": v}

    def _rho(self, xp: Namespace, limit: Array, t: Array) -> Array:
        """Return ρ. In early steps its formula subtracts two numbers near ρ∞, and loses digits.

        There it is taken as t + L(x) − tL(tx), the same value, with x = −ln(β₂)/2.
        """
        log_beta = xp.log(self.beta2)
        early = t * log_beta > -0.2
        x = xp.where(early, -log_beta / 2, 0.0)
        late = limit - 2 * t * xp.exp(t * log_beta) / bias_correction(xp, self.beta2, t)
        return xp.where(early, t + _langevin(x) - t * _langevin(t * x), late)


def _langevin(y: Array) -> Array:
    """L(y) = coth y − 1/y by its series, which is good to float64 rounding for y below 0.1."""
    s = y * y
    return y * (1 / 3 - s * (1 / 45 - s * (2 / 945 - s * (1 / 4725 - s * (2 / 93555)))))


class Adamax(Descent):
    """Adam with the infinity norm in place of the root mean square.

        u ← max(β₂u, |g| + ε)
        w ← w − η m̂ / u

    Args:
        beta1: β₁.
        beta2: β₂.
        eps: ε.
        eps_outside_max: Keep ε out of u, and divide by u + ε.
        debias_mean: Without it, m stands for m̂.
        eps_on_old_max: Take u ← max(β₂u + ε, |g|), in which ε builds up.

    Kingma and Ba, "Adam: a method for stochastic optimization", 2015.

    >>> import numpy as np
    >>> opt, w = Adamax(0.1), np.ones(1)
    >>> opt.step(w, np.full(1, -3.0), opt.init(w))[0].round(6)
    array([1.1])
    """

    lr: NonNegative = 2e-3
    beta1: Beta = 0.9
    beta2: Beta = 0.999
    eps: NonNegative = 1e-8
    eps_outside_max: bool = False
    debias_mean: bool = True
    eps_on_old_max: bool = False

    wide_slots = ("exp_avg",)  # u reaches far lower in 8 bits, so m's noise could be many times u
    _complex_modes = EITHER

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return zeros(xp, param, "exp_avg") | zeros(xp, self._each(xp, param), "exp_inf")

    def descend(
        self, xp: Namespace, param: Array, grad: Array, t: Array, exp_avg: Array, exp_inf: Array
    ) -> Update:
        m = average(self.beta1, exp_avg, grad)
        old, new = self.beta2 * exp_inf, self._abs(xp, grad)
        if self.eps_on_old_max:
            old = old + self.eps
        elif not self.eps_outside_max:
            new = new + self.eps
        u = xp.maximum(old, new)
        rate = self.lr / bias_correction(xp, self.beta1, t) if self.debias_mean else self.lr
        change = -rate * m / (u + self.eps if self.eps_outside_max else u)
        return change, {"exp_avg": m, "exp_inf": u}
