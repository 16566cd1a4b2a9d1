"""Any optimizer as a Keras optimizer, with each array of its state in a Keras variable."""

import json
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from xpoptim._backends import backend_of
from xpoptim._checkpoint.values import Call, decode, encode
from xpoptim._engine.form import value_at
from xpoptim._groups import Groups
from xpoptim._messages import type_name
from xpoptim._optimizer import Optimizer
from xpoptim._rule import is_per_array
from xpoptim._tree import flatten
from xpoptim._typing import Array, DType, State
from xpoptim.adapters._carry import initial
from xpoptim.adapters._keras_base import Adjusted, Stepped, Variable, names_of, rescaled, store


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


class _Store:
    """The state, as Keras variables in an order that does not depend on the parameters' names.

    Those change between two builds of one model, and Keras saves and loads by position.
    """

    def __init__(self, optimizer: "Wrapped", state: State, owners: Mapping[str, Variable]) -> None:
        self._order = None
        layouts = {}
        if is_per_array(optimizer.opt):
            names = list(state["slots"])
            self._order = np.array(sorted(range(len(names)), key=names.__getitem__), "int32")
            state = self._permuted(state, np.argsort(self._order))
            for name, slots in state["slots"].items():
                for x in (*slots.values(), state.get("residuals", {}).get(name)):
                    if x is not None and tuple(x.shape) == tuple(owners[name].shape):
                        layouts[id(x)] = getattr(owners[name], "_layout", None)
        tree = flatten(state)
        self._variables = {}
        for name, x in zip(tree.names, tree.leaves, strict=True):
            if (backend := backend_of(x)) is None:
                raise TypeError(
                    f"Keras keeps only arrays from step to step, found {type_name(x)} "
                    f"for {name!r} in the state"
                )
            self._variables[name] = optimizer.add_variable(
                tuple(x.shape),
                lambda shape, dtype, x=x: x,
                backend.dtype_name(x),
                layout=layouts.get(id(x)),
                name=name.replace("/", "_"),
            )
        self._tree = flatten(tree.rebuild(tree.names))  # the same nest, holding no array

    def read(self) -> State:
        state: State = self._tree.rebuild([self._variables[n].value for n in self._tree.names])
        return state if self._order is None else self._permuted(state, self._order)

    def write(self, state: State) -> None:
        tree = flatten(
            state if self._order is None else self._permuted(state, np.argsort(self._order))
        )
        for name, x in zip(tree.names, tree.leaves, strict=True):
            store(self._variables[name], x)

    @staticmethod
    def _permuted(state: State, order: Array) -> State:
        return state | {
            "counts": keras.ops.convert_to_tensor(state["counts"])[order.astype("int32")]
        }


class _Settings:
    """Keeps an optimizer's dicts and a state's arrays from Keras's attribute tracking."""

    def __init__(self, start: State | None, state_dtype: str | None, compensate: bool) -> None:
        self.start = start
        self.state_dtype = state_dtype
        self.compensate = compensate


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
        compensate: bool = True,
        **options: Any,
    ) -> None:
        reference = _reference_rate(opt)
        super().__init__(**{"learning_rate": reference or 0.0} | options)
        self.opt = opt
        self._reference = reference
        dtype = None if state_dtype is None else keras.backend.standardize_dtype(state_dtype)
        self._settings = _Settings(state, dtype, compensate)

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        pairs = zip(names_of(variables), variables, strict=True)
        owners = {n: v for n, v in pairs if not self._overwrite_variable_with_gradient(v)}
        settings = self._settings
        params = {name: keras.ops.stop_gradient(v.value) for name, v in owners.items()}
        state = initial(self.opt, params, settings.start, settings.state_dtype, settings.compensate)
        super().build(variables)
        if self._memo.undecayed and not is_per_array(self.opt):
            raise ValueError(f"{type(self.opt).__name__} cannot exclude variables from its decay")
        self._store = _Store(self, state, owners)
        if settings.start is not None and "step" in state:
            self._iterations.assign(int(state["step"]) * (self.gradient_accumulation_steps or 1))
        settings.start = None

    def current(self) -> tuple[Optimizer, State]:
        """Return the optimizer at its present learning rate, and its state."""
        opt = self.opt
        if self._reference is not None:
            if not isinstance(self._learning_rate, keras.Variable):
                raise ValueError("give the schedule to the wrapped optimizer, not to its wrapper")
            rate = self._learning_rate.numpy()
            if rate != rate.dtype.type(self._reference):
                opt = rescaled(opt, float(rate), self._reference)
        return opt, self._state()

    def _state(self) -> State:
        """Return the state, with schedules at `iterations`, which a user may have assigned."""
        state = self._store.read()
        if is_per_array(self.opt):
            state["step"] = keras.ops.cast(self.iterations, "int32") + 0
        return state

    @property
    def weight_decay(self) -> None:
        return None

    @weight_decay.setter
    def weight_decay(self, value: Any) -> None:
        if value is not None:  # Keras would apply it on top of the rule's own
            raise TypeError("set weight_decay in the wrapped optimizer, not in its wrapper")

    def _optimizer(self, learning_rate: Any) -> Optimizer:
        opt, reference = self.opt, self._reference
        rate = None if reference is None else learning_rate
        if is_per_array(opt):
            undecayed = self._memo.undecayed
            return Adjusted(inner=opt, undecayed=undecayed, rate=rate, reference=reference or 0.0)
        return opt if reference is None else rescaled(opt, rate, reference)

    def _step(
        self, opt: Optimizer, params: dict[str, Array], grads: dict[str, Array], inplace: bool
    ) -> dict[str, Array]:
        if not isinstance(opt, Adjusted):  # a whole-model method sees the whole model
            pairs = zip(self._memo.names, self._trainable_variables, strict=True)
            params = {n: v.value for n, v in pairs if not self._overwrite_variable_with_gradient(v)}
            grads = dict.fromkeys(params) | grads
        params, state = opt.step(params, grads, self._state(), inplace=inplace)
        self._store.write(state)
        return dict(params)

    def _get_current_learning_rate(self) -> Any:
        if self._reference is not None:
            return super()._get_current_learning_rate()
        main, rate = _main(self.opt), math.nan
        if "lr" in main._fields:
            step = keras.ops.convert_to_tensor(self.iterations)
            rate = value_at(main._fields["lr"], main.__dict__["lr"], step)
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


def _built(schedules: Mapping[str, Any], call: Call) -> Any:
    if call.name in schedules:
        return keras.optimizers.schedules.deserialize(schedules[call.name])
    if (kind := call.built_in()) is None:
        raise ValueError(
            f"the optimizer holds code, {call.name}, which a file does not. "
            "Load with custom_objects={'xpoptim': opt}."
        )
    return kind(**call.fields)
