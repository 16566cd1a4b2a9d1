"""What torch expects of any optimizer: hooks, closures, `state_dict` and pickling."""

from collections.abc import Callable, Sequence
from functools import wraps
from itertools import chain
from typing import Any, TypeVar, cast, overload

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import (
    StateDict,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from xpoptim._backends import backend_of
from xpoptim._backends.dynamo import untraced
from xpoptim._backends.torch import TORCH
from xpoptim._lists import pick
from xpoptim._messages import parameter
from xpoptim.adapters.torch._entries import Entry

Group = dict[str, Any]
_Loss = TypeVar("_Loss")
_Method = TypeVar("_Method", bound=Callable[..., Any])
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


def names_in(groups: Sequence[Group]) -> list[list[str]]:
    """Name each group's parameters: as they were given, or else by position in the optimizer."""
    names, start = [], 0
    for group in groups:
        given, size = group.get("param_names", ()), len(group["params"])
        names.append(list(given if len(given) == size else map(str, range(start, start + size))))
        start += size
    return names
