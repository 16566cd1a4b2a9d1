"""Any optimizer as a Keras optimizer, with each array of its state in a Keras variable."""

import json
import math
import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import keras
import numpy as np

from xpoptim._backends import backend_of, require_array
from xpoptim._checkpoint.values import Recipe, decode, encode
from xpoptim._compose.groups import Groups
from xpoptim._compose.wrappers import paced
from xpoptim._core.fields import host_rates
from xpoptim._core.optimizer import Optimizer
from xpoptim._host import Mode, Stepper, Storage, bind, is_per_array, start, warn_of_unmatched
from xpoptim._state.layout import count_positions
from xpoptim._state.storage import Compensate
from xpoptim._state.tree import flatten
from xpoptim._util.messages import type_name
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array, DType, State
from xpoptim.adapters.keras import _private as private
from xpoptim.adapters.keras._base import Stepped, names_of, rescaled, store
from xpoptim.adapters.keras._private import Variable


def _main(opt: Optimizer) -> Optimizer:
    """Return the optimizer in `opt` whose learning rate Keras should show."""
    if isinstance(opt, Groups):
        inner = [opt.default, *list(opt._walk())[1:]]
    else:
        inner = list(opt._values().values())
    return next((_main(member) for member in inner if isinstance(member, Optimizer)), opt)


def _reference_rate(opt: Optimizer) -> float | None:
    """Return the learning rate for Keras to drive, or None if the rest cannot follow it."""
    members = list(opt._walk())
    rates = [member.__dict__["lr"] for member in members if "lr" in member._fields]
    rate = getattr(_main(opt), "lr", None)
    if any(member._takes_any_change() for member in members):
        return None
    if not isinstance(rate, numbers.Real) or not all(isinstance(r, numbers.Real) for r in rates):
        return None
    return float(rate) if rate or not any(rates) else None


class _Variables:
    """A stepper's arrays as Keras variables, in an order that does not depend on any name.

    Names change between two builds of one model, and Keras saves and loads by position. So the
    counts are kept in the order of the parameters.
    """

    def __init__(
        self,
        optimizer: Stepped,
        stepper: Stepper,
        arrays: list[Array],
        owners: Mapping[str, Variable],
    ) -> None:
        keys, self.skeleton = stepper.keys, stepper.export([None] * len(arrays))
        self._counts = None
        if is_per_array(optimizer.opt):
            self._counts, names = keys.index(("counts",)), self.skeleton["slots"]
            self._by_parameter = np.array([*map(count_positions(names).get, names)], "int32")
        self._variables = []
        for key, x in zip(keys, self._reordered(arrays, False), strict=True):
            name, owner = ".".join(key), owners.get(key[1]) if len(key) > 1 else None
            if (backend := backend_of(x)) is None:
                raise TypeError(
                    f"Keras keeps only arrays from step to step, found {type_name(x)} "
                    f"for {name!r} in the state"
                )
            is_alike = owner is not None and tuple(x.shape) == tuple(owner.shape)
            variable = optimizer.add_variable(
                tuple(x.shape),
                lambda shape, dtype, x=x: keras.ops.cast(x, dtype),
                # Keras's "int" is int32, but for TensorFlow, which cannot put that on a GPU.
                "int" if key in (("step",), ("counts",)) else backend.dtype_name(x),
                name=name.replace("/", "_"),
                **private.beside(owner if is_alike else None),
            )
            self._variables.append(variable)

    def read(self) -> list[Array]:
        return self._reordered([variable.value for variable in self._variables], True)

    def write(self, arrays: Sequence[Array]) -> None:
        for variable, x in zip(self._variables, self._reordered(arrays, False), strict=True):
            store(variable, x)

    def _reordered(self, arrays: Sequence[Array], by_name: bool) -> list[Array]:
        arrays = list(arrays)
        if self._counts is not None:
            order = (
                np.argsort(self._by_parameter).astype("int32") if by_name else self._by_parameter
            )
            arrays[self._counts] = keras.ops.take(arrays[self._counts], order)
        return arrays


class _Settings:
    """Keeps an optimizer's dicts and a state's arrays from Keras's attribute tracking."""

    def __init__(
        self, start: State | None, state_dtype: str | None, compensate: Compensate
    ) -> None:
        self.start = start
        self.state_dtype = state_dtype
        self.compensate = compensate


@stored("KerasWrapped")
@keras.saving.register_keras_serializable("xpoptim")
class Wrapped(Stepped):
    """What `wrap` returns.

    Attributes:
        opt: The optimizer as it was given. `learning_rate` shows what has become of its rate.
    """

    def __init__(
        self,
        opt: Optimizer,
        state: State | None = None,
        state_dtype: DType = None,
        compensate: Compensate = True,
        **options: Any,
    ) -> None:
        reference = _reference_rate(opt)
        super().__init__(**{"learning_rate": reference or 0.0} | options)
        self.opt = opt
        self._reference = reference
        dtype = None if state_dtype is None else keras.backend.standardize_dtype(state_dtype)
        self._settings = _Settings(state, dtype, compensate)

    def build(self, variables: Sequence[Variable]) -> None:
        if not self.built:
            is_tensorflow = keras.config.backend() == "tensorflow"  # `fit` builds in `tf.function`
            with sys.modules["tensorflow"].init_scope() if is_tensorflow else nullcontext():
                self._build(variables)

    def _build(self, variables: Sequence[Variable]) -> None:
        pairs = zip(names_of(variables), variables, strict=True)
        owners = {n: v for n, v in pairs if not private.is_overwritten(v)}
        settings = self._settings
        params = [variable.value for variable in owners.values()]
        warn_of_unmatched(self.opt, list(owners))
        stepper = bind(self.opt, list(owners), params, storage=self._storage)
        state = stepper.export(arrays := start(stepper, params, settings.start))
        super().build(variables)
        if self._memo.undecayed and not is_per_array(self.opt):
            raise ValueError(f"{type(self.opt).__name__} cannot exclude variables from its decay")
        self._held = _Variables(self, stepper, arrays, owners)
        if settings.start is not None and "step" in state:
            private.calls(self).assign(int(state["step"]) * (self.gradient_accumulation_steps or 1))
        settings.start = None

    @property
    def _storage(self) -> Storage:
        return Storage(self._settings.state_dtype, self._settings.compensate)

    def current(self) -> tuple[Optimizer, State]:
        """Return the optimizer at its present learning rate, and its state."""
        opt = self.opt
        if self._reference is not None:
            if not private.is_variable(given := private.given_rate(self)):
                raise ValueError("give the schedule to the wrapped optimizer, not to its wrapper")
            rate = given.numpy()
            if rate != rate.dtype.type(self._reference):
                opt = rescaled(opt, float(rate), self._reference)
        return opt, flatten(self._held.skeleton).rebuild(self._arrays())

    def _arrays(self) -> list[Array]:
        """Return the state, with schedules at `iterations`, which a user may have assigned."""
        arrays = self._held.read()
        if is_per_array(self.opt):
            arrays[0] = keras.ops.cast(self.iterations, "int32") + 0
        return arrays

    def eval(self) -> None:
        """Put the weights to evaluate and ship into the variables, as `fit` does at its end.

        Steps that follow go on from those, unless `train` is called first.
        """
        memo = self._memo
        if (
            not self.built
            or not self.opt._has_eval_weights()
            or memo.swapped_at == int(self.iterations)
        ):
            return
        variables = {memo.names[i]: private.trainables(self)[i] for i in memo.stepped}
        params = {name: keras.ops.stop_gradient(x.value) for name, x in variables.items()}
        with host_rates():
            opt = self._optimizer(getattr(rate := self.learning_rate, "value", rate))
        weights = opt.eval_params(params, flatten(self._held.skeleton).rebuild(self._arrays()))
        memo.training, memo.swapped_at = [], int(self.iterations)
        for name, variable in variables.items():
            if weights[name] is not params[name]:
                memo.training.append(
                    (variable, require_array(params[name], name).copy(params[name]))
                )
                variable.assign(weights[name])

    def train(self) -> None:
        """Undo `eval` exactly, unless there has been a step since."""
        memo = self._memo
        for variable, weights in memo.training if memo.swapped_at == int(self.iterations) else ():
            variable.assign(weights)
        memo.training, memo.swapped_at = [], -1

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        self.eval()
        super().finalize_variable_values(var_list)

    @property
    def weight_decay(self) -> None:
        return None

    @weight_decay.setter
    def weight_decay(self, value: Any) -> None:
        if value is not None:  # Keras would apply it on top of the rule's own
            raise TypeError("set weight_decay in the wrapped optimizer, not in its wrapper")

    def _optimizer(self, learning_rate: Any) -> Optimizer:
        if self._reference is None:
            return self.opt
        return rescaled(self.opt, learning_rate, self._reference)

    def _step(
        self, stepper: Stepper, params: Sequence[Array], grads: Sequence[Array], mode: Mode
    ) -> Sequence[Array]:
        stepper.borrow(self._held.skeleton)
        params, arrays = stepper.step(params, grads, self._arrays(), mode)
        self._held.write(arrays)
        return params

    def _rate_now(self) -> Any:
        if self._reference is not None:
            return super()._rate_now()
        main, rate = _main(paced(self.opt)), math.nan
        if "lr" in main._fields:
            step = keras.ops.convert_to_tensor(self.iterations)
            rate = main._fields["lr"].at(main.__dict__["lr"], step)
        return keras.ops.convert_to_tensor(rate)

    def _check_rate(self, rate: Any) -> None:
        if getattr(self, "_reference", 0.0) is None:
            raise TypeError(
                f"Keras cannot set the learning rate of {self.opt!r}, which has a schedule of its "
                "own, or no plain number to scale"
            )
        super()._check_rate(rate)

    def save_own_variables(self, store: Any) -> None:
        if self._settings.start is not None:
            raise ValueError(
                "the state given to wrap is not in Keras's variables yet, and would be lost: "
                "call optimizer.build(model.trainable_variables) before saving"
            )
        super().save_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        data, schedules = encode(self.opt, lambda x: repr(float(x))), {}
        for position, (node, schedule) in enumerate(_keras_schedules(data, self.opt)):
            node["code"] = key = f"schedule {position}"
            schedules[key] = keras.optimizers.schedules.serialize(schedule)
        return super().get_config() | {
            # As text, so that Keras does not take its dicts for objects of its own.
            "opt": json.dumps(data),
            "schedules": schedules,
            "state_dtype": self._settings.state_dtype,
            "compensate": self._settings.compensate,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        opt = keras.saving.get_registered_object("xpoptim", custom_objects)
        config = dict(config)
        schedules = config.pop("schedules", {})
        if opt is None:
            opt = decode(json.loads(config["opt"]), float, partial(_built, schedules))
        return super().from_config({**config, "opt": opt}, custom_objects)


def _keras_schedules(data: Any, value: Any) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield each of Keras's own schedules in `value`, after the part of `data` that encodes it."""
    match data:
        case {"fields": fields}:
            for key, item in fields.items():
                yield from _keras_schedules(item, getattr(value, key))
        case {"dict": pairs}:
            for (_, item), held in zip(pairs, value.values(), strict=True):
                yield from _keras_schedules(item, held)
        case {"code": name} if name.startswith("keras."):
            if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
                yield data, value


def _built(schedules: Mapping[str, Any], call: Recipe) -> Any:
    if call.name in schedules:
        return keras.optimizers.schedules.deserialize(schedules[call.name])
    if (kind := call.built_in()) is None:
        raise ValueError(
            f"the optimizer holds code, {call.name}, which a file does not. "
            "Load with custom_objects={'xpoptim': opt}."
        )
    return kind(**call.fields)
