"""MXNet's AdaGrad and its optimizer interface, which updates one array at a time.

>>> import numpy as np
>>> from xpoptim.adapters.mxnet import AdaGrad
>>> optimizer, weight = AdaGrad(learning_rate=0.5, initial_accumulator_value=16), np.ones(1)
>>> state = optimizer.create_state(0, weight)
>>> optimizer.update(0, weight, np.full(1, 3.0), state)
>>> weight.round(6), state
(array([0.7]), array([25.]))
"""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

import xpoptim as xo
from xpoptim._backends import require_array
from xpoptim._compat.tracers import untraced
from xpoptim._core.optimizer import map_rules
from xpoptim._core.rule import PerArray
from xpoptim._host import Hosted, RuleStepper, Storage, bind, require_optimizer, warn_of_unmatched
from xpoptim._state import sparse
from xpoptim._state.layout import LARGEST, Record, pack, unpack
from xpoptim._state.storage import Compensate
from xpoptim._util.messages import type_name
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array, DType, State
from xpoptim.adapters._shared import variables as _variables
from xpoptim.adapters._shared.attributes import refuse_idle
from xpoptim.adapters._shared.binder import FromDialect
from xpoptim.adapters._shared.settings import as_rate, current
from xpoptim.adapters._shared.variables import Variable, access_to
from xpoptim.like import mxnet as like

__all__ = ["AdaGrad", "Optimizer", "wrap"]


class Optimizer:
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

    def set_learning_rate(self, lr: Any) -> None:
        """Set the rate, to a number or a schedule."""
        raise NotImplementedError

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

    def _hosted(self, params: Any) -> Hosted:
        weights = _variables.by_name([] if params is None else params)
        values = {name: _value_of(name, weight) for name, weight in weights.items()}
        opt = vars(self).get("_opt") or self._initial  # type: ignore[attr-defined]
        return Hosted(opt, values, Storage(**vars(self).get("_options", {})))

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
        grad = _variables.checked_gradient(grad, weight, access, label)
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
    return np.array(min(number - 1, LARGEST), np.int32)


def _updatable(x: Array) -> Variable:
    return x if require_array(x, "the state").is_mutable(x) else sys.modules["jax"].new_ref(x)


_adagrad = lru_cache(maxsize=256)(like.AdaGrad)


class AdaGrad(FromDialect, Optimizer, dialect=like.AdaGrad):
    """Adagrad with ε under the root, and weight decay that stays out of the accumulator.

    The arguments are those of `xo.like.mxnet.AdaGrad`, and `param_dict` may map indices to objects
    with an `lr_mult` and a `wd_mult`. The attributes `lr`, `lr_scheduler`, `wd`, `rescale_grad`,
    `clip_gradient` and `float_stable_eps` are read at each update.
    """

    def __init__(self, *args: Any, **keywords: Any) -> None:
        given = self._given_arguments(args, keywords)
        rate, scheduler = given["learning_rate"], given["lr_scheduler"]
        plain: dict[str, Any] = given | {"param_idx2name": None, "param_dict": None}
        plain["learning_rate"] = as_rate(rate)
        self._initial = like.AdaGrad(**plain).replace(lr=0.0)
        self.lr = 0.01 if rate is None and scheduler is None else rate
        self.lr_scheduler = None if scheduler is None else like._rebased(scheduler, rate)
        self.wd, self.float_stable_eps = given["wd"], given["eps"]
        self.rescale_grad, self.clip_gradient = given["rescale_grad"], given["clip_gradient"]
        self.multi_precision = given["multi_precision"]
        super().__init__(given["param_idx2name"], given["begin_num_update"], given["param_dict"])

    def __setattr__(self, name: str, value: Any) -> None:
        live = ("lr", "lr_scheduler", "wd", "rescale_grad", "clip_gradient", "float_stable_eps")
        cure = f" Each update reads {', '.join(live)}."
        refuse_idle(self, name, vars(self).get("_initial"), live, cure)
        super().__setattr__(name, value)

    @property
    def learning_rate(self) -> float:
        """The rate, before multipliers. A scheduler gives that of the latest update."""
        return self._rate(max(self.num_update, self.lr_scheduler is None))

    @learning_rate.setter
    def learning_rate(self, lr: Any) -> None:
        self.set_learning_rate(lr)

    def set_learning_rate(self, lr: Any) -> None:
        if self.lr_scheduler is not None:
            raise ValueError("the learning rate cannot be set, since lr_scheduler gives it")
        self._initial.replace(lr=as_rate(lr))
        self.lr = lr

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

    def _read(self, key: str, value: Any, number: int) -> float:
        field = self._initial._fields[key]
        return float(field.at(value, _completed(number)))

    def _rate(self, number: int) -> float:
        rate = as_rate(self.lr) if self.lr_scheduler is None else self.lr_scheduler(number)
        return self._read("lr", rate, number)

    def _advance(
        self, index: Hashable, weight: Array, grad: Any, state: Any, number: int
    ) -> tuple[Array, int]:
        wd = self._read("weight_decay", self.wd, number) * self._multiplier("wd_mult", index)
        clip = self.clip_gradient
        clip = None if clip is None else self._read("clip_value", clip, number)
        if isinstance(grad := sparse.from_native(grad), xo.RowSparse):
            if wd:
                raise ValueError(f"AdaGrad: a sparse gradient needs wd=0, found {wd} for {index!r}")
            # In MXNet's sparse kernel alone, a limit of 0 is no limit.
            grad, clip = replace(grad, lazy=True), clip or None
        rule = _adagrad(
            self._read("eps_root", self.float_stable_eps, number),
            learning_rate=self._rate(number) * self._multiplier("lr_mult", index),
            wd=wd,
            rescale_grad=self._read("grad_scale", self.rescale_grad, number),
            clip_gradient=clip,
        )
        held = state if isinstance(state, tuple) else (state,)
        accesses = [access_to(part, f"the state of {index!r}") for part in held]
        name = self._name(index)
        accumulator, *residual = (a.read(part) for a, part in zip(accesses, held, strict=True))
        core = pack(min(number - 1, LARGEST), {name: Record(0, {"sum": accumulator}, *residual)})
        params, core = rule.step({name: weight}, {name: grad}, core, inplace=True)
        results = [core["slots"][name]["sum"], *core.get("residuals", {}).values()]
        for access, part, result in zip(accesses, held, results, strict=True):
            access.write(part, result)
        return params[name], number


@stored("MXNetState")
@dataclass
class _Opaque:
    """One weight's core state, in a box, since a step on JAX replaces it."""

    core: State


@stored("MXNetWrapped")
class _Wrapped(Optimizer):
    def __init__(self, opt: xo.Optimizer, options: dict[str, Any], *args: Any) -> None:
        clips = any(isinstance(member, xo.Clipped) for member in require_optimizer(opt)._walk())
        if clips or not isinstance(opt, PerArray):
            raise _needs_all(opt)
        self._opt, self._options = opt, options
        super().__init__(*args)
        warn_of_unmatched(opt, list(map(self._name, self.idx2name)))

    def __setattr__(self, name: str, value: Any) -> None:
        cure = " Under wrap, give it to the rule: rescale_grad is grad_scale there."
        refuse_idle(self, name, vars(self).get("_opt"), (), cure)
        super().__setattr__(name, value)

    @property
    def learning_rate(self) -> Any:
        """The rate of the latest update, before multipliers."""
        return current(self._opt, "lr", _completed(max(self.num_update, 1)))

    @learning_rate.setter
    def learning_rate(self, lr: Any) -> None:
        self.set_learning_rate(lr)

    lr = learning_rate

    def set_learning_rate(self, lr: Any) -> None:
        self._opt = self._opt.replace(lr=as_rate(lr))

    def create_state(self, index: Hashable, weight: Variable) -> _Opaque:
        value = _value_of(index, weight)
        rule = self._opt._assign([self._name(index)], [value])[0]
        state = (rule or xo.SGD()).init(value, **self._options)
        # The counters stay on the host, where each update reads and sets the step.
        return _Opaque(pack(0, unpack(state, wait=True)[1]))

    def _advance(
        self, index: Hashable, weight: Array, grad: Any, state: Any, number: int
    ) -> tuple[Array, int]:
        # A state that was restored beside a new optimizer knows better how far the run has come.
        number = max(number, int(_unboxed(state)["step"]) + 1)
        names, step = [self._name(index)], _completed(number)
        if self._opt._clips(names, [weight]):
            raise _needs_all(self._opt)
        if (rule := self._opt._assign(names, [weight])[0]) is None:
            return weight, number
        for key, kind in (("lr", "lr_mult"), ("weight_decay", "wd_mult")):
            multiplier = self._multiplier(kind, index)
            if multiplier != 1:
                rule = _multiplied(rule, key, multiplier, step)
        core = state.core | {"step": step}
        if isinstance(stepper := bind(rule, [""], [weight]), RuleStepper):
            stepper.is_part = True
            (weight,), state.core = stepper.step_state([weight], [grad], core, "inplace")
        else:
            weight, state.core = rule.step(weight, grad, core, inplace=True)
        return weight, number

    def eval_weight(self, index: Hashable, weight: Variable, state: Any) -> Array:
        value, core = _value_of(index, weight), _unboxed(state)
        rule = self._opt._assign([self._name(index)], [value])[0]
        return value if rule is None else rule.eval_params(value, core)


def _unboxed(state: Any) -> State:
    if not isinstance(state, _Opaque):
        raise TypeError(f"state must be what create_state returned, found {type_name(state)}")
    return state.core


def _multiplied(rule: xo.Rule, key: str, multiplier: float, step: Array) -> xo.Rule:
    """Multiply a scalar in `rule`, and in each rule inside it, by its own value there."""

    def changes(member: xo.Optimizer) -> dict[str, Any]:
        value = getattr(member, key, None)
        return {} if value is None else {key: member._fields[key].at(value, step) * multiplier}

    return map_rules(rule, changes)


def _needs_all(opt: xo.Optimizer) -> TypeError:
    return TypeError(
        f"{opt!r} needs all gradients at once, but MXNet updates one array at a time. "
        "In place of Clipped, call xo.clip_by_global_norm before the updates."
    )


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
