"""The two kinds of transformation: one with optax's own state, and one for any optimizer."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from xpoptim import Optimizer, Rule, host
from xpoptim._compat.jax import used_inputs
from xpoptim._util.cache import Cache
from xpoptim._util.messages import parameter, type_name
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array, Shape, State, Tree
from xpoptim.adapters.optax import _state
from xpoptim.adapters.optax._boxes import tree_of_slots
from xpoptim.host import (
    NATIVE,
    WINDOWS,
    Binding,
    Compensate,
    Group,
    Member,
    Model,
    Record,
    Storage,
    arrays,
    flatten,
)
from xpoptim.like._masks import is_function

_Arrays = dict[str, Array]
_READS = Cache()
_DTYPE_ARGUMENTS = ("mu_dtype", "accumulator_dtype", "dtype_momentum", "state_dtype")
_NEAREST = NATIVE._replace(compensate=False)


def as_jax(tree: Tree) -> Tree:
    """Convert the Python floats that optax allows, and the NumPy arrays that Flax restores."""
    return jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, float | np.ndarray | np.floating) else x, tree
    )


def _operands(opt: Optimizer, updates: Tree, params: Tree) -> tuple[_Arrays, list[Array]]:
    """Return the parameters by name, and their gradients."""
    if params is None:
        grads = Model.of(updates).by_name()
        _check_blind(opt, grads)
        return {name: jnp.zeros_like(grad) for name, grad in grads.items()}, list(grads.values())
    model = Model.of(params)
    return model.by_name(), model.gradients(updates)


def _changes(
    opt: Optimizer, params: _Arrays, grads: list[Array], state: State, storage: Storage = _NEAREST
) -> tuple[_Arrays, State]:
    """Return what to add to each parameter, which is zero where it rests, and the new state."""
    binding = Binding(opt, params, storage=storage, mode="delta")
    changes, state = binding.step(list(params.values()), grads, state)
    return dict(zip(params, changes, strict=True)), state


def _check_blind(opt: Optimizer, grads: _Arrays) -> None:
    """Raise unless `opt` can do without the values of the parameters."""
    if not host.is_made_of_rules(opt):
        raise ValueError(f"{type(opt).__name__} needs the parameters: pass them to update")
    for name, grad, rule in _state.members(opt, grads).values():
        key = Group(rule).structure, grad.shape
        if _READS.get(key, partial(_reads_parameter, rule, grad.shape)):
            raise ValueError(
                f"{type(rule).__name__} reads the value of {parameter(name)}: "
                "call update(updates, state, params)"
            )


def _probe(shape: Shape) -> Array:
    return jax.ShapeDtypeStruct(shape, jnp.float32)  # type: ignore[no-untyped-call]


def _reads_parameter(rule: Rule, shape: Shape) -> bool:
    def changes(param: Array, grad: Array, scalar: Array) -> Any:
        unknown = host.map_scalars(rule, lambda setting: scalar)
        return _changes(unknown, {"": param}, [grad], unknown.init(grad))

    jaxpr = jax.make_jaxpr(changes)(_probe(shape), _probe(shape), _probe(())).jaxpr
    return used_inputs(jaxpr)[0]


class Transformation:
    """What the two methods of one of this adapter's transformations are bound to."""

    _opt: Optimizer
    _storage = _NEAREST  # that of a pickle which names none

    @staticmethod
    def behind(tx: Any) -> "Transformation | None":
        owner = getattr(getattr(tx, "update", None), "__self__", None)
        return owner if isinstance(owner, Transformation) else None

    def opt_for(self, tree: Tree, signed: bool = True) -> Optimizer:
        """Return the optimizer, with each mask function called on the caller's own tree.

        Args:
            signed: Let its rate go below zero, as optax does.
        """
        return self._opt

    def _storage_for(self, updates: Tree, params: Tree) -> Storage:
        """Return how to round, or raise if that takes parameters and there are none."""
        given = flatten(updates if params is None else params).by_name()
        narrow = [name for name, x in given.items() if _state.has_16_bits(x)]
        if params is None and narrow and self._storage.compensate is not False:
            raise ValueError(
                f"rounding needs the parameters, since {parameter(narrow[0])} has 16 bits: call "
                "update(updates, state, params). With compensate=False, small updates are lost"
            )
        # Beside float32 parameters, optax's `mu_dtype` stays as optax rounds it.
        return self._storage if narrow or self._storage.state_dtype else _NEAREST

    def __xpoptim_bind__(self, params: Tree) -> tuple[Binding, list[Array]]:
        opt, model = self.opt_for(params), Model.of(as_jax(params))
        return Binding(opt, model.by_name(), storage=self._storage, mode="delta"), model.params


@stored("OptaxNamed")
class Named(Transformation):
    """One of optax's optimizers. optax lays out the state, and the dialect's rule fills it."""

    def __init__(
        self,
        dialect: Callable[..., Optimizer],
        arguments: Mapping[str, Any],
        compensate: Compensate,
    ) -> None:
        self._dialect = dialect
        self._storage = NATIVE._replace(compensate=compensate)
        self._arguments = {k: v for k, v in arguments.items() if k not in _DTYPE_ARGUMENTS}
        trees = {k: v for k, v in arguments.items() if k.endswith(("mask", "dimension_numbers"))}
        self._masks = {key: tree for key, tree in trees.items() if is_function(tree)}
        self._opt = self._describe({})
        home = optax if hasattr(optax, dialect.__name__) else optax.contrib
        self._native_init = getattr(home, dialect.__name__)(**arguments).init

    def opt_for(self, tree: Tree, signed: bool = True) -> Optimizer:
        masks = {key: function(tree) for key, function in self._masks.items()}
        return self._opt if signed and not masks else self._describe(masks, signed)

    def _describe(self, masks: Mapping[str, Any], signed: bool = True) -> Optimizer:
        return Group(self._dialect, self._arguments | dict(masks), signed=signed).opt

    def init(self, params: Tree) -> Any:
        state = self._native_init(jax.tree.map(arrays.widen_float16, params))
        if any(map(arrays.is_complex, jax.tree.leaves(params))):  # refuse now what a step would
            _state.read(state, self.opt_for(params), Model.of(params).by_name())
        return state

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        updates = as_jax(updates)
        opt = self.opt_for(updates)
        every, grads = _operands(opt, updates, as_jax(params))
        weights = {
            n: x for (n, x), grad in zip(every.items(), grads, strict=True) if grad is not None
        }
        grads = [grad for grad in grads if grad is not None]
        storage = self._storage_for(updates, params)
        moving = [*weights.values(), *grads] if storage.compensate is None else []
        held = _state.read(state, opt, weights, moving)
        changes, held = _changes(opt, weights, grads, held, storage)
        return flatten(updates).updated(changes), _state.write(state, held)


@stored("OptaxState")
class WrappedState(NamedTuple):
    """The core's state, with trees where optax's tools expect them.

    Attributes:
        count: The number of steps.
        counts: The number of updates of each leaf of the parameters, in order of name. Under
            `Accumulate`, the core's windows follow, since one more field would change the tree.
        slots: For each slot, a tree like the parameters, with `MaskedNode` where one lacks it.
    """

    count: Array
    counts: Array
    slots: dict[str, Tree]

    def unpacked(self, tree: Tree) -> State:
        """Return the core's state for the parameters, or the gradients, in `tree`."""
        slots: dict[str, _Arrays] = {name: {} for name in flatten(tree).names}
        for slot, held in self.slots.items():
            for name, x in flatten(held).by_name().items():
                if x is not None:
                    slots.setdefault(name, {})[slot] = x
        state = {"step": self.count, "slots": slots, "counts": self.counts}
        if self.counts.shape[0] > len(slots) and any("accumulated_grad" in x for x in self.slots):
            state |= {"counts": self.counts[: len(slots)], WINDOWS: self.counts[len(slots) :]}
        return dict(as_jax(state))


def _counts_of(state: State) -> Array:
    """Return the `counts` of a `WrappedState`."""
    counts = jnp.asarray(state["counts"])
    return jnp.concatenate([counts, state[WINDOWS]]) if WINDOWS in state else counts


@stored("OptaxWrapped")
class Wrapped(Transformation):
    """Any optimizer. A whole-model method keeps its own state, in place of a `WrappedState`."""

    def __init__(self, opt: Optimizer, state: State | None, storage: Storage) -> None:
        self._opt = opt
        self._start = state
        self._storage = storage

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._storage = Storage(saved.pop("_state_dtype", None), False)  # of an older pickle
        vars(self).update(saved)

    def init(self, params: Tree) -> Any:
        model = Model.of(as_jax(params))
        binding = Binding(self._opt, model.by_name(), storage=self._storage)
        state = binding.init(model.params, self._start if model.names else None)
        if binding.is_whole:
            return state
        step, records = host.unpack(state) if self._start else (0, {})
        records = {name: records.get(name, Record(0, {})) for name in model.tree.names}
        slots = {}
        for slot in sorted(set(self._usual_slots()).union(*state["slots"].values())):
            held = (state["slots"].get(name, {}) for name in model.tree.names)
            slots[slot] = tree_of_slots(model, [x.get(slot, optax.MaskedNode()) for x in held])
        counters = host.pack(step, records)
        counters |= {WINDOWS: state[WINDOWS]} if WINDOWS in state else {}
        return WrappedState(jnp.asarray(counters["step"]), _counts_of(counters), slots)

    def _usual_slots(self) -> list[str]:
        """List slots whatever the model: `tree_map_params` finds them by an `init` on nothing."""
        found: list[str] = []

        def note(rule: Rule, x: Any) -> None:
            found.extend(Member("", x, rule).slots())
            found.extend(Member("", x.astype(jnp.bfloat16), rule).complete(self._storage).slots)

        rules = {Group(x).structure: x for x in host.walk(self._opt, Rule)}
        for rule, shape in itertools.product(rules.values(), [(1024,), (1024, 1024)]):
            with suppress(ValueError, TypeError):  # a rule may refuse the shape
                jax.eval_shape(partial(note, rule), _probe(shape))
        return found

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        opt, updates, params = self._opt, as_jax(updates), as_jax(params)
        has_slots = not host.needs_whole_model(opt)
        if has_slots and not isinstance(state, WrappedState):
            raise TypeError(f"state must be what init returned, found {type_name(state)}")
        storage = self._storage_for(updates, params)
        held = state.unpacked(updates if params is None else params) if has_slots else state
        changes, held = _changes(opt, *_operands(opt, updates, params), held, storage)
        if has_slots:
            slots = {
                slot: flatten(tree).updated(
                    {n: x[slot] for n, x in held["slots"].items() if slot in x}
                )
                for slot, tree in state.slots.items()
            }
            held = WrappedState(held["step"], _counts_of(held), slots)
        return flatten(updates).updated(changes), held
