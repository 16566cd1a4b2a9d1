"""The two kinds of transformation: one with optax's own state, and one for any optimizer."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from xpoptim import _engine
from xpoptim._checkpoint.fit import rules_of
from xpoptim._engine.form import Form
from xpoptim._engine.model import MISSING, Model
from xpoptim._engine.state import counts_by_name
from xpoptim._messages import parameter, type_name
from xpoptim._optimizer import Optimizer
from xpoptim._rule import PerArray, Rule, is_per_array
from xpoptim._tree import flatten
from xpoptim._typing import Array, DType, Shape, State, Tree
from xpoptim.adapters import _optax_state
from xpoptim.adapters._carry import initial
from xpoptim.adapters._optax_state import by_name, updated
from xpoptim.like._masks import is_function

_Arrays = dict[str, Array]
_DTYPE_ARGUMENTS = ("mu_dtype", "accumulator_dtype", "dtype_momentum")


def as_jax(tree: Tree) -> Tree:
    """Convert the Python floats that optax allows, and the NumPy arrays that Flax restores."""
    return jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, float | np.ndarray | np.floating) else x, tree
    )


def arrays_of(tree: Tree) -> _Arrays:
    model = Model.of(tree)
    return dict(zip(model.names, model.params, strict=True))


def _operands(opt: Optimizer, updates: Tree, params: Tree) -> tuple[_Arrays, _Arrays]:
    """Return the parameters that are not skipped, and their gradients, by name."""
    if params is None:
        grads = arrays_of(updates)
        _check_blind(opt, grads)
        return {name: jnp.zeros_like(grad) for name, grad in grads.items()}, grads
    model = Model.of(params)
    found = list(zip(model.names, model.params, model.gradients(updates), strict=True))
    return (
        {name: param for name, param, grad in found if grad is not None},
        {name: grad for name, _, grad in found if grad is not None and grad is not MISSING},
    )


def _check_blind(opt: Optimizer, grads: _Arrays) -> None:
    """Raise unless `opt` can do without the values of the parameters."""
    rules = rules_of(opt, grads)
    if rules is None:
        raise ValueError(f"{type(opt).__name__} needs the parameters: pass them to update")
    for name, rule in rules.items():
        if _reads_parameter(rule._split[0], grads[name].shape):
            raise ValueError(
                f"{type(rule).__name__} reads the value of {parameter(name)}: "
                "call update(updates, state, params)"
            )


def _probe(shape: Shape) -> Array:
    return jax.ShapeDtypeStruct(shape, jnp.float32)  # type: ignore[no-untyped-call]


@lru_cache(maxsize=1024)
def _reads_parameter(form: Form, shape: Shape) -> bool:
    def changes(param: Array, grad: Array, scalar: Array) -> Any:
        rule = form.bind(itertools.repeat(scalar))
        return _engine.changes(rule, param, grad, _engine.init(rule, grad))

    jaxpr = jax.make_jaxpr(changes)(_probe(shape), _probe(shape), _probe(())).jaxpr
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][0]


class Named:
    """One of optax's optimizers. optax lays out the state, and the dialect's rule fills it."""

    def __init__(self, dialect: Callable[..., Optimizer], arguments: Mapping[str, Any]) -> None:
        self._dialect = dialect
        self._arguments = {k: v for k, v in arguments.items() if k not in _DTYPE_ARGUMENTS}
        self._masks = {k: v for k, v in arguments.items() if k.endswith("mask") and is_function(v)}
        self._opt = dialect(**self._arguments)
        home = optax.contrib if dialect.__name__ == "muon" else optax
        self._native_init = getattr(home, dialect.__name__)(**arguments).init

    def opt_for(self, tree: Tree) -> Optimizer:
        """Return the optimizer, with each mask function called on the caller's own tree."""
        masks = {key: function(tree) for key, function in self._masks.items()}
        return self._dialect(**self._arguments | masks) if masks else self._opt

    def init(self, params: Tree) -> Any:
        return self._native_init(jax.tree.map(widened, params))

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        updates = as_jax(updates)
        opt = self.opt_for(updates)
        assert isinstance(opt, PerArray)
        weights, grads = _operands(opt, updates, as_jax(params))
        held = _optax_state.read(state, weights, rules_of(opt, weights) or {})
        changes, held = _engine.changes(opt, weights, grads, held)
        return updated(updates, changes), _optax_state.write(state, held)


def widened(x: Any) -> Any:
    """In float16, g² underflows from g = 2e-4 down, and Adam then divides by zero."""
    return x.astype("float32") if getattr(x, "dtype", None) == jnp.float16 else x


class WrappedState(NamedTuple):
    """The core's state, with trees where optax's tools expect them.

    Attributes:
        count: The number of steps.
        counts: The number of updates of each leaf of the parameters, in order of name.
        slots: For each slot, a tree like the parameters, with `MaskedNode` where one lacks it.
    """

    count: Array
    counts: Array
    slots: dict[str, Tree]

    def unpacked(self, tree: Tree) -> State:
        """Return the core's state for the parameters, or the gradients, in `tree`."""
        slots: dict[str, _Arrays] = {name: {} for name in flatten(tree).names}
        for slot, arrays in self.slots.items():
            for name, x in by_name(arrays).items():
                if x is not None:
                    slots.setdefault(name, {})[slot] = x
        return dict(as_jax({"step": self.count, "slots": slots, "counts": self.counts}))


class Wrapped:
    """Any optimizer. A whole-model method keeps its own state, in place of a `WrappedState`."""

    def __init__(self, opt: Optimizer, state: State | None, state_dtype: DType) -> None:
        self._opt = opt
        self._start = state
        self._state_dtype = state_dtype

    def opt_for(self, tree: Tree) -> Optimizer:
        return self._opt

    def init(self, params: Tree) -> Any:
        params = as_jax(params)
        arrays = arrays_of(params)
        state = initial(
            self._opt, arrays, self._start if arrays else None, self._state_dtype, False
        )
        if not is_per_array(self._opt):
            return state
        tree, counted = flatten(params), counts_by_name(state) if self._start else {}
        slots = {}
        for slot in sorted(set(self._usual_slots()).union(*state["slots"].values())):
            held = (state["slots"].get(name, {}) for name in tree.names)
            slots[slot] = tree.rebuild([x.get(slot, optax.MaskedNode()) for x in held])
        counts = jnp.array([counted.get(name, 0) for name in sorted(tree.names)], "int32")
        return WrappedState(jnp.asarray(state["step"]), counts, slots)

    def _usual_slots(self) -> list[str]:
        """List slots whatever the model: `tree_map_params` finds them by an `init` on nothing."""
        found: list[str] = []
        rules = {rule._split[0]: rule for rule in self._opt._walk() if isinstance(rule, Rule)}
        for rule, shape in itertools.product(rules.values(), [(1024,), (1024, 1024)]):
            with suppress(ValueError, TypeError):  # a rule may refuse the shape
                found += jax.eval_shape(partial(_engine.init, rule), _probe(shape))["slots"][""]
        return found

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        opt, updates, params = self._opt, as_jax(updates), as_jax(params)
        weights, grads = _operands(opt, updates, params)
        every = {} if params is None else arrays_of(params)
        # `optax.apply_updates` cannot add None.
        idle = {name: jnp.zeros_like(x) for name, x in every.items() if name not in weights}
        if not is_per_array(opt):
            new, state = opt.step(every, dict.fromkeys(idle) | grads, state)
            return updated(updates, {name: new[name] - x for name, x in every.items()}), state
        if not isinstance(state, WrappedState):
            raise TypeError(f"state must be what init returned, found {type_name(state)}")
        held = state.unpacked(updates if params is None else params)
        changes, held = _engine.changes(opt, weights, grads, held)
        slots = {
            slot: updated(tree, {n: x[slot] for n, x in held["slots"].items() if slot in x})
            for slot, tree in state.slots.items()
        }
        return updated(updates, idle | changes), WrappedState(held["step"], held["counts"], slots)
