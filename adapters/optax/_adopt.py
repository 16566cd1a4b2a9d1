"""From a run of optax to an optimizer, parameters and state of the core."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from xpoptim._core.fields import Signed
from xpoptim._core.optimizer import Optimizer, map_rules
from xpoptim._host import carried, is_per_array, rules_of
from xpoptim._rules.schedule_free import ScheduleFree
from xpoptim._state.model import Model
from xpoptim._state.tree import flatten
from xpoptim._util.messages import parameter, type_name
from xpoptim._util.typing import Array, State, Tree
from xpoptim.adapters._shared.variables import holder_of
from xpoptim.adapters.optax import _state
from xpoptim.adapters.optax._transform import Named, Wrapped, WrappedState, as_jax, widened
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
    if isinstance(ours := getattr(getattr(opt, "update", None), "__self__", None), Named | Wrapped):
        opt = map_rules(ours.opt_for(params), _plain_rate)
    if not isinstance(opt, Optimizer):
        raise TypeError(
            f"adopt cannot see the hyperparameters inside a {type_name(opt)}: "
            "describe it with the same call to xpoptim.like.optax"
        )
    arrays = Model.of(params).by_name()
    if not is_per_array(opt):
        return opt, params, carried(opt, arrays, opt_state)
    parts = list(_state.parts(opt_state))
    for part in parts:
        _check_holder(opt, part)
    if wrapped := [part.node for part in parts if isinstance(part.node, WrappedState)]:
        if len(wrapped) > 1 or any(part.has_slots for part in parts):
            raise ValueError("the optax state holds more than one optimizer: adopt each by itself")
        _check_nothing_lost(opt, arrays, wrapped[0].slots.values())
        return opt, params, carried(opt, arrays, wrapped[0].unpacked(params))
    steps = sorted(set(map(int, _state.clocks(opt_state))))
    if len(steps) > 1:
        raise ValueError(f"the schedules in the optax state are at different steps: {steps}")
    used = opt._schedules()
    varies = not all(isinstance(schedule, constant) for schedule in used)
    if varies and not any(part.count is not None for part in parts):
        raise ValueError(f"the optax state has no count of steps for the schedule of {opt!r}")
    if not used and any(part.kind == "ScaleByScheduleState" for part in parts):
        raise ValueError(f"the optax state follows a schedule, but {opt!r} has none")
    _check_nothing_lost(opt, arrays, (tree for part in parts for tree in part.slot_trees))
    state = _state.read(as_jax(opt_state), arrays, rules_of(opt, arrays) or {})
    # optax's own float16 slots would underflow from here on too.
    state["slots"] = jax.tree.map(widened, state["slots"])
    return opt, params, carried(opt, arrays, state)


def _plain_rate(member: Optimizer) -> dict[str, Any]:
    """Leave the adapter's licence to go below zero only to a number that does."""
    rate = vars(member).get("lr")
    is_needless = isinstance(rate, Signed) and (callable(rate.rate) or rate.rate >= 0)
    return {"lr": vars(rate)["rate"]} if is_needless else {}


def _unboxed(opt_state: Any) -> Any:
    """Return the bare arrays of a state that `nnx.Optimizer` keeps in variables."""

    def bare(x: Any) -> Any:
        return x if (holder := holder_of(x)) is None else holder.read(x)

    return jax.tree.map(bare, opt_state, is_leaf=lambda x: holder_of(x) is not None)


def _check_nothing_lost(opt: Optimizer, arrays: Mapping[str, Array], slots: Iterable[Tree]) -> None:
    trained = rules_of(opt, arrays) or {}
    for tree in slots:
        for name, x in flatten(tree).by_name().items():
            if x is not None and name not in trained:
                reason = "opt freezes" if name in arrays else "params does not have"
                raise ValueError(f"the optax state has slots for {parameter(name)}, which {reason}")


def _check_holder(opt: Optimizer, part: _state.Part) -> None:
    """Raise if a wrapper around the optimizer's state knows something that `opt` does not."""
    if isinstance(part.node, optax.MultiStepsState) and part.node.mini_step != 0:
        raise ValueError("MultiSteps holds gradients that it has not applied: adopt after it has")
    if part.kind == "ScheduleFreeState":
        betas = [rule._beta for rule in opt._walk() if isinstance(rule, ScheduleFree)]
        if betas and not _is_among(part.node.b1, betas):
            raise ValueError(f"the optax state's b1, {part.node.b1}, is not that of {opt!r}")
    injected = getattr(part.node, "hyperparams", {})
    for key, field in _INJECTED.items():
        values = [getattr(member, field) for member in opt._walk() if field in member._fields]
        if key not in injected or not values:
            continue
        found = jnp.asarray(injected[key])
        is_scheduled = key in part.node.hyperparams_states
        if not (any(map(callable, values)) if is_scheduled else _is_among(found, values)):
            label = key.replace("_", " ")
            raise ValueError(f"the injected {label}, now {found}, is not that of {opt!r}")


def _is_among(found: Array, values: Iterable[Any]) -> bool:
    values = (v.rate if isinstance(v, Signed) else v for v in values)
    numbers = (v(np.int32(0)) if isinstance(v, constant) else v for v in values)
    known = (0 if v is None else v for v in numbers if not callable(v))
    return any(jnp.asarray(v, found.dtype) == found for v in known)
