"""The `torch.optim.Optimizer` behind both the named classes and `wrap`."""

from collections.abc import Callable, Sequence
from functools import wraps
from itertools import compress
from operator import attrgetter, or_
from typing import Any, TypeVar, cast, overload

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import (
    ParamsT,
    StateDict,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from xpoptim import _engine
from xpoptim._backends import backend_of
from xpoptim._backends.dynamo import untraced
from xpoptim._backends.torch import TORCH
from xpoptim._engine.model import Model
from xpoptim._engine.state import _float_dtype
from xpoptim._rule import PerArray, Rule
from xpoptim._typing import Array
from xpoptim.adapters._torch_ledger import Ledger, same
from xpoptim.adapters._torch_state import Entry, Member, Storage, admitted, refuse_unused

Group = dict[str, Any]
_Loss = TypeVar("_Loss")
_Method = TypeVar("_Method", bound=Callable[..., Any])

_GRAD = attrgetter("grad")
_NOT_LOADED = ("params", "param_names", "capturable", "differentiable")


def _observable(step: _Method) -> _Method:
    """Go through torch's wrapper for hooks and the profiler only while one of them is there.

    torch would otherwise put it on every call, where it is a third of a small model's step.
    """
    observed = torch.optim.Optimizer.profile_hook_step(step)

    @wraps(step)
    def either(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
        return (observed if watched else step)(self, *args, **kwargs)

    vars(either)["hooked"] = True
    return cast(_Method, either)


class Base(torch.optim.Optimizer):
    """What torch's hosts expect of `step`, `state_dict` and pickling."""

    _pickled: tuple[str, ...] = ()  # torch pickles no attribute but its own three

    def _update(self) -> None:
        raise NotImplementedError

    def _admit(self, groups: list[Group], saved: dict[Tensor, Entry]) -> dict[Tensor, Entry]:
        """Check a saved state against the groups that came with it, and return a copy."""
        raise NotImplementedError

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...
    @_observable
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Update every parameter that has a gradient, or raise and update none.

        Args:
            closure: Called first, with gradients enabled. What it returns is returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        untraced(self._update)
        return loss

    def state_dict(self) -> StateDict:
        for group in self.param_groups:  # `torch.load` refuses other libraries' numbers by default
            group.update({key: _plain(value) for key, value in group.items() if key != "params"})
        return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of what this optimizer or torch's own saved, or raise and change nothing."""
        entries: dict[Tensor, Entry] = {}

        # torch would alias the saved tensors, round them to the parameter's dtype, garble strings
        # and drop group keys. So it gets only the groups, after the user's hooks have seen all.
        def withhold(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            groups, params = self._merged(saved["param_groups"])
            entries.update(
                self._admit(
                    groups, {params[i]: e for i, e in saved["state"].items() if i in params}
                )
            )
            ids = (group["params"] for group in saved["param_groups"])
            return {
                "state": {key: e for key, e in saved["state"].items() if key not in params},
                "param_groups": [g | {"params": i} for g, i in zip(groups, ids, strict=True)],
            }

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(entries), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    def _merged(self, saved: list[Group]) -> tuple[list[Group], dict[Any, Tensor]]:
        """Return the groups with their saved values, and the parameter for each saved id."""
        found, expected = ([len(g["params"]) for g in gs] for gs in (saved, self.param_groups))
        if found != expected:
            raise ValueError(
                f"the loaded parameter groups have {found} parameters, expected {expected}"
            )
        groups = []
        params: dict[Any, Tensor] = {}
        for old, new in zip(self.param_groups, saved, strict=True):
            groups.append(old | new | {key: old[key] for key in _NOT_LOADED if key in old})
            params.update(zip(new["params"], old["params"], strict=True))
        return groups, params

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {key: getattr(self, key) for key in self._pickled}


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list) and any(map(_is_foreign_number, value)):
        return type(value)(map(_plain, value))
    return value.item() if _is_foreign_number(value) else value


def _is_foreign_number(value: Any) -> bool:
    if isinstance(value, np.generic):
        return True
    return getattr(value, "ndim", None) == 0 and backend_of(value) not in (None, TORCH)


def _at_rest(group: Group) -> Group:
    """Return `group` fit to be checked. OneCycleLR leaves a negative rate after its last step."""
    rate = group.get("lr")
    overshot = "initial_lr" in group and isinstance(rate, float | Tensor) and rate < 0
    return group | {"lr": 0.0} if overshot else group


def unboxed(value: Any) -> Any:
    """Return a group's value as a rule takes it. torch allows a tensor of one element."""
    if isinstance(value, Tensor) and value.ndim and value.numel() == 1:
        return value.squeeze()
    return tuple(map(unboxed, value)) if type(value) in (tuple, list) else value


def names_in(groups: Sequence[Group]) -> list[list[str]]:
    """Name each group's parameters: as they were given, or else by position in the optimizer."""
    names, start = [], 0
    for group in groups:
        given, size = group.get("param_names", ()), len(group["params"])
        names.append(list(given if len(given) == size else map(str, range(start, start + size))))
        start += size
    return names


class _Assigned(PerArray):
    """The rules of one step, by position, so that one call of the core covers all groups."""

    rules: list[Rule | None]
    condition: Callable[[Sequence[Array], list[Array], Array], list[Array]] | None

    def _assign(self, names: Sequence[str], params: Sequence[Array]) -> list[Rule | None]:
        return self.rules

    def _condition(
        self, names: Sequence[str], params: Sequence[Array], grads: list[Array], step: Array
    ) -> list[Array]:
        return grads if self.condition is None else self.condition(params, grads, step)


class ByGroup(Base):
    """Steps each parameter group with one rule.

    `param_groups` and `state` are the only truth, and anyone may edit them between steps. What is
    derived from them is kept only while they hold the very same objects.
    """

    _pickled: tuple[str, ...] = ("_storage",)
    _values: Sequence[Any] = (None,)
    _lineup: Sequence[Any] = ()
    _rules: Sequence[Rule | None] = ()
    _present: Sequence[bool] = ()
    _ledger: Ledger | None = None

    def __init__(self, params: ParamsT, defaults: Group, storage: Storage) -> None:
        if storage.state_dtype is not None:
            storage = storage._replace(state_dtype=_float_dtype(TORCH, storage.state_dtype))
        self._storage = storage
        super().__init__(params, defaults)

    def _rule_of(self, group: Group, names: Sequence[str]) -> Rule | None:
        """Return the rule for a group's present values, or None if it is frozen."""
        raise NotImplementedError

    def _conditioner(self, members: list[Member]) -> Any:
        """Return what prepares the gradients of `members` together, if anything does."""
        return None

    def _calls(self) -> int | None:
        """Return the number of completed steps, if a schedule needs it."""
        return None

    def _members(self, groups: list[Group]) -> list[Member]:
        members: dict[str, Member] = {}
        for index, (group, names) in enumerate(zip(groups, names_in(groups), strict=True)):
            rule = self._rule_of(group, names)
            for name, param in zip(names, group["params"], strict=True):
                # Two models in one optimizer may both have a "weight".
                unique = f"{name} (number {len(members)})" if name in members else name
                members[unique] = Member(unique, param, index, rule)
        return list(members.values())

    def _admit(self, groups: list[Group], saved: dict[Tensor, Entry]) -> dict[Tensor, Entry]:
        members = [m for m in self._members(list(map(_at_rest, groups))) if m.param in saved]
        entries = {m.param: admitted(m, saved[m.param], self._storage) for m in members}
        if type(self).__module__.startswith("xpoptim."):  # a subclass may keep slots of its own
            for member in members:
                refuse_unused(member, entries[member.param], only_slots=False)
        return {param: entry for param, entry in entries.items() if entry}

    def _update(self) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
            raise ValueError("a CUDA graph cannot capture this step: it counts steps on the host")
        ledger, grads = self._prepare()
        model, grads = ledger.real(self._moving, grads)
        counters = [ledger.state["step"], ledger.state["counts"]]
        if (calls := self._calls()) is not None:
            counters[0].fill_(calls)
        try:
            _engine.overwrite(self._opt, model, grads, counters, ledger.held)
        except KeyboardInterrupt:
            # The core holds Ctrl-C back until the step is whole, and then that step must count.
            if ledger.has_advanced():
                self._finish(ledger)
            raise
        self._finish(ledger)

    def _finish(self, ledger: Ledger) -> None:
        ledger.publish(self.state)

    def _prepare(self) -> tuple[Ledger, list[Tensor]]:
        """Catch up with whatever has changed, and return the state and the gradients."""
        groups, ledger = self.param_groups, self._ledger
        lineup: list[Any] = []
        for group in groups:
            lineup += (group, *group["params"])
        if not same(lineup, self._lineup):
            self._lineup, self._names, self._values = lineup, names_in(groups), (None,)
            self._params = [param for group in groups for param in group["params"]]
            self._ledger = ledger = None
        values = [value for group in groups for value in group.values()]
        if revalued := not same(values, self._values):
            rules = list(map(self._rule_of, groups, self._names))
            if _forms(rules) != _forms(self._rules):
                self._ledger = ledger = None
            self._rules, self._values = rules, (None,)

        grads = list(map(_GRAD, self._params))
        present = [grad is not None for grad in grads]
        if ledger is None or not ledger.reopen(self.state):
            ledger = None
        if reselected := ledger is None or present != self._present:
            if ledger is None or not all(compress(ledger.covered, present)):
                # Plain SGD leaves no entry behind, so only the old ledger knows what it has seen.
                needed = present if ledger is None else map(or_, present, ledger.covered)
                ledger = Ledger(self._members(groups), self.state, needed, self._storage)
                self._ledger = ledger
            self._present, self._active = present, list(compress(ledger.members, present))
            self._moving = Model.of({member.name: member.param for member in self._active})
            self._groups = [member.group for member in self._active]
            self._condition = self._conditioner(self._active)
        assert ledger is not None
        if revalued or reselected:
            only = self._rules[0] if len(self._rules) == 1 and self._condition is None else None
            self._opt: PerArray = only or _Assigned(
                rules=list(map(self._rules.__getitem__, self._groups)), condition=self._condition
            )
            # A list of betas can change without being replaced, so it is read on every step.
            volatile = any(
                type(group.get(key)) is list for group in groups for key in self.defaults
            )
            self._values = (None,) if volatile else values
        return ledger, list(compress(grads, present))


def _forms(rules: Sequence[Rule | None]) -> list[Any]:
    """Return what decides which slots each rule has."""
    return [rule and rule._split[0] for rule in rules]
