"""The `torch.optim.Optimizer` behind both the named classes and `wrap`."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress
from operator import attrgetter, or_
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import xpoptim as xo
from xpoptim._compat.torch import ScalerAware, is_fake
from xpoptim._compat.tracers import untraced
from xpoptim._util.lists import same
from xpoptim._util.typing import State
from xpoptim.adapters._shared.trainers import join_trainer
from xpoptim.adapters.torch._backward import InBackward, take_over
from xpoptim.adapters.torch._base import ParamGroup, params_in
from xpoptim.adapters.torch._entries import (
    Entries,
    Entry,
    admit_entry,
    is_telltale,
    read_record,
    without_stale_codes,
)
from xpoptim.adapters.torch._groups import name_uniquely
from xpoptim.adapters.torch._resizing import TABLES, Resizable
from xpoptim.adapters.torch._view import StateView
from xpoptim.host import Binding, Group, LossScale, Member, Record, Storage, arrays, pack

_GRAD = attrgetter("grad")
_UNCLIPPED = xo.Rule()


class ByGroup(Resizable, ScalerAware):
    """Steps each parameter group with one rule.

    `param_groups` and `state` are the only truth, and anyone may edit them between steps. What is
    derived from them is kept only while they hold the very same objects.
    """

    _pickled: tuple[str, ...] = ("_storage", "_in_backward")
    _needs_no_count = False
    _source: xo.Optimizer  # what may clip the gradients of all groups together
    _lineup: Sequence[Any]  # each group and its parameters, as `_binding` was made for them
    _view: StateView | None
    _storages: list[Any]  # what each group said of storage at the last step
    _hooked: InBackward | None
    _aside: dict[Tensor, Tensor]  # the counts that entries without a "step" need for rounding

    def __init__(
        self, params: ParamsT, defaults: ParamGroup, storage: Storage, in_backward: bool = False
    ) -> None:
        self._in_backward = bool(in_backward)
        self._reset()
        self._storage = storage.resolve(torch.empty(0, dtype=torch.float32))
        if defaults.get("differentiable") and self._storage.is_random:
            raise ValueError("8-bit state and random rounding cannot be differentiated")
        if defaults.get("differentiable") and storage.compensate is None:
            self._storage = self._storage._replace(compensate=False)
        super().__init__(params, defaults)
        take_over(params_in(self.param_groups))
        self._register()
        if any(x.is_complex() for x in params_in(self.param_groups)):  # refuse what a step would
            self._bind(self.param_groups).refresh(params_in(self.param_groups))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._reset()
        super().__setstate__(state)
        self._register()

    def _reset(self) -> None:
        self._binding, self._view, self._lineup = None, None, ()
        source = getattr(type(self), "_given", _UNCLIPPED)  # LAMB was once pickled without one
        usual = {"_source": source, "_scheduled": False, "_in_backward": False, "_hooked": None}
        vars(self).update(usual | {name: {} for name in TABLES} | vars(self))

    @property
    def _counted(self) -> bool:
        """Whether entries have a "step". With an option that rounds at random, all do."""
        return not self._needs_no_count or self._storage.is_random

    def _register(self) -> None:
        from xpoptim.adapters.torch import _compiled  # torch has loaded its compiler by now

        # A compiled step passes these on. The rest are the user's own, or follow a schedule.
        groups = filter(None, map(self._new_group, self.param_groups))
        settings = [x for group in groups for x in group.settings.values()]
        scheduled = {x.name for x in settings if x.is_schedule}
        scheduled |= {"step", "betas"} if scheduled & {"beta1", "beta2"} else {"step"}
        self._settable_keys = sorted({*self.defaults, *(x.name for x in settings)} - scheduled)
        self._handle = id(self)
        _compiled.OPTIMIZERS[self._handle] = self
        self._shapes = {}
        self._note_shapes(params_in(self.param_groups))
        if self._in_backward:
            self._hooked = self._hooked or InBackward(self)

    def _dispatch(self) -> None:
        if self._in_backward:
            return untraced(self._update)
        if torch.compiler.is_dynamo_compiling():
            from xpoptim.adapters.torch import _compiled

            if _compiled.needs_one_graph() and not self.defaults.get("differentiable"):
                return _compiled.step(self)
        return untraced(self._update)

    def _takes_loss_scale(self) -> bool:
        """Ask `GradScaler` for `grad_scale` and `found_inf`, where a kernel can act on them.

        As in torch, the user opts in: gradients then stay scaled, and Lightning will not clip them.
        """
        if not any(group.get("fused") or group.get("capturable") for group in self.param_groups):
            return False
        params = params_in(self.param_groups)
        is_spread = len({x.device for x in params}) != 1 or any(map(arrays.is_sharded, params))
        if self._scheduled or is_spread or self.defaults.get("differentiable"):
            return False
        return not Group(self._source).is_guarded and arrays.has_gpu_kernel(params[0])

    @property
    def grad_norm(self) -> Any:
        """Under `xo.Clipped`, the gradients' norm before the last step clipped them, or None."""
        return self._binding and self._binding.grad_norm

    def stats(self) -> dict[str, Any]:
        """Return what `xo.stats` does, for `xo.Guarded` and `xo.Monitored`."""
        named = name_uniquely(self.param_groups).items()
        records = {name: Record(1, self.state[x]) for name, x in named if self.state.get(x)}
        return xo.stats(self._source, pack(0, records))

    # State

    def _core_state(self, binding: Binding) -> State:
        records = {
            member.name: member.complete(self._storage, read_record(member, entry, self._counted))
            for member in binding.members(params_in(self.param_groups))
            if member.rule is not None and (entry := self.state.get(member.param))
        }
        return pack(self._calls() or 0, records)

    def _admit(self, groups: list[ParamGroup], saved: Entries, lazily: bool) -> Entries:
        is_subclass = not type(self).__module__.startswith("xpoptim.")  # with slots of its own
        return self._copy_entries(
            groups, saved, lambda x: is_subclass or not is_telltale(x), lazily
        )

    def _copy_entries(self, groups: list[ParamGroup], saved: Entries, *how: Any) -> Entries:
        binding = self._bind(groups)
        entries = {
            x.param: admit_entry(x, saved[x.param], binding.storage_of(i), self._counted, *how)
            for i, x in enumerate(binding.members(params_in(groups)))
            if x.param in saved
        }
        return {param: entry for param, entry in entries.items() if entry}

    def _recode(
        self, binding: Binding, params: list[Tensor], source: Callable[[Member, Entry], Any]
    ) -> None:
        """Store anew, as their groups say, the entries for which `source` returns what to store."""
        self._view = None
        for i, member in enumerate(binding.members(params)):
            entry = self.state.get(member.param)
            if entry and member.rule is not None and (kept := source(member, entry)):
                new = admit_entry(member, kept, binding.storage_of(i), self._counted)
                entry.clear()
                entry.update(new)

    def _make_state(self, groups: list[ParamGroup], needed: Iterable[bool]) -> None:
        """Give entries to the parameters that are `needed`, and take no step."""
        self._view = None
        view = StateView(self._bind(groups), params_in(groups), self.state, needed, self._counted)
        view.publish(self.state)

    # Stepping

    def _prepare_to_step(self) -> None:
        """Raise now if a step may not be taken, where `step` itself would be too late."""
        if self._evaluating:
            self._leave_eval_mode()

    def _update(self, params: Any = None, grads: Any = None) -> None:
        """Step the groups' parameters, or the tensors that stand for them in a compiled graph."""
        if self._hooked is not None:
            return self._hooked.finish()
        if self._view is None:
            self._follow_resizes()
        try:
            return self._step_all(params, grads)
        except ValueError:  # looking at every shape beforehand would slow each step down
            if not self._follow_resizes():
                raise
        return self._step_all(params, grads)

    def _step_part(
        self, binding: Binding, params: list[Tensor], grads: Any, view: StateView | None
    ) -> StateView:
        """Step some parameters with a binding of their own, and return the view for next time."""
        entries = {x: self.state[x] for x in params if x in self.state}
        view = self._open(binding, params, entries, view, grads, self._device)
        binding.step_flat(params, grads, view.lend(self._calls()), lambda *_: view.publish(entries))
        self.state.update(entries)
        return view

    def _step_all(self, params: Any, grads: Any) -> None:
        binding = self._catch_up()
        found_inf = getattr(self, "found_inf", None)
        grads = list(map(_GRAD, self._params)) if grads is None else grads
        device = self._device if found_inf is None else found_inf.device
        view = self._view = self._open(binding, self._params, self.state, self._view, grads, device)
        params, held = params or self._params, view.lend(self._calls())
        if binding.mode == "pure":
            _step_differentiably(binding, params, grads, held)
            self._finish(view)
            return
        scaler = None
        if found_inf is not None:
            scaler = LossScale(getattr(self, "grad_scale", None), found_inf)
        binding.step_flat(params, grads, held, lambda *_: self._finish(view), scaler)

    def _finish(self, view: StateView) -> None:
        view.publish(self.state)
        if self._scheduled:
            self._show(self.param_groups, int(view.step), self._groups)

    def _catch_up(self) -> Binding:
        """Return the binding, once it has taken whatever has changed in the groups."""
        groups = self.param_groups
        lineup: list[Any] = []
        for group in groups:
            lineup.append(group)
            lineup += group["params"]
        # If anything below raises, the next step starts afresh and raises again.
        before, self._lineup = self._lineup, ()
        if self._binding is None or not same(lineup, before):
            self._groups = list(map(self._new_group, groups))
            self._params = params_in(groups)
            self._note_shapes(self._params)
            self._binding = self._view = None
            self._ships_others = self._has_eval_weights()
        if self._ships_others:
            join_trainer()
        is_known = self._binding is not None
        if any(list(map(self._follow, self._groups, groups))) or self._binding is None:
            self._binding = self._binding or self._bind_to(self._groups, groups)
            if not is_known:
                self._check_stages(self._binding, self._params)
            if self._binding.refresh(self._params):
                self._view = None
            capturable = params_in([group for group in groups if group.get("capturable")])
            first = next(chain(capturable, filter(is_fake, self._params[:1])), None)
            if first is None and not self._scheduled:  # or the groups would have to read the step
                first = self._binding.find_device_for_counts(self._params)
            self._device = None if first is None else first.device
            storages = [group and group.storage for group in self._groups]
            if is_known and storages != self._storages:
                self._recode(self._binding, self._params, lambda member, entry: entry)
            self._storages = storages
        self._lineup = lineup
        return self._binding

    def _open(
        self,
        binding: Binding,
        params: list[Tensor],
        entries: Entries,
        view: StateView | None,
        grads: Sequence[Any],
        device: Any,
    ) -> StateView:
        """Return `view` or a new one, with an entry for each gradient, and counts on `device`."""
        if view is not None and not (device in (None, view.device) and view.reopen(entries)):
            view = None
        if view is not None and view.covers_all and not self._scheduled:
            return view  # the binding itself refuses to have counts on the CPU captured
        is_captured = bool(params) and arrays.is_capturing(params[0])
        if is_captured and (device is None or self._scheduled):
            raise ValueError(
                "a CUDA graph would freeze this step, which is counted on the CPU: pass "
                "capturable=True, and drive a tensor lr with a scheduler in place of a schedule"
            )
        present = [grad is not None for grad in grads]
        if view is not None and all(compress(view.covered, present)):
            return view
        if is_captured:
            raise ValueError(
                "take one step, which makes the state, before a CUDA graph captures one"
            )
        if self._hooked is None:
            self._check_division()
        # Plain SGD leaves no entry behind, so only the old view knows what it has seen.
        needed = present if view is None else map(or_, present, view.covered)
        self._recode(binding, params, without_stale_codes)
        return StateView(binding, params, entries, needed, self._counted, device, self._aside)


def _step_differentiably(binding: Binding, params: Any, grads: Any, held: Any) -> None:
    """Take a pure step on copies, which autograd may keep, and record the writes."""
    olds, size = [*params, *held], len(params)
    with torch.enable_grad():
        copies = [x.clone() for x in olds]
        stepped = chain(*binding.step_flat(copies[:size], grads, copies[size:]))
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
