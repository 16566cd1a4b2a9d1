"""Real `torch.optim.Optimizer`s, on fused kernels.

`import xpoptim.adapters.torch as optim` replaces `import torch.optim as optim`. The classes take
torch's arguments, and also `state_dtype`, `compensate` and `in_backward`, as `wrap` does. Each rule
that torch lacks has a class too. Any other name, such as `lr_scheduler` or `LBFGS`, is torch's own.

>>> import torch, xpoptim.adapters.torch as optim
>>> w = torch.ones(2, requires_grad=True)
>>> optimizer = optim.Adam([w], lr=0.1)
>>> (w[0] - w[1]).backward()
>>> optimizer.step()
>>> w.detach()
tensor([0.9000, 1.1000])
"""

import sys
from collections.abc import Mapping
from itertools import repeat
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import xpoptim as xo
from xpoptim._compat.trainers import is_trainers_wrapper
from xpoptim._util.messages import parameter, type_name
from xpoptim._util.typing import State
from xpoptim.adapters._shared.stand_in import stand_in
from xpoptim.adapters.torch import _adopt
from xpoptim.adapters.torch._as_class import as_class, make_class
from xpoptim.adapters.torch._base import ParamGroup, names_in, params_in
from xpoptim.adapters.torch._entries import RULES
from xpoptim.adapters.torch._named import Named
from xpoptim.adapters.torch._optimizer import ByGroup
from xpoptim.adapters.torch._uncounted import Uncounted
from xpoptim.adapters.torch._whole import WholeModel
from xpoptim.adapters.torch._wrapped import Wrapped
from xpoptim.host import NATIVE, Compensate, Storage, choose_storage, needs_whole_model
from xpoptim.like import torch as _like

__all__ = ["adopt", "as_class", "wrap"]
__all__ += _like.__all__


class SGD(Uncounted, torch.optim.SGD, dialect=_like.SGD):
    @classmethod
    def _make_rule(cls, **arguments: Any) -> xo.Optimizer:
        # Only torch's constructor objects to these. A group or a scheduler may set them later.
        rule = super()._make_rule(**arguments | {"nesterov": False})
        return rule.replace(nesterov=True) if arguments["nesterov"] else rule


class Adam(Named, torch.optim.Adam, dialect=_like.Adam): ...


class AdamW(Adam, torch.optim.AdamW, dialect=_like.AdamW):
    _implied = ("decoupled_weight_decay",)


class NAdam(Named, torch.optim.NAdam, dialect=_like.NAdam): ...


class Adamax(Named, torch.optim.Adamax, dialect=_like.Adamax): ...


class RAdam(Named, torch.optim.RAdam, dialect=_like.RAdam): ...


class Adagrad(Named, torch.optim.Adagrad, dialect=_like.Adagrad):
    def _arguments_in(self, entries: ParamGroup) -> ParamGroup:
        key = "initial_accumulator_value"  # torch reads the constructor's, and never a group's
        return entries | {key: self.defaults[key]}

    def share_memory(self) -> None:
        """Make the state, and move it to shared memory. Each process counts its own steps."""
        self._make_state(self.param_groups, repeat(True, len(params_in(self.param_groups))))
        super().share_memory()


class Adadelta(Named, torch.optim.Adadelta, dialect=_like.Adadelta): ...


class RMSprop(Named, torch.optim.RMSprop, dialect=_like.RMSprop): ...


class Rprop(Named, torch.optim.Rprop, dialect=_like.Rprop): ...


class ASGD(Named, torch.optim.ASGD, dialect=_like.ASGD): ...


class Adafactor(Named, torch.optim.Adafactor, dialect=_like.Adafactor): ...


class Muon(Uncounted, getattr(torch.optim, "Muon", torch.optim.Optimizer), dialect=_like.Muon):  # type: ignore[misc]
    """A drop-in for `torch.optim.Muon`. Like that, it iterates in bfloat16."""

    @classmethod
    def _make_rule(cls, **arguments: Any) -> xo.Optimizer:
        return super()._make_rule(**arguments).replace(ns_dtype="bfloat16")

    def _check_last_group(self) -> None:
        super()._check_last_group()
        groups = self.param_groups
        for name, param in zip(names_in(groups), params_in(groups), strict=True):
            if param.ndim != 2:
                raise ValueError(
                    f"Muon takes only matrices, but {parameter(name)} has shape "
                    f"{tuple(param.shape)}: give it to another optimizer"
                )


# Each rule that torch lacks gets a class. Four are in torch's style: they take these arguments by
# position after `lr`, and store their state as torch's classes do.
_IN_TORCHS_STYLE = {
    "LAMB": "betas eps weight_decay",
    "LARS": "momentum weight_decay trust_coefficient eps nesterov",
    "Lion": "betas weight_decay",
    "FTRL": "lr_power initial_accumulator_value l1 l2 l2_shrinkage beta weight_decay",
}
# These take the first arguments of their authors' packages by position.
_AS_PUBLISHED = {
    "Prodigy": "betas beta3 eps weight_decay",
    "ScheduleFreeAdamW": "betas eps weight_decay warmup_steps r weight_lr_power",
    "ScheduleFreeSGD": "momentum weight_decay warmup_steps r weight_lr_power",
}
for _kind in RULES:
    if (_name := _kind.__name__) not in __all__:
        _keys = (_IN_TORCHS_STYLE | _AS_PUBLISHED).get(_name, "").split()
        _storage = NATIVE if _name in _IN_TORCHS_STYLE else Storage()
        globals()[_name] = make_class(_kind(), ["lr", *_keys], _storage)
        __all__ += [_name]


def wrap(
    opt: xo.Optimizer,
    params: ParamsT | Mapping[str, Tensor] | torch.nn.Module,
    *,
    state: State | None = None,
    state_dtype: Any = None,
    compensate: Compensate | EllipsisType = ...,
    in_backward: bool = False,
) -> torch.optim.Optimizer:
    """Return `opt` as a torch optimizer.

    Its numeric hyperparameters are keys of the parameter groups, with `beta1` and `beta2` as
    `betas`, so torch's schedulers drive them. Changing one that has its own schedule raises. A
    group is split where `xo.Groups` gives its parameters different rules.

    Args:
        opt: Any optimizer: a rule, a dialect's, your own.
        params: A model, its `parameters()` or `named_parameters()`, a dict by name, or groups.
        state: A state of `opt` to go on from, of any backend. It is copied.
        state_dtype, compensate: As in `Optimizer.init`. By default, a `state` keeps its own.
        in_backward: Step each parameter as soon as its gradient is ready, and free that. The loop
            stays as it was: `backward()`, `step()`, `zero_grad()`.

    >>> import torch, xpoptim as xo
    >>> wrap(xo.Lion(3e-4), [torch.ones(2, requires_grad=True)]).defaults
    {'lr': 0.0003, 'weight_decay': 0.001, 'betas': (0.9, 0.99)}
    """
    kind = WholeModel if needs_whole_model(opt) else Wrapped
    optimizer = kind(opt, params, choose_storage(state, state_dtype, compensate), {}, in_backward)
    if state is not None:
        optimizer.resume(state)
    return optimizer


def adopt(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, *, step: int | None = None
) -> tuple[xo.Optimizer, dict[str, Tensor], State]:
    """Return `(opt, params, state)` that go on exactly where `optimizer` is, or raise.

    `params` holds the model's own parameters by name, and `xo.save` writes its buffers with it.
    `state` is a copy. A parameter that the optimizer does not have, or that needs no gradient, is
    frozen in `opt`.

    Args:
        model: The module that names the parameters.
        optimizer: One of torch's own, or of this module.
        step: The number of completed steps, from which a schedule will go on. The default is the
            largest count of updates. torch's SGD and Muon keep none.

    >>> import torch
    >>> model = torch.nn.Linear(2, 1)
    >>> opt, params, state = adopt(model, torch.optim.AdamW(model.parameters(), lr=0.1))
    >>> opt, list(params)
    (AdamW(lr=0.1), ['weight', 'bias'])
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"adopt takes a torch.nn.Module first, found {type_name(model)}")
    while is_trainers_wrapper(optimizer):
        optimizer = optimizer.optimizer  # type: ignore[attr-defined]
    kind = type(optimizer)
    is_ours = issubclass(kind, ByGroup) and kind.__module__.startswith("xpoptim.")
    if kind.__name__ in _like.__all__ and kind is getattr(torch.optim, kind.__name__, None):
        optimizer = _adopt.twin(optimizer, globals()[kind.__name__])
    elif not is_ours or issubclass(kind, WholeModel):
        raise TypeError(
            f"cannot adopt {type_name(optimizer)}, whose step is unknown: expected one of "
            f"{', '.join(_like.__all__)} from torch.optim, or an optimizer of this module"
        )
    assert isinstance(optimizer, ByGroup)
    optimizer._require_training("adopt an optimizer")
    return _adopt.export(model, optimizer, step)


stand_in(__name__, torch.optim)
sys.modules[f"{__name__}.optimizer"] = sys.modules["torch.optim.optimizer"]  # which torch hides

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
