"""What all optimizers around another one have in common."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import KW_ONLY
from functools import cached_property
from typing import Any, ClassVar, Literal, cast

from xpoptim._core.clips import Clip
from xpoptim._core.clock import Hand, Timing
from xpoptim._core.language import cond
from xpoptim._core.optimizer import Optimizer, changed
from xpoptim._core.rule import PerArray, Rule, is_per_array
from xpoptim._core.template import Template
from xpoptim._ir.feed import FEED
from xpoptim._rules.shared import Update
from xpoptim._util.messages import type_name
from xpoptim._util.typing import Array, Namespace, Slots, State, Tree


class Wrapper(PerArray):
    """An optimizer that gives each parameter a copy of itself, around that parameter's rule.

    Such a copy stands where a `Rule` does, and only there are `slots`, `update` and `eval_param`
    called. It passes the slots of `inner` through, beside at most one of its own.
    """

    inner: Any

    _positional: ClassVar[tuple[str, ...]] = ("inner",)
    _is_resolved: ClassVar[bool] = True
    _complex_modes: ClassVar[tuple[str, ...]] = ("pairs",)
    _stem: ClassVar[str] = ""  # what its own slot is called, if it has one

    def __post_init__(self) -> None:
        if not isinstance(self.inner, Optimizer):
            found = type_name(self.inner)
            raise TypeError(f"{type(self).__name__} needs an optimizer first, found {found}")
        self._check()

    def _check(self) -> None:
        name = type(self).__name__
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

    # Around any optimizer

    def _around(self, rule: Rule) -> Rule:
        """Return the copy that stands for `rule`."""
        return cast(Rule, self._with({"inner": rule}))

    def _assign(
        self, names: Sequence[str], params: Sequence[Array], clipping: bool = False
    ) -> list[Rule | None]:
        return self._derived(self.inner._assign(names, params, clipping), self._around)

    def _clips(self, names: Sequence[str], params: Sequence[Array]) -> list[Clip]:
        return cast(PerArray, self.inner)._clips(names, params)

    def _check_model(self, names: Sequence[str], params: Sequence[Array]) -> None:
        self.inner._check_model(names, params)

    def _shown(self, norm: Any, params: Tree) -> State:
        return cast(PerArray, self.inner)._shown(norm, params)

    @property
    def _guard(self) -> Any:
        return self.inner._guard

    def _watcher(self) -> Rule | None:
        return self.inner._watcher() if isinstance(self.inner, PerArray) else None

    # Around one rule

    @cached_property
    def _template(self) -> Template:
        return Template(self)

    @property
    def _slot(self) -> str:
        """The name of its own slot. Around others of its kind, it takes a number."""
        depth = sum(getattr(member, "_stem", None) == self._stem for member in self._walk())
        return self._stem if depth == 1 else f"{self._stem}_{depth}"

    @property
    def wide_slots(self) -> tuple[str, ...]:
        return (self._slot,) if self._stem else ()

    def _start(self, xp: Namespace, param: Array) -> Array:
        """Return the first value of its own slot."""
        return param

    def slots(self, xp: Namespace, param: Array) -> Slots:
        slots: Slots = self.inner.slots(xp, param)
        if not self._stem:
            return slots
        if self._slot in slots:
            raise ValueError(
                f"{type(self.inner).__name__} has a slot {self._slot!r}, and so has the wrapper "
                "around it: rename it"
            )
        return slots | {self._slot: self._start(xp, param)}

    def eval_param(self, xp: Namespace, param: Array, t: Array, **slots: Any) -> Array:
        if self._stem:
            del slots[self._slot]
        return self.inner.eval_param(xp, param, t, **slots)


class _Still(Rule):
    """Stands for the rule of a frozen parameter, whose slots stay as they are."""

    def update(self, xp: Namespace, param: Array, grad: Array, t: Array) -> Update:
        return xp.zeros_like(param), {}


class Timed(Wrapper):
    """A wrapper that keeps the run's time: it is updated at every call, and in every row.

    It reads that time from its `_hands`. The `t` that it is given is for the rule inside, and does
    not count a call that has no gradient.

    Args:
        clock: With "parameter", it goes by that `t`, and stops wherever the rule inside does. Runs
            that were stored before there was a choice go on so.
    """

    _: KW_ONLY
    clock: Literal["run", "parameter"] = "run"

    _former_defaults: ClassVar[tuple[tuple[str, Any], ...]] = (("clock", "parameter"),)

    def _own(self, changes: Mapping[str, Any], unclaimed: Set[str]) -> dict[str, Any]:
        """A new `clock` goes on to the wrappers inside, since a nest has only one."""
        own = super()._own(changes, unclaimed)
        if "clock" in own:
            own["inner"] = changed(own["inner"], {"clock": own["clock"]})
        return own

    def _around(self, rule: Rule) -> Rule:
        if any(isinstance(x, Timed) and x.clock != self.clock for x in rule._walk()):
            raise ValueError(
                f"{type(self).__name__} has clock={self.clock!r}, but a wrapper inside it has the "
                "other: set it for all with replace(clock='run')"
            )
        return super()._around(rule)

    def _watcher(self) -> Rule | None:
        if self.clock != "run":
            return None

        def make() -> Rule:
            return self._still()._around(Wrapper._watcher(self) or _Still())

        return self._made.get("watcher", make)

    def _still(self) -> "Timed":
        """Return the wrapper that keeps the same time, but moves nothing of its own accord."""
        return self

    def _hands(self) -> dict[str, Hand]:
        return self._list_hands() if self.clock == "run" else {}

    def _list_hands(self) -> dict[str, Hand]:
        raise NotImplementedError

    def _read(self, hand: str, t: Array) -> Array:
        """Return what one of its hands shows at this call."""
        return vars(self)[hand] if self.clock == "run" else self._list_hands()[hand].show(t - 1)

    def _is_at(self, hand: str, t: Array) -> Array:
        """Return, as a boolean, whether this is the call of the cycle that a hand marks."""
        return self._read(hand, t) != 0 if self.clock == "run" else self._read(hand, t)

    def _timing(self, inner: Timing) -> Timing:
        return inner._replace(watch=1) if self.clock == "run" else inner

    def _is_unmoved(self, xp: Namespace, t: Array) -> Array:
        """Tell whether the parameter has had no update before this call.

        Its slot is then to be taken from the weights, which may have been loaded after `init`.
        """
        has_gradient = FEED.get().has_gradient
        if type(has_gradient) is bool:
            return t == int(has_gradient)
        return t == xp.where(has_gradient, 1.0, 0.0)

    def _update_inner(
        self, xp: Namespace, param: Array, grad: Array, t: Array, slots: Slots
    ) -> Update:
        """Update `inner`. The innermost such wrapper holds it still where it has no gradient."""
        has_gradient, rows = FEED.get().has_gradient, FEED.get().rows
        if any(isinstance(member, Timed) for member in self.inner._walk()):
            return cast(Update, self.inner.update(xp, param, grad, t, **slots))
        if has_gradient is False:
            return xp.zeros_like(param), slots

        def update() -> Update:
            change, new = self.inner.update(xp, param, grad, t, **slots)
            if rows is None:
                return change, new
            by_row = [name for name in new if name in slots and slots[name].shape == param.shape]
            masked = {name: xp.where(rows, new[name], slots[name]) for name in by_row}
            return xp.where(rows, change, -0.0), new | masked

        if has_gradient is True:
            return update()
        return choose_update(xp, has_gradient, update, self.inner, param, slots)


def choose_update(
    xp: Namespace,
    predicate: Array,
    update: Callable[[], Update],
    rule: Optimizer,
    param: Array,
    slots: Slots,
) -> Update:
    """Return the `update` of `rule` if a scalar is true, and otherwise no change and `slots`."""
    zeros = xp.zeros_like(param)

    def updated() -> tuple[Array, ...]:
        change, new = update()
        if new.keys() != slots.keys():
            found = f"{list(new)}, expected {list(slots)}"
            raise ValueError(f"{type(rule).__name__}.update returned the slots {found}")
        return zeros + change, *(xp.astype(new[name], x.dtype) for name, x in slots.items())

    change, *new = cond(xp, predicate, updated, lambda: (zeros, *slots.values()))
    return change, dict(zip(slots, new, strict=True))
