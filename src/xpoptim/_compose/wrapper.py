"""What all optimizers around another one have in common."""

from collections.abc import Mapping, Sequence, Set
from functools import cached_property
from typing import Any, ClassVar, cast

from xpoptim._core.clips import Clip
from xpoptim._core.optimizer import Optimizer, changed
from xpoptim._core.rule import PerArray, Rule, is_per_array
from xpoptim._core.template import Template
from xpoptim._util.messages import type_name
from xpoptim._util.typing import Array, Namespace, Slots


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
