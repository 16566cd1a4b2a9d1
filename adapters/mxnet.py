"""MXNet's AdaGrad and its optimizer interface, which updates one array at a time.

>>> import numpy as np
>>> from xpoptim.adapters.mxnet import AdaGrad
>>> optimizer, weight = AdaGrad(learning_rate=0.5, initial_accumulator_value=16), np.ones(1)
>>> state = optimizer.create_state(0, weight)
>>> optimizer.update(0, weight, np.full(1, 3.0), state)
>>> weight.round(6), state
(array([0.7]), array([25.]))
"""

import copy
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

import xpoptim as xo
from xpoptim import host
from xpoptim._compat.tracers import untraced
from xpoptim._util.messages import type_name
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array, DType, State
from xpoptim.adapters._shared import variables as _variables
from xpoptim.adapters._shared.attributes import Tunable
from xpoptim.adapters._shared.binder import FromDialect, refuse_residual
from xpoptim.adapters._shared.settings import as_rate, rate_of
from xpoptim.adapters._shared.variables import Variable, access_to
from xpoptim.host import Binding, Compensate, Group, Storage, arrays
from xpoptim.like import mxnet as like

__all__ = ["AdaGrad", "Optimizer", "wrap"]

_MULTIPLIERS = {"lr": "lr_mult", "weight_decay": "wd_mult"}


class Optimizer(Tunable):
    """What `AdaGrad` and the result of `wrap` share: the multipliers, and the count of updates.

    Attributes:
        num_update: The highest number of updates of any index, from `begin_num_update` on.
    """

    def __init__(
        self,
        param_idx2name: Mapping[Any, str] | None = None,
        begin_num_update: int = 0,
        param_dict: Mapping[Any, Any] | None = None,
    ) -> None:
        self.idx2name = dict(param_idx2name or {})
        self.param_dict = param_dict or {}
        self.num_update = self.begin_num_update = begin_num_update
        self._updates: dict[Hashable, int] = {}
        self.set_lr_mult({})
        self.set_wd_mult({})

    def set_lr_mult(self, args_lr_mult: Mapping[Any, float]) -> None:
        """Replace the multipliers of the learning rate, given by index or by name."""
        self.lr_mult = _multipliers(args_lr_mult, "lr_mult")

    def set_wd_mult(self, args_wd_mult: Mapping[Any, float]) -> None:
        """Replace the multipliers of the weight decay, given by index or by name."""
        self.wd_mult = _multipliers(args_wd_mult, "wd_mult")

    @property
    def learning_rate(self) -> Any:
        """The rate of the latest update, before multipliers. It can be set."""
        return self._rate()

    @learning_rate.setter
    def learning_rate(self, lr: Any) -> None:
        self.set_learning_rate(lr)

    def _rate(self) -> Any:
        return rate_of(self._current(self.num_update)).at(_completed(self.num_update))

    def set_learning_rate(self, lr: Any) -> None:
        """Set the rate, to a number or a schedule."""
        self._group.update(lr=as_rate(lr))

    def create_state(self, index: Hashable, weight: Variable) -> Any:
        """Return the state that `update` needs for this weight."""
        raise NotImplementedError

    def update(self, index: Hashable, weight: Variable, grad: Any, state: Any) -> None:
        """Update `weight` and `state` in place, with a dense gradient or an `xo.RowSparse`.

        Raises:
            TypeError, ValueError: For bad input, before anything is changed.
        """
        untraced(self._update, index, weight, grad, state)

    def create_state_multi_precision(self, index: Hashable, weight: Variable) -> Any:
        """Return the state that `update_multi_precision` needs for this weight."""
        return self.create_state(index, weight)

    def update_multi_precision(
        self, index: Hashable, weight: Variable, grad: Any, state: Any
    ) -> None:
        """The same as `update`: the state says whether rounding errors are carried."""
        self.update(index, weight, grad, state)

    def eval_weight(self, index: Hashable, weight: Variable, state: Any) -> Array:
        """Return the array to evaluate and ship, as `xo.Optimizer.eval_params` does."""
        return _value_of(index, weight)

    def _current(self, number: int) -> Group:
        """Return the hyperparameters for update `number`."""
        return self._group

    def _bind(self, group: Group, index: Hashable, weight: Array, name: str = "") -> Binding:
        """Bind one weight, whose state has no name between updates."""
        factors = {key: self._multiplier(kind, index) for key, kind in _MULTIPLIERS.items()}
        options = {"factors": [factors], "aliases": [self._name(index)], "storage": self._storage}
        return Binding(group, {name: weight}, cpu_counts=True, is_part=True, **options)  # type: ignore[arg-type]

    @property
    def _storage(self) -> Storage:
        return Storage(**vars(self).get("_options", {}))

    def __xpoptim_bind__(self, params: Any) -> tuple[Binding, list[Array]]:
        weights = _variables.by_name([] if params is None else params)
        values = {name: _value_of(name, weight) for name, weight in weights.items()}
        return Binding(self._group, values, storage=self._storage), list(values.values())

    def _name(self, index: Hashable) -> str:
        return str(self.idx2name.get(index, index))

    def _multiplier(self, kind: str, index: Hashable) -> float:
        if index in self.param_dict:
            return float(getattr(self.param_dict[index], kind))
        table = getattr(self, kind)
        return float(table.get(index, table.get(self.idx2name.get(index), 1.0)))

    def _advance(
        self, index: Hashable, weight: Array, grad: Any, state: Any, number: int
    ) -> tuple[Array, int]:
        """Take update `number`. Return the new weight, and the number that it turned out to be."""
        raise NotImplementedError

    def _update(self, index: Hashable, weight: Variable, grad: Any, state: Any) -> None:
        _variables.refuse_traces()
        label = f"weight {index!r}"
        access = access_to(weight, label)
        if grad is None:
            return
        grad = _variables.check_gradient(grad, weight, access, label)
        updates = self._updates.get(index, self.begin_num_update) + 1
        number = max(updates, self.num_update)
        new, self.num_update = self._advance(index, access.read(weight), grad, state, number)
        self._updates[index] = updates
        access.write(weight, new)


def _multipliers(given: Mapping[Any, float], kind: str) -> dict[Any, float]:
    for key, value in given.items():
        if not 0 <= value < float("inf"):
            raise ValueError(f"the {kind} of {key!r} must be in [0, inf), found {value}")
    return dict(given)


def _value_of(index: Hashable, weight: Variable) -> Array:
    return access_to(weight, f"weight {index!r}").read(weight)


def _completed(number: int) -> Array:
    """Return the core's count of steps before update `number`."""
    return np.array(min(max(number - 1, 0), host.MAX_COUNT), np.int32)


def _updatable(x: Array) -> Variable:
    return x if arrays.is_mutable(x) else sys.modules["jax"].new_ref(x)


def _adagrad(lr: xo.Scalar, **arguments: Any) -> xo.Optimizer:
    return like.AdaGrad(learning_rate=lr, **arguments)


class AdaGrad(FromDialect, Optimizer, dialect=like.AdaGrad):
    """Adagrad with ε under the root, and weight decay that stays out of the accumulator.

    The arguments are those of `xo.like.mxnet.AdaGrad`, and `param_dict` may map indices to objects
    with an `lr_mult` and a `wd_mult`. The attributes `lr`, `lr_scheduler`, `wd`, `rescale_grad`,
    `clip_gradient` and `float_stable_eps` are read at each update. A 16-bit weight without a
    residual is rounded at random, unless `compensate` is False.
    """

    _cure = " Each update reads {}."
    _storage_options: ClassVar[dict[str, Any]] = {"compensate": Compensate}

    def __init__(self, *args: Any, **keywords: Any) -> None:
        compensate = self._take_storage(keywords).compensate
        refuse_residual(compensate, "for a residual, pass multi_precision=True")
        self._options = {"compensate": compensate}
        given = self._given_arguments(args, keywords)
        rate, scheduler = given["learning_rate"], given["lr_scheduler"]
        plain: dict[str, Any] = given | {"param_idx2name": None, "param_dict": None}
        plain["learning_rate"] = as_rate(rate)
        self._opt = self._initial = like.AdaGrad(**plain).replace(lr=0.0)
        self.lr = 0.01 if rate is None and scheduler is None else rate
        self.lr_scheduler = None if scheduler is None else like._rebased(scheduler, rate)
        self.wd, self.float_stable_eps = given["wd"], given["eps"]
        self.rescale_grad, self.clip_gradient = given["rescale_grad"], given["clip_gradient"]
        self.multi_precision = given["multi_precision"]
        super().__init__(given["param_idx2name"], given["begin_num_update"], given["param_dict"])

    def _settable(self) -> Sequence[str]:
        return "lr", "lr_scheduler", "wd", "rescale_grad", "clip_gradient", "float_stable_eps"

    def _rate(self) -> Any:
        return super()._rate() if self.lr_scheduler is None else self.lr_scheduler(self.num_update)

    def set_learning_rate(self, lr: Any) -> None:
        if self.lr_scheduler is not None:
            raise ValueError("the learning rate cannot be set, since lr_scheduler gives it")
        super().set_learning_rate(lr)
        self.lr = lr

    @cached_property
    def _group(self) -> Group:
        return Group(_adagrad, {"lr": 0.0})

    def _current(self, number: int, is_sparse: bool = False) -> Group:
        self._group.update(
            lr=as_rate(self.lr) if self.lr_scheduler is None else self.lr_scheduler(number),
            eps=self.float_stable_eps,
            wd=self.wd,
            rescale_grad=self.rescale_grad,
            # In MXNet's sparse kernel alone, a limit of 0 is no limit.
            clip_gradient=self.clip_gradient or None if is_sparse else self.clip_gradient,
        )
        return self._group

    def set_wd_mult(self, args_wd_mult: Mapping[Any, float]) -> None:
        """Replace the multipliers of the weight decay, given by index or by name.

        A name in `param_idx2name` gets 0 by default, unless it ends in `_weight` or `_gamma`.
        """
        spared = {name: 0.0 for name in self.idx2name.values() if not like._is_decayed(name)}
        super().set_wd_mult({**spared, **args_wd_mult})

    def create_state(self, index: Hashable, weight: Variable) -> Variable:
        """Return the accumulator: an array like the weight's, in a `jax.Ref` on JAX."""
        state = self._initial.init(_value_of(index, weight), compensate=False)
        return _updatable(state["slots"][""]["sum"])

    def create_state_multi_precision(self, index: Hashable, weight: Variable) -> Any:
        """With `multi_precision` and a 16-bit weight, pair the accumulator with a residual."""
        state = self._initial.init(_value_of(index, weight), compensate=self.multi_precision)
        accumulator = _updatable(state["slots"][""]["sum"])
        if "residuals" not in state:
            return accumulator
        return accumulator, _updatable(state["residuals"][""])

    def _advance(
        self, index: Hashable, weight: Array, grad: Any, state: Any, number: int
    ) -> tuple[Array, int]:
        is_sparse = isinstance(grad := arrays.as_rows(grad), xo.RowSparse)
        group, step = self._current(number, is_sparse), _completed(number)
        if is_sparse:
            grad, decay = replace(grad, lazy=True), group.scalars(step).get("weight_decay", 0)
            if wd := decay * self._multiplier("wd_mult", index):
                raise ValueError(f"AdaGrad: a sparse gradient needs wd=0, found {wd} for {index!r}")
        held = state if isinstance(state, tuple) else (state,)
        accesses = [access_to(part, f"the state of {index!r}") for part in held]
        accumulator, *residual = (a.read(part) for a, part in zip(accesses, held, strict=True))
        updates = self._updates.get(index, self.begin_num_update)  # for the random bits
        core = host.pack(int(step), {"": host.Record(updates, {"sum": accumulator}, *residual)})
        (weight,), core = self._bind(group, index, weight).step([weight], [grad], core)
        results = [core["slots"][""]["sum"], *core.get("residuals", {}).values()]
        for access, part, result in zip(accesses, held, results, strict=True):
            access.write(part, result)
        return weight, number


@stored("MXNetState")
@dataclass
class _Opaque:
    """One weight's core state, in a box, since a step on JAX replaces it."""

    core: State


@stored("MXNetWrapped")
class _Wrapped(Optimizer):
    _cure = " Under wrap, give it to the rule: rescale_grad is grad_scale there."
    lr = Optimizer.learning_rate

    def __init__(self, opt: xo.Optimizer, options: dict[str, Any], *args: Any) -> None:
        if any(host.walk(opt, xo.Clipped)) or not host.is_made_of_rules(opt):
            raise TypeError(
                f"{opt!r} needs all gradients at once, but MXNet updates one array at a time. "
                "In place of Clipped, call xo.clip_by_global_norm before the updates."
            )
        self._opt, self._options = opt, options
        super().__init__(*args)
        host.check_patterns(opt, list(map(self._name, self.idx2name)))

    def create_state(self, index: Hashable, weight: Variable) -> _Opaque:
        # Made under the weight's name, so that it gets a seed of its own.
        name, value = self._name(index), _value_of(index, weight)
        state = self._bind(self._group, index, value, name).init([value])
        return _Opaque(host.rename_state(self._group.opt, state, {name: ""}))

    def _advance(
        self, index: Hashable, weight: Array, grad: Any, state: Any, number: int
    ) -> tuple[Array, int]:
        # A state that was restored beside a new optimizer knows better how far the run has come.
        number = max(number, int(_unboxed(state)["step"]) + 1)
        binding = self._bind(self._group, index, weight)
        caught_up, core = _catch_up(binding, weight, state.core, number - 1)
        if core is state.core:
            core = core | {"step": _completed(number)}
        (new,), state.core = binding.step([caught_up], [grad], core)
        if caught_up is not weight and arrays.is_mutable(weight):
            arrays.write(weight, new)
            new = weight
        return new, int(state.core["step"])  # another `every` converts the count of calls

    def eval_weight(self, index: Hashable, weight: Variable, state: Any) -> Array:
        value = _value_of(index, weight)
        binding = self._bind(self._group, index, value)
        value, core = _catch_up(binding, value, _unboxed(state), self.num_update)
        return binding.eval_params([value], core)[0]


def _catch_up(binding: Binding, weight: Array, core: State, calls: int) -> tuple[Array, State]:
    """Return a weight and its state after the calls in which only other weights were updated.

    A wrapper's time has passed in those. They are taken on copies, since the step that follows
    may yet be refused. Where they would change nothing, the arguments themselves are returned.
    """
    missed = calls - int(core["step"])
    if missed <= 0 or not core["counts"].any():
        return weight, core
    binding.refresh([weight])
    if not binding.is_timed:
        return weight, core
    weight, core = arrays.copy(weight), copy.deepcopy(core)
    for _ in range(missed):
        (weight,), core = binding.step([weight], [None], core)
    return weight, core


def _unboxed(state: Any) -> State:
    if not isinstance(state, _Opaque):
        raise TypeError(f"state must be what create_state returned, found {type_name(state)}")
    return state.core


def wrap(
    opt: xo.Optimizer,
    *,
    param_idx2name: Mapping[Any, str] | None = None,
    begin_num_update: int = 0,
    state_dtype: DType = None,
    compensate: Compensate = True,
) -> Optimizer:
    """Put `opt` behind `create_state` and `update`. The last two options are `opt.init`'s.

    `Groups` sees the names in `param_idx2name`, or else the indices as strings. Unlike in
    `AdaGrad`, a name does not switch weight decay off.
    """
    options = {"state_dtype": state_dtype, "compensate": compensate}
    return _Wrapped(opt, options, param_idx2name, begin_num_update)
