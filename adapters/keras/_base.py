"""What the named Keras optimizers and `wrap` share: one step of the core over all variables."""

import math
import numbers
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

import keras

import xpoptim as xo
from xpoptim._compat import keras as private
from xpoptim._compat.keras import Variable, trainables
from xpoptim._compat.module_names import name_variables
from xpoptim._compat.tracers import unconverted
from xpoptim._util.lists import pick
from xpoptim._util.typing import Array, State
from xpoptim.host import NATIVE, Binding, Group, Mode, arrays

Source = tuple[Callable[..., xo.Optimizer], dict[str, Any]]
"""A function of `lr` and of some more arguments, and the values of those."""

_BACKENDS = ("jax", "tensorflow", "torch")


def store(variable: Variable, value: Array) -> None:
    """Assign `value`, unless an in-place step has already written it."""
    if value is not variable.value:
        variable.assign(value)


def decay_factors(names: Iterable[str], undecayed: Container[str]) -> list[dict[str, float]]:
    return [{"weight_decay": 0.0} if name in undecayed else {} for name in names]


class _Memo:
    """Holds lists where Keras, which tracks and saves an optimizer's own, does not look."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.saved_names: list[str] = []  # by which patterns knew the variables, before a load
        self.aliases: dict[str, str] = {}
        self.stepped: list[int] = []  # the positions of the variables that the optimizer steps
        self.undecayed: frozenset[str] = frozenset()
        self.saved_undecayed: list[list[Any]] = []
        self.start: State | None = None  # to go on from, until there are variables for it
        self.storage = NATIVE
        self.group: Group | None = None


class Stepped(private.Hooked):
    """Keras still clips, accumulates and averages. The update itself goes to the core."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if keras.config.backend() not in _BACKENDS:
            raise ValueError(
                f"xpoptim runs on Keras's {', '.join(_BACKENDS)} backends, "
                f"found {keras.config.backend()}"
            )
        super().__init__(*args, **kwargs)
        self._memo = _Memo()
        self._check_rate(kwargs.get("learning_rate", args[0] if args else None))

    def _source(self) -> Source:
        raise NotImplementedError

    def _step(self, binding: Binding, params: list[Array], grads: list[Array]) -> Sequence[Array]:
        """Step, update this optimizer's variables, and return the new parameters."""
        raise NotImplementedError

    def _bind(
        self, variables: Mapping[str, Variable], rate: Any, alone: bool = False
    ) -> tuple[Binding, list[Array]]:
        """Return what to step with now, and the variables' values."""
        memo, (source, arguments) = self._memo, self._source()
        # A copy, since a variable changes in place, and other rates may be multiples of it.
        arguments["lr"] = rate.value * 1 if private.is_variable(rate) else rate
        group = memo.group or Group(source, arguments, signed=True)
        group.update(**arguments)
        if keras.config.backend() == "torch":  # the others trace a step once, and keep no tracer
            memo.group = group
        # Keras's own `weight_decay` acts in `apply`, and not in `update_step`.
        undecayed = variables if alone and self.weight_decay is not None else memo.undecayed
        factors = decay_factors(variables, undecayed) if undecayed else None
        # On JAX, Keras may go back to the old values, and so they must not be donated.
        is_pure = keras.config.backend() == "jax" or private.in_stateless_scope()
        mode: Mode = "pure" if is_pure else "inplace"
        params = {name: variable.value for name, variable in variables.items()}
        options = {"storage": memo.storage, "mode": mode, "is_part": alone and len(params) > 1}
        binding = Binding(group, params, factors=factors, **options, **self._describe(params))  # type: ignore[arg-type]
        return binding, list(params.values())

    def _describe(self, params: Mapping[str, Array]) -> dict[str, Any]:
        """Return what a `Binding` is to know of these variables, besides their names."""
        return {}

    def _stepped(self) -> dict[str, Variable]:
        every = zip(self._memo.names, trainables(self), strict=True)
        return dict(pick(list(every), self._memo.stepped))

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        memo = self._memo
        memo.names = name_variables(variables)
        memo.stepped = [i for i, v in enumerate(variables) if not private.is_overwritten(v)]
        memo.undecayed = frozenset(
            name
            for position, (name, variable) in enumerate(zip(memo.names, variables, strict=True))
            if not private.decays(self, variable)
            or [position, variable.name] in memo.saved_undecayed
        )

    @unconverted
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Array, Variable]]) -> Any:
        pairs = list(grads_and_vars)
        if not pairs:
            raise ValueError("apply_gradients got no pairs: is the iterator exhausted?")
        return super().apply_gradients(pairs)

    @unconverted
    def apply(self, grads: Sequence[Array], trainable_variables: Any = None) -> None:
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
            _check_pairs(grads, trainable_variables)
        elif self.built and len(grads):
            _check_pairs(grads, trainables(self))
        super().apply(grads, trainable_variables)

    def update_step(self, gradient: Array, variable: Variable, learning_rate: Any) -> None:
        self._update_all([gradient], [variable], learning_rate, alone=True)

    def _update_all(
        self,
        grads: Sequence[Array],
        variables: Sequence[Variable],
        learning_rate: Any,
        alone: bool = False,
    ) -> None:
        if keras.config.backend() == "tensorflow":
            tf_function = import_module("xpoptim.adapters._shared.tf_function")
            grads = tf_function.gradients(grads, variables)
        given = {private.index_of(self, v): g for v, g in zip(variables, grads, strict=True)}
        every = self._stepped()
        grads = list(map(_tensor, map(given.get, self._memo.stepped), every.values()))
        binding, params = self._bind(every, learning_rate, alone)
        new = self._step(binding, params, grads)
        for variable, grad, value in zip(every.values(), grads, new, strict=True):
            if grad is not None or binding.is_timed:
                store(variable, value)

    def __xpoptim_bind__(self, params: Any) -> tuple[Binding, list[Array]]:
        variables = trainables(self) if params is None else list(params)
        named = dict(zip(name_variables(variables), variables, strict=True))
        return self._bind(named, float(keras.ops.convert_to_numpy(self.learning_rate)))

    @property
    def learning_rate(self) -> Any:
        return self._rate_now()

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        self._check_rate(learning_rate, signed=True)
        keras.optimizers.Optimizer.learning_rate.fset(self, learning_rate)

    def _check_rate(self, rate: Any, signed: bool = False) -> None:
        """Check a number now: in a compiled step it will be out of sight."""
        if isinstance(rate, numbers.Real) and not (
            math.isfinite(rate) and (signed or float(rate) >= 0)
        ):
            allowed = "(-inf, inf)" if signed else "[0, inf)"
            raise ValueError(f"learning_rate must be in {allowed}, found {rate}")

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()
        memo = self._memo
        undecayed = [
            [position, variable.name]
            for position, variable in enumerate(trainables(self))
            if memo.names[position] in memo.undecayed
        ]
        undecayed = undecayed if self.built else memo.saved_undecayed
        return config | {"undecayed": undecayed} if undecayed else config

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        undecayed = config.pop("undecayed", ())
        optimizer = super().from_config(config, custom_objects)
        optimizer._memo.saved_undecayed = list(map(list, undecayed))
        return optimizer

    def set_weights(self, weights: Sequence[Array]) -> None:
        if self.built:
            self._check_fit(weights)
        super().set_weights(weights)

    def load_own_variables(self, store: Any) -> None:
        values = [store[str(position)] for position in range(len(store.keys()))]
        # An optimizer that was never built has only scalars, and nothing to lose.
        if self.built and (any(x.shape for x in values) or len(values) > 2):
            self._check_fit(values)
        super().load_own_variables(store)

    def _check_fit(self, values: Sequence[Array]) -> None:
        shapes = [x.shape for x in values]
        advice = (
            "Is this the state of another model or optimizer, or was a layer frozen since? To go "
            "on without it, give compile=False to load_model or skip_mismatch=True to load_weights."
        )
        if len(shapes) != len(self.variables):
            raise ValueError(
                f"{self.name} has {len(self.variables)} variables, found {len(shapes)} values. "
                + advice
            )
        for variable, shape in zip(self.variables, shapes, strict=True):
            if tuple(shape) != tuple(variable.shape):
                raise ValueError(
                    f"{variable.path} has shape {variable.shape}, found {shape}. {advice}"
                )


def _tensor(grad: Any, variable: Variable) -> Array:
    is_own = arrays.library(grad) == arrays.library(variable.value)
    if grad is None or isinstance(grad, xo.RowSparse) or is_own:
        return grad
    wide = "float64" if variable.dtype == "float64" else "float32"
    return keras.ops.convert_to_tensor(grad, wide, sparse=False)


def _check_pairs(grads: Sequence[Array], variables: Sequence[Variable]) -> None:
    """Check what Keras would drop, or broadcast into its accumulators, before the core sees it."""
    if len(grads) != len(variables):
        raise ValueError(f"found {len(grads)} gradients for {len(variables)} variables")
    seen = set()
    for grad, variable in zip(grads, variables, strict=True):
        if not private.is_variable(variable):
            raise TypeError(
                f"expected a keras.Variable, found {type(variable).__name__}. "
                "Pairs are (gradient, variable)."
            )
        if id(variable) in seen:
            raise ValueError(f"the variable {variable.path} is listed twice")
        seen.add(id(variable))
        shape = getattr(grad, "shape", variable.shape)
        is_open = hasattr(shape, "is_compatible_with") and shape.is_compatible_with(variable.shape)
        if not is_open and (shape := tuple(shape)) != tuple(variable.shape):
            raise ValueError(
                f"the gradient of {variable.path} has shape {shape}, expected {variable.shape}"
            )
