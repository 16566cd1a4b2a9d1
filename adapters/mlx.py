"""Stands in for `mlx.optimizers`, with its classes, its numbers and its ways under `mx.compile`."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import mlx.core as mx
import mlx.nn
import mlx.optimizers
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import xpoptim as xo
from xpoptim import host
from xpoptim._compat import mlx as private
from xpoptim._util.messages import parameter, type_name
from xpoptim._util.typing import Array, DType, State, Tree
from xpoptim.adapters._shared.attributes import Watchful
from xpoptim.adapters._shared.binder import FromDialect
from xpoptim.adapters._shared.settings import rate_of
from xpoptim.adapters._shared.stand_in import stand_in
from xpoptim.host import Binding, Compensate, Group, Record, Storage
from xpoptim.like import mlx as like

__all__ = [*like.__all__, "adopt", "wrap"]

# What `state` has beside the core's keys. `mx.compile` traces again when a shape in there changes.
_RATE = "learning_rate"
_BARE = "without_slots"  # `tree_flatten` drops an empty dict, so such names are listed here too
_REVISION = "revision"  # grows with each change that a trace would miss
_SWAPPED = "evaluating"  # is there while the model holds the weights to evaluate

_Run: TypeAlias = tuple[xo.Optimizer, dict[str, Array], State]


def _flatten(tree: Tree) -> dict[str, Any]:
    return dict(tree_flatten(tree))


class Wrapped(Watchful, mlx.optimizers.Optimizer):  # type: ignore[misc]
    """What `wrap` returns, and the base of the named classes.

    Its `state` is always the same dict, and a step takes every array from there, since
    `mx.compile` puts its own in their places.
    """

    _cure = " Only {} can be."

    def __init__(self, group: Group, storage: Storage, is_scaled: bool = False) -> None:
        if not host.is_made_of_rules(group.opt):
            raise TypeError(f"MLX needs a rule for each parameter, found {group.opt!r}")
        for method in ("apply_single", "init_single"):
            if getattr(type(self), method) is not getattr(Wrapped, method):
                raise TypeError(f"{method} would never be called: write an xo.Rule, and wrap it")
        self._group, self._storage, self._opt = group, storage, group.opt
        self._state: State = {}
        self._revision, self._is_scaled = 0, is_scaled
        self._load({"step": mx.array(0), "slots": {}, "counts": mx.zeros(0, mx.int32)})

    def __getstate__(self) -> dict[str, Any]:
        self._follow_rate()  # the group may still have one of `mx.compile`'s stand-ins
        return vars(self) | {"_binding": None}

    def _settable(self) -> Sequence[str]:
        return [_RATE]

    def _trace_again(self) -> None:
        self._revision += 1
        self._state[_REVISION] = mx.zeros(self._revision, mx.bool_)

    # The rate

    def _has_plain_rate(self) -> bool:
        """Tell whether the rule's rate is the array in `state`."""
        rate = self._group.settings.get("lr")
        return rate is not None and self._drives_rate() and not rate.is_schedule

    def _drives_rate(self) -> bool:
        return self._is_scaled or self._group.settings["lr"].is_shared

    def _follow_rate(self) -> None:
        if _RATE in self._state and self._has_plain_rate():
            self._group.update(lr=self._state[_RATE])

    def _show_rate(self, step: Array) -> None:
        if (rate := self._group.settings.get("lr")) is not None:
            self._state[_RATE] = mx.array(rate.at(step), mx.float32)

    @property
    def learning_rate(self) -> Array:
        """The rate of the last step. Of several, it is the first, and scales the others."""
        return self._state[_RATE]

    @learning_rate.setter
    def learning_rate(self, value: xo.Scalar) -> None:
        rate = self._group.settings["lr"] if self._is_scaled else rate_of(self._group)
        self._group.update(lr=value)
        self._show_rate(self.step)
        if rate.is_schedule or callable(value):
            self._trace_again()

    # The state

    @property
    def state(self) -> State:
        """The arrays to evaluate, to give `mx.compile`, and to save. It can be set to resume."""
        return self._state

    @state.setter
    def state(self, saved: State) -> None:
        arrays = _flatten(saved)
        if _SWAPPED in self._state:
            raise RuntimeError("load a state outside evaluating(), which ends with the old one")
        if "step" not in arrays or _SWAPPED in arrays:
            raise ValueError("expected an optimizer's state, from outside evaluating()")
        rate = arrays.pop(_RATE, None)
        arrays.pop(_REVISION, None)
        self._load(_regroup(arrays) if "counts" in arrays else self._translate(arrays))
        if rate is not None and self._has_plain_rate():
            self.learning_rate = rate.item()

    def _translate(self, arrays: dict[str, Array]) -> State:
        raise TypeError("a state of MLX's own names no rule: load it into the class that made it")

    def _load(self, state: State) -> None:
        host.unpack(state)  # which checks it
        self._follow_rate()
        self._keep(tree_map(lambda x: host.arrays.copy(x, like=mx.array(0)), state))
        self._binding: Binding | None = None
        self._show_rate(self.step)
        self._trace_again()

    def _keep(self, state: State) -> None:
        own = {key: self._state[key] for key in (_RATE, _REVISION) if key in self._state}
        bare = {name: mx.array(True) for name, slots in state["slots"].items() if not slots}
        self._state.clear()
        self._state.update(state | own | {_BARE: bare})

    def _core_state(self) -> State:
        return {k: x for k, x in self._state.items() if k not in (_RATE, _BARE, _REVISION)}

    # Stepping

    def _bind(self, values: dict[str, Array], wanted: dict[str, Any]) -> tuple[Binding, State]:
        """Bind the parameters that are `wanted` or have a state, and complete that."""
        self._follow_rate()
        state, old = self._core_state(), self._binding
        if old is not None and (old.training is not None or wanted.keys() <= set(old.names)):
            return old, state
        for name in wanted.keys() - values.keys():
            raise ValueError(f"there is a gradient for {parameter(name)}, but no such parameter")
        strangers = state["slots"].keys() - values.keys()
        if old is None and strangers and wanted.keys() - state["slots"].keys():
            raise ValueError(f"the state has {parameter(min(strangers))}. Is it another model's?")
        if not state["slots"]:
            host.check_patterns(self._group.opt, list(values))
        named = {name: values.get(name) for name in (*state["slots"], *wanted)}
        binding = Binding(self._group, named, storage=self._storage, mode="pure")
        # MLX's SGD keeps a buffer even without momentum. Any other slot that is left over is lost.
        may_keep = None if old else "momentum_buffer".__eq__
        state = binding.admit(list(named.values()), state, may_keep)
        self._trace_again()  # or each compiled step would do all this
        return binding, state

    def init(self, parameters: Tree) -> None:
        """Make the state for these parameters now, and not at their first gradients."""
        values = _flatten(parameters)
        self._binding, state = self._bind(values, values)
        self._keep(state)

    def apply_gradients(self, gradients: Tree, parameters: Tree) -> Tree:
        """Return the new parameters, in a tree like `gradients`, or raise and change nothing."""
        if _SWAPPED in self._state:
            raise RuntimeError("cannot step inside evaluating(), with the weights to evaluate")
        grads, values = _flatten(gradients), _flatten(parameters)
        binding, before = self._bind(values, grads)
        params = list(map(values.get, binding.names))
        new, state = binding.step(params, list(map(grads.get, binding.names)), before)
        if not self._has_plain_rate():
            self._show_rate(before["step"])
        self._binding = binding
        self._keep(state)

        # A wrapper such as `Lookahead` also moves parameters that have no gradient.
        triples = zip(binding.names, params, new, strict=True)
        moved = {name: x for name, old, x in triples if name in grads or x is not old}
        if len(moved) > len(grads):
            return tree_unflatten(moved)
        in_order = map(moved.get, grads)
        return tree_map(lambda _: next(in_order), gradients)

    @contextmanager
    def evaluating(self, model: Any) -> Iterator[None]:
        """Let a model hold the weights to evaluate and ship, such as those of `xo.EMA`."""
        if _SWAPPED in self._state:
            raise RuntimeError("the model holds the weights to evaluate already")
        binding, state = self._bind(_flatten(model), {})
        self._binding = binding  # which refuses to step meanwhile

        def write(position: int, value: Array) -> None:
            model.update(tree_unflatten([(binding.names[position], value)]))

        binding.eval(list(map(_flatten(model).get, binding.names)), state, write)
        self._keep(tree_map(mx.array, state) | {_SWAPPED: mx.array(True)})
        swapped, held = model.parameters(), dict(self._state)
        try:
            yield
        finally:
            try:
                mx.eval(model.parameters(), self._state)
            except (ValueError, RuntimeError):  # a refused compiled step leaves its stand-ins
                model.update(swapped)
                self._state.update(held)
            self._keep(binding.train(list(map(_flatten(model).get, binding.names)), state, write))

    def stats(self) -> dict[str, Any]:
        """Return what `xo.stats` does, for `xo.Guarded` and `xo.Monitored`."""
        return xo.stats(self._opt, self._core_state())

    def _export(self, values: dict[str, Array], trained: dict[str, Array]) -> _Run:
        if _SWAPPED in self._state:
            raise RuntimeError("adopt a run outside evaluating(), with the weights to train")
        binding, state = self._bind(values, trained)
        params = {name: values[name] for name in binding.names}
        if self._has_plain_rate():
            self._group.update(lr=self.learning_rate.item())  # which any backend can read
        return self._group.opt, params, binding.copy([*params.values()], state)

    def __xpoptim_bind__(self, params: Any) -> tuple[Binding, list[Array]]:
        self._follow_rate()
        values = _flatten(params or {})
        return Binding(self._group, values, storage=self._storage, mode="pure"), [*values.values()]


def _regroup(arrays: dict[str, Array]) -> State:
    """Return a state from its flat form. `tree_unflatten` has cut the names at their dots."""
    state: State = {"slots": {}}
    for path, x in arrays.items():
        key, _, rest = path.partition(".")
        if key == "slots":
            name, _, slot = rest.rpartition(".")
            state["slots"].setdefault(name, {})[slot] = x
        elif key == _BARE:
            state["slots"][rest] = {}
        elif rest:
            state.setdefault(key, {})[rest] = x
        else:
            state[key] = x
    return state


def wrap(
    opt: xo.Optimizer,
    *,
    state: State | None = None,
    state_dtype: DType = None,
    compensate: Compensate = True,
) -> Wrapped:
    """Put `opt` behind `update` and `apply_gradients`.

    Args:
        state: A state of `opt` from any backend, to go on from.
        state_dtype, compensate: As in `Optimizer.init`.
    """
    group, reference = Group(opt), host.find_reference_rate(opt)
    is_scaled = False
    if reference is not None and (is_scaled := not group.settings["lr"].is_shared):
        group = Group(partial(host.rescale_rates, opt, reference), {"lr": reference})
    optimizer = Wrapped(group, Storage(state_dtype, compensate), is_scaled)
    if state is not None:
        optimizer._load(state)
    return optimizer


class _Named(FromDialect, Wrapped):
    """A class made from a dialect's function. Its arguments are attributes that can be set."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        storage = self._take_storage(keywords)
        arguments = self._given_arguments(args, keywords)
        rate = arguments.pop(_RATE)
        self.__dict__.update(arguments)
        super().__init__(Group(self._make, arguments | {"lr": rate}), storage)

    @classmethod
    def _make(cls, lr: xo.Scalar, **arguments: Any) -> Any:
        return cls._dialect.function(lr, **arguments)

    def _settable(self) -> Sequence[str]:
        return list(self._dialect.signature.parameters)

    def __setattr__(self, name: str, value: Any) -> None:
        is_argument = name != _RATE and name in self._settable()
        if is_argument:
            self._follow_rate()
            self._group.update(**{name: value})
        super().__setattr__(name, value)
        if is_argument:
            self._show_rate(self.step)
            self._trace_again()

    def _translate(self, arrays: dict[str, Array]) -> State:
        step = host.as_count(arrays.pop("step").item(), "the state's step")
        records: dict[str, Record] = {}
        for path, x in arrays.items():
            name, _, key = path.rpartition(".")
            slot, x = like._translate_slot(self._dialect.function.__name__, key, x)
            host.refuse_negative(slot, x, f"the state's {path!r}")
            records.setdefault(name, Record(step, {})).slots[slot] = host.arrays.widen_float16(x)
        return host.pack(step, records)


class SGD(_Named, dialect=like.SGD): ...


class RMSprop(_Named, dialect=like.RMSprop): ...


class Adagrad(_Named, dialect=like.Adagrad): ...


class AdaDelta(_Named, dialect=like.AdaDelta): ...


class Adam(_Named, dialect=like.Adam): ...


class AdamW(_Named, dialect=like.AdamW): ...


class Adamax(_Named, dialect=like.Adamax): ...


class Lion(_Named, dialect=like.Lion): ...


class Muon(_Named, dialect=like.Muon): ...


class Adafactor(_Named, dialect=like.Adafactor):
    def _has_plain_rate(self) -> bool:
        return not self.relative_step and super()._has_plain_rate()


def adopt(model: Any, optimizer: Any) -> _Run:
    """Return `(opt, params, state)` that go on exactly where `optimizer` is, or raise.

    `params` holds the parameters that train or have a state, by name, and `xo.save` writes the
    others with it. `state` is a copy.

    Args:
        model: The module that `optimizer` updates.
        optimizer: One of MLX's own or of this module, or a `MultiOptimizer` of such.
    """
    if not isinstance(model, mlx.nn.Module):
        raise TypeError(f"adopt takes an mlx.nn.Module first, found {type_name(model)}")
    values, left = _flatten(model), _flatten(model.trainable_parameters())
    if type(optimizer) is not mlx.optimizers.MultiOptimizer:
        ours = optimizer if type(optimizer) is Wrapped else _twin(optimizer)
        opt, params, state = ours._export(values, left)
        return opt, host.with_model(params, model), state

    opts: dict[str, xo.Optimizer] = {}
    records: dict[str, Record] = {}
    for member, takes in zip(optimizer.optimizers, optimizer.filters, strict=True):
        share = {name: left.pop(name) for name in list(left) if takes(name, left[name])}
        opt, params, state = _twin(member)._export(values, share)
        opts |= dict.fromkeys(map(glob.escape, params), opt)
        records |= host.unpack(state)[1]
    params = host.with_model({name: values[name] for name in records}, model)
    return xo.Groups(opts), params, host.pack(int(state["step"]), records, [*params.values()])


def _twin(optimizer: Any) -> _Named:
    """Return one of the named classes that is where `optimizer` is."""
    name = type(optimizer).__name__
    if name in like.__all__ and type(optimizer) is globals()[name]:
        return optimizer  # type: ignore[no-any-return]
    if name not in like.__all__ or type(optimizer) is not getattr(mlx.optimizers, name):
        raise TypeError(f"cannot adopt {type_name(optimizer)}: expected one of {like.__all__}")
    kind = globals()[name]
    arguments = {key: getattr(optimizer, key) for key in [*kind._dialect.signature.parameters][1:]}
    rate = private.find_schedule(optimizer) or optimizer.state.get(_RATE)
    twin: _Named = kind(None if arguments.get("relative_step") else rate, **arguments)
    twin.state = optimizer.state
    return twin


stand_in(__name__, mlx.optimizers)
