"""Any `xo.Optimizer` behind torch's interface."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from xpoptim._backends import move_array
from xpoptim._compose.clipping import Clipped
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import PerArray, Rule
from xpoptim._host import Hosted, Storage, bind, eval_weights, record_for, warn_of_unmatched
from xpoptim._state.layout import Record, unpack
from xpoptim._state.schema import GROW
from xpoptim._util.messages import parameter, suggest
from xpoptim._util.stored import stored
from xpoptim._util.typing import State
from xpoptim.adapters.torch import _keys as keys
from xpoptim.adapters.torch._base import Base, Group, names_in
from xpoptim.adapters.torch._copies import copied
from xpoptim.adapters.torch._entries import (
    Entry,
    as_real,
    entry_of,
    has_no_values,
    record_of,
)
from xpoptim.adapters.torch._optimizer import ByGroup
from xpoptim.adapters.torch._view import StateView


class _MomentumGroup(dict[str, Any]):
    """A group whose rule reads "momentum", beside others that read "betas".

    OneCycleLR and CyclicLR choose one of the two keys for a whole optimizer, and prefer "betas".
    """

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key == "betas" and "max_momentum" in self:
            self["momentum"] = value[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@stored("TorchWrapped")
class Wrapped(ByGroup):
    """An optimizer that comes down to one rule per parameter.

    A group whose parameters have different rules is split, so that a group's keys are the
    hyperparameters of one rule. With a schedule, each group also has the count of steps, "step".
    """

    _pickled = ("_storage", "_source", "_bases", "_scheduled")
    _source: PerArray

    def __init__(self, opt: PerArray, params: ParamsT, storage: Storage, flags: Group) -> None:
        self._source = opt
        self._bases: dict[Tensor, Rule | None] = {}
        self._scheduled = bool(opt._schedules())
        defaults = dict(flags)
        for member in opt._walk():
            defaults = (keys.shown(member, 0) if isinstance(member, Rule) else {}) | defaults
        super().__init__(params, defaults, storage)
        names = self._model()[0]
        hint = "Parameters are named by position unless you pass model.named_parameters()."
        warn_of_unmatched(opt, names, hint * all(map(str.isdigit, names)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # loading a state_dict comes through here too
        self._link_momenta()

    def _link_momenta(self) -> None:
        for i, group in enumerate(self.param_groups if "betas" in self.defaults else ()):
            if type(group) is dict and group.get("momentum") is not None and group["params"]:
                rule = self._bases.get(group["params"][0])
                if rule is not None and {"momentum", "beta1"} & rule._effective().keys() == {
                    "momentum"
                }:
                    self.param_groups[i] = _MomentumGroup(group)

    def _model(self) -> tuple[list[str], list[Tensor]]:
        names = [name for names in names_in(self.param_groups) for name in names]
        return names, [param for group in self.param_groups for param in group["params"]]

    def add_param_group(self, param_group: Group) -> None:
        groups, calls = self.param_groups, self._calls() or 0
        if not isinstance(self._source, Rule) and isinstance(param_group, dict):
            _number(param_group, start=sum(len(group["params"]) for group in groups))
        defaults, self.defaults = self.defaults, {}  # a group's own rule comes before these
        try:
            super().add_param_group(param_group)
        finally:
            self.defaults = defaults
        names = names_in(groups)[-1]
        parts = [(r, keys.unpaired(r, part)) for r, part in self._split(groups.pop(), names)]
        for rule, part in parts:
            self._changed(rule, part, calls)

        before = len(defaults), self._scheduled
        for rule in filter(None, (rule for rule, _ in parts)):
            self._scheduled |= bool(rule._schedules())
            defaults.update(keys.shown(rule, 0) | defaults)
        groups += [part for _, part in parts]
        if before != (len(defaults), self._scheduled):
            parts = list(zip(map(self._base, groups, names_in(groups)), groups, strict=True))
        for rule, group in parts:  # schedulers expect every key of `defaults` in every group
            own = {} if rule is None else keys.shown(rule, calls, also=defaults)
            group.update(defaults | own | ({"step": calls} if self._scheduled else {}) | group)
        self._link_momenta()

    def _split(self, group: Group, names: list[str]) -> list[tuple[Rule | None, Group]]:
        if isinstance(self._source, Rule):
            return [(self._source, group)]
        shares: dict[tuple[Any, Any], list[int]] = {}  # equal rules may differ in `complex_mode`
        for position, rule in enumerate(self._source._assign(names, group["params"])):
            shares.setdefault((rule, getattr(rule, "complex_mode", None)), []).append(position)
            self._bases[group["params"][position]] = rule
        if len(shares) < 2:
            return [(next(iter(shares), (None,))[0], group)]
        lists = ("params", "param_names")
        return [
            (rule, group | {key: [group[key][i] for i in share] for key in lists})
            for (rule, _), share in shares.items()
        ]

    def _base(self, group: Group, names: Sequence[str]) -> Rule | None:
        """Return a group's rule as it was given, before any change to the group's keys."""
        if isinstance(self._source, Rule):
            return self._source
        params = group["params"]
        if params and params[0] in self._bases:  # a mask may not work on a part of the model
            return self._bases[params[0]]
        return next(iter(self._source._assign(names, params) if params else ()), None)

    def _rule_of(self, group: Group, names: Sequence[str]) -> Rule | None:
        return self._changed(self._base(group, names), group, group.get("step", 0))

    def _changed(self, rule: Rule | None, group: Group, calls: int) -> Rule | None:
        if "max_norm" in group and any(isinstance(m, Clipped) for m in self._source._walk()):
            raise ValueError("max_norm applies to all gradients together: a group cannot set it")
        return rule and keys.applied(rule, group, calls, self.defaults)

    def _calls(self) -> int | None:
        if not self._scheduled:
            return None
        return max((int(group.get("step", 0)) for group in self.param_groups), default=0)

    def _show(self, groups: list[Group], calls: int) -> None:
        """Set the count of steps, and the value that each schedule gives the next one."""
        for group, names in zip(groups, names_in(groups), strict=True):
            rule = self._base(group, names)
            group.update({} if rule is None else keys.scheduled(rule, group, calls), step=calls)

    def _update(self, params: Any = None, grads: Any = None) -> None:
        if not self.state and self._is_priming():
            self._prime()
        else:
            super()._update(params, grads)

    def _finish(self, view: StateView) -> None:
        super()._finish(view)
        if self._scheduled:
            self._show(self.param_groups, int(view.step))

    def _has_eval_weights(self) -> bool:
        bases = map(self._base, self.param_groups, names_in(self.param_groups))
        return self._source._has_eval_weights() and any(x and x._has_eval_weights() for x in bases)

    def _eval_weights(self) -> dict[Tensor, Tensor]:
        weights, calls = {}, self._calls() or 0
        for member in self._members(self.param_groups):
            name, param, rule = member
            if rule is not None and rule._has_eval_weights() and self.state.get(param):
                old = record_of(member, self.state[param], counted=True)
                record = record_for(rule, name, param, self._storage, old)
                weights[param] = eval_weights(rule, name, param, record, calls)
        return weights

    def _is_priming(self) -> bool:
        """Recognise the step by which `torch.distributed.checkpoint` makes the state exist."""
        rates = [group.get("lr") for group in self.param_groups]
        grads = [param.grad for param in self._model()[1] if param.grad is not None]
        return (
            all(rate is not None and rate == 0 for rate in rates)
            and bool(grads)
            and not any(has_no_values(grad) or grad.is_sparse or grad.any() for grad in grads)
        )

    def _prime(self) -> None:
        """Only make the state: a real step could still decay weights, and shift a schedule."""
        groups = [dict(group) for group in self.param_groups]
        if (calls := self._calls()) is not None:
            self._show(groups, calls)
        self._open(groups, [x.grad is not None for x in self._model()[1]]).publish(self.state)

    def _merged(self, saved: list[Group]) -> tuple[list[Group], dict[Any, Tensor]]:
        groups, params = super()._merged(saved)
        for group, source in zip(groups, saved, strict=True):
            if not (self._scheduled and "step" in source):  # it would be stale, now or later
                group.pop("step", None)
        bases = map(self._base, groups, names_in(groups))
        return list(map(keys.unpaired, bases, groups)), params

    def _admit(
        self, groups: list[Group], saved: dict[Tensor, Entry], lazily: bool
    ) -> dict[Tensor, Entry]:
        if self._scheduled:
            # What was saved without a schedule has only the counts of its parameters.
            holders = [g for g in groups if "step" in g] or [e for e in saved.values() if e]
            if not all("step" in holder for holder in holders):
                raise ValueError("the loaded state has no 'step', which the schedule needs")
            self._show(groups, max((int(holder["step"]) for holder in holders), default=0))
        return super()._admit(groups, saved, lazily)

    def resume(self, state: State) -> None:
        """Take a copy of a state of the core, whose arrays may be of any library."""
        (step, records), names = unpack(state, wait=True), self._model()[0]
        for name in records.keys() - set(names):
            hint = suggest(name, names) or " Pass model.named_parameters() to give them names."
            raise ValueError(f"the state has {parameter(name)}, but params does not.{hint}")
        if len(set(names)) < len(names):
            raise ValueError("a state goes by name, but two parameters have the same one")
        if self._scheduled:
            self._show(self.param_groups, step)
        saved = {}
        for name, param, rule in self._members(self.param_groups):
            if name in records:
                saved[param] = _entry(records[name], name, param)
            elif rule is not None and param.requires_grad:
                raise ValueError(f"the state has no slots for {parameter(name)}. {GROW}")
        self.state.update(self._admitted(self.param_groups, saved, lambda key: False))


def _entry(record: Record, name: str, param: Tensor) -> Entry:
    label, like = f"the state of {parameter(name)}", as_real(param)
    record = record.map(lambda x: x if isinstance(x, Tensor) else move_array(x, like, label))
    return {"step": record.updates} | entry_of(record, param)


def _number(group: Group, start: int) -> None:
    """Name unnamed parameters by their position, which splitting the group would change."""
    params = group["params"]
    if not isinstance(params, set):  # torch explains what is wrong with a set
        group["params"] = params = [params] if isinstance(params, Tensor) else list(params)
        if not any(isinstance(param, tuple) for param in params):
            group.setdefault("param_names", [str(start + i) for i in range(len(params))])


@stored("TorchWholeModel")
class WholeModel(Base):
    """An optimizer that needs the whole model at once.

    As with `torch.optim.LBFGS`, there is one group, and the first parameter holds all the state.
    """

    _pickled = ("_source", "_storage")

    def __init__(self, opt: Optimizer, params: ParamsT, storage: Storage, flags: Group) -> None:
        self._source, self._storage = opt, storage
        super().__init__(params, keys.shown(opt, 0) | flags | {"step": 0})

    def add_param_group(self, param_group: Group) -> None:
        if self.param_groups:
            name = type(self._source).__name__
            raise ValueError(f"{name} works on the whole model, so it takes one parameter group")
        super().add_param_group(param_group)
        if not param_group["params"]:
            raise ValueError("optimizer got an empty parameter list")

    def _hosted(self, params: Any) -> Hosted:
        return Hosted(self._source, self.param_groups[0]["params"])

    def _update(self) -> None:
        (group,), (names,) = self.param_groups, names_in(self.param_groups)
        opt = keys.applied(self._source, group, group["step"], self.defaults)
        if len(set(names)) < len(names):
            raise ValueError("the optimizer goes by name, but two parameters have the same one")
        params = group["params"]
        stepper, entry = bind(opt, names, params, storage=self._storage), self.state.get(params[0])
        with torch.no_grad():
            state = entry["state"] if entry else stepper.export(stepper.init(params))
            state = stepper.step_state(params, [x.grad for x in params], state, "inplace")[1]
        self.state[params[0]]["state"] = state
        group.update(keys.scheduled(self._source, group, group["step"] + 1), step=group["step"] + 1)

    def _has_eval_weights(self) -> bool:
        return self._source._has_eval_weights()

    def _eval_weights(self) -> dict[Tensor, Tensor]:
        (group,), (names,) = self.param_groups, names_in(self.param_groups)
        if not (entry := self.state.get(group["params"][0])):
            return {}
        params = dict(zip(names, group["params"], strict=True))
        opt = keys.applied(self._source, group, group["step"], self.defaults)
        weights = opt.eval_params(params, entry["state"])
        return {x: weights[name] for name, x in params.items() if weights[name] is not x}

    def _admit(
        self, groups: list[Group], saved: dict[Tensor, Entry], lazily: bool
    ) -> dict[Tensor, Entry]:
        if any(entry.keys() != {"state"} for entry in saved.values()):
            raise ValueError(f"the loaded state is not that of {type(self._source).__name__}")
        return dict(
            zip(groups[0]["params"], copied([*saved.values()], lazily=lazily), strict=False)
        )

    def resume(self, state: State) -> None:
        """Take a copy of a state that the optimizer made."""
        (group,) = self.param_groups
        calls = int(state.get("step", 0))
        group.update(keys.scheduled(self._source, group, calls), step=calls)
        self.state[group["params"][0]]["state"] = copied(state)
