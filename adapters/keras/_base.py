"""What the named Keras optimizers and `wrap` share: one step of the core over all variables."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any, TypeVar

import keras

from xpoptim._backends import backend_of
from xpoptim._compat.tracers import unconverted
from xpoptim._core.fields import host_rates
from xpoptim._core.optimizer import Optimizer, changed, map_rules
from xpoptim._core.rule import Rule
from xpoptim._host import Hosted, Mode, RuleStepper, Stepper, Storage, bind, is_per_array
from xpoptim._rules.sgd import SGD
from xpoptim._state.sparse import RowSparse
from xpoptim._util.lists import pick
from xpoptim._util.typing import Array
from xpoptim.adapters.keras import _private as private
from xpoptim.adapters.keras._private import Variable, trainables

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)
_BACKENDS = ("jax", "tensorflow", "torch")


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


def rescaled(opt: _Optimizer, rate: Any, reference: float) -> _Optimizer:
    """Return an optimizer with each learning rate in it multiplied by `rate / reference`."""

    def changes(member: Any) -> dict[str, Any]:
        if "lr" not in member._fields:
            return {}
        return {"lr": rate if member.lr == reference else rate * (member.lr / reference)}

    return map_rules(opt, changes)


def _decaying(
    opt: Optimizer, names: Sequence[str], params: Sequence[Array], undecayed: frozenset[str]
) -> list[Rule | None] | None:
    """Return the rules of `opt` with no weight decay for some names, if there are any such."""
    if not (undecayed and is_per_array(opt)):
        return None
    rules = opt._assign(names, params)
    plain = {key: changed(x, {"weight_decay": 0.0}) for key, x in {id(x): x for x in rules}.items()}
    return [plain[id(x)] if name in undecayed else x for name, x in zip(names, rules, strict=True)]


class _Memo:
    """Holds lists where Keras, which tracks and saves an optimizer's own, does not look."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.stepped: list[int] = []  # the positions of the variables that the optimizer steps
        self.undecayed: frozenset[str] = frozenset()
        self.saved_undecayed: list[list[Any]] = []
        self.training: list[tuple[Variable, Array]] = []  # what `eval` took out of the variables
        self.swapped_at = -1  # the step at which it did so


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

    def _optimizer(self, learning_rate: Any) -> Optimizer:
        """Return what to step with now."""
        raise NotImplementedError

    def _step(
        self, stepper: Stepper, params: Sequence[Array], grads: Sequence[Array], mode: Mode
    ) -> Sequence[Array]:
        """Step, update this optimizer's variables, and return the new parameters."""
        raise NotImplementedError

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        memo = self._memo
        memo.names = names_of(variables)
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
        memo, backend = self._memo, keras.config.backend()
        if backend == "tensorflow":
            grads = import_module("xpoptim.adapters._shared.tf_function").gradients(
                grads, variables
            )
        given = {private.index_of(self, v): g for v, g in zip(variables, grads, strict=True)}
        names, every = pick(memo.names, memo.stepped), pick(trainables(self), memo.stepped)
        params = [variable.value for variable in every]
        grads = [_tensor(given.get(i), v) for i, v in zip(memo.stepped, every, strict=True)]
        is_variable = private.is_variable(learning_rate)
        with host_rates():
            opt = self._optimizer(learning_rate.value if is_variable else learning_rate)
        # Keras's own `weight_decay` acts in `apply`, and not in `update_step`.
        undecayed = frozenset(names) if alone and self.weight_decay is not None else memo.undecayed
        stepper = bind(opt, names, params, rules=_decaying(opt, names, params, undecayed))
        if isinstance(stepper, RuleStepper):
            stepper.is_part = alone and len(names) > 1
        new = self._step(stepper, params, grads, _mode())
        for variable, grad, value in zip(every, grads, new, strict=True):
            if grad is not None:
                store(variable, value)

    def _hosted(self, params: Any) -> Hosted:
        variables = trainables(self) if params is None else list(params)
        names, values = names_of(variables), [variable.value for variable in variables]
        opt, mode = self._optimizer(0.0), _mode()
        rules = _decaying(opt, names, values, self._memo.undecayed)
        return Hosted(opt, dict(zip(names, values, strict=True)), self._storage, mode, rules)

    @property
    def _storage(self) -> Storage:
        return Storage(None, False, narrow=True)

    @property
    def learning_rate(self) -> Any:
        return self._rate_now()

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        with host_rates():
            self._check_rate(learning_rate)
        keras.optimizers.Optimizer.learning_rate.fset(self, learning_rate)

    def _check_rate(self, rate: Any) -> None:
        """Check a number now: in a compiled step it will be out of sight."""
        if isinstance(rate, numbers.Real):
            SGD._fields["lr"]._replace(label="learning_rate").accept(rate)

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


def _mode() -> Mode:
    # On JAX, Keras may go back to the old values, and so they must not be donated.
    return "pure" if keras.config.backend() == "jax" or private.in_stateless_scope() else "inplace"


def _tensor(grad: Any, variable: Variable) -> Array:
    if (
        grad is None
        or isinstance(grad, RowSparse)
        or backend_of(grad) is backend_of(variable.value)
    ):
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
