"""Any optimizer that comes down to one rule per parameter, behind torch's interface."""

from typing import Any

from torch import Tensor

import xpoptim as xo
from xpoptim import host
from xpoptim._compat.trainers import LIGHTNING, TRANSFORMERS, running_trainer
from xpoptim._util.messages import parameter, suggest
from xpoptim._util.pairs import PAIRS, halves
from xpoptim._util.stored import stored
from xpoptim._util.typing import State
from xpoptim.adapters.torch._base import (
    ParamGroup,
    as_number,
    names_in,
    on_itself,
    params_in,
    untie,
)
from xpoptim.adapters.torch._entries import Entries, Entry, as_real, has_no_values, make_entry
from xpoptim.adapters.torch._optimizer import ByGroup
from xpoptim.adapters.torch._view import StateView
from xpoptim.adapters.torch._windows import note_windows, recount
from xpoptim.host import Group, Storage, arrays
from xpoptim.like import packages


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
    """A group whose parameters have different rules is split, so that its keys are one rule's.

    Each group also has the count of steps, "step", if a schedule needs it, or if a wrapper does
    and no parameter's count tells it.
    """

    _pickled = ("_storage", "_source", "_bases", "_scheduled", "_tied", "_in_backward")
    _bases: dict[Tensor, xo.Optimizer | None]  # each parameter's rule, as it was given

    def __init__(
        self,
        opt: xo.Optimizer,
        params: Any,
        storage: Storage,
        flags: ParamGroup,
        in_backward: bool = False,
    ) -> None:
        self._source, self._scheduled = opt, Group(opt).has_schedule
        self._scheduled |= in_backward and Group(opt).keeps_time  # no part sees every count
        self._is_new, defaults = True, dict(flags)
        for rule in host.walk(opt, xo.Rule):
            defaults = Group(rule).scalars(0) | defaults
        params, ties = untie(params)
        self._tied = {param: host.choose_name(opt, names) for param, names in ties.items()}
        super().__init__(params, defaults, storage, in_backward)
        names = names_in(self._whole_groups()) + [name for names in ties.values() for name in names]
        host.check_patterns(opt, names, "Pass the model or its named_parameters() to wrap.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._is_new = False
        super().__setstate__(state)  # loading a state_dict comes through here too
        self._link_momenta()
        self._show_estimate()

    @on_itself
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._show_estimate()

    @on_itself
    def train(self) -> None:
        """Undo `eval`, which may have been that of the `schedulefree` package."""
        for entries in (x for x in self.param_groups if packages.AVERAGED in x):
            for _, param, rule in self._members([entries]):
                if "z" in self.state.get(param, ()):
                    own = next(x for x in host.walk(rule) if hasattr(x, "train_param"))
                    param.detach().copy_(own.train_param(param.detach(), self.state[param]["z"]))
            del entries[packages.AVERAGED]
        super().train()

    # Groups

    def _show_estimate(self) -> None:
        """Put Prodigy's `d` in its groups, from where trainers log it. It is for reading only."""
        self._estimated = []
        if any(host.walk(self._source, xo.Prodigy)):
            pairs = ((x, self._new_group(x)) for x in self.param_groups)
            self._estimated = [x for x, group in pairs if group and group.accepts("d0")]
        held = [self.state.get(x, {}).get("d") for x in params_in(self._estimated)]
        known = [float(d) for d in held if d is not None and not has_no_values(d)]
        for entries in self._estimated:
            entries["d"] = max(known, default=entries.get("d0"))  # it only grows

    def _update_estimate(self) -> None:
        stepped = (self.state.get(x, {}) for x in params_in(self._estimated) if x.grad is not None)
        d = next((entry["d"] for entry in stepped if "d" in entry), None)
        if d is not None and not has_no_values(d):
            d = float(d) if d.is_cpu and self._device is None else d  # a step waits for no device
            for entries in (x for x in self._estimated if type(d) is not float or x.get("d") != d):
                entries["d"] = d

    def _link_momenta(self) -> None:
        for i, entries in enumerate(self.param_groups):
            has_both = "betas" in self.defaults and entries.get("momentum") is not None
            group = self._new_group(entries) if has_both and type(entries) is dict else None
            if group and group.accepts("momentum") and not group.accepts("beta1"):
                self.param_groups[i] = _MomentumGroup(entries)

    @on_itself
    def add_param_group(self, param_group: ParamGroup) -> None:
        groups, calls = self.param_groups, self._calls() or 0
        if not isinstance(self._source, xo.Rule) and isinstance(param_group, dict):
            _number(param_group, start=len(params_in(groups)))
        defaults, self.defaults = self.defaults, {}  # a group's own rule comes before these
        try:
            super().add_param_group(param_group)
        finally:
            self.defaults = defaults
        parts = self._split(groups.pop())
        for entries in parts:
            self._follow(self._unpair(entries), entries | {"step": calls})

        before = len(defaults), self._scheduled
        for new in filter(None, map(self._new_group, parts)):
            self._scheduled |= new.has_schedule
            defaults.update(new.scalars(0) | defaults)
        groups += parts
        # Schedulers expect every key of `defaults` in every group.
        for entries in parts if before == (len(defaults), self._scheduled) else groups:
            own = group.scalars(calls, also=defaults) if (group := self._new_group(entries)) else {}
            entries.update(defaults | own | ({"step": calls} if self._scheduled else {}) | entries)
        self._link_momenta()
        self._show_estimate()

    def _split(self, entries: ParamGroup) -> list[ParamGroup]:
        if isinstance(self._source, xo.Rule):
            return [entries]
        params, aliases = self._division.outlines(entries["params"]), self._aliases([entries])
        members = host.Binding(self._source, params, aliases=aliases).members(params)
        self._bases.update(zip(entries["params"], (x.rule for x in members), strict=True))
        shares: dict[Any, list[int]] = {}
        for position, (_, _, rule) in enumerate(members):
            shares.setdefault(rule, []).append(position)
        if len(shares) < 2:
            return [entries]
        return [
            entries | {key: [entries[key][i] for i in share] for key in ("params", "param_names")}
            for share in shares.values()
        ]

    def _unpair(self, entries: ParamGroup) -> Group | None:
        """Put the pairs of torch's Rprop and Adafactor under the names of the group's rule."""
        group = self._new_group(entries)
        for key in PAIRS.keys() - {"betas"}:
            if group and group.accepts(PAIRS[key][0]) and type(entries.get(key)) in (tuple, list):
                entries.update(halves(type(group.opt).__name__, key, entries.pop(key)))
        return group

    def _new_group(self, entries: ParamGroup) -> Group | None:
        rule: xo.Optimizer | None = self._source
        if not isinstance(rule, xo.Rule):
            if entries["params"] and entries["params"][0] not in self._bases:  # put there by hand
                self._split(entries)
            params = entries["params"] or self._whole_params(entries)
            rule = self._bases[params[0]] if params else None
        return None if rule is None else Group(rule, signed=True, convert=as_number)

    def _follow(self, group: Group | None, entries: ParamGroup) -> bool:
        if "max_norm" in entries and any(host.walk(self._source, xo.Clipped)):
            raise ValueError("max_norm applies to all gradients together: a group cannot set it")
        return super()._follow(group, entries)

    # State

    def _prepare_to_step(self) -> None:
        super()._prepare_to_step()
        if self._is_new:
            self._check_first_rates()

    def _update(self, params: Any = None, grads: Any = None) -> None:
        if self.state or not self._is_priming():
            if self._is_new:
                self._check_first_rates()
            super()._update(params, grads)
            return
        # Only make the state: a real step could still decay weights, and shift a schedule.
        groups = [dict(group) for group in self.param_groups]
        if (calls := self._calls()) is not None:
            self._show(groups, calls)
        self._make_state(groups, [x.grad is not None for x in params_in(groups)])
        if running_trainer(TRANSFORMERS, *LIGHTNING):  # whose checkpoints have eval mode's keys
            self.eval()

    def _check_first_rates(self) -> None:
        """Refuse at once a scheduler that would undo what the optimizer says of the rates."""
        given = set()
        rates = {float(as_number("lr", x.get("lr")) or 0) for x in self.param_groups}
        for entries in self.param_groups:
            if (group := self._new_group(entries)) is None or "lr" not in group.settings:
                continue
            given.add(group.settings["lr"].at(0))
            if group.settings["lr"].is_schedule and "initial_lr" in entries:
                raise ValueError(
                    "lr follows its own schedule, and a scheduler drives it too. Use either that "
                    "schedule or the framework's scheduler. transformers' Trainer always has one: "
                    "give it a number for lr, and choose lr_scheduler_type"
                )
        if len(rates) == 1 < len(given) and any(rates) and host.is_for_model(self._source):
            raise ValueError(
                f"for_model gave the groups {len(given)} different rates, and all have now been "
                f"set to {min(rates)}. Multiply each group's own, as LambdaLR does, or give a "
                "scheduler a list, as in max_lr=[g['lr'] for g in optimizer.param_groups]"
            )
        self._is_new = not any(rates) and not self._scheduled

    def _finish(self, view: StateView) -> None:
        # Once every parameter has missed a call, their counts no longer tell a wrapper the time.
        if not self._scheduled and view.device is None and self._binding and self._binding.is_timed:
            self._scheduled = view.is_ahead_of_counts()
        super()._finish(view)
        if self._estimated:
            self._update_estimate()

    def _is_priming(self) -> bool:
        """Recognise the step by which `torch.distributed.checkpoint` makes the state exist."""
        rates = [group.get("lr") for group in self.param_groups]
        grads = [param.grad for param in params_in(self.param_groups) if param.grad is not None]
        return (
            all(rate is not None and rate == 0 for rate in rates)
            and bool(grads)
            and not any(has_no_values(grad) or grad.is_sparse or grad.any() for grad in grads)
        )

    def state_dict(self) -> dict[str, Any]:
        saved, groups = super().state_dict(), self.param_groups
        for packed, entries in zip(saved["param_groups"], groups, strict=False):
            if any(entries is x for x in self._estimated):
                # `torch.distributed.checkpoint` needs the key, but older runs have no value for it.
                packed["d"] = {}
        if not isinstance(self._source, xo.Rule):
            binding = self._bind_to(list(map(self._new_group, groups)), groups)
            note_windows(saved["param_groups"], binding, params_in(groups))
        return saved

    def _merged(self, saved: list[ParamGroup]) -> tuple[list[ParamGroup], dict[Any, Tensor]]:
        groups, params = super()._merged(saved)
        self._scheduled |= Group(self._source).keeps_time and any("step" in x for x in saved)
        for entries, source in zip(groups, saved, strict=True):
            if not (self._scheduled and "step" in source):  # it would be stale, now or later
                entries.pop("step", None)
            self._unpair(entries)
        return groups, params

    def _accumulates(self) -> bool:
        return any(host.walk(self._source, xo.Accumulate))

    def _admit(self, groups: list[ParamGroup], saved: Entries, lazily: bool) -> Entries:
        if self._accumulates() or any(host.WINDOWS in entries for entries in groups):
            saved = recount(groups, saved, self._bind(self.param_groups), params_in(groups))
        if self._scheduled:
            # What was saved without a schedule has only the counts of its parameters.
            holders = [g for g in groups if "step" in g] or [e for e in saved.values() if e]
            if not all("step" in holder for holder in holders):
                raise ValueError("the loaded state has no 'step', which the schedule needs")
            self._show(groups, max((int(holder["step"]) for holder in holders), default=0))
        return super()._admit(groups, saved, lazily)

    def resume(self, state: State) -> None:
        """Take a copy of a state of the core, whose arrays may be of any library."""
        if self._accumulates() or host.WINDOWS in state:
            host.unpack(state)  # which checks it
            state = self._bind(self.param_groups).recount(params_in(self.param_groups), state)
        (step, records), names = host.unpack(state, wait=True), names_in(self.param_groups)
        for name in records.keys() - set(names):
            hint = suggest(name, names) or " Pass model.named_parameters() to give them names."
            raise ValueError(f"the state has {parameter(name)}, but params does not.{hint}")
        if len(set(names)) < len(names):
            raise ValueError("a state goes by name, but two parameters have the same one")
        is_ahead = all(record.updates < step for record in records.values()) and step > 0
        self._scheduled |= is_ahead and Group(self._source).keeps_time
        if self._scheduled:
            self._show(self.param_groups, step)
        saved = {}
        for name, param, rule in self._members(self.param_groups):
            if name in records:
                saved[param] = _as_entry(records[name], name, param)
            elif rule is not None and param.requires_grad:
                raise ValueError(
                    f"the state has no slots for {parameter(name)}. If the model or the rule has "
                    "grown, use state = opt.init(params, state=state)."
                )
        self.state.update(self._copy_entries(self.param_groups, saved, lambda key: False))


def _as_entry(record: host.Record, name: str, param: Tensor) -> Entry:
    label, like = f"the state of {parameter(name)}", as_real(param)
    record = record.map(lambda x: x if isinstance(x, Tensor) else arrays.copy(x, like, label=label))
    return {"step": record.updates} | make_entry(record, param)


def _number(group: ParamGroup, start: int) -> None:
    """Name unnamed parameters by their position, which splitting the group would change."""
    params = group["params"]
    if not isinstance(params, set):  # torch explains what is wrong with a set
        group["params"] = params = [params] if isinstance(params, Tensor) else list(params)
        if not any(isinstance(param, tuple) for param in params):
            group.setdefault("param_names", [str(start + i) for i in range(len(params))])
