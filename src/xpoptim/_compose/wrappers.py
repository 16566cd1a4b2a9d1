"""Optimizers that change what any other does with each parameter."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, cast

from xpoptim._compose.wrapper import Timed, Wrapper, choose_update
from xpoptim._core.clips import Clip
from xpoptim._core.clock import Hand, Timing
from xpoptim._core.language import cond
from xpoptim._core.rule import Rule, bias_correction
from xpoptim._core.template import scope_of
from xpoptim._core.windows import ACCUMULATED
from xpoptim._ir.feed import FEED, Feed, feeding
from xpoptim._ir.sums import in_scope
from xpoptim._rules.shared import Beta, Descent, Fraction, Update
from xpoptim._util.typing import Array, Namespace, Slots


class EMA(Timed):
    """Keeps a moving average of the weights, which `eval_params` returns. Training is unchanged.

        a ← a + (w − a)(1 − d) / (1 − dⁿ) after the run's n-th step

    That holds for every weight, whether or not the step had a gradient for it.

    Args:
        inner: The optimizer. If it has evaluation weights of its own, w stands for those.
        decay: d.
        debias: If False, do not divide by 1 − dⁿ after the first step. Its weights then count for
            1 / (1 − d) times as much as they otherwise would.

    Polyak and Juditsky, "Acceleration of stochastic approximation by averaging", 1992.

    >>> import numpy as np, xpoptim as xo
    >>> opt, w = xo.EMA(xo.SGD(1.0), decay=0.25), np.zeros(1)
    >>> state = opt.init(w)
    >>> for _ in range(2):
    ...     w, state = opt.step(w, np.ones(1), state)
    >>> w, opt.eval_params(w, state)
    (array([-2.]), array([-1.8]))
    """

    decay: Beta = 0.999
    debias: bool = True

    _positional: ClassVar[tuple[str, ...]] = ("inner", "decay")
    _stem: ClassVar[str] = "ema"

    def _list_hands(self) -> dict[str, Hand]:
        return {"_now": Hand()}

    def update(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        mean = xp.where(self._is_unmoved(xp, t), param, slots.pop(self._slot))
        change, slots = self._update_inner(xp, param, grad, t, slots)
        weight = self.inner.eval_param(xp, param + change, t, **slots)
        now = self._read("_now", t)
        if self.debias:
            share = (1 - self.decay) / bias_correction(xp, self.decay, now)
        else:
            share = xp.where(now == 1, 1.0, 1 - self.decay)
        return change, slots | {self._slot: mean + share * (weight - mean)}

    def eval_param(self, xp: Namespace, param: Array, t: Array, **slots: Any) -> Array:
        return xp.where(t == 0, param, slots[self._slot])

    def _has_eval_weights(self) -> bool:
        return True


class Cautious(Wrapper):
    """Drops the elements of a step that go uphill, and makes the rest longer to match.

        m = 1 where the step u and the gradient g have opposite signs, else 0
        w ← w + u m / max(mean(m), 0.001)

    Of a `Descent`, u is the step without decoupled decay, and g the gradient that it was given.
    Around another wrapper, it acts on the steps of the rules inside that.

    Liang et al., "Cautious optimizers: improving training with one line of code", 2024.

    >>> import numpy as np, xpoptim as xo
    >>> opt, w = xo.Cautious(xo.SGD(1.0, momentum=0.5)), np.zeros(2)
    >>> state = opt.init(w)
    >>> for grad in ([4.0, 4.0], [1.0, -1.0]):
    ...     w, state = opt.step(w, np.array(grad), state)
    >>> w
    array([-10.,  -4.])
    """

    def update(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        inner, descents = self.inner, []

        # Inside a `Descent`, the gradient has been prepared, and the decay is not in the step yet.
        def descend(xp: Namespace, param: Array, grad: Array, *args: Any, **slots: Any) -> Update:
            descents.append(inner.descend(xp, param, grad, *args, **slots))
            return _downhill(xp, grad, *descents[-1])

        masked = object.__new__(type(inner))
        vars(masked).update(vars(inner), descend=descend)
        own = partial(type(inner).update, masked) if isinstance(inner, Descent) else inner.update
        update: Update = in_scope(scope_of(inner), own, xp, param, grad, t, **slots)
        return update if descents else _downhill(xp, grad, *update)

    def _around(self, rule: Any) -> Rule:
        # Outside, it would judge by a gradient that the rule never saw, and hide from an average
        # the step that was really taken.
        if isinstance(rule, Cautious):
            return cast(Rule, rule)
        if isinstance(rule, Wrapper):
            return rule._around(self._around(rule.inner))
        return super()._around(rule)


def _downhill(xp: Namespace, grad: Array, change: Array, slots: Slots) -> Update:
    if 0 in grad.shape:
        return change, slots
    # The product of the two could underflow. A NaN must still get through.
    mask = xp.astype(change * xp.sign(grad) < 0, grad.dtype)
    return change * mask * (1 / xp.maximum(xp.mean(mask), 1e-3)), slots


class Lookahead(Timed):
    """Lets `inner` run ahead for some steps, and then goes only a part of that way.

        s ← s + α(w − s) and w ← s, after every k-th step of the run, for every weight

    Args:
        inner: The optimizer, whose state is left alone.
        every: k.
        rate: α.

    Zhang et al., "Lookahead optimizer: k steps forward, 1 step back", 2019.

    >>> import numpy as np, xpoptim as xo
    >>> opt, w = xo.Lookahead(xo.SGD(1.0), every=2, rate=0.25), np.zeros(1)
    >>> state = opt.init(w)
    >>> for _ in range(2):
    ...     w, state = opt.step(w, np.ones(1), state)
    >>> w
    array([-0.5])
    """

    every: int = 5
    rate: Fraction = 0.5

    _positional: ClassVar[tuple[str, ...]] = ("inner", "every", "rate")
    _stem: ClassVar[str] = "slow_param"

    def _list_hands(self) -> dict[str, Hand]:
        return {"_opens": Hand(self.every, 0), "_closes": Hand(self.every, self.every - 1)}

    def _still(self) -> Timed:
        return self._with({"rate": 1.0})

    def update(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        # The two are equal as a cycle opens, unless the user has loaded or edited the weights.
        is_level = self._is_unmoved(xp, t)
        if self.clock == "run":
            is_level = xp.logical_or(is_level, self._is_at("_opens", t))
        slow = xp.where(is_level, param, slots.pop(self._slot))
        fast, slots = self._update_inner(xp, param, grad, t, slots)
        fast = xp.broadcast_to(fast, param.shape) if fast.shape != param.shape else fast

        def pulled() -> tuple[Array, Array]:
            change = self.rate * fast + (1 - self.rate) * (slow - param)
            return change, param + change

        change, new = cond(xp, self._is_at("_closes", t), pulled, lambda: (fast, slow))
        return change, slots | {self._slot: new}


class Accumulate(Timed):
    """Steps with `inner` once in `every` calls, on the mean of their gradients.

    The counts and schedules of `inner` advance once for each of its steps, and a `Clipped` in it
    clips the mean. A gradient of None adds zero, and a parameter that has had no other in all of
    those calls is skipped. After a lazy gradient, so are the rows whose mean is zero.

    >>> import numpy as np, xpoptim as xo
    >>> opt, w = xo.Accumulate(xo.SGD(1.0), every=2), np.zeros(1)
    >>> state = opt.init(w)
    >>> for grad in (1.0, 4.0):
    ...     w, state = opt.step(w, np.array([grad]), state)
    ...     print(w)
    [0.]
    [-2.5]
    """

    every: int = 4

    _positional: ClassVar[tuple[str, ...]] = ("inner", "every")
    _stem: ClassVar[str] = ACCUMULATED

    def _check(self) -> None:
        super()._check()
        if self.inner._guard is not None:
            raise ValueError(
                "Guarded must be outside Accumulate, or a bad gradient would spoil the whole "
                "window: xo.Guarded(xo.Accumulate(opt))"
            )

    def _list_hands(self) -> dict[str, Hand]:
        return {"_closes": Hand(self.every, self.every - 1)}

    def _timing(self, inner: Timing) -> Timing:
        return inner.within(self.every) if self.clock == "run" else inner

    def _start(self, xp: Namespace, param: Array) -> Array:
        return xp.zeros_like(param)

    def update(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        mean = slots.pop(self._slot) + grad * (1 / self.every)
        feed = FEED.get()

        def step() -> Update:
            rows = feed.rows
            if rows is not None:  # the earlier calls' rows are known only by what they have added
                rows = xp.logical_or(rows, _nonzero_rows(xp, mean))
            elif feed.windows and param.ndim and any(vars(x).get("lazy") for x in self._walk()):
                rows = _nonzero_rows(xp, mean)
            has_gradient, *windows = feed.windows or (True,)
            # A window counts in full, however many of its calls had a gradient.
            windows_fed = xp.ceil((t - 0.5) / self.every)
            with feeding(Feed(has_gradient, tuple(windows), rows)):
                change, new = self._update_inner(xp, param, mean, windows_fed, slots)
            return change, new | {self._slot: xp.zeros_like(param)}

        return choose_update(
            xp, self._is_at("_closes", t), step, self.inner, param, slots | {self._slot: mean}
        )

    def eval_param(self, xp: Namespace, param: Array, t: Array, **slots: Any) -> Array:
        return super().eval_param(xp, param, xp.floor((t + 0.5) / self.every), **slots)

    def _calls_per_step(self) -> int:
        return self.every

    def _around(self, rule: Rule) -> Rule:
        if self.clock != "run" and any(getattr(member, "lazy", False) for member in rule._walk()):
            raise ValueError("Accumulate needs clock='run' for a lazy rule, or it would drop rows")
        return super()._around(rule)

    # The mean exists only within a step, so that is where a `Clipped` inside must take its norm.

    def _assign(
        self, names: Sequence[str], params: Sequence[Array], clipping: bool = False
    ) -> list[Rule | None]:
        return super()._assign(names, params, True)

    def _clips(self, names: Sequence[str], params: Sequence[Array]) -> list[Clip]:
        return []


def _nonzero_rows(xp: Namespace, x: Array) -> Array:
    """Return a mask that broadcasts against `x`."""
    return xp.any(x != 0, axis=tuple(range(1, x.ndim)), keepdims=True) if x.ndim > 1 else x != 0
