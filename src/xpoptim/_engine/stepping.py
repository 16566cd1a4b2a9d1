"""One step, from trees to trees."""

from dataclasses import replace
from functools import cache, partial
from itertools import compress, repeat
from operator import is_
from typing import TYPE_CHECKING, Any

from xpoptim import _sparse
from xpoptim._backends import all_arrays
from xpoptim._backends.dynamo import untraced
from xpoptim._engine.call import Call, Holder, Outline
from xpoptim._engine.checks import owner
from xpoptim._engine.model import MISSING, Model, Scaled
from xpoptim._engine.plan import Plan, plan_for
from xpoptim._engine.state import check_layout, held_in
from xpoptim._messages import parameter
from xpoptim._sparse import RowSparse
from xpoptim._typing import Array, State, Tree

if TYPE_CHECKING:
    from xpoptim._rule import PerArray, Rule


def step(
    opt: "PerArray", params: Tree, grads: Tree, state: State, *, inplace: bool = False
) -> tuple[Tree, State]:
    """Implement `Optimizer.step`."""
    return untraced(_step, opt, params, grads, state, inplace)


def _step(
    opt: "PerArray", params: Tree, grads: Tree, state: State, inplace: bool
) -> tuple[Tree, State]:
    model = Model.of(params)
    plan, call = planned(opt, model, grads, state, inplace)
    plan.run(call)
    if inplace and not call.results and call.counters[0] is state["step"]:
        return params, state
    new_params, new_state = _results(call, state)
    return model.rebuild(new_params), new_state


def overwrite(
    opt: "PerArray", model: Model, grads: list[Any], counters: list[Array], holder: Holder
) -> None:
    """Step mutable arrays in place, for a caller that keeps its own state and needs no trees.

    Args:
        grads: One for each parameter, in their order.
        counters: What a state has under "step" and "counts".
    """
    plan, call = _fitted(_gather(opt, model, model.lined_up(grads), counters, holder, True, False))
    plan.run(call)


def changes(opt: "PerArray", params: Tree, grads: Tree, state: State) -> tuple[Tree, State]:
    """Take a pure step for a caller that adds the changes itself, and so leave residuals out.

    The change of a frozen or skipped parameter is zero.
    """
    model = Model.of(params)
    plan, call = planned(opt, model, grads, state, inplace=False, additive=True)
    plan.run(call)
    found, new_state = _results(call, state)
    for name, param in zip(model.names, model.params, strict=True):
        if name not in found:
            found[name] = owner(param, parameter(name)).xp.zeros_like(param)
    return model.rebuild(found), new_state


def _results(call: Call, state: State) -> tuple[dict[str, Array], State]:
    """Return the updated parameters by name, and the whole new state."""
    names, results = call.outline.names, call.results
    values = map(results.get, range(len(call.arrays)), call.arrays)
    new_params = dict(zip(names, values, strict=False))  # zip stops without taking one too many
    for _ in names:
        next(values)
    slots = {name: dict(held) for name, held in state["slots"].items()}
    for name, keys in zip(names, call.outline.slot_names, strict=True):
        slots[name] = dict(zip(keys, values, strict=False))
    new = {**state, "step": call.counters[0], "slots": slots, "counts": call.counters[1]}
    if "residuals" in state:
        compensated = compress(names, call.outline.compensated)
        new["residuals"] = {**state["residuals"], **dict(zip(compensated, values, strict=True))}
    return new_params, new


def planned(
    opt: "PerArray", model: Model, grads: Tree, state: State, inplace: bool, additive: bool = False
) -> tuple[Plan, Call]:
    """Validate a step and return it ready to run."""
    check_layout(state)
    counters, holder = [state["step"], state["counts"]], partial(held_in, state, not additive)
    grads = model.gradients(grads)
    return _fitted(_gather(opt, model, grads, counters, holder, bool(inplace), additive))


def _fitted(call: Call) -> tuple[Plan, Call]:
    """Find the plan, and make dense whichever sparse gradients it cannot take."""
    plan = plan_for(call)
    if plan.densify:
        for index in plan.densify:
            param = call.arrays[index]
            backend = owner(param, "a parameter")
            with backend.on_device(param):
                dense = _sparse.dense(backend, call.sparse.pop(index), param)
            call.arrays[len(call.outline.names) + index] = dense
        sparse = tuple(item for item in call.outline.sparse if item[0] in call.sparse)
        call.outline = call.outline._replace(sparse=sparse)
        plan = plan_for(call)
    return plan, call


def _gather(
    opt: "PerArray",
    model: Model,
    grads: list[Any],
    counters: list[Array],
    holder: Holder,
    inplace: bool,
    additive: bool,
) -> Call:
    names, params = model.names, model.params
    rules: list[Any] = opt._assign(names, params)
    complete = all_arrays(grads)
    if not complete:
        for name, rule, grad in zip(names, rules, grads, strict=True):
            if grad is MISSING and rule is not None:
                raise ValueError(f"grads has no entry for {parameter(name)}: use None to skip it")
        grads = [None if grad is MISSING else grad for grad in grads]
    conditioned = opt._condition(names, params, grads, counters[0])
    if conditioned is not grads:
        rules, grads = _absorb_factors(rules, conditioned)
    uniform = bool(rules) and rules[0] is not None and all(map(is_, rules, repeat(rules[0])))
    if not (complete and uniform):
        moves = [r is not None and g is not None for r, g in zip(rules, grads, strict=True)]
        names = tuple(compress(names, moves))
        params, grads, rules = (list(compress(items, moves)) for items in (params, grads, rules))

    sparse = {}
    if not complete:
        for index, grad in enumerate(grads):
            if isinstance(grad, RowSparse):
                sparse[index] = replace(grad, lazy=grad.lazy or _is_lazy(rules[index]))
                grads[index] = grad.values[:0, ...]
    held = holder(names)

    distinct, positions = (rules[:1], (0,) * len(rules)) if uniform else _distinct(rules)
    forms, scalars = [], []
    for rule in distinct:
        form, setting = rule._split
        forms.append(form)
        scalars.append(setting.at(counters[0]))
    outline = Outline(
        names,
        positions,
        held.slot_names,
        held.compensated,
        tuple([(index, grad.lazy) for index, grad in sparse.items()]) if sparse else (),
        tuple(forms),
        held.counted,
        inplace,
        additive,
    )
    return Call(outline, [*params, *grads, *held.arrays], scalars, counters, sparse)


def _absorb_factors(rules: list[Any], grads: list[Any]) -> tuple[list[Any], list[Any]]:
    """Move each pending factor from its gradient into its rule, where the kernel applies it."""
    if Scaled not in set(map(type, grads)):
        return rules, grads
    scaling = cache(lambda identity, scale: scale(by_id[identity]))
    by_id = dict(zip(map(id, rules), rules, strict=True))
    rules = [
        scaling(id(rule), grad.scale) if type(grad) is Scaled and rule is not None else rule
        for rule, grad in zip(rules, grads, strict=True)
    ]
    return rules, [grad.grad if type(grad) is Scaled else grad for grad in grads]


def _is_lazy(rule: "Rule") -> bool:
    return any(getattr(member, "lazy", False) for member in rule._walk())


def _distinct(rules: list["Rule"]) -> tuple[list["Rule"], tuple[int, ...]]:
    """Return each different rule once, and where each of `rules` is in that list."""
    seen: dict[Any, int] = {}
    distinct: list[Rule] = []
    by_id = {}
    for identity, rule in dict(zip(map(id, rules), rules, strict=True)).items():
        form, setting = rule._split
        # A selector function makes a new rule for every parameter; equal ones share a kernel call.
        by_id[identity] = seen.setdefault((form, setting.fixed or identity), len(seen))
        if by_id[identity] == len(distinct):
            distinct.append(rule)
    return distinct, tuple(map(by_id.__getitem__, map(id, rules)))
