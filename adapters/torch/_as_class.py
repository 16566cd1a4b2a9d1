"""Any optimizer as a class that is called as torch's are, for hosts that make the optimizer."""

import copyreg
import inspect
import sys
from dataclasses import fields
from inspect import Parameter
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

import xpoptim as xo
from xpoptim._util.stored import stored
from xpoptim.adapters.torch._base import ParamGroup, as_setting
from xpoptim.adapters.torch._whole import WholeModel
from xpoptim.adapters.torch._wrapped import Wrapped
from xpoptim.host import Compensate, Group, Storage, needs_whole_model
from xpoptim.like import packages

_HOME = "xpoptim.adapters.torch"
_FLAGS = ("foreach", "fused", "capturable", "differentiable")


@stored("TorchClass")
class _Made(type):
    """A class that may have no name to be pickled by."""


def _reduce(cls: _Made) -> Any:
    is_named = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
    if is_named or "_given" not in vars(cls):
        return cls.__qualname__
    return as_class, (vars(cls)["_given"],)


copyreg.pickle(_Made, _reduce)


def as_class(opt: xo.Optimizer) -> type[torch.optim.Optimizer]:
    """Return a subclass of `torch.optim.Optimizer` whose instances are as `wrap` makes them.

    It takes `params`, then `lr` and by keyword whatever else `opt.replace` takes, with `beta1`
    and `beta2` also as `betas`. What is not given stays as it is in `opt`. `state_dtype` and
    `compensate` are as in `Optimizer.init`, and `in_backward` as in `wrap`.

    >>> import torch, xpoptim as xo
    >>> kind = as_class(xo.EMA(xo.Lion(3e-4), decay=0.99))
    >>> kind([torch.ones(2, requires_grad=True)], betas=(0.8, 0.9)).defaults
    {'lr': 0.0003, 'weight_decay': 0.001, 'betas': (0.8, 0.9), 'decay': 0.99}
    """
    return make_class(opt, ["lr"], Storage())


as_class.__module__ = _HOME  # pickles then name no private path


def make_class(opt: xo.Optimizer, positional: list[str], usual: Storage) -> type[Any]:
    """Implement `as_class`, with these arguments by position after `params`, and this storage."""

    def __init__(
        self: torch.optim.Optimizer,
        params: ParamsT,
        *args: Any,
        state_dtype: Any = None,
        compensate: Compensate = usual.compensate,
        in_backward: bool = False,
        **changes: Any,
    ) -> None:
        changes, state_dtype = packages.read_storage(changes, state_dtype)
        storage = Storage(state_dtype, compensate, usual.narrow)
        changes["in_backward"] = in_backward
        _construct(self, params, storage, positional, args, changes)

    if isinstance(opt, xo.Rule):
        vars(__init__)["__signature__"] = _signature(inspect.signature(__init__), opt, positional)
    doc = f"`xo.{opt!r}` as a torch optimizer, with `beta1` and `beta2` also as `betas`."
    names = {"__init__": __init__, "__module__": _HOME, "__doc__": doc, "_given": opt}
    base = WholeModel if needs_whole_model(opt) else Wrapped
    return _Made(type(opt).__name__, (base,), names)


@stored("construct_torch_class")  # cloudpickle stores the class by value, with a call of this
def _construct(
    self: Any, params: ParamsT, storage: Storage, positional: list[str], args: Any, changes: Any
) -> None:
    if len(args) > len(positional) or changes.keys() & positional[: len(args)]:
        name = type(self).__name__
        raise TypeError(f"{name} takes {', '.join(positional)} once, by position or by keyword")
    changes.update(zip(positional, args, strict=False))
    if changes.get("lr") is None:
        changes.pop("lr", None)
    flags = {key: changes.pop(key) for key in _FLAGS if key in changes}
    group = Group(self._given, convert=as_setting)
    in_backward = changes.pop("in_backward", False)
    group.update(**packages.read_arguments(changes, group.accepts))
    base: Any = WholeModel if isinstance(self, WholeModel) else Wrapped
    base.__init__(self, group.opt, params, storage, flags, in_backward)


def _signature(own: inspect.Signature, rule: xo.Rule, positional: list[str]) -> inspect.Signature:
    """List the rule's fields in place of `*args` and `**changes`."""
    me, params, _, *storage, _ = own.parameters.values()
    values: ParamGroup = {field.name: getattr(rule, field.name) for field in fields(rule)}
    if {"beta1", "beta2"} <= values.keys():
        values = {"betas": (values.pop("beta1"), values.pop("beta2"))} | values
    first = [Parameter(k, params.kind, default=values.pop(k)) for k in positional if k in values]
    rest = [Parameter(key, Parameter.KEYWORD_ONLY, default=x) for key, x in values.items()]
    return inspect.Signature([me, params, *first, *rest, *storage])
