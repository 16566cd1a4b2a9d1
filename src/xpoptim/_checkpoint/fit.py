"""Checking that a state belongs to an optimizer and a model, without allocating one to compare."""

from collections.abc import Mapping

from xpoptim._engine.advance import new_slots, traced_slots
from xpoptim._engine.checks import check_parameter
from xpoptim._messages import parameter
from xpoptim._optimizer import Optimizer
from xpoptim._rule import PerArray, Rule
from xpoptim._typing import Array, Shape, State


def rules_of(opt: Optimizer, params: Mapping[str, Array]) -> dict[str, Rule] | None:
    """Return the rule of each parameter that is not frozen, or None for a whole-model method."""
    if not isinstance(opt, PerArray) or not all(isinstance(one, PerArray) for one in opt._walk()):
        return None
    rules = opt._assign(tuple(params), list(params.values()))
    return {name: rule for name, rule in zip(params, rules, strict=True) if rule is not None}


def misfit(rules: Mapping[str, Rule], params: Mapping[str, Array], state: State) -> str | None:
    """Say why a step would refuse this state, if it would."""
    for name, rule in rules.items():
        if name not in state.get("slots", ()):
            return f"the state has no slots for {parameter(name)}"
        held, param = state["slots"][name], params[name]
        wanted = _slot_shapes(name, rule, param, state["step"])
        if missing := [slot for slot in wanted if slot not in held]:
            return (
                f"the state has no slot {missing[0]!r} for {parameter(name)}, which "
                f"{type(rule).__name__} needs; found {list(held)}"
            )
        arrays = [(f"slot {slot!r}", held[slot], shape) for slot, shape in wanted.items()]
        if name in state.get("residuals", ()):
            arrays.append(("the rounding residual", state["residuals"][name], tuple(param.shape)))
        for label, x, shape in arrays:
            if tuple(x.shape) != shape:
                return f"{label} of {parameter(name)} has shape {tuple(x.shape)}, expected {shape}"
    return None


def _slot_shapes(name: str, rule: Rule, param: Array, step: Array) -> dict[str, Shape]:
    backend, (form, setting) = check_parameter(name, param), rule._split
    specs = traced_slots(form, tuple(map(int, param.shape)), backend.working_dtype(param))
    if specs is not None:
        return {slot: shape for slot, (_, shape) in specs.items()}
    with backend.untracked(), backend.on_device(param):
        slots = new_slots(form, setting.at(step), backend, param)
    return {slot: tuple(x.shape) for slot, x in slots.items()}
