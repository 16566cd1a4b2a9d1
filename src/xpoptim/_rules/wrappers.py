"""What each public wrapper puts around the rule of one parameter, under the same name."""

from collections.abc import Hashable
from functools import partial
from typing import Any, ClassVar

from xpoptim._core.language import cond, model_sum
from xpoptim._core.rule import Rule, bias_correction
from xpoptim._core.template import scope_of
from xpoptim._ir.norm import two_norm
from xpoptim._ir.sums import in_scope
from xpoptim._rules.shared import Beta, Descent, Fraction, Limit, Update, clip_factor
from xpoptim._util.typing import Array, Namespace, Slots


class Around(Rule):
    """A rule that passes the slots of `inner` through, beside at most one of its own."""

    inner: Rule
    _stem: ClassVar[str] = ""

    @property
    def _slot(self) -> str:
        """The name of its own slot. Around others of its kind, it takes a number."""
        depth = sum(type(member) is type(self) for member in self._walk())
        return self._stem if depth == 1 else f"{self._stem}_{depth}"

    @property
    def wide_slots(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self._slot,) if self._stem else ()

    def _start(self, xp: Namespace, param: Array) -> Array:
        return param

    def slots(self, xp: Namespace, param: Array) -> Slots:
        slots = self.inner.slots(xp, param)
        if not self._stem:
            return slots
        if self._slot in slots:
            raise ValueError(
                f"{type(self.inner).__name__} has a slot {self._slot!r}, and so has the wrapper "
                "around it: rename it"
            )
        return slots | {self._slot: self._start(xp, param)}

    def _has_eval_weights(self) -> bool:
        return self.inner._has_eval_weights()

    def eval_param(self, xp: Namespace, param: Array, t: Array, **slots: Any) -> Array:
        slots.pop(self._slot, None)
        return self.inner.eval_param(xp, param, t, **slots)


class EMA(Around):
    """The rule of `xo.EMA`."""

    decay: Beta
    debias: bool
    _stem: ClassVar[str] = "ema"

    def update(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        mean = slots.pop(self._slot)
        change, slots = self.inner.update(xp, param, grad, t, **slots)
        weight = self.inner.eval_param(xp, param + change, t, **slots)
        if self.debias:
            share = (1 - self.decay) / bias_correction(xp, self.decay, t)
        else:
            share = xp.where(t == 1, 1.0, 1 - self.decay)
        return change, slots | {self._slot: mean + share * (weight - mean)}

    def _has_eval_weights(self) -> bool:
        return True

    def eval_param(self, xp: Namespace, param: Array, t: Array, **slots: Any) -> Array:
        return xp.where(t == 0, param, slots[self._slot])


class Cautious(Around):
    """The rule of `xo.Cautious`."""

    def update(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        inner: Any = self.inner
        descents = []

        # Inside a `Descent`, the gradient has been prepared, and the decay is not in the step yet.
        def descend(xp: Namespace, param: Array, grad: Array, *args: Any, **slots: Any) -> Update:
            descents.append(inner.descend(xp, param, grad, *args, **slots))
            return _downhill(xp, grad, *descents[-1])

        masked = object.__new__(type(inner))
        vars(masked).update(vars(inner), descend=descend)
        own = partial(type(inner).update, masked) if isinstance(inner, Descent) else inner.update
        update: Update = in_scope(scope_of(inner), own, xp, param, grad, t, **slots)
        return update if descents else _downhill(xp, grad, *update)


def _downhill(xp: Namespace, grad: Array, change: Array, slots: Slots) -> Update:
    if 0 in grad.shape:
        return change, slots
    # The product of the two could underflow. A NaN must still get through.
    mask = xp.astype(change * xp.sign(grad) < 0, grad.dtype)
    return change * mask * (1 / xp.maximum(xp.mean(mask), 1e-3)), slots


class Lookahead(Around):
    """The rule of `xo.Lookahead`."""

    every: int
    rate: Fraction
    _stem: ClassVar[str] = "slow_param"

    def update(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        slow = xp.where(t == 1, param, slots.pop(self._slot))  # weights may be loaded after init
        fast, slots = self.inner.update(xp, param, grad, t, **slots)
        fast = xp.broadcast_to(fast, param.shape) if fast.shape != param.shape else fast

        def pulled() -> tuple[Array, Array]:
            change = self.rate * fast + (1 - self.rate) * (slow - param)
            return change, param + change

        change, new = cond(xp, t % self.every == 0, pulled, lambda: (fast, slow))
        return change, slots | {self._slot: new}


class Accumulate(Around):
    """The rule of `xo.Accumulate`. The schedules of `inner` have been slowed already."""

    every: int
    _stem: ClassVar[str] = "accumulated_grad"

    def _start(self, xp: Namespace, param: Array) -> Array:
        return xp.zeros_like(param)

    def update(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        mean = slots.pop(self._slot) + grad * (1 / self.every)
        zeros = xp.zeros_like(param)

        def step() -> tuple[Array, ...]:
            change, new = self.inner.update(xp, param, mean, xp.round(t / self.every), **slots)
            if new.keys() != slots.keys():
                found = f"{list(new)}, expected {list(slots)}"
                raise ValueError(f"{type(self.inner).__name__}.update returned the slots {found}")
            return zeros + change, zeros, *(xp.astype(new[k], x.dtype) for k, x in slots.items())

        change, *new = cond(xp, t % self.every == 0, step, lambda: (zeros, mean, *slots.values()))
        return change, dict(zip((self._slot, *slots), new, strict=True))

    def eval_param(self, xp: Namespace, param: Array, t: Array, **slots: Any) -> Array:
        return super().eval_param(xp, param, xp.floor((t + 0.5) / self.every), **slots)


class Clipped(Around):
    """The rule of a `Clipped` inside `Accumulate`, whose gradients exist only within the step.

    Attributes:
        _sum_scope: Where that `Clipped` stands in the whole optimizer, which tells norms apart.
    """

    max_norm: Limit
    _sum_scope: tuple[Hashable, ...] = ()
    _is_shown: ClassVar[bool] = False

    def update(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        def squares(scale: Array) -> Array:
            return model_sum(xp, xp.square(grad * scale))

        # All parameters must take one scale, whatever their dtypes.
        norm = two_norm(xp, "float32", squares(1.0), squares)
        return self.inner.update(xp, param, grad * clip_factor(xp, norm, self.max_norm), t, **slots)
