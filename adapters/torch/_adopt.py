"""From a torch optimizer in mid-run to an optimizer, parameters and state of the core."""

import glob
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xpoptim._compose.clipping import Clipped
from xpoptim._compose.groups import Groups
from xpoptim._compose.wrappers import as_written
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import PerArray, Rule
from xpoptim._host import record_for
from xpoptim._rules.adafactor import Adafactor
from xpoptim._state.layout import pack
from xpoptim._util.messages import parameter
from xpoptim._util.typing import State
from xpoptim.adapters.torch._entries import admitted, record_of
from xpoptim.adapters.torch._named import Named
from xpoptim.adapters.torch._optimizer import ByGroup
from xpoptim.adapters.torch._wrap import Wrapped


def twin(optimizer: torch.optim.Optimizer, kind: type[Named]) -> Named:
    """Return an optimizer of `kind` that looks at the groups and the state of torch's own."""
    flags = ("capturable", "differentiable")
    groups = [{k: v for k, v in g.items() if k not in flags} for g in optimizer.param_groups]
    ours = kind(groups)
    ours.state, ours.defaults = optimizer.state, ours.defaults | optimizer.defaults
    for member in ours._members(ours.param_groups):
        rule, narrow = member.rule, member.param.element_size() == 2
        if isinstance(rule, Adafactor) and rule.eps1 is None and narrow:
            raise ValueError(
                f"cannot adopt Adafactor exactly: torch takes eps[0] from {member.param.dtype}, "
                "and xpoptim from float32. Set it to a number in each parameter group"
            )
    return ours


def export(
    model: torch.nn.Module, optimizer: ByGroup, step: int | None
) -> tuple[Optimizer, dict[str, Tensor], State]:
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
        entry = admitted(member, optimizer.state.get(param, {}), storage, counted, lambda key: True)
        if rule is not None and (entry or param.requires_grad):
            records[name] = record_for(
                rule, name, param, storage, record_of(member, entry, counted)
            )
    calls = _calls(optimizer, max((x.updates for x in records.values()), default=0), step)
    state = pack(calls, records, list(params.values()))

    rules = dict.fromkeys(params) | {m.name: m.rule for m in members if m.param.requires_grad}
    return _optimizer(optimizer, rules, params), params, state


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
        advice = "Pass step=scheduler.last_epoch, and go on with opt.replace(lr=schedule)"
        if not optimizer._counted:
            name = type(optimizer).__name__
            raise ValueError(f"a scheduler drives this {name}, which counts no steps. {advice}")
        warnings.warn(f"a scheduler cannot be adopted: lr stays as it is. {advice}", stacklevel=4)
    calls = optimizer._calls()
    return updates if calls is None else calls


def _optimizer(
    optimizer: ByGroup, rules: Mapping[str, Rule | None], params: Mapping[str, Tensor]
) -> Optimizer:
    if not isinstance(optimizer, Wrapped):
        return _giving(rules)
    source = optimizer._source
    if source._assign(list(params), list(params.values())) == list(rules.values()):
        return source
    inner = source.inner if isinstance(source, Clipped) else source
    if any(isinstance(member, Clipped) for member in inner._walk()):
        raise ValueError(
            "cannot adopt clipping within Groups or a wrapper once the groups have been changed"
        )
    opt = _giving(rules)
    return Clipped(opt, source.max_norm) if isinstance(source, Clipped) else opt


def _giving(rules: Mapping[str, Rule | None]) -> PerArray:
    first, *others = rules.values()
    if first is not None and all(rule == first for rule in others):
        return as_written(first)
    # With no default, a name that changes on the way raises instead of getting a wrong rule.
    return Groups({glob.escape(name): rule and as_written(rule) for name, rule in rules.items()})
