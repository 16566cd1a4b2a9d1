"""Schedule-Free learning: an average of the iterates takes the place of a decaying rate."""

from typing import Annotated, Any, ClassVar, TypeAlias

from xpoptim._core.fields import Scalar
from xpoptim._core.rule import bias_correction
from xpoptim._rules.inner_decay import InnerDecay
from xpoptim._rules.shared import (
    EITHER,
    Beta,
    NonNegative,
    Update,
    average,
    nonzero,
    root,
    squarable,
    zeros,
)
from xpoptim._util.typing import Array, Namespace, Slots

Interpolation: TypeAlias = Annotated[Scalar, "(0, 1]"]  # at 0, y would say nothing about x


class ScheduleFree(InnerDecay):
    """A rule that steps z along a direction u, averages z in x, and trains a point y between them.

        z ← z − η(u + λy)
        x ← (1 − c)x + cz, where c = a_t / (a₁ + ⋯ + a_t) and a_t = tʳ (the largest η so far)ᵖ
        y = (1 − β)z + βx

    The parameter is y. Evaluate and ship x, which `eval_params` works out from y and z. Where
    pruning or a constraint has set y to 0, so are x and z.

    Args:
        warmup_steps: η rises linearly to `lr` over this many updates.
        r: r.
        weight_lr_power: p.
        weight_lr: A rate to use in a_t, in place of η.
    """

    warmup_steps: NonNegative | None = 0
    r: Scalar = 0.0
    weight_lr_power: NonNegative = 2.0
    weight_lr: NonNegative | None = None

    _complex_modes = EITHER

    wide_slots: ClassVar[tuple[str, ...]] = ("z", "lr_max", "weight_sum")

    @property
    def _beta(self) -> Scalar:
        raise NotImplementedError

    def _direction(self, xp: Namespace, grad: Array, t: Array, *args: Any, **slots: Any) -> Update:
        """Return u, and the slots that it comes from."""
        raise NotImplementedError

    def slots(self, xp: Namespace, param: Array) -> Slots:
        z = xp.asarray(param, copy=True)
        return {"z": z, "lr_max": xp.zeros(()), "weight_sum": xp.zeros(())}

    def update(
        self, xp: Namespace, param: Array, grad: Array, t: Array, z: Array, **slots: Any
    ) -> Update:
        z = xp.where((t == 1) | _is_pinned(param), param, z)  # weights may be loaded after `init`
        return super().update(xp, param, grad, t, z=z, **slots)

    def descend(
        self,
        xp: Namespace,
        param: Array,
        grad: Array,
        t: Array,
        z: Array,
        lr_max: Array,
        weight_sum: Array,
        **slots: Any,
    ) -> Update:
        lr = self.lr
        if self.warmup_steps is not None:
            lr = lr * t / xp.maximum(t, self.warmup_steps)
        lr_max = xp.maximum(lr_max, lr if self.weight_lr is None else self.weight_lr)
        weight = t**self.r * lr_max**self.weight_lr_power
        weight_sum = weight_sum + weight
        c = weight / nonzero(xp, weight_sum)

        u, slots = self._direction(xp, grad, t, **slots)
        u = self._decayed(xp, u, param)
        change = c * (z - param) - lr * (1 - self._beta + self._beta * c) * u
        return change, slots | {"z": z - lr * u, "lr_max": lr_max, "weight_sum": weight_sum}

    def eval_param(self, xp: Namespace, param: Array, t: Array, z: Array, **slots: Any) -> Array:
        x = param + (1 / self._beta - 1) * (param - z)
        return xp.where((t == 0) | _is_pinned(param), param, x)

    def train_param(self, x: Array, z: Array) -> Array:
        """Return y, for a run that has kept only the other two."""
        return x + (1 - self._beta) * (z - x)


def _is_pinned(y: Array) -> Array:
    """A weight of exactly 0 has been put there. Its z would run away while y is held."""
    return y == 0


class ScheduleFreeSGD(ScheduleFree):
    """Gradient descent that needs no schedule. Evaluate it with `eval_params`.

        z ← z − η(g + λy)
        x ← a running average of z
        y = (1 − β)z + βx, which is the parameter

    Args:
        momentum: β.

    Defazio et al., "The road less scheduled", 2024.

    >>> import numpy as np
    >>> opt, w = ScheduleFreeSGD(1.0, momentum=0.5), np.zeros(1)
    >>> w, state = opt.step(w, np.ones(1), opt.init(w))
    >>> opt.step(w, np.ones(1), state)[0]  # halfway from z = -2 to x = -1.5
    array([-1.75])
    """

    lr: NonNegative = 1.0
    momentum: Interpolation = 0.9

    @property
    def _beta(self) -> Scalar:
        return self.momentum

    def _direction(self, xp: Namespace, grad: Array, t: Array) -> Update:
        return grad, {}


class ScheduleFreeAdamW(ScheduleFree):
    """AdamW that needs no schedule. Evaluate it with `eval_params`.

        v ← β₂v + (1 − β₂)g²
        z ← z − η(g / (√v̂ + ε) + λy)
        x ← a running average of z
        y = (1 − β₁)z + β₁x, which is the parameter

    Args:
        beta1: β₁.
        beta2: β₂.
        eps: ε, added to the root.
        eps_root: Added under the root, which keeps the step differentiable at v = 0.

    Defazio et al., "The road less scheduled", 2024.

    >>> import numpy as np
    >>> opt, w = ScheduleFreeAdamW(0.1), np.ones(1)
    >>> opt.step(w, np.full(1, 50.0), opt.init(w))[0].round(6)
    array([0.9])
    """

    lr: NonNegative = 2.5e-3
    beta1: Interpolation = 0.9
    beta2: Beta = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative | None = None

    @property
    def _beta(self) -> Scalar:
        return self.beta1

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return super().slots(xp, param) | zeros(xp, self._each(xp, param), "exp_avg_sq")

    def _direction(self, xp: Namespace, grad: Array, t: Array, exp_avg_sq: Array) -> Update:
        grad = squarable(xp, grad)
        v = average(self.beta2, exp_avg_sq, self._square(xp, grad))
        v_hat = v * (1 / bias_correction(xp, self.beta2, t))
        return grad / root(xp, v_hat, self.eps, self.eps_root), {"exp_avg_sq": v}
