"""Keras's own optimizers: their variables as the core's slots, and their settings as a dialect."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import keras

import xpoptim as xo
from xpoptim._compat import keras as private
from xpoptim._compat.keras import Variable
from xpoptim._util.typing import Array, Shape, State
from xpoptim.adapters._shared.binder import Binder, refuse_residual
from xpoptim.adapters.keras._base import Source, Stepped, store
from xpoptim.host import NATIVE, Binding, Compensate, Record, arrays, pack, refuse_negative
from xpoptim.like import keras as dialect

LOOP_OPTIONS = (
    *("clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor", "name"),
    *("use_ema", "ema_momentum", "ema_overwrite_frequency", "gradient_accumulation_steps"),
)
"""The arguments that Keras's base class acts on, around the update."""


def kind_of(optimizer: Any) -> str | None:
    """Name the class of Keras that `optimizer` is or derives from."""
    natives = (
        base.__name__ for base in type(optimizer).__mro__ if base.__module__.startswith("keras.")
    )
    return next((name for name in natives if name in private.SLOTS), None)


@cache
def _own_arguments(kind: str) -> list[str]:
    listed = inspect.signature(getattr(dialect, kind)).parameters
    return [key for key in listed if key not in (*LOOP_OPTIONS, "learning_rate")]


def source_of(optimizer: Any) -> Source:
    """Return the dialect's function, and the attributes that `optimizer` has now for it."""
    kind: Any = kind_of(optimizer)
    arguments = {k: getattr(optimizer, k) for k in _own_arguments(kind) if hasattr(optimizer, k)}
    return lambda lr, **rest: getattr(dialect, kind)(lr, **rest), arguments


def describe(optimizer: Any, learning_rate: Any) -> xo.Optimizer:
    source, arguments = source_of(optimizer)
    return source(learning_rate, **arguments)


class Link(NamedTuple):
    """A slot that is a variable, times `factor` and in `shape` where those are given."""

    variable: Variable
    factor: float | None = None
    shape: Shape | None = None

    def read(self) -> Array:
        x = self.variable.value
        x = x if self.factor is None else x * self.factor
        return x if self.shape is None else keras.ops.reshape(x, self.shape)

    def write(self, x: Array) -> None:
        x = x if self.shape is None else keras.ops.reshape(x, self.variable.shape)
        store(self.variable, x if self.factor is None else x / self.factor)


def _links(optimizer: Any, kind: str, index: int) -> dict[str, Link]:
    shape = tuple(private.trainables(optimizer)[index].shape)
    found = {slot: Link(x) for slot, x in private.slot_variables(optimizer, kind, index).items()}
    if kind == "SGD":  # Keras accumulates the change, and the rule the descent
        return {slot: link._replace(factor=-1.0) for slot, link in found.items()}
    if kind == "Nadam":  # one product serves all variables: the factor gives each its own copy
        return found | {"mu_product": found["mu_product"]._replace(factor=1.0)}
    if kind == "Muon" and "exp_avg_sq" not in found:  # Keras sums, and the rule averages
        return {"momentum_buffer": found["exp_avg"]._replace(factor=1 - optimizer.momentum)}
    if kind == "Adafactor" and len(shape) > 1 and 0 not in shape:
        return {
            "row_var": found["row_var"]._replace(shape=(*shape[:-1], 1)),
            "col_var": found["col_var"]._replace(shape=(*shape[:-2], 1, shape[-1])),
        }
    return {"variance": found["variance"]} if kind == "Adafactor" else found


def links(optimizer: Any, indices: Mapping[str, int]) -> dict[str, dict[str, Link]]:
    """Return the slots of some trainable variables, given their positions by name."""
    kind = kind_of(optimizer)
    assert kind is not None
    return {name: _links(optimizer, kind, index) for name, index in indices.items()}


def state_of(optimizer: Any, linked: Mapping[str, Mapping[str, Link]]) -> State:
    """Return the core's state. Keras has one count, and so every parameter gets that."""
    count = keras.ops.cast(optimizer.iterations, "int32")
    slots = {n: {slot: link.read() for slot, link in x.items()} for n, x in linked.items()}
    if kind_of(optimizer) == "ScheduleFreeAdamW":  # each step has weight 1, whatever its rate
        for held in slots.values():
            is_double = keras.backend.standardize_dtype(held["z"].dtype) == "float64"
            total = keras.ops.cast(count, "float64" if is_double else "float32")
            held |= {"weight_sum": total, "lr_max": 0 * total}
    return pack(count, {name: Record(count, held) for name, held in slots.items()})


class Named(Stepped):
    """Goes before a class of Keras, which keeps its arguments, variables and configuration."""

    def __init_subclass__(cls) -> None:
        if cls.update_step is not Stepped.update_step:
            raise TypeError(
                f"{cls.__name__} overrides update_step, which a step over all variables never "
                "calls. Derive it from Keras's own class, or give an xo.Rule to wrap"
            )
        if cls.__module__ == "xpoptim.adapters.keras":
            native = getattr(keras.optimizers, cls.__name__)
            cls._native = Binder(partial(native.__init__, None), ValueError)
            cls.__signature__ = cls._native.signature
            cls.__doc__ = getattr(dialect, cls.__name__).__doc__
            keras.saving.register_keras_serializable("xpoptim")(cls)

    def __init__(
        self, *args: Any, compensate: Compensate = NATIVE.compensate, **kwargs: Any
    ) -> None:
        if compensate != "stochastic":  # which is what None does
            cure = "Give an optimizer of xpoptim to wrap"
            refuse_residual(compensate, f"Keras's variables have no room for a residual. {cure}")
        self._native.arguments(
            type(self).__name__, args, {k: kwargs[k] for k in kwargs if k != "decay"}
        )
        super().__init__(*args, **kwargs)
        describe(self, 0.0)  # for its checks
        if compensate is False:
            self._memo.storage = NATIVE._replace(compensate=False)

    def get_config(self) -> dict[str, Any]:
        is_default = self._memo.storage == NATIVE  # then Keras's own class takes the configuration
        return super().get_config() | ({} if is_default else {"compensate": False})

    def build(self, variables: Sequence[Variable]) -> None:
        for variable in filter(arrays.is_complex, variables):
            raise TypeError(
                f"{variable.path} is {variable.dtype}, for which Keras's optimizers have no "
                "meaning: give an optimizer of xpoptim to wrap"
            )
        super().build(variables)

    def add_variable(
        self, shape: Shape, initializer: Any = "zeros", dtype: Any = None, *args: Any, **kwargs: Any
    ) -> Variable:
        # g² underflows in float16. The base class makes its own variables before it is `built`.
        dtype = "float32" if dtype == "float16" and self.built else dtype
        return super().add_variable(shape, initializer, dtype, *args, **kwargs)

    _source = source_of

    def _check_fit(self, values: Sequence[Array]) -> None:
        super()._check_fit(values)
        # Keras loads by position, so SGD's momentum has the place of RMSprop's squares.
        loaded = dict(zip(map(id, self.variables), values, strict=True))
        for held in links(self, {str(i): i for i in self._memo.stepped}).values():
            for slot, (variable, *_) in held.items():
                value = keras.ops.convert_to_numpy(loaded[id(variable)][...])
                refuse_negative(slot, value, f"the value for {variable.path}")

    def _step(self, binding: Binding, params: list[Array], grads: list[Array]) -> Sequence[Array]:
        linked = links(self, dict(zip(binding.names, self._memo.stepped, strict=True)))
        new, state = binding.step(params, grads, state_of(self, linked))
        results = {
            id(link.variable): (link, state["slots"][name][slot])
            for (name, held), grad in zip(linked.items(), grads, strict=True)
            for slot, link in held.items()
            if grad is not None
        }
        for link, value in results.values():
            link.write(value)
        return new
