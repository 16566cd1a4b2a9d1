"""What torch expects of any optimizer: hooks, closures, `state_dict` and pickling."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar, cast, overload

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from xpoptim._compat.torch import is_watched
from xpoptim._util.lists import pick
from xpoptim._util.messages import parameter
from xpoptim._util.typing import State
from xpoptim.adapters._shared.trainers import join_trainer
from xpoptim.adapters.torch._copies import copied
from xpoptim.adapters.torch._entries import Entries
from xpoptim.host import Binding, arrays
from xpoptim.like import packages

ParamGroup = dict[str, Any]
_Loss = TypeVar("_Loss")
_Method = TypeVar("_Method", bound=Callable[..., Any])
_NOT_LOADED = ("params", "param_names", "capturable", "differentiable")
_TRAINING = "training_param"  # in eval mode, where an entry keeps the weights to go back to
_SWAPPED = "swapped_params"  # how many entries of a saved group have that key


def _observable(step: _Method) -> _Method:
    """Go through torch's wrapper for hooks and the profiler only while one of them is there.

    torch would otherwise put it on every call, where it is a third of a small model's step.
    """
    observed = torch.optim.Optimizer.profile_hook_step(step)

    @wraps(step)
    def either(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        return (observed if is_watched(self) else step)(self, *args, **kwargs)

    vars(either)["hooked"] = True
    return cast(_Method, either)


def on_itself(method: _Method) -> _Method:
    """Have a method that sets attributes run on the optimizer, and not on a trainer's wrapper."""

    @wraps(method)
    def forwarded(self: "Base", *args: Any, **kwargs: Any) -> Any:
        return method(self._itself(), *args, **kwargs)

    return cast(_Method, forwarded)


class Base(torch.optim.Optimizer):
    """What torch's hosts expect of `step`, `state_dict` and pickling."""

    _pickled: tuple[str, ...] = ()  # torch pickles no attribute but its own three

    # Lightning and Fabric wrap an optimizer in a subclass of its class, which forwards only what it
    # lacks. So what differs between instances has no default here, and is set on `_itself()`.
    _evaluating: bool
    _swap: Binding | None  # the one that has put in the weights to evaluate

    def __init__(self, params: ParamsT, defaults: ParamGroup) -> None:
        self._itself, self._evaluating, self._swap = weakref.ref(self), False, None
        self._past_torchs().__init__(params, _with_tuples(defaults))

    def add_param_group(self, param_group: ParamGroup) -> None:
        if isinstance(param_group, dict):
            param_group.update(_with_tuples(param_group))
        super().add_param_group(param_group)

    def _past_torchs(self) -> Any:
        """Return `super()`, past a class such as torch's Adam, which is there for `isinstance`."""
        natives = (x for x in type(self).__mro__[::-1] if x.__module__.startswith("torch.optim"))
        return super(next((x for x in natives if x is not torch.optim.Optimizer), Base), self)

    def _has_eval_weights(self) -> bool:
        return False

    def _optimizer_of(self, entries: ParamGroup) -> Any:
        """Return what steps a group, as it was given, or None if the group is frozen."""
        raise NotImplementedError

    def _core_state(self, binding: Binding) -> State:
        """Return the very tensors of `state` in the core's layout."""
        raise NotImplementedError

    def __xpoptim_bind__(self, params: Any) -> tuple[Binding, list[Tensor]]:
        raise NotImplementedError

    @on_itself
    def eval(self) -> None:
        """Put the weights to evaluate and ship into the parameters, until `train` is called.

        Only `xo.EMA`, Schedule-Free and the like have such weights. Otherwise this does nothing.
        """
        if self._evaluating or not self._has_eval_weights():
            return
        binding, params = self.__xpoptim_bind__(None)
        if self.state:
            with torch.no_grad():
                binding.eval(params, self._core_state(binding))
        for i, weights in (binding.training or {}).items():
            self.state[params[i]][_TRAINING] = weights
        # The state alone holds the weights, so that whoever moves it moves them too.
        self._evaluating, self._swap, binding.training = True, binding, None

    @on_itself
    def train(self) -> None:
        """Undo `eval`, exactly, but keep any weights that have been loaded or edited since."""
        if not self._evaluating:
            return
        binding, params = self.__xpoptim_bind__(None)
        if self._swap is not None and self._swap.names == binding.names:
            binding = self._swap
        swapped = {i: self.state[x] for i, x in enumerate(params) if _is_swapped(self.state.get(x))}
        binding.training = {i: x[_TRAINING].to(params[i]) for i, x in swapped.items()}
        with torch.no_grad():
            binding.train(params, self._core_state(binding) if swapped else {})
        for i, entry in swapped.items():
            del entry[_TRAINING]
            if not entry:
                del self.state[params[i]]
        self._evaluating, self._swap = False, None

    def _require_training(self, action: str) -> None:
        if self._evaluating:
            raise RuntimeError(
                f"cannot {action} in eval mode, where the parameters hold the weights to "
                "evaluate: call optimizer.train() first"
            )

    def _admit(self, groups: list[ParamGroup], saved: Entries, lazily: bool) -> Entries:
        """Check a saved state against the groups that came with it, and return a copy.

        Args:
            lazily: Whether that may be made when one of the two is first written.
        """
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
        if self._evaluating:
            self._leave_eval_mode()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._dispatch()
        return loss

    def _leave_eval_mode(self) -> None:
        if not self.state:  # so nothing was swapped, as in a trainer's sanity check
            self.train()
        self._require_training("step")

    def _dispatch(self) -> None:
        raise NotImplementedError

    def state_dict(self) -> StateDict:
        for group in self.param_groups:  # `torch.load` refuses other libraries' numbers by default
            group.update({key: _plain(value) for key, value in group.items() if key != "params"})
        saved = super().state_dict()
        if self._has_eval_weights():
            for packed, group in zip(saved["param_groups"], self.param_groups, strict=False):
                packed[_SWAPPED] = sum(_is_swapped(self.state.get(x)) for x in group["params"])
        return saved

    @on_itself
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of what this optimizer or torch's own saved, or raise and change nothing."""
        entries: Entries = {}

        # torch would alias the saved tensors, round them to the parameter's dtype, garble strings
        # and drop group keys. So it gets only the groups, after the user's hooks have seen all.
        def withhold(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            saved = packages.read_run(saved, self.param_groups, self._optimizer_of)
            groups, params = self._merged(saved["param_groups"])
            held = {params[i]: entry for i, entry in saved["state"].items() if i in params}
            training = _training_weights(held, sum(group.pop(_SWAPPED, 0) for group in groups))
            for param in training:
                held[param] = {key: x for key, x in held[param].items() if key != _TRAINING}
            lazily = not any(group.get("capturable") for group in saved["param_groups"])
            entries.update(self._admit(groups, {p: x for p, x in held.items() if x}, lazily))
            for param, weights in training.items():
                entries.setdefault(param, {})[_TRAINING] = weights
            ids = (group["params"] for group in saved["param_groups"])
            return {
                "state": {key: e for key, e in saved["state"].items() if key not in params},
                "param_groups": [g | {"params": i} for g, i in zip(groups, ids, strict=True)],
            }

        def install(_: torch.optim.Optimizer) -> None:
            self.state.update(entries)
            self._evaluating = self._was_saved_evaluating()
            if self._evaluating:
                join_trainer()

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _merged(self, saved: list[ParamGroup]) -> tuple[list[ParamGroup], dict[Any, Tensor]]:
        """Return the groups with their saved values, and the parameter for each saved id."""
        found, expected = ([len(g["params"]) for g in gs] for gs in (saved, self.param_groups))
        if found != expected:
            raise ValueError(
                f"the loaded parameter groups have {found} parameters, expected {expected}"
            )
        groups = []
        for old, new in zip(self.param_groups, saved, strict=True):
            old = {key: x for key, x in old.items() if key != packages.AVERAGED}
            groups.append(old | new | {key: old[key] for key in _NOT_LOADED if key in old})
        ids = [i for group in saved for i in group["params"]]
        params = pick(params_in(self.param_groups), _places(saved, self.param_groups))
        return groups, dict(zip(ids, params, strict=True))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {key: getattr(self, key) for key in self._pickled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._past_torchs().__setstate__(state)
        self._itself, self._swap = weakref.ref(self), None
        self._evaluating = self._was_saved_evaluating()

    def _was_saved_evaluating(self) -> bool:
        is_averaged = any(packages.AVERAGED in group for group in self.param_groups)
        return is_averaged or any(map(_is_swapped, self.state.values()))


def _is_swapped(entry: Any) -> bool:
    return isinstance(entry, dict) and _TRAINING in entry


def _training_weights(saved: Entries, expected: int) -> dict[Tensor, Tensor]:
    """Return copies of the training weights in a state that was saved in eval mode."""
    found = {param: entry[_TRAINING] for param, entry in saved.items() if _is_swapped(entry)}
    if len(found) < expected:
        raise ValueError(
            "the loaded state was saved in eval mode, but has lost the training weights. "
            "torch.distributed.checkpoint reads only the keys that it is given: call "
            "optimizer.eval() between two calls of get_optimizer_state_dict, and load into the last"
        )
    for param, weights in found.items():
        if weights.shape != param.shape:
            raise ValueError(
                f"the loaded training weights have shape {tuple(weights.shape)}, expected "
                f"{tuple(param.shape)}. Is this the state of another model?"
            )
    return {param: copied(weights, param.device) for param, weights in found.items()}


def _places(saved: list[ParamGroup], groups: list[ParamGroup]) -> list[int]:
    """Return where each saved parameter is now: in its place, unless names have changed places."""
    then, now = names_in(saved), names_in(groups)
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


def _with_tuples(entries: ParamGroup) -> ParamGroup:
    """Turn a config library's lists into tuples, as torch does: `torch.load` would refuse them."""
    kept = (list, tuple, str)
    is_foreign = {k for k, x in entries.items() if isinstance(x, Sequence) and type(x) not in kept}
    return entries | {key: tuple(entries[key]) for key in is_foreign - {"params"}}


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list) and any(map(_is_foreign_number, value)):
        return type(value)(map(_plain, value))
    return value.item() if _is_foreign_number(value) else value


def _is_foreign_number(value: Any) -> bool:
    if isinstance(value, np.generic):
        return True
    return getattr(value, "ndim", None) == 0 and arrays.library(value) not in (None, "torch")


def untie(params: Any) -> tuple[Any, dict[Tensor, list[str]]]:
    """Return what torch takes for a model or a dict, and the names of each weight with several."""
    if isinstance(params, torch.nn.Module):
        params = dict(params.named_parameters(remove_duplicate=False))
    if not isinstance(params, Mapping):
        return params, {}
    names: dict[Tensor, list[str]] = {}
    for name, param in params.items():
        names.setdefault(param, []).append(name)
    ties = {param: own for param, own in names.items() if len(own) > 1}
    return [(own[0], param) for param, own in names.items()], ties


def params_in(groups: Sequence[ParamGroup]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def names_in(groups: Sequence[ParamGroup]) -> list[str]:
    """Name the parameters: as they were given, or else by position in the optimizer."""
    names: list[str] = []
    for group in groups:
        given, size = group.get("param_names", ()), len(group["params"])
        names += given if len(given) == size else map(str, range(len(names), len(names) + size))
    return names


def as_setting(name: str, value: Any) -> Any:
    """Return a group's value as a rule takes it. torch allows a tensor of one element."""
    if isinstance(value, Tensor) and value.ndim and value.numel() == 1:
        return value.squeeze()
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple([as_setting(name, item) for item in value])
    return value


def as_number(name: str, value: Any) -> Any:
    """Do the same for a key that torch's schedulers may read, and so cannot be a function."""
    if callable(value) or (type(value) in (tuple, list) and any(map(callable, value))):
        raise TypeError(
            f"a group's {name} must be a number, found {value!r}. Use one of torch's schedulers, "
            "or give wrap an optimizer with the schedule in the rule"
        )
    return as_setting(name, value)
