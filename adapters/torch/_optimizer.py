"""The `torch.optim.Optimizer` behind both the named classes and `wrap`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, or_
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from xpoptim._backends.base import NO_DERIVATIVE
from xpoptim._backends.torch import TORCH
from xpoptim._compat.torch import is_fake
from xpoptim._compat.tracers import untraced
from xpoptim._core.complex import viewed
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import Rule
from xpoptim._host import (
    Hosted,
    LossScale,
    Mode,
    RuleStepper,
    Stepper,
    Storage,
    bind,
    has_gpu_kernel,
)
from xpoptim._state.model import Model
from xpoptim.adapters.torch._base import Base, Group, names_in
from xpoptim.adapters.torch._entries import Entry, Member, admitted, as_real
from xpoptim.adapters.torch._view import StateView, same

_GRAD = attrgetter("grad")
# No switch turns these off, so one that a rule does not keep comes from another rule.
_TELLTALES = {"exp_avg_sq", "exp_inf", "mu_product", "square_avg", "acc_delta", "row_var"}


def unboxed(value: Any) -> Any:
    """Return a group's value as a rule takes it. torch allows a tensor of one element."""
    if isinstance(value, Tensor) and value.ndim and value.numel() == 1:
        return value.squeeze()
    return tuple(map(unboxed, value)) if type(value) in (tuple, list) else value


class ByGroup(Base):
    """Steps each parameter group with one rule.

    `param_groups` and `state` are the only truth, and anyone may edit them between steps. What is
    derived from them is kept only while they hold the very same objects.
    """

    _pickled: tuple[str, ...] = ("_storage",)
    _needs_no_count = False
    _source: Optimizer = Rule()  # what may clip the gradients of all groups together
    _values: Sequence[Any] = (None,)
    _lineup: Sequence[Any] = ()
    _rules: Sequence[Rule | None] = ()
    _view: StateView | None = None
    _scheduled = False  # whether the groups show the values of schedules

    def __init__(self, params: ParamsT, defaults: Group, storage: Storage) -> None:
        self._storage = storage._replace(state_dtype=storage.chosen(TORCH, "float32"))
        if defaults.get("differentiable") and self._storage.is_random:
            raise ValueError(NO_DERIVATIVE)
        super().__init__(params, defaults)
        self._register()
        if any(x.is_complex() for group in self.param_groups for x in group["params"]):
            for member in self._members(self.param_groups):  # refuse now what a step would
                if member.rule is not None and member.param.requires_grad:
                    viewed(member.rule, member.name, member.param)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    @property
    def _counted(self) -> bool:
        """Whether entries have a "step". Random bits depend on it, whatever the rule."""
        return not self._needs_no_count or self._storage.is_random

    def _register(self) -> None:
        from xpoptim.adapters.torch import _compiled  # torch has loaded its compiler by now

        self._handle = id(self)
        _compiled.OPTIMIZERS[self._handle] = self

    def _dispatch(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            from xpoptim.adapters.torch import _compiled

            if _compiled.needs_one_graph() and not self.defaults.get("differentiable"):
                return _compiled.step(self)
        return untraced(self._update)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Ask `GradScaler` for `grad_scale` and `found_inf`, where a kernel can act on them.

        As in torch, the user opts in: gradients then stay scaled, and Lightning will not clip them.
        """
        if not any(group.get("fused") or group.get("capturable") for group in self.param_groups):
            return False
        params = [param for group in self.param_groups for param in group["params"]]
        if self._scheduled or len({x.device for x in params}) != 1 or TORCH.any_sharded(params):
            return False
        return has_gpu_kernel(params[0]) and not self.defaults.get("differentiable")

    def _rule_of(self, group: Group, names: Sequence[str]) -> Rule | None:
        """Return the rule for a group's present values, or None if it is frozen."""
        raise NotImplementedError

    def _calls(self) -> int | None:
        """Return the number of completed steps, if a schedule needs it."""
        return None

    def _members(self, groups: list[Group]) -> list[Member]:
        members: dict[str, Member] = {}
        for group, names in zip(groups, names_in(groups), strict=True):
            rule = self._rule_of(group, names)
            for name, param in zip(names, group["params"], strict=True):
                # Two models in one optimizer may both have a "weight".
                unique = f"{name} (number {len(members)})" if name in members else name
                members[unique] = Member(unique, param, rule)
        return list(members.values())

    def _hosted(self, params: Any) -> Hosted:
        members = self._members(self.param_groups)
        rules = {member.param: member.rule for member in members}
        named = {m.name: m.param for m in members} if params is None else Model.of(params).by_name()
        mode: Mode = "pure" if self.defaults.get("differentiable") else "inplace"
        return Hosted(
            self._source, named, self._storage, mode, list(map(rules.get, named.values()))
        )

    @property
    def grad_norm(self) -> Any:
        """Under `xo.Clipped`, the gradients' norm before the last step clipped them, or None."""
        return self._view and self._view.stepper.grad_norm

    def _admit(
        self, groups: list[Group], saved: dict[Tensor, Entry], lazily: bool
    ) -> dict[Tensor, Entry]:
        is_subclass = not type(self).__module__.startswith("xpoptim.")  # with slots of its own
        return self._admitted(
            groups, saved, lambda key: is_subclass or key not in _TELLTALES, lazily
        )

    def _admitted(
        self,
        groups: list[Group],
        saved: Mapping[Tensor, Entry],
        may_keep: Callable[[str], bool],
        lazily: bool = False,
    ) -> dict[Tensor, Entry]:
        members = [m for m in self._members(groups) if m.param in saved]
        options = (self._storage, self._counted, may_keep, lazily)
        entries = {m.param: admitted(m, saved[m.param], *options) for m in members}
        return {param: entry for param, entry in entries.items() if entry}

    def _open(self, groups: list[Group], needed: Iterable[bool], device: Any = None) -> StateView:
        """Return a view of the state, with new entries for the parameters that are `needed`."""
        members = self._members(groups)
        names, params, rules = zip(*members, strict=True) if members else ((), (), ())
        aliases = list(chain.from_iterable(names_in(groups)))
        stepper = bind(
            self._source, names, params, rules=rules, storage=self._storage, aliases=aliases
        )
        return StateView(stepper, members, self.state, needed, self._counted, device)

    def _update(self, params: Any = None, grads: Any = None) -> None:
        """Step the groups' parameters, or the tensors that stand for them in a compiled graph."""
        found_inf = getattr(self, "found_inf", None)
        view, grads = self._prepare(grads, found_inf)
        params, arrays, stepper = params or self._params, view.arrays, view.stepper
        if view.is_complex:
            arrays = list(map(as_real, arrays))
        if (calls := self._calls()) is not None:
            view.step.fill_(calls)
        if self.defaults.get("differentiable"):
            _step_differentiably(stepper, params, grads, arrays)
            self._finish(view)
            return
        assert isinstance(stepper, RuleStepper)
        scaler = (
            None if found_inf is None else LossScale(getattr(self, "grad_scale", None), found_inf)
        )
        stepper.step(params, grads, arrays, "inplace", lambda *_: self._finish(view), scaler)

    def _finish(self, view: StateView) -> None:
        view.publish(self.state)

    def _prepare(self, grads: Any, found_inf: Any) -> tuple[StateView, list[Tensor]]:
        """Catch up with whatever has changed, and return the state and the gradients."""
        groups, view = self.param_groups, self._view
        lineup: list[Any] = []
        values: list[Any] = []
        for group in groups:
            lineup.append(group)
            lineup += group["params"]
            values += group.values()
        if not same(lineup, self._lineup):
            self._lineup, self._names, self._values = lineup, names_in(groups), (None,)
            self._params = [param for group in groups for param in group["params"]]
            self._view = view = None
        if not same(values, self._values):
            rules = list(map(self._rule_of, groups, self._names))
            if view is None or _keys(rules) != _keys(self._rules):
                self._view = view = None
            else:
                each = chain.from_iterable(map(repeat, rules, map(len, self._names)))
                view.stepper.assign(self._source, self._params, list(each))
            # A list of betas can change without being replaced, so it is read on every step.
            volatile = any(type(group.get(k)) is list for group in groups for k in self.defaults)
            self._rules, self._values = rules, (None,) if volatile else values
            capturable = (group["params"] for group in groups if group.get("capturable"))
            first = next(chain(*capturable, filter(is_fake, self._params[:1])), None)
            self._device = None if first is None else first.device

        grads = list(map(_GRAD, self._params)) if grads is None else grads
        device = self._device if found_inf is None else found_inf.device
        if view is not None and not (device in (None, view.device) and view.reopen(self.state)):
            view = None
        is_captured = bool(self._params) and TORCH.is_capturing(self._params[0])
        if is_captured and (device is None or self._scheduled):
            raise ValueError(
                "a CUDA graph would freeze this step, which is counted on the host: pass "
                "capturable=True, and drive a tensor lr with a scheduler in place of a schedule"
            )
        if view is None or not view.covers_all:
            present = [grad is not None for grad in grads]
            if view is None or not all(compress(view.covered, present)):
                if is_captured:
                    raise ValueError(
                        "take one step, which makes the state, before a CUDA graph captures one"
                    )
                # Plain SGD leaves no entry behind, so only the old view knows what it has seen.
                needed = present if view is None else map(or_, present, view.covered)
                self._view = view = self._open(groups, needed, device)
        return view, grads


def _step_differentiably(stepper: Stepper, params: Any, grads: Any, arrays: Any) -> None:
    """Take a pure step on copies, which autograd may keep, and record the writes."""
    olds, size = [*params, *arrays], len(params)
    with torch.enable_grad():
        copies = [x.clone() for x in olds]
        stepped = chain(*stepper.step(copies[:size], grads, copies[size:], "pure"))
        writes = [
            (x, new) for x, copy, new in zip(olds, copies, stepped, strict=True) if new is not copy
        ]
        if any(x.is_leaf and x.requires_grad for x, _ in writes):
            raise ValueError(
                "with differentiable=True, a step cannot overwrite a leaf that requires grad: "
                "give the optimizer a clone of it"
            )
        for x, new in writes:
            x.copy_(new)


def _keys(rules: Sequence[Rule | None]) -> list[Any]:
    """Return what decides which slots each rule has."""
    return [rule and rule._template.key for rule in rules]
