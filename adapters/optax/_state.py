"""optax's own states, read as the core's and written back."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import xpoptim as xo
from xpoptim._messages import parameter, type_name
from xpoptim._rules.adam import Moments
from xpoptim._state import LARGEST, Record, pack
from xpoptim._tree import flatten
from xpoptim._typing import Array, Slots, State, Tree

_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}
_SQUARES = {"mu": "grad_avg", "nu": "square_avg"}


def _is_adam(rule: Any) -> bool:
    return isinstance(rule, Moments) or (isinstance(rule, xo.Adamax) and not rule.eps_outside_max)


def _is(kind: type, **switches: Any) -> Callable[[Any], bool]:
    return lambda rule: (
        isinstance(rule, kind) and all(getattr(rule, key) == v for key, v in switches.items())
    )


_PARTS: dict[str, tuple[dict[str, str], Callable[[Any], bool]]] = {
    "ScaleByAdamState": (_MOMENTS, _is_adam),
    "ScaleByAmsgradState": (
        _MOMENTS | {"nu_max": "max_exp_avg_sq"},
        _is(xo.Adam, debiased_max=True),
    ),
    "ScaleByLionState": ({"mu": "exp_avg"}, _is(xo.Lion)),
    "ScaleByRssState": ({"sum_of_squares": "sum"}, _is(xo.Adagrad)),
    "ScaleByAdaDeltaState": ({"e_g": "square_avg", "e_x": "acc_delta"}, _is(xo.Adadelta)),
    "ScaleByRmsState": ({"nu": "square_avg"}, _is(xo.RMSprop, debias=False)),
    "ScaleByRmsWithCountState": ({"nu": "square_avg"}, _is(xo.RMSprop)),
    "ScaleByRStdDevState": (_SQUARES, _is(xo.RMSprop, debias=False)),
    "ScaleByRStdDevWithCountState": (_SQUARES, _is(xo.RMSprop)),
    "ScaleByRpropState": ({"step_sizes": "step_size", "prev_updates": "prev"}, _is(xo.Rprop)),
    "FactoredState": (
        {"v_row": "row_var", "v_col": "col_var", "v": "variance"},
        _is(xo.Adafactor, eps_mode="add"),
    ),
    "EmaState": ({"ema": "exp_avg"}, _is(xo.Adafactor)),
    "MuonState": ({"mu": "momentum_buffer"}, _is(xo.Muon)),
    "TraceState": (
        {"trace": "momentum_buffer"},
        lambda rule: isinstance(rule, xo.SGD | xo.RMSprop | xo.LARS),
    ),
}
"""For each state of optax: its fields' slots, and the rules in which those mean the same."""

_CLOCKS = ("ScaleByScheduleState", "WeightDecaySchedule", "WrappedScheduleState")
_HOLDERS = {
    "WrappedState": (),
    "MaskedState": ("inner_state",),
    "PartitionState": ("inner_states",),
    "ApplyIfFiniteState": ("inner_state",),
    "MultiStepsState": ("inner_opt_state",),
    "InjectStatefulHyperparamsState": ("hyperparams_states", "inner_state"),
}


@dataclass(frozen=True)
class Part:
    """One transformation's state. `is_last` tells whether it ends its chain."""

    node: Any
    is_last: bool

    @property
    def kind(self) -> str:
        return type(self.node).__name__

    @property
    def has_slots(self) -> bool:
        return self.kind in _PARTS

    @property
    def slot_trees(self) -> list[Tree]:
        return [getattr(self.node, field) for field in _PARTS.get(self.kind, ({},))[0]]

    @property
    def count(self) -> Array:
        """The number of steps that it has seen, or None."""
        return self.node.count if "count" in self.node._fields else None


def _is_part(node: Any) -> bool:
    return type(node).__name__ in _PARTS or type(node).__name__ in _CLOCKS


def parts(node: Any, is_last: bool = False) -> Iterator[Part]:
    """Yield each state in a nest, those that hold others included."""
    if _is_part(node):
        yield Part(node, is_last)
    elif (fields := _HOLDERS.get(type(node).__name__)) is not None:
        yield Part(node, is_last)
        for field in fields:
            yield from parts(getattr(node, field), is_last)
    elif type(node) in (tuple, list):
        for position, child in enumerate(node, 1):
            yield from parts(child, position == len(node) > 1)
    elif isinstance(node, Mapping):
        for child in node.values():
            yield from parts(child)
    elif jax.tree.leaves(node):
        raise ValueError(f"the optax state holds a {type_name(node)}, which no rule has a use for")


def clocks(opt_state: Any) -> list[Array]:
    """Return the step that each schedule has reached."""
    return [part.node.count for part in parts(opt_state) if part.kind in _CLOCKS]


def read(opt_state: Any, params: Mapping[str, Array], rules: Mapping[str, xo.Rule]) -> State:
    """Return the core's state for the parameters that `rules` names."""
    slots: dict[str, Slots] = {name: {} for name in rules}
    counts = {}
    for part in parts(opt_state):
        for field, slot in _PARTS.get(part.kind, ({},))[0].items():
            for name, x in flatten(getattr(part.node, field)).by_name().items():
                if name not in rules:
                    continue
                held = _slot(part, slot, x, name, params[name], rules[name])
                if held.keys() & slots[name].keys():
                    raise ValueError(f"the optax state has two {slot!r} for {parameter(name)}")
                slots[name] |= held
                if part.count is not None:
                    counts[name] = part.count
    others = (part.count for part in parts(opt_state) if part.count is not None)
    known = [*clocks(opt_state), *others]
    # A rule that optax does not count for needs to know only that it has started.
    step, started = (known[0], known[0]) if known else (jnp.int32(0), 1)
    return pack(step, {name: Record(counts.get(name, started), x) for name, x in slots.items()})


def _slot(part: Part, slot: str, x: Array, name: str, param: Array, rule: Any) -> Slots:
    if x is None:
        raise ValueError(
            f"the optax state has dropped {parameter(name)}, which once had no gradient. It keeps "
            "one count for all parameters: xpoptim.adapters.optax.wrap keeps one for each."
        )
    exact = _PARTS[part.kind][1](rule)
    if part.kind == "TraceState":  # at the end of a chain it sums updates, elsewhere gradients
        exact = exact and part.is_last == _sums_steps(rule)
        x = -x if part.is_last else x
    if not exact:
        raise ValueError(
            f"optax's {part.kind} of {parameter(name)} has no exact equivalent in {rule!r}. "
            "Describe the run with xpoptim.like.optax."
        )
    if part.kind != "FactoredState":
        return {"exp_inf" if isinstance(rule, xo.Adamax) and slot == "exp_avg_sq" else slot: x}
    # The fields that do not apply to a parameter hold fillers.
    axes = rule._factored_axes(param.shape)
    if axes is None or slot == "variance":
        return {slot: x} if axes is None and slot == "variance" else {}
    axis = axes[slot == "col_var"]
    return {slot: jnp.expand_dims(x, axis) if x.ndim == param.ndim - 1 else x}


def _sums_steps(rule: Any) -> bool:
    return isinstance(rule, xo.LARS) or bool(rule.lr_in_momentum)


def write(opt_state: Any, state: State) -> Any:
    """Return `opt_state` one step on, with the slots of `state`."""
    is_last = {id(part.node): part.is_last for part in parts(opt_state)}

    def advanced(node: Any) -> Any:
        part = Part(node, is_last[id(node)])
        count = part.count
        fields = {} if count is None else {"count": count + (count < LARGEST)}
        for field, slot in _PARTS.get(part.kind, ({},))[0].items():
            new = {}
            for name, old in flatten(getattr(node, field)).by_name().items():
                if name in state["slots"]:
                    new[name] = _field(part, slot, state["slots"][name], old)
                elif count is not None:
                    new[name] = None  # as in optax: the count no longer describes this parameter
            fields[field] = flatten(getattr(node, field)).updated(new)
        return node._replace(**fields)

    return jax.tree.map(advanced, opt_state, is_leaf=_is_part)


def _field(part: Part, slot: str, slots: Slots, old: Array) -> Array:
    x: Array = slots.get("exp_inf" if "exp_inf" in slots and slot == "exp_avg_sq" else slot, old)
    if slot == "prev":  # optax keeps the step that this gradient led to
        return slots["step_size"] * jnp.sign(x)
    if part.kind == "TraceState" and part.is_last:
        return -x
    return x if x.shape == old.shape else x.reshape(old.shape)
