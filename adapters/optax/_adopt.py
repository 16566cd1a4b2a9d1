"""From a run of optax to the core's state: to go on with it, or to evaluate it."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import xpoptim as xo
from xpoptim import Optimizer, Rule, host
from xpoptim._util.messages import parameter, type_name
from xpoptim._util.typing import Array, State, Tree
from xpoptim.adapters._shared.variables import holder_of
from xpoptim.adapters.optax import _state
from xpoptim.adapters.optax._transform import Transformation, WrappedState, as_jax
from xpoptim.schedules import constant

_INJECTED = {
    "learning_rate": "lr",
    "b1": "beta1",
    "b2": "beta2",
    "b3": "beta3",
    "momentum": "momentum",
    "weight_decay": "weight_decay",
}
"""The arguments of optax that are one field of a rule, whichever the rule."""
_SEVERAL = "the optax state holds more than one optimizer: pass the state of one"


def adopt(opt: Any, params: Tree, opt_state: Any) -> tuple[Optimizer, Tree, State]:
    """Return a run of optax as `(opt, params, state)`, to step or to save. The state is a copy.

    Args:
        opt: What the run uses, since optax's state holds no hyperparameters: an optimizer such
            as `xo.like.optax.adam(1e-3)`, or a transformation of this module.
        params: The parameters.
        opt_state: The state of optax's own optimizer, or of a transformation of this module.

    Raises:
        ValueError: If the state has no exact equivalent for `opt`.
    """
    params, opt_state = as_jax(params), _unboxed(opt_state)
    if ours := Transformation.behind(opt):
        try:
            opt = ours.opt_for(params, signed=False)
        except ValueError:  # its rate is below zero
            opt = ours.opt_for(params)
    if not isinstance(opt, Optimizer):
        raise TypeError(
            f"adopt cannot see the hyperparameters inside a {type_name(opt)}: "
            "describe it with the same call to xpoptim.like.optax"
        )
    arrays = host.Model.of(params).by_name()
    copy = partial(host.Binding(opt, arrays).copy, list(arrays.values()))
    if host.needs_whole_model(opt):
        return opt, params, copy(opt_state)
    parts = list(_state.parts(opt_state))
    for part in parts:
        _check_holder(opt, part)
    if wrapped := _find_wrapped(opt_state):
        if any(part.has_slots for part in parts):
            raise ValueError(_SEVERAL)
        _check_nothing_lost(opt, arrays, wrapped.slots.values())
        return opt, params, copy(wrapped.unpacked(params))
    steps = sorted(set(map(int, _state.clocks(opt_state))))
    if len(steps) > 1:
        raise ValueError(f"the schedules in the optax state are at different steps: {steps}")
    used = [value for _, value in _scalars(opt) if callable(value)]
    varies = not all(isinstance(schedule, constant) for schedule in used)
    if varies and not any(part.count is not None for part in parts):
        raise ValueError(f"the optax state has no count of steps for the schedule of {opt!r}")
    if not used and any(part.kind == "ScaleByScheduleState" for part in parts):
        raise ValueError(f"the optax state follows a schedule, but {opt!r} has none")
    _check_nothing_lost(opt, arrays, (tree for part in parts for tree in part.slot_trees))
    state = _state.read(as_jax(opt_state), opt, arrays)
    # optax's own float16 slots would underflow from here on too.
    state["slots"] = jax.tree.map(host.arrays.widen_float16, state["slots"])
    return opt, params, copy(state)


def eval_params(opt: Any, params: Tree, opt_state: Any) -> Tree:
    """Return the weights to evaluate and ship, as `xo.Optimizer.eval_params` does.

    Args:
        opt: A transformation of this module, or the optimizer that was given to `wrap`.
        params: The parameters.
        opt_state: Its state, which may be inside that of a chain.

    >>> import jax.numpy as jnp, xpoptim as xo
    >>> from xpoptim.adapters.optax import wrap
    >>> tx, params = wrap(xo.EMA(xo.SGD(1.0), decay=0.75, debias=False)), jnp.zeros(())
    >>> state = tx.init(params)
    >>> for _ in range(2):
    ...     updates, state = tx.update(jnp.ones(()), state, params)
    ...     params += updates
    >>> float(eval_params(tx, params, state))
    -1.25
    """
    if ours := Transformation.behind(opt):
        opt = ours.opt_for(params)
    if not host.Group(opt).has_eval_weights:
        return params
    params, state = as_jax(params), _unboxed(opt_state)
    if wrapped := _find_wrapped(state):
        state = wrapped.unpacked(params)
    elif not host.needs_whole_model(opt):
        state = _state.read(as_jax(state), opt, host.Model.of(params).by_name())
    return opt.eval_params(params, state)


def stats(opt: Any, params: Tree, opt_state: Any) -> dict[str, Any]:
    """Return what `xo.stats` does. The arguments are those of `eval_params`."""
    if ours := Transformation.behind(opt):
        opt = ours.opt_for(params)
    if (wrapped := _find_wrapped(_unboxed(opt_state))) is None:
        raise ValueError("stats needs the state of a transformation that wrap has made")
    return xo.stats(opt, wrapped.unpacked(as_jax(params)))


def _find_wrapped(opt_state: Any) -> WrappedState | None:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, WrappedState))
    if len(found := [node for node in nodes if isinstance(node, WrappedState)]) > 1:
        raise ValueError(_SEVERAL)
    return found[0] if found else None


def _scalars(opt: Optimizer, kind: Any = Rule) -> list[tuple[str, Any]]:
    """List the name and value of each scalar, in all the rules of this kind."""
    groups = map(host.Group, host.walk(opt, kind))
    return [(x.name, x.value) for group in groups for x in group.settings.values() if x.is_scalar]


def _unboxed(opt_state: Any) -> Any:
    """Return the bare arrays of a state that `nnx.Optimizer` keeps in variables."""

    def bare(x: Any) -> Any:
        return x if (holder := holder_of(x)) is None else holder.read(x)

    return jax.tree.map(bare, opt_state, is_leaf=lambda x: holder_of(x) is not None)


def _check_nothing_lost(opt: Optimizer, arrays: Mapping[str, Array], slots: Iterable[Tree]) -> None:
    trained = _state.members(opt, arrays)
    for tree in slots:
        for name, x in host.flatten(tree).by_name().items():
            if x is not None and name not in trained:
                reason = "opt freezes" if name in arrays else "params does not have"
                raise ValueError(f"the optax state has slots for {parameter(name)}, which {reason}")


def _check_holder(opt: Optimizer, part: _state.Part) -> None:
    """Raise if a wrapper around the optimizer's state knows something that `opt` does not."""
    if isinstance(part.node, optax.MultiStepsState) and part.node.mini_step != 0:
        raise ValueError("MultiSteps holds gradients that it has not applied: adopt after it has")
    if part.kind == "ScheduleFreeState":
        betas = [x for key, x in _scalars(opt, _state.ScheduleFree) if key in ("beta1", "momentum")]
        if betas and not _is_among(part.node.b1, betas):
            raise ValueError(f"the optax state's b1, {part.node.b1}, is not that of {opt!r}")
    injected = getattr(part.node, "hyperparams", {})
    for key, field in _INJECTED.items():
        values = [value for name, value in _scalars(opt) if name == field]
        if key not in injected or not values:
            continue
        found = jnp.asarray(injected[key])
        is_scheduled = key in part.node.hyperparams_states
        if not (any(map(callable, values)) if is_scheduled else _is_among(found, values)):
            label = key.replace("_", " ")
            raise ValueError(f"the injected {label}, now {found}, is not that of {opt!r}")


def _is_among(found: Array, values: Iterable[Any]) -> bool:
    numbers = (v(np.int32(0)) if isinstance(v, constant) else v for v in values)
    known = (0 if v is None else v for v in numbers if not callable(v))
    return any(jnp.asarray(v, found.dtype) == found for v in known)
