"""optax's own states, read as the core's and written back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import xpoptim as xo
from xpoptim._util.messages import parameter, type_name
from xpoptim._util.typing import Array, Slots, State, Tree
from xpoptim.host import MAX_COUNT, SHARED_COUNT, Binding, Member, Record, flatten, pack
from xpoptim.host.arrays import from_pairs, is_complex

ScheduleFree = xo.ScheduleFreeSGD | xo.ScheduleFreeAdamW
_ADAMS = xo.Adam | xo.NAdam | xo.RAdam | xo.LAMB | xo.AdEMAMix | xo.Yogi | xo.ADOPT
_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}
_SQUARES = {"mu": "grad_avg", "nu": "square_avg"}


def _is_adam(rule: Any) -> bool:
    return isinstance(rule, _ADAMS) or _is(xo.Adamax, eps_outside_max=False)(rule)


def _is(kind: Any, **switches: Any) -> Callable[[Any], bool]:
    return lambda rule: (
        isinstance(rule, kind) and all(getattr(rule, key) == v for key, v in switches.items())
    )


class _Layout(NamedTuple):
    """One state of optax.

    Attributes:
        trees: The slot of each field that is a tree like the parameters. A slot that ends in an
            underscore stands for one for each axis, which optax keeps in a list.
        fits: Whether they mean the same in a rule.
        scalars: The slot of each field that optax keeps once, and a rule for each parameter.
        counts: The fields that count steps.
    """

    trees: Mapping[str, str] = {}
    fits: Callable[[Any], bool] = lambda rule: False
    scalars: Mapping[str, str] = {}
    counts: tuple[str, ...] = ("count",)


_PARTS = {
    "ScaleByAdamState": _Layout(_MOMENTS, _is_adam),
    "ScaleByAmsgradState": _Layout(
        _MOMENTS | {"nu_max": "max_exp_avg_sq"}, _is(xo.Adam, debiased_max=True)
    ),
    "ScaleByLionState": _Layout({"mu": "exp_avg"}, _is(xo.Lion)),
    "ScaleByRssState": _Layout({"sum_of_squares": "sum"}, _is(xo.Adagrad)),
    "ScaleByAdaDeltaState": _Layout({"e_g": "square_avg", "e_x": "acc_delta"}, _is(xo.Adadelta)),
    "ScaleByRmsState": _Layout({"nu": "square_avg"}, _is(xo.RMSprop, debias=False)),
    "ScaleByRmsWithCountState": _Layout(
        {"nu": "square_avg"}, _is(xo.RMSprop | xo.ScheduleFreeAdamW)
    ),
    "ScaleByRStdDevState": _Layout(_SQUARES, _is(xo.RMSprop, debias=False)),
    "ScaleByRStdDevWithCountState": _Layout(_SQUARES, _is(xo.RMSprop)),
    "ScaleByRpropState": _Layout(
        {"step_sizes": "step_size", "prev_updates": "prev"}, _is(xo.Rprop)
    ),
    "FactoredState": _Layout(
        {"v_row": "row_var", "v_col": "col_var", "v": "variance"},
        _is(xo.Adafactor, eps_mode="add"),
    ),
    "EmaState": _Layout({"ema": "exp_avg"}, _is(xo.Adafactor | xo.Signum)),
    "MuonState": _Layout({"mu": "momentum_buffer"}, _is(xo.Muon)),
    "TraceState": _Layout({"trace": "momentum_buffer"}, _is(xo.SGD | xo.RMSprop | xo.LARS)),
    "ScaleByBeliefState": _Layout({"mu": "exp_avg", "nu": "exp_avg_var"}, _is(xo.AdaBelief)),
    "ScaleByNovogradState": _Layout(_MOMENTS, _is(xo.NovoGrad)),
    "ScaleBySM3State": _Layout({"mu": "sum_", "nu": "exp_avg"}, _is(xo.SM3)),
    "ScaleByAdanState": _Layout(
        {"m": "exp_avg", "v": "exp_avg_diff", "n": "exp_avg_sq", "g": "prev"},
        _is(xo.Adan, weight_diff_by_beta2=False),
        counts=("t",),
    ),
    "ScaleByAdemamixState": _Layout(
        {"m1": "exp_avg", "m2": "exp_avg_slow", "nu": "exp_avg_sq"},
        _is(xo.AdEMAMix),
        counts=("count", "count_m2"),
    ),
    "ScheduleFreeState": _Layout(
        {"z": "z"},
        _is(ScheduleFree),
        {"weight_sum": "weight_sum", "max_lr": "lr_max"},
        ("step_count",),
    ),
    "ProdigyState": _Layout(
        {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq", "grad_sum": "s", "params0": "p0"},
        _is(xo.Prodigy),
        {"estim_lr": "d", "numerator_weighted": "d_numerator"},
    ),
}
_ALIASES = {"exp_avg_sq": "exp_inf", "square_avg": "exp_avg_sq"}
"""What Adamax and Schedule-Free call a slot of a state that they share with other rules."""

_CLOCKS = ("ScaleByScheduleState", "WeightDecaySchedule", "WrappedScheduleState")
_HOLDERS = {
    "WrappedState": (),
    "MaskedState": ("inner_state",),
    "PartitionState": ("inner_states",),
    "ApplyIfFiniteState": ("inner_state",),
    "ScheduleFreeState": ("base_optimizer_state",),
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
    def layout(self) -> _Layout:
        return _PARTS.get(self.kind, _Layout())

    def entries(self, field: str) -> Iterator[tuple[str, str, str, Array]]:
        """Yield each leaf of a tree: its name there, its parameter, its slot and its value."""
        slot = self.layout.trees[field]
        for leaf, x in flatten(getattr(self.node, field)).by_name().items():
            name, _, axis = leaf.rpartition(".") if slot.endswith("_") else (leaf, "", "")
            yield leaf, name, slot + axis, x

    @property
    def slot_trees(self) -> list[Tree]:
        return [{name: x for _, name, _, x in self.entries(field)} for field in self.layout.trees]

    @property
    def counts(self) -> dict[str, Array]:
        return {f: getattr(self.node, f) for f in self.layout.counts if f in self.node._asdict()}

    @property
    def count(self) -> Array:
        """The number of steps that it has seen, or None."""
        count = next(iter(self.counts.values()), None)
        return self.node.step_count - 1 if self.kind == "ScheduleFreeState" else count


def _is_part(node: Any) -> bool:
    return type(node).__name__ in _PARTS or type(node).__name__ in _CLOCKS


def parts(node: Any, is_last: bool = False) -> Iterator[Part]:
    """Yield each state in a nest, those that hold others included."""
    if _is_part(node) or type(node).__name__ in _HOLDERS:
        yield Part(node, is_last)
        for field in _HOLDERS.get(type(node).__name__, ()):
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


def members(opt: xo.Optimizer, params: Mapping[str, Array]) -> dict[str, Member]:
    """Return the parameters that `opt` does not freeze, by name."""
    return {x.name: x for x in Binding(opt, params).members(list(params.values())) if x.rule}


def read(
    opt_state: Any, opt: xo.Optimizer, params: Mapping[str, Array], moving: Sequence[Array] = ()
) -> State:
    """Return the core's state for the parameters that `opt` does not freeze.

    Args:
        moving: The weights and gradients, if the step is to round at random.
    """
    trained = members(opt, params)
    slots: dict[str, Slots] = {name: {} for name in trained}
    counts = {}
    for part in parts(opt_state):
        count, scalars = part.count, jax.tree.map(jnp.real, _scalars(part))
        for field in part.layout.trees:
            for _, name, slot, x in part.entries(field):
                if name not in trained:
                    continue
                held = _real(_slot(part, slot, x, trained[name]), trained[name])
                if held.keys() & slots[name].keys():
                    raise ValueError(f"the optax state has two {slot!r} for {parameter(name)}")
                slots[name] |= held | scalars
                if count is not None:
                    counts[name] = count
    others = (part.count for part in parts(opt_state) if part.count is not None)
    known = [*clocks(opt_state), *others]
    # A rule that optax does not count for needs to know only that it has started.
    step, started = (known[0], known[0]) if known else (jnp.int32(0), 1)
    if moving and not known:
        started = _stand_in_count([*moving, *jax.tree.leaves(slots)])
    return pack(step, {name: Record(counts.get(name, started), x) for name, x in slots.items()})


def has_16_bits(x: Any) -> bool:
    return getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16)


def _stand_in_count(moving: Sequence[Array]) -> Array:
    """Return a count above 0 that changes whenever one element of these arrays does.

    Random bits must differ from step to step, and this state has no count. A sum of integers is
    exact, so replicas and shards agree on it.
    """
    total = jnp.uint32(0)
    for x in filter(has_16_bits, moving):
        bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x), jnp.uint16)
        total += jnp.sum(bits, dtype=jnp.uint32)
    return (total % 2**23).astype(jnp.int32) + 1  # which a float32 holds


def _scalars(part: Part) -> Slots:
    found = {slot: getattr(part.node, field) for field, slot in part.layout.scalars.items()}
    if part.kind == "ProdigyState":  # optax lets d grow freely, and counts every step
        steps = part.count.astype(found["d"].dtype)
        found |= {"d_max": found["d"], "k": steps, SHARED_COUNT: steps}
    return found


def _slot(part: Part, slot: str, x: Array, member: Member) -> Slots:
    name, param, rule = member
    if x is None:
        raise ValueError(
            f"the optax state has dropped {parameter(name)}, which once had no gradient. It keeps "
            "one count for all parameters: xpoptim.adapters.optax.wrap keeps one for each."
        )
    exact = part.layout.fits(rule)
    if part.kind == "TraceState":  # at the end of a chain it sums updates, elsewhere gradients
        exact = exact and part.is_last == bool(rule.lr_in_momentum)
        x = -x if part.is_last else x
    if not exact:
        raise ValueError(
            f"optax's {part.kind} of {parameter(name)} has no exact equivalent in {rule!r}. "
            "Describe the run with xpoptim.like.optax."
        )
    if isinstance(rule, xo.Adamax | ScheduleFree):
        return {_ALIASES.get(slot, slot): x}
    if slot.startswith("sum_"):
        own = int(slot.removeprefix("sum_"))
        return {slot: x.reshape([x.size if axis == own else 1 for axis in range(param.ndim)])}
    if part.kind != "FactoredState":
        return {slot: x}
    # The fields that do not apply to a parameter hold fillers.
    if (spec := member.slots().get(slot)) is None:
        return {}
    shape = spec[1][: param.ndim]  # with 1 for the axis that optax drops
    is_squeezed = any(shape == (*x.shape[:i], 1, *x.shape[i:]) for i in range(param.ndim))
    return {slot: x.reshape(shape) if is_squeezed else x}


def _real(slots: Slots, member: Member) -> Slots:
    """optax keeps all slots of a complex parameter as complex, even those of its modulus."""
    if not is_complex(member.param):
        return {slot: x.real if is_complex(x) else x for slot, x in slots.items()}
    wanted, found = member.slots(), {}
    for slot, x in slots.items():
        shape = wanted[slot][1] if slot in wanted else x.shape
        is_pair = shape == (*x.shape, 2)
        found[slot] = jnp.stack([x.real, x.imag], -1) if is_pair else x.real.reshape(shape)
    return found


def write(opt_state: Any, state: State) -> Any:
    """Return `opt_state` one step on, with the slots of `state`."""
    is_last = {id(part.node): part.is_last for part in parts(opt_state)}

    def advanced(node: Any) -> Any:
        part = Part(node, is_last[id(node)])
        fields = {field: count + (count < MAX_COUNT) for field, count in part.counts.items()}
        for field in _HOLDERS.get(part.kind, ()):
            fields[field] = write(getattr(node, field), state)
        stepped: Slots = {}
        for field in part.layout.trees:
            new = {}
            for leaf, name, slot, old in part.entries(field):
                if name in state["slots"]:
                    stepped = state["slots"][name]
                    new[leaf] = _field(part, slot, stepped, old)
                elif part.counts:
                    new[leaf] = None  # as in optax: the count no longer describes this parameter
            fields[field] = flatten(getattr(node, field)).updated(new)
        for field, slot in part.layout.scalars.items():
            fields[field] = _field(part, slot, stepped, getattr(node, field))
        return node._replace(**fields)

    return jax.tree.map(advanced, opt_state, is_leaf=_is_part)


def _field(part: Part, slot: str, slots: Slots, old: Array) -> Array:
    x: Array = slots.get(slot, slots.get(_ALIASES.get(slot, slot), old))
    if x.shape == (*old.shape, 2):
        x = from_pairs(x.astype(jnp.promote_types(x.dtype, "float32")))
    if is_complex(x) or is_complex(old):
        x = x.astype(old.dtype)  # to a real `mu_dtype`, this warns, as in optax
    if part.kind == "ScaleByRpropState" and slot == "prev":  # optax keeps the step that it led to
        return slots["step_size"] * jnp.sign(x)
    if part.kind == "TraceState" and part.is_last:
        return -x
    return x if x.shape == old.shape else x.reshape(old.shape)
