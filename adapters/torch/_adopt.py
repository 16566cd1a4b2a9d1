"""From a torch optimizer in mid-run to an optimizer, parameters and state of the core."""

from typing import Any

import torch
from torch import Tensor

import xpoptim as xo
from xpoptim import host
from xpoptim._util.messages import parameter
from xpoptim._util.typing import State
from xpoptim.adapters.torch._entries import admit_entry, read_record
from xpoptim.adapters.torch._named import Named
from xpoptim.adapters.torch._optimizer import ByGroup


def twin(optimizer: torch.optim.Optimizer, kind: type[Named]) -> Named:
    """Return an optimizer of `kind` that looks at the groups and the state of torch's own."""
    flags = ("capturable", "differentiable")
    groups = [{k: v for k, v in g.items() if k not in flags} for g in optimizer.param_groups]
    ours = kind(groups)
    ours.state, ours.defaults = optimizer.state, ours.defaults | optimizer.defaults
    for member in ours._members(ours.param_groups):
        rule, narrow = member.rule, member.param.element_size() == 2
        if isinstance(rule, xo.Adafactor) and rule.eps1 is None and narrow:
            raise ValueError(
                f"cannot adopt Adafactor exactly: torch takes eps[0] from {member.param.dtype}, "
                "and xpoptim from float32. Set it to a number in each parameter group"
            )
    return ours


def export(
    model: torch.nn.Module, optimizer: ByGroup, step: int | None
) -> tuple[xo.Optimizer, dict[str, Tensor], State]:
    """Implement `adopt`."""
    params: dict[str, Tensor] = dict(model.named_parameters())
    names = {id(param): name for name, param in params.items()}
    members, storage, counted = [], optimizer._storage, optimizer._counted
    groups = [{key: _number(x) for key, x in group.items()} for group in optimizer.param_groups]
    for member in optimizer._members(groups):
        if id(member.param) not in names:
            raise ValueError(
                f"the optimizer's {parameter(member.name)}, of shape {tuple(member.param.shape)}, "
                "is not in the model. Pass a module that holds them all, such as a ModuleDict"
            )
        members.append(member._replace(name=names[id(member.param)]))
    if len({member.name for member in members}) < len(members):
        raise ValueError("cannot adopt an optimizer that lists one parameter twice")

    records = {}
    for member in members:
        name, param, rule = member
        entry = admit_entry(member, optimizer.state.get(param, {}), storage, counted)
        if rule is not None and (entry or param.requires_grad):
            record = read_record(member, entry, counted)
            if param in optimizer._aside:  # by which it is rounded at random
                record = record._replace(updates=int(optimizer._aside[param]))
            records[name] = member.complete(storage, record)
    calls = _calls(optimizer, max((x.updates for x in records.values()), default=0), step)
    state = host.pack(calls, records, list(params.values()))

    own = {m.name: host.Group(m.rule) for m in members if m.rule and m.param.requires_grad}
    binding = host.Binding(optimizer._source, params, groups=list(map(own.get, params)))
    return binding.to_optimizer(list(params.values())), host.with_model(params, model), state


def _number(value: Any) -> Any:
    """Read a hyperparameter that is a tensor, which torch's schedulers would go on overwriting."""
    if type(value) is tuple:
        return tuple(map(_number, value))
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _calls(optimizer: ByGroup, updates: int, step: int | None) -> int:
    """Return the number of completed steps, at which a schedule will go on."""
    if step is not None:
        if type(step) is not int or step < 0:
            raise ValueError(f"step must be a count, found {step!r}")
        return step
    if any("initial_lr" in group for group in optimizer.param_groups):
        has_one_rate = len({float(x.get("initial_lr", 0)) for x in optimizer.param_groups}) == 1
        is_one_change = has_one_rate or host.is_for_model(optimizer._source)
        cure = "opt.replace(lr=schedule)" if is_one_change else "a schedule for each group's rate"
        raise ValueError(
            "a scheduler drives this optimizer, and its rate would stay as it is now. Pass "
            f"step=scheduler.last_epoch, and go on with {cure}, and likewise for a momentum that "
            "it cycles"
        )
    calls = optimizer._calls()
    return updates if calls is None else calls
