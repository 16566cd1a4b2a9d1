"""What the named Keras optimizers and `wrap` share: one step of the core over all variables."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope

from xpoptim._backends import backend_of
from xpoptim._optimizer import Optimizer
from xpoptim._rule import PerArray, Rule
from xpoptim._rules.sgd import SGD
from xpoptim._typing import Array

Variable = Any
_BACKENDS = ("jax", "torch")


def names_of(variables: Sequence[Variable]) -> list[str]:
    """Return each variable's path with dots. A path met before gets its position in front."""
    names: dict[str, None] = {}
    for position, variable in enumerate(variables):
        name = variable.path.replace("/", ".")
        names[f"{position}.{name}" if name in names else name] = None
    return list(names)


def store(variable: Variable, value: Array) -> None:
    """Assign `value`, unless an in-place step has already written it."""
    if value is not variable.value:
        variable.assign(value)


class Adjusted(PerArray):
    """`inner` as Keras's controls have changed it.

    Attributes:
        undecayed: The names that get no weight decay.
        rate: What `reference` has become, or None. Other learning rates keep their ratio to it.
        reference: One of the learning rates in `inner`.
    """

    inner: PerArray
    undecayed: frozenset[str] = frozenset()
    rate: Any = None
    reference: float = 1.0

    def _assign(self, names: Sequence[str], params: Sequence[Array]) -> list[Rule | None]:
        rules = self.inner._assign(names, params)
        keys = [(id(r), name in self.undecayed) for name, r in zip(names, rules, strict=True)]
        made = {
            key: self._rule(r, key[1]) for key, r in dict(zip(keys, rules, strict=True)).items()
        }
        return [made[key] for key in keys]

    def _rule(self, rule: Any, undecayed: bool) -> Any:
        if rule is not None and undecayed:
            rule = rule._replace({"weight_decay": 0.0})
        return rule if self.rate is None else rescaled(rule, self.rate, self.reference)

    def _condition(
        self, names: Sequence[str], params: Sequence[Array], grads: list[Array], step: Array
    ) -> list[Array]:
        return self.inner._condition(names, params, grads, step)


def rescaled(value: Any, rate: Any, reference: float) -> Any:
    """Return an optimizer with each learning rate in it multiplied by `rate / reference`."""
    if type(value) is tuple:
        return tuple(rescaled(item, rate, reference) for item in value)
    if type(value) is dict:
        return {key: rescaled(item, rate, reference) for key, item in value.items()}
    if not isinstance(value, Optimizer):
        return value
    held = value._values()
    inner = (key for key, item in held.items() if isinstance(item, Optimizer | tuple | dict))
    changes = {key: rescaled(held[key], rate, reference) for key in inner}
    if "lr" in held:
        changes["lr"] = rate if held["lr"] == reference else rate * (held["lr"] / reference)
    return value._replace(changes)


class _Memo:
    """Holds lists where Keras, which tracks and saves an optimizer's own, does not look."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.undecayed: frozenset[str] = frozenset()
        self.saved_undecayed: list[list[Any]] = []


class Stepped(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Keras still clips, accumulates and averages. The update itself goes to the core."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if keras.config.backend() not in _BACKENDS:
            raise ValueError(
                f"xpoptim runs on Keras's {' and '.join(_BACKENDS)} backends, "
                f"found {keras.config.backend()}"
            )
        super().__init__(*args, **kwargs)
        self._memo = _Memo()
        self._check_rate(kwargs.get("learning_rate", args[0] if args else None))

    def _optimizer(self, learning_rate: Any) -> Optimizer:
        """Return what to step with now."""
        raise NotImplementedError

    def _step(
        self, opt: Optimizer, params: dict[str, Array], grads: dict[str, Array], inplace: bool
    ) -> dict[str, Array]:
        """Step, update this optimizer's variables, and return the new parameters."""
        raise NotImplementedError

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        memo = self._memo
        memo.names = names_of(variables)
        memo.undecayed = frozenset(
            name
            for position, (name, variable) in enumerate(zip(memo.names, variables, strict=True))
            if not self._use_weight_decay(variable)
            or [position, variable.name] in memo.saved_undecayed
        )

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Array, Variable]]) -> Any:
        pairs = list(grads_and_vars)
        if not pairs:
            raise ValueError("apply_gradients got no pairs: is the iterator exhausted?")
        return super().apply_gradients(pairs)

    def apply(self, grads: Sequence[Array], trainable_variables: Any = None) -> None:
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
            _check_pairs(grads, trainable_variables)
        elif self.built and len(grads):
            _check_pairs(grads, self._trainable_variables)
        super().apply(grads, trainable_variables)

    def update_step(self, gradient: Array, variable: Variable, learning_rate: Any) -> None:
        self._backend_update_step([gradient], [variable], learning_rate)

    def _backend_update_step(
        self, grads: Sequence[Array], variables: Sequence[Variable], learning_rate: Any
    ) -> None:
        names = [self._memo.names[self._get_variable_index(variable)] for variable in variables]
        params = {name: variable.value for name, variable in zip(names, variables, strict=True)}
        given = dict(zip(names, map(_tensor, grads, variables), strict=True))
        is_variable = isinstance(learning_rate, keras.Variable)
        opt = self._optimizer(learning_rate.value if is_variable else learning_rate)
        # On JAX, Keras may go back to the old values, and so they must not be donated.
        inplace = keras.config.backend() == "torch" and not in_stateless_scope()
        new = self._step(opt, params, given, inplace)
        for name, variable in zip(names, variables, strict=True):
            store(variable, new[name])

    @property
    def learning_rate(self) -> Any:
        return self._get_current_learning_rate()

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        self._check_rate(learning_rate)
        keras.optimizers.Optimizer.learning_rate.fset(self, learning_rate)

    def _check_rate(self, rate: Any) -> None:
        """Check a number now: in a compiled step it will be out of sight."""
        if isinstance(rate, numbers.Real):
            SGD._fields["lr"]._replace(label="learning_rate").read(rate)

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()
        memo = self._memo
        undecayed = [
            [position, variable.name]
            for position, variable in enumerate(self._trainable_variables)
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
            self._check_fit([weight.shape for weight in weights])
        super().set_weights(weights)

    def load_own_variables(self, store: Any) -> None:
        shapes = [store[str(position)].shape for position in range(len(store.keys()))]
        # An optimizer that was never built has only scalars, and nothing to lose.
        if self.built and (any(shapes) or len(shapes) > 2):
            self._check_fit(shapes)
        super().load_own_variables(store)

    def _check_fit(self, shapes: Sequence[Sequence[int]]) -> None:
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
    if backend_of(grad) is backend_of(variable.value):
        return grad
    wide = "float64" if variable.dtype == "float64" else "float32"
    return keras.ops.convert_to_tensor(grad, wide, sparse=False)


def _check_pairs(grads: Sequence[Array], variables: Sequence[Variable]) -> None:
    """Check what Keras would drop, or broadcast into its accumulators, before the core sees it."""
    if len(grads) != len(variables):
        raise ValueError(f"found {len(grads)} gradients for {len(variables)} variables")
    seen = set()
    for grad, variable in zip(grads, variables, strict=True):
        if not isinstance(variable, keras.Variable):
            raise TypeError(
                f"expected a keras.Variable, found {type(variable).__name__}. "
                "Pairs are (gradient, variable)."
            )
        if id(variable) in seen:
            raise ValueError(f"the variable {variable.path} is listed twice")
        seen.add(id(variable))
        if (shape := tuple(getattr(grad, "shape", variable.shape))) != tuple(variable.shape):
            raise ValueError(
                f"the gradient of {variable.path} has shape {shape}, expected {variable.shape}"
            )
