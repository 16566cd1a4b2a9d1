"""Any optimizer as a class that is called as torch's are, for hosts that make the optimizer."""

import copyreg
import inspect
import sys
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import Rule
from xpoptim._host import Storage, is_per_array, require_optimizer
from xpoptim._state.storage import Compensate
from xpoptim._util.stored import stored
from xpoptim.adapters.torch import _keys as keys
from xpoptim.adapters.torch._base import Group
from xpoptim.adapters.torch._optimizer import unboxed
from xpoptim.adapters.torch._wrap import WholeModel, Wrapped
from xpoptim.like._options import _IMPLEMENTATIONS, halves

_HOME = "xpoptim.adapters.torch"


@stored("TorchClass")
class _Made(type):
    """A class that may have no name to be pickled by."""


def _reduced(cls: _Made) -> Any:
    is_named = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
    return (
        cls.__qualname__
        if is_named or "_given" not in vars(cls)
        else (as_class, (vars(cls)["_given"],))
    )


copyreg.pickle(_Made, _reduced)


def as_class(opt: Optimizer) -> type[torch.optim.Optimizer]:
    """Return a subclass of `torch.optim.Optimizer` whose instances are as `wrap` makes them.

    It takes `params`, then `lr` and by keyword whatever else `opt.replace` takes, with `beta1`
    and `beta2` also as `betas`. What is not given stays as it is in `opt`. `state_dtype` and
    `compensate` are as in `Optimizer.init`.

    >>> import torch, xpoptim as xo
    >>> kind = as_class(xo.EMA(xo.Lion(3e-4), decay=0.99))
    >>> kind([torch.ones(2, requires_grad=True)], betas=(0.8, 0.9)).defaults
    {'lr': 0.0003, 'weight_decay': 0.001, 'betas': (0.8, 0.9), 'decay': 0.99}
    """
    base: Any = Wrapped if is_per_array(require_optimizer(opt)) else WholeModel

    def __init__(
        self: torch.optim.Optimizer,
        params: ParamsT,
        lr: Any = None,
        *,
        state_dtype: Any = None,
        compensate: Compensate = True,
        **changes: Any,
    ) -> None:
        flags = {key: changes.pop(key) for key in _IMPLEMENTATIONS if key in changes}
        changed = opt.replace(**_fields(opt, changes if lr is None else changes | {"lr": lr}))
        base.__init__(self, changed, params, Storage(state_dtype, compensate), flags)

    if isinstance(opt, Rule):
        vars(__init__)["__signature__"] = _signature(inspect.signature(__init__), opt)
    name = type(opt).__name__
    doc = f"`xo.{opt!r}` as a torch optimizer, with `beta1` and `beta2` also as `betas`."
    return _Made(
        name, (base,), {"__init__": __init__, "__module__": _HOME, "__doc__": doc, "_given": opt}
    )  # type: ignore[return-value]


as_class.__module__ = _HOME  # pickles then name no private path


@stored("torch_fields")
def _fields(opt: Optimizer, arguments: Group) -> Group:
    """Return arguments in torch's style under the names of the fields."""
    given = keys.unpaired(opt, {key: unboxed(value) for key, value in arguments.items()})
    if "betas" not in given or "betas" in opt._effective():
        return given
    betas = given.pop("betas")
    is_triple = type(betas) is tuple and len(betas) == 3
    split = halves(type(opt).__name__, "betas", betas[:2] if is_triple else betas)
    split |= {"beta3": betas[2]} if is_triple else {}
    if twice := split.keys() & given.keys():
        raise TypeError(f"{type(opt).__name__} got both betas and {min(twice)}")
    return given | split


def _signature(own: inspect.Signature, rule: Rule) -> inspect.Signature:
    """List the rule's fields in place of `**changes`."""
    me, params, lr, *storage, _ = own.parameters.values()
    values = rule._values()
    if {"beta1", "beta2"} <= values.keys():
        values = {"betas": (values.pop("beta1"), values.pop("beta2"))} | values
    rate = [lr.replace(default=values.pop("lr"))] if "lr" in values else []
    rest = [inspect.Parameter(key, lr.KEYWORD_ONLY, default=x) for key, x in values.items()]
    return inspect.Signature([me, params, *rate, *rest, *storage])
