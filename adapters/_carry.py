"""Taking over a state from elsewhere: all of it, exactly, or not at all."""

from collections.abc import Mapping

from xpoptim import _engine
from xpoptim._checkpoint.fit import misfit, rules_of
from xpoptim._engine.checks import owner
from xpoptim._engine.state import assemble, check_layout, counts_by_name
from xpoptim._messages import parameter
from xpoptim._optimizer import Optimizer
from xpoptim._rule import is_per_array
from xpoptim._tree import flatten
from xpoptim._typing import Array, DType, State


def initial(
    opt: Optimizer,
    params: Mapping[str, Array],
    state: State | None,
    state_dtype: DType,
    compensate: bool,
) -> State:
    """Return a new state for `params`, or a copy of `state` in their library.

    Unlike `opt.init(params, state=state)`, this refuses a state that fits only in part.
    """
    if state is not None:
        state = carried(opt, params, state)
        for name, residual in state.get("residuals", {}).items():
            if not compensate and bool((residual != 0).any()):
                raise ValueError(
                    f"the state carries rounding error for {parameter(name)}, which this "
                    "optimizer cannot add back. To go on without it, delete state['residuals']."
                )
    if is_per_array(opt):
        return _engine.init(
            opt, params, state=state, state_dtype=state_dtype, compensate=compensate
        )
    if state is None:
        return opt.init(params, state_dtype=state_dtype, compensate=compensate)
    return state


def carried(opt: Optimizer, params: Mapping[str, Array], state: State) -> State:
    """Return a copy of what `state` holds for `params`, in their library."""
    rules = rules_of(opt, params)
    if rules is None:
        tree, like = flatten(state), next(iter(params.values()))
        pairs = zip(tree.names, tree.leaves, strict=True)
        moved: State = tree.rebuild([_moved(x, like, f"state {name!r}") for name, x in pairs])
        return moved
    check_layout(state)
    slots, residuals = {}, {}
    for name in rules.keys() & state["slots"].keys():
        label = f"the state of {parameter(name)}"
        slots[name] = {k: _moved(x, params[name], label) for k, x in state["slots"][name].items()}
        if name in state.get("residuals", ()):
            residuals[name] = _moved(state["residuals"][name], params[name], label)
    counts = {name: int(count) for name, count in counts_by_name(state).items()}
    slots = {name: slots[name] for name in rules if name in slots}
    new = assemble(int(state["step"]), counts, slots, residuals, list(params.values()))
    if (problem := misfit(rules, params, new)) is not None:
        raise ValueError(problem)
    for name, rule in rules.items():
        # One parameter at a time, so that the check never doubles the memory of the state.
        wanted = _engine.init(rule, params[name], compensate=False)["slots"][""]
        if unused := [slot for slot in slots[name] if slot not in wanted]:
            raise ValueError(
                f"the state has a slot {unused[0]!r} for {parameter(name)}, which "
                f"{rule!r} would lose. Is this the state of another optimizer?"
            )
    return new


def _moved(x: Array, like: Array, label: str) -> Array:
    source, target = owner(x, label), owner(like, "a parameter")
    if source is target:
        return source.copy(x)
    host = source.host_view(x)
    if host is None:
        raise TypeError(
            f"{label} is a {source.name} array on a device, expected {target.name} or the host"
        )
    moved = target.from_host(host, like)
    if target.dtype_name(moved) != source.dtype_name(x):
        raise ValueError(
            f"{label} is {source.dtype_name(x)}, which {target.name} would round to "
            f"{target.dtype_name(moved)}. Enable 64-bit types, or cast it first."
        )
    return moved
