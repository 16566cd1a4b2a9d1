"""The `torch.optim.Optimizer` behind both the named classes and `wrap`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from itertools import chain, compress, repeat
from operator import attrgetter, or_
from typing import Any, TypeVar, cast, overload

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.optim.optimizer import (
    ParamsT,
    StateDict,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from xpoptim._backends import backend_of
from xpoptim._backends.dynamo import untraced
from xpoptim._backends.torch import TORCH
from xpoptim._host import LossScale, RuleStepper, Stepper, Storage, bind, has_gpu_kernel
from xpoptim._lists import pick
from xpoptim._messages import parameter
from xpoptim._optimizer import Optimizer
from xpoptim._rule import Rule
from xpoptim.adapters.torch._entries import Entry, Member, admitted, as_real
from xpoptim.adapters.torch._view import StateView, same

Group = dict[str, Any]
_Loss = TypeVar("_Loss")
_Method = TypeVar("_Method", bound=Callable[..., Any])

_GRAD = attrgetter("grad")
_NOT_LOADED = ("params", "param_names", "capturable", "differentiable")
# No switch turns these off, so one that a rule does not keep comes from another rule.
_TELLTALES = {"exp_avg_sq", "exp_inf", "mu_product", "square_avg", "acc_delta", "row_var"}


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
        self._dispatch()
        return loss

    def _dispatch(self) -> None:
        untraced(self._update)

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
            held = {params[i]: entry for i, entry in saved["state"].items() if i in params}
            entries.update(self._admit(groups, held))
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
        for old, new in zip(self.param_groups, saved, strict=True):
            groups.append(old | new | {key: old[key] for key in _NOT_LOADED if key in old})
        ids = [i for group in saved for i in group["params"]]
        tensors = [param for group in self.param_groups for param in group["params"]]
        return groups, dict(zip(ids, pick(tensors, _places(saved, self.param_groups)), strict=True))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {key: getattr(self, key) for key in self._pickled}


def _places(saved: list[Group], groups: list[Group]) -> list[int]:
    """Return where each saved parameter is now: in its place, unless names have changed places."""
    then, now = (list(chain.from_iterable(names_in(x))) for x in (saved, groups))
    places = {name: i for i, name in enumerate(now)}
    moves = {i: places[name] for i, name in enumerate(then) if name in places}
    if len(places) < len(now) or len(set(then)) < len(then) or moves.keys() != {*moves.values()}:
        moves = {}
    homes = [number for number, group in enumerate(groups) for _ in group["params"]]
    for i in (i for i, place in moves.items() if homes[i] != homes[place]):
        raise ValueError(
            f"{parameter(then[i])} was saved in group {homes[i]} and is in group "
            f"{homes[moves[i]]}, whose hyperparameters would be another's: give the groups in "
            "the order in which they were saved"
        )
    return [moves.get(i, i) for i in range(len(then))]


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


class ByGroup(Base):
    """Steps each parameter group with one rule.

    `param_groups` and `state` are the only truth, and anyone may edit them between steps. What is
    derived from them is kept only while they hold the very same objects.
    """

    _pickled: tuple[str, ...] = ("_storage",)
    _counted = True  # whether entries have a "step"
    _source: Optimizer = Rule()  # what may clip the gradients of all groups together
    _values: Sequence[Any] = (None,)
    _lineup: Sequence[Any] = ()
    _rules: Sequence[Rule | None] = ()
    _view: StateView | None = None
    _scheduled = False  # whether the groups show the values of schedules

    def __init__(self, params: ParamsT, defaults: Group, storage: Storage) -> None:
        self._storage = storage._replace(state_dtype=storage.chosen(TORCH, "float32"))
        super().__init__(params, defaults)
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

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

    def _admit(self, groups: list[Group], saved: dict[Tensor, Entry]) -> dict[Tensor, Entry]:
        is_subclass = not type(self).__module__.startswith("xpoptim.")  # with slots of its own
        return self._admitted(groups, saved, lambda key: is_subclass or key not in _TELLTALES)

    def _admitted(
        self, groups: list[Group], saved: Mapping[Tensor, Entry], may_keep: Callable[[str], bool]
    ) -> dict[Tensor, Entry]:
        members = [m for m in self._members(list(map(_at_rest, groups))) if m.param in saved]
        options = (self._storage, self._counted, may_keep)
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
            params, grads, arrays = (list(map(as_real, x)) for x in (params, grads, arrays))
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
            first = next(
                chain(*capturable, (x for x in self._params[:1] if isinstance(x, FakeTensor))), None
            )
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
