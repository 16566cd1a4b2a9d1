"""Any optimizer as a Keras optimizer, with each array of its state in a Keras variable."""

import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import keras
import numpy as np

import xpoptim as xo
from xpoptim import host
from xpoptim._compat import keras as private
from xpoptim._compat.keras import Variable
from xpoptim._compat.module_names import name_variables
from xpoptim._util.messages import type_name
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array, DType, State
from xpoptim._util.words import read_kernel_name
from xpoptim.adapters.keras._base import Source, Stepped, store
from xpoptim.adapters.keras._evaluation import Swapping, take_over
from xpoptim.host import Binding, Compensate, Group, Storage
from xpoptim.like import keras as dialect

_EVERY = "accumulates_every"  # in a file, beside Keras's numbered variables


def _find_outputs(name: str, rank: int) -> tuple[int, ...]:
    """Keras has the outputs of a matrix last. What has more axes must be a kernel to be read."""
    is_known = rank == 2 or (rank > 2 and name.endswith("kernel"))
    return read_kernel_name(name.split("."), rank) if is_known else ()


class _Variables:
    """A binding's arrays as Keras variables, in an order that does not depend on any name.

    Names change between two builds of one model, and Keras saves and loads by position. So the
    counts are kept in the order of the parameters.
    """

    def __init__(
        self, optimizer: Stepped, binding: Binding, state: State, owners: Mapping[str, Variable]
    ) -> None:
        arrays = binding.borrow(state)
        keys, self.skeleton = binding.keys, binding.export([None] * len(arrays))
        self._counts = None
        if not binding.is_whole:
            self._counts = keys.index(("counts",))
            self._by_name = np.argsort(list(state["slots"])).astype("int32")
        self._variables = []
        for key, x in zip(keys, self._reordered(arrays, False), strict=True):
            name, owner = ".".join(key), owners.get(key[1]) if len(key) > 1 else None
            if host.arrays.library(x) is None:
                raise TypeError(
                    f"Keras keeps only arrays from step to step, found {type_name(x)} "
                    f"for {name!r} in the state"
                )
            is_alike = owner is not None and tuple(x.shape) == tuple(owner.shape)
            variable = optimizer.add_variable(
                tuple(x.shape),
                lambda shape, dtype, x=x: keras.ops.cast(x, dtype),
                # Keras's "int" is int32, but for TensorFlow, which cannot put that on a GPU.
                "int" if key in (("step",), ("counts",)) else host.arrays.spec(x)[0],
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
            order = self._by_name if by_name else np.argsort(self._by_name).astype("int32")
            arrays[self._counts] = keras.ops.take(arrays[self._counts], order)
        return arrays


@stored("KerasWrapped")
@keras.saving.register_keras_serializable("xpoptim")
class Wrapped(Swapping):
    """What `wrap` returns.

    Attributes:
        opt: The optimizer as it was given. `learning_rate` shows what has become of its rate.
    """

    def __init__(
        self,
        opt: xo.Optimizer,
        state: State | None = None,
        state_dtype: DType = None,
        compensate: Compensate = True,
        **options: Any,
    ) -> None:
        opt, factor = dialect._split_loss_scale(opt)  # Keras scales the loss, and undoes that
        if factor is not None:
            if options.get("loss_scale_factor") not in (None, factor):
                raise ValueError(f"loss_scale_factor is {factor} in opt: give it only once")
            options["loss_scale_factor"] = factor
        reference = host.find_reference_rate(opt)
        super().__init__(**{"learning_rate": reference or 0.0} | options)
        self.opt = opt
        self._reference = reference
        dtype = None if state_dtype is None else keras.backend.standardize_dtype(state_dtype)
        self._memo.start, self._memo.storage = state, Storage(dtype, compensate)
        if state is not None:
            private.surround_model_methods({"save_own_variables": _building})
        if Group(opt).has_eval_weights:
            self._start_swapping()

    def build(self, variables: Sequence[Variable]) -> None:
        if not self.built:
            is_tensorflow = keras.config.backend() == "tensorflow"  # `fit` builds in `tf.function`
            with sys.modules["tensorflow"].init_scope() if is_tensorflow else nullcontext():
                self._build(variables)

    def _build(self, variables: Sequence[Variable]) -> None:
        names = name_variables(variables)
        if len(self._memo.saved_names) == len(names):  # Keras numbers unnamed layers anew
            self._memo.aliases = dict(zip(names, self._memo.saved_names, strict=True))
        pairs = zip(names, variables, strict=True)
        owners = {n: v for n, v in pairs if not private.is_overwritten(v)}
        memo, params = self._memo, {name: x.value for name, x in owners.items()}
        binding = Binding(self.opt, params, storage=memo.storage, **self._describe(params))
        state = binding.init(list(params.values()), memo.start)
        super().build(variables)
        if self._memo.undecayed and binding.is_whole:
            raise ValueError(f"{type(self.opt).__name__} cannot exclude variables from its decay")
        self._held = _Variables(self, binding, state, owners)
        if memo.start is not None and "step" in state:
            private.calls(self).assign(int(state["step"]) * (self.gradient_accumulation_steps or 1))
            if self._swaps:  # a state does not say which of its weights the variables hold
                self._mode.given_at = self._calls()
        memo.start = None

    def _describe(self, params: Mapping[str, Array]) -> dict[str, Any]:
        aliases = [self._memo.aliases.get(name, name) for name in params]
        pairs = zip(aliases, params.values(), strict=True)
        return {"aliases": aliases, "outputs": [_find_outputs(x, len(y.shape)) for x, y in pairs]}

    def current(self) -> tuple[xo.Optimizer, State]:
        """Return the optimizer at its present learning rate, and its state."""
        opt = self.opt
        if self._reference is not None:
            if not private.is_variable(given := private.given_rate(self)):
                raise ValueError("give the schedule to the wrapped optimizer, not to its wrapper")
            rate = given.numpy()
            if rate != rate.dtype.type(self._reference):
                opt = host.rescale_rates(opt, self._reference, float(rate))
        return opt, self._state()

    def stats(self) -> dict[str, Any]:
        """Return what `xo.stats` does, for `xo.Guarded` and `xo.Monitored`."""
        return xo.stats(self.opt, self._state() if self.built else {})

    def _state(self) -> State:
        """Return the state, with schedules at `iterations`, which a user may have assigned."""
        state: State = host.flatten(self._held.skeleton).rebuild(self._held.read())
        # Keras also counts the calls that a guard has skipped.
        if not host.needs_whole_model(self.opt) and not Group(self.opt).is_guarded:
            state["step"] = keras.ops.cast(self.iterations, "int32") + 0
        return state

    def _put_state(self, state: State) -> None:
        binding, params = self._bind(self._stepped(), self.learning_rate)
        binding.refresh(params)
        self._held.write(binding.borrow(state))

    @property
    def weight_decay(self) -> None:
        return None

    @weight_decay.setter
    def weight_decay(self, value: Any) -> None:
        if value is not None:  # Keras would apply it on top of the rule's own
            raise TypeError("set weight_decay in the wrapped optimizer, not in its wrapper")

    def _source(self) -> Source:
        if self._reference is None:  # the rates are the optimizer's own
            return (lambda opt, lr: opt), {"opt": self.opt}
        return host.rescale_rates, {"opt": self.opt, "reference": self._reference}

    def _step(self, binding: Binding, params: list[Array], grads: list[Array]) -> Sequence[Array]:
        binding.refresh(params)
        new, held = binding.step_flat(params, grads, binding.borrow(self._state()))
        self._held.write(self._constrain_copies(binding, params, list(held)))
        return new

    def _constrain_copies(self, binding: Binding, params: list[Array], held: list[Array]) -> Any:
        """Give the state's copies of a weight its constraint, or they would run away from it."""
        constraints = [variable.constraint for variable in self._stepped().values()]
        if binding.is_whole or not any(constraints):
            return held
        places = {key: place for place, key in enumerate(binding.keys)}
        for member, constraint in zip(binding.members(params), constraints, strict=True):
            for slot in member.copies() if constraint and member.rule else ():
                place = places["slots", member.name, slot]
                held[place] = constraint(held[place])
        return held

    def _rate_now(self) -> Any:
        if self._reference is not None:
            return super()._rate_now()
        group, step = Group(self.opt), keras.ops.convert_to_tensor(self.iterations)
        if group.is_guarded and self.built:
            step = self._state()["step"]
        rate = group.settings.get("lr")
        return keras.ops.convert_to_tensor(math.nan if rate is None else rate.at(step))

    def _check_rate(self, rate: Any, signed: bool = False) -> None:
        if getattr(self, "_reference", 0.0) is None:
            raise TypeError(
                f"Keras cannot set the learning rate of {self.opt!r}, which has a schedule of its "
                "own, or no plain number to scale"
            )
        super()._check_rate(rate, signed)

    def save_own_variables(self, store: Any) -> None:
        if self._memo.start is not None:
            raise ValueError(
                "the state given to wrap is not in Keras's variables yet, and would be lost: "
                "call optimizer.build(model.trainable_variables) before saving"
            )
        super().save_own_variables(store)
        if self.built and (windows := host.list_windows(self.opt)):
            store[_EVERY] = np.array(windows)

    def load_own_variables(self, store: Any) -> None:
        if self.built and _EVERY in list(store.keys()):
            host.check_windows(self.opt, np.array(store[_EVERY]))
        super().load_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        schedules: dict[str, Any] = {}

        def name_code(code: Any) -> str | None:
            is_keras = type(code).__module__.startswith("keras.")
            if not (is_keras and isinstance(code, keras.optimizers.schedules.LearningRateSchedule)):
                return None
            key = f"schedule {len(schedules)}"
            schedules[key] = keras.optimizers.schedules.serialize(code)
            return key

        data, memo = host.to_json(self.opt, name_code), self._memo
        names = [memo.aliases.get(name, name) for name in memo.names]
        return super().get_config() | {
            # As text, so that Keras does not take its dicts for objects of its own.
            "opt": json.dumps(data),
            "schedules": schedules,
            "names": names or memo.saved_names,
            "state_dtype": self._memo.storage.state_dtype,
            "compensate": self._memo.storage.compensate,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        opt = keras.saving.get_registered_object("xpoptim", custom_objects)
        config = dict(config)
        schedules, names = config.pop("schedules", {}), config.pop("names", [])
        if config.get("state_dtype") == "float16":  # no slot is made so: the saved ones are widened
            config["state_dtype"] = "float32"

        def find_code(name: str) -> Any:
            if name not in schedules:
                raise ValueError(
                    f"the optimizer holds code, {name}, which a file does not. "
                    "Load with custom_objects={'xpoptim': opt}."
                )
            return keras.optimizers.schedules.deserialize(schedules[name])

        if opt is None:
            opt = host.from_json(json.loads(config["opt"]), find_code)
        optimizer = super().from_config({**config, "opt": opt}, custom_objects)
        optimizer._memo.saved_names = list(names)
        return optimizer


@contextmanager
def _building(model: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """Put a given state into variables as a save begins. Keras has emptied the file by then."""
    outer = getattr(model, "optimizer", None)
    inner = getattr(outer, "inner_optimizer", outer)
    if isinstance(inner, Wrapped) and inner._memo.start is not None and model.built:
        take_over(model)
        model.optimizer.build(model.trainable_variables)
    yield
