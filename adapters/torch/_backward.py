"""Stepping each parameter during the backward pass, so that its gradient can be freed."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from xpoptim._compat import torch as private
from xpoptim._compat.tracers import untraced
from xpoptim._util.lists import pick
from xpoptim._util.messages import parameter
from xpoptim.adapters.torch import _backward_checks as checks
from xpoptim.adapters.torch._base import ParamGroup, params_in
from xpoptim.adapters.torch._view import StateView
from xpoptim.host import Binding

_SMALL = 1 << 16  # A call costs more than such a gradient's memory. They wait for each other.
_ALIVE: "weakref.WeakSet[InBackward]" = weakref.WeakSet()


@dataclass
class _Part:
    binding: Binding
    params: list[Tensor]
    view: StateView | None = None


class InBackward:
    """Takes an optimizer's step in parts. It begins at the first gradient, and `finish` ends it."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.proxy(optimizer)
        self._hooks: dict[Tensor, Any] = {}
        self._whole: Binding | None = None  # from which the parts were made
        self._values: list[ParamGroup] | None = None  # the groups as they were when a step began
        self._stepped: set[Tensor] = set()
        self._ready: set[Tensor] = set()
        self._is_queued = False
        # Under a reentrant checkpoint, a shared weight gets its gradient in several pieces. The
        # first step finds out which do, and so holds back all gradients.
        self._is_learning = False
        self._in_pieces: set[Tensor] = set()
        self._is_checked = False
        weakref.finalize(self, _remove_hooks, self._hooks)
        _watch_clipping()
        _ALIVE.add(self)
        self._catch_up()
        self._hook()

    def _hook(self) -> None:
        """Listen for the gradients of the parameters that the groups have now."""
        hook = partial(_call_weakly, weakref.WeakMethod(self._take_gradient))
        for param in params_in(self._optimizer.param_groups):
            if param.requires_grad and param not in self._hooks:
                self._hooks[param] = param.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    def _catch_up(self) -> None:
        optimizer = self._optimizer
        optimizer._follow_resizes()
        whole, params = optimizer._catch_up(), optimizer._params
        if whole is self._whole:
            return
        if optimizer._division.zero() or optimizer._division.pieces(params):
            raise checks.refusal("ZeRO and FSDP1 reduce gradients later", "Use fully_shard (FSDP2)")
        if optimizer.defaults.get("differentiable"):
            raise checks.refusal("such a step cannot be differentiated", "Drop differentiable=True")
        if tie := whole.find_tie(params):
            cure = checks.CLIP_EACH if tie == "Clipped" else "Do without it"
            raise checks.refusal(f"{tie} needs all gradients at once", cure)
        self._whole, self._parts = whole, dict[tuple[int, ...], _Part]()
        self._places = {param: i for i, param in enumerate(params)}
        self._small = tuple(i for i, x in enumerate(params) if x.numel() < _SMALL)

    def _begin(self) -> None:
        optimizer = self._optimizer
        checks.check_trainer()
        if not self._is_checked:
            self._is_learning = checks.check_process(params_in(optimizer.param_groups))
            self._is_checked = True
        optimizer._prepare_to_step()
        self._catch_up()
        self._values = _list_values(optimizer.param_groups)

    def _take_gradient(self, param: Tensor) -> None:
        if param.grad is None:  # FSDP2 calls the hooks of unused parameters too
            return
        if self._values is None:
            self._begin()
        if (place := self._places.get(param)) is None:  # it has left the groups
            return
        if param in self._stepped:
            assert self._whole is not None
            param.grad = None
            cause = f"{parameter(self._whole.names[place])} has got a second one before step()"
            cure = "Delete an optimizer that is no longer in use, and freeze what a pass is not for"
            raise checks.refusal(cause, f"{cure}. {checks.ACCUMULATE}")
        if self._is_learning and param in self._ready:
            self._in_pieces.add(param)
        self._ready.add(param)
        if self._is_learning or param in self._in_pieces:
            return
        if param.numel() >= _SMALL:
            self._step((place,), {param})
        elif not self._is_queued:
            self._is_queued = True
            private.after_backward(self._step_small)

    def _step_small(self) -> None:
        self._is_queued = False
        due = self._ready - self._in_pieces - self._stepped
        if due := {x for x in due if x.numel() < _SMALL}:
            self._step(self._small, due)

    def _step(self, places: tuple[int, ...], due: set[Tensor], is_idle: bool = False) -> None:
        """Step those of a part's parameters that are due, and free their gradients."""
        optimizer = self._optimizer
        assert self._whole is not None
        if is_idle or (part := self._parts.get(places)) is None:
            # A lone parameter is the whole model, which has a seed of its own kind.
            is_part = not is_idle and len(optimizer._params) > 1
            binding = self._whole.part(places, optimizer._params, is_part)
            part = _Part(binding, pick(optimizer._params, places))
            if not is_idle:  # which may be other parameters at every step
                self._parts[places] = part
        if part.binding.refresh(part.params):
            part.view = None
        grads = [x.grad if x in due else None for x in part.params]
        with torch.no_grad():
            part.view = optimizer._step_part(part.binding, part.params, grads, part.view)
        self._stepped |= due
        for param in due:
            param.grad = None

    def finish(self) -> None:
        """Step whatever is left, and let the parameters that had no gradient keep time."""
        optimizer = self._optimizer
        if self._values is None:
            self._catch_up()
        try:
            self._refuse_changes()
            assert self._whole is not None
            params = optimizer._params
            left = {x for x in params if x.grad is not None and x not in self._stepped}
            for place in sorted(self._places[x] for x in left if x.numel() >= _SMALL):
                self._step((place,), {params[place]})
            if left := left - self._stepped:
                self._step(self._small, left)
            idle = tuple(i for i, x in enumerate(params) if x not in self._stepped)
            if idle and self._whole.is_timed:
                self._step(idle, set(), is_idle=True)
            if (calls := optimizer._calls()) is not None:
                optimizer._show(optimizer.param_groups, calls + 1, optimizer._groups)
        finally:
            self._is_learning &= not self._ready
            self._values, self._stepped, self._ready, self._is_queued = None, set(), set(), False
        self._hook()  # some may have been added or thawed

    def _refuse_changes(self) -> None:
        now = _list_values(self._optimizer.param_groups)
        for old, new in zip(self._values or now, now, strict=False):
            for key in old.keys() & new.keys() if self._stepped else ():
                if old[key] is not new[key] and old[key] != new[key]:
                    cause = f"{key} has changed from {old[key]} to {new[key]} since then"
                    raise checks.refusal(cause, "Set it before backward() or after step()")


def take_over(params: Sequence[Tensor]) -> None:
    """Stop other optimizers' hooks. One that has been dropped may live until a collection."""
    for other in _ALIVE:
        for param in other._hooks.keys() & set(params):
            other._hooks.pop(param).remove()


def _list_values(groups: list[ParamGroup]) -> list[ParamGroup]:
    kinds = (float, int, tuple, Tensor)
    return [{key: x for key, x in group.items() if isinstance(x, kinds)} for group in groups]


def _call_weakly(method: Any, param: Tensor) -> None:
    if (bound := method()) is not None:
        untraced(bound, param)


def _remove_hooks(hooks: dict[Tensor, Any]) -> None:
    for handle in hooks.values():
        handle.remove()


@cache
def _watch_clipping() -> None:
    private.before_clipping(_refuse_clipping)


def _refuse_clipping(params: Sequence[Tensor], limit: float) -> None:
    is_late = any(not x._stepped.isdisjoint(params) for x in _ALIVE)
    if is_late and limit < math.inf:
        raise checks.refusal("clip_grad_norm_ comes after that", checks.CLIP_EACH)
