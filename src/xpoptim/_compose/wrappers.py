"""Optimizers around any other. Each puts a rule of its own around the rule of every parameter."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar

from xpoptim._backends import backend_of
from xpoptim._core.optimizer import Optimizer, changed, map_rules
from xpoptim._core.rule import PerArray, Rule, is_per_array
from xpoptim._core.stepper import Clip
from xpoptim._rules import wrappers as rules
from xpoptim._rules.shared import Beta, Fraction
from xpoptim._rules.wrappers import Around
from xpoptim._util.messages import type_name
from xpoptim._util.typing import Array

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)


class Wrapper(PerArray):
    """An optimizer whose fields are those of the rule that it puts around each of `inner`'s."""

    inner: PerArray

    _positional: ClassVar[tuple[str, ...]] = ("inner",)
    _around: ClassVar[type[Around]]

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not isinstance(self.inner, Optimizer):
            raise TypeError(f"{name} needs an optimizer first, found {type_name(self.inner)}")
        if not is_per_array(self.inner):
            own = next(member for member in self.inner._walk() if member._steps_itself())
            raise TypeError(
                f"{name} works on the rule of each parameter, and would skip the step that "
                f"{type(own).__name__} defines for the whole model"
            )
        if type(every := vars(self).get("every", 1)) is not int:
            raise TypeError(f"{name}: every must be an integer, found {every!r}")
        if every < 1:
            raise ValueError(f"{name}: every must be at least 1, found {every}")

    def _own(self, changes: Mapping[str, Any], unclaimed: Set[str]) -> dict[str, Any]:
        """Its own fields stop here: the `every` of a wrapper inside it means something else."""
        if not (own := super()._own(changes, unclaimed)):
            return own
        inward = {key: value for key, value in changes.items() if key not in own}
        return {"inner": changed(self.inner, inward, unclaimed)} | own

    def _wrapped(self, rule: Rule) -> Rule:
        own = {key: value for key, value in self._values().items() if key in self._around._fields}
        own["inner"] = rule
        return self._around(**own)

    def _assign(
        self, names: Sequence[str], params: Sequence[Array], clipping: bool = False
    ) -> list[Rule | None]:
        return self._derived(self.inner._assign(names, params, clipping), self._wrapped)

    def _clips(self, names: Sequence[str], params: Sequence[Array]) -> list[Clip]:
        return self.inner._clips(names, params)

    def _check_model(self, names: Sequence[str], params: Sequence[Array]) -> None:
        self.inner._check_model(names, params)


class EMA(Wrapper):
    """Keeps a moving average of the weights, which `eval_params` returns. Training is unchanged.

        a ← a + (1 − d)(w − a) after each step, and a = w after the first

    Args:
        inner: The optimizer. If it has evaluation weights of its own, w stands for those.
        decay: d.
        debias: Use (1 − d) / (1 − dᵗ) for 1 − d, so that the first weights count for no more
            than the others. A run that is not much longer than 1 / (1 − d) steps needs it.

    Polyak and Juditsky, "Acceleration of stochastic approximation by averaging", 1992.

    >>> import numpy as np, xpoptim as xo
    >>> opt, w = xo.EMA(xo.SGD(1.0), decay=0.75), np.zeros(1)
    >>> state = opt.init(w)
    >>> for _ in range(2):
    ...     w, state = opt.step(w, np.ones(1), state)
    >>> w, opt.eval_params(w, state)
    (array([-2.]), array([-1.25]))
    """

    decay: Beta = 0.999
    debias: bool = False

    _positional: ClassVar[tuple[str, ...]] = ("inner", "decay")
    _around: ClassVar[type[Around]] = rules.EMA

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

    _around: ClassVar[type[Around]] = rules.Cautious

    def _wrapped(self, rule: Rule) -> Rule:
        # Outside, it would judge by a gradient that the rule never saw, and hide from an average
        # the step that was really taken.
        if isinstance(rule, rules.Cautious):
            return rule
        if isinstance(rule, Around):
            return rule._with({"inner": self._wrapped(rule.inner)})
        return super()._wrapped(rule)


class Lookahead(Wrapper):
    """Lets `inner` run ahead for some steps, and then goes only a part of that way.

        s ← s + α(w − s) and w ← s, after every k-th step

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
    _around: ClassVar[type[Around]] = rules.Lookahead


class Accumulate(Wrapper):
    """Steps with `inner` once in `every` calls, on the mean of their gradients.

    The counts and schedules of `inner` advance once for each of its steps, and a `Clipped` in it
    clips the mean. A parameter counts only the calls in which it has a gradient.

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
    _around: ClassVar[type[Around]] = rules.Accumulate

    def _wrapped(self, rule: Rule) -> Rule:
        if any(getattr(member, "lazy", False) for member in rule._walk()):
            raise ValueError(
                "Accumulate cannot take a lazy rule, which would step only the rows that the "
                "last of the gradients lists"
            )
        return super()._wrapped(_slowed(rule, self.every))

    def _assign(
        self, names: Sequence[str], params: Sequence[Array], clipping: bool = False
    ) -> list[Rule | None]:
        return super()._assign(names, params, True)

    def _clips(self, names: Sequence[str], params: Sequence[Array]) -> list[Clip]:
        return []


@dataclass(frozen=True)
class _Slowed:
    """A schedule that moves on once in `every` steps."""

    schedule: Any
    every: int

    def __call__(self, step: Array) -> Any:
        backend = backend_of(step)
        assert backend is not None
        return self.schedule(backend.xp.asarray(step // self.every))


def _rescheduled(opt: Optimizer, change: Callable[[Any], Any]) -> dict[str, Any]:
    return {key: change(x) for key, x in opt._values().items() if opt._fields[key].is_schedule(x)}


def _slowed(opt: _Optimizer, every: int) -> _Optimizer:
    slow = partial(_Slowed, every=every)
    return map_rules(opt, partial(_rescheduled, change=slow)) if opt._schedules() else opt


def paced(opt: Optimizer) -> Optimizer:
    """Return `opt` with each schedule as a function of the outermost count, to show its value."""
    return map_rules(
        opt,
        lambda x: {"inner": _slowed(paced(x.inner), x.every)} if isinstance(x, Accumulate) else {},
    )


def as_written(rule: Rule) -> PerArray:
    """Return the optimizer that gives every parameter `rule`, in which no norm is shared."""
    if not isinstance(rule, Around):
        return rule
    kind = next(kind for kind in Wrapper.__subclasses__() if kind._around is type(rule))
    inner = as_written(rule.inner)
    if kind is Accumulate:
        inner = map_rules(inner, lambda member: _rescheduled(member, lambda x: x.schedule))
    return kind(inner, **{key: getattr(rule, key) for key in kind._fields if key != "inner"})
