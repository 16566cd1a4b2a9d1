"""Any optimizer as an optax transformation, and optax's own under their usual names.

>>> import jax.numpy as jnp, optax, xpoptim as xo
>>> from xpoptim.adapters.optax import wrap
>>> tx = optax.chain(optax.clip(1.0), wrap(xo.like.keras.SGD(0.25)))
>>> params = jnp.ones(2)
>>> updates, state = tx.update(jnp.array([1.0, -8.0]), tx.init(params), params)
>>> optax.apply_updates(params, updates).tolist()
[0.75, 1.25]
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
import optax

from xpoptim import schedules
from xpoptim._host import carried, is_per_array, require_optimizer, rules_of
from xpoptim._messages import parameter, type_name
from xpoptim._model import Model
from xpoptim._optimizer import Optimizer
from xpoptim._tree import flatten
from xpoptim._typing import Array, DType, State, Tree
from xpoptim.adapters._shared.binder import Binder
from xpoptim.adapters.optax import _state
from xpoptim.adapters.optax._transform import Named, Wrapped, WrappedState, as_jax, widened
from xpoptim.like import optax as _dialect

__all__ = ["adopt", "wrap"]
__all__ += _dialect.__all__

_P = ParamSpec("_P")
_INJECTED = {
    "learning_rate": "lr",
    "b1": "beta1",
    "b2": "beta2",
    "momentum": "momentum",
    "weight_decay": "weight_decay",
}
"""The arguments of optax that are one field of a rule, whichever the rule."""


def wrap(
    opt: Optimizer,
    *,
    state: State | None = None,
    state_dtype: DType = None,
    compensate: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Return `opt` as a transformation, whose updates go to `optax.apply_updates`.

    Args:
        opt: Any optimizer.
        state: A state of `opt` from any backend, for `init` to go on from.
        state_dtype: As in `Optimizer.init`.
        compensate: Only False. The caller adds the updates, so the rounding is out of sight.
    """
    require_optimizer(opt)
    if compensate:
        raise ValueError("an optax transformation cannot compensate: its caller adds the updates")
    wrapped = Wrapped(opt, state, state_dtype)
    return optax.GradientTransformationExtraArgs(wrapped.init, wrapped.update)


def adopt(opt: Any, params: Tree, opt_state: Any) -> tuple[Optimizer, Tree, State]:
    """Return a run of optax as `(opt, params, state)`, to step or to save. The state is a copy.

    Args:
        opt: What the run uses, since optax's state holds no hyperparameters: an optimizer such
            as `xo.like.optax.adam(1e-3)`, or a transformation of this module.
        params: The parameters.
        opt_state: The state of optax's own optimizer, or of a transformation of this module.

    Raises:
        ValueError: If the state has no exact equivalent for `opt`.
    """
    params, opt_state = as_jax(params), _unboxed(opt_state)
    if isinstance(ours := getattr(getattr(opt, "update", None), "__self__", None), Named | Wrapped):
        opt = ours.opt_for(params)
    if not isinstance(opt, Optimizer):
        raise TypeError(
            f"adopt cannot see the hyperparameters inside a {type_name(opt)}: "
            "describe it with the same call to xpoptim.like.optax"
        )
    arrays = Model.of(params).by_name()
    if not is_per_array(opt):
        return opt, params, carried(opt, arrays, opt_state)
    parts = list(_state.parts(opt_state))
    for part in parts:
        _check_holder(opt, part)
    if wrapped := [part.node for part in parts if isinstance(part.node, WrappedState)]:
        if len(wrapped) > 1 or any(part.has_slots for part in parts):
            raise ValueError("the optax state holds more than one optimizer: adopt each by itself")
        _check_nothing_lost(opt, arrays, wrapped[0].slots.values())
        return opt, params, carried(opt, arrays, wrapped[0].unpacked(params))
    steps = sorted(set(map(int, _state.clocks(opt_state))))
    if len(steps) > 1:
        raise ValueError(f"the schedules in the optax state are at different steps: {steps}")
    used = opt._schedules()
    varies = not all(isinstance(schedule, schedules.constant) for schedule in used)
    if varies and not any(part.count is not None for part in parts):
        raise ValueError(f"the optax state has no count of steps for the schedule of {opt!r}")
    if not used and any(part.kind == "ScaleByScheduleState" for part in parts):
        raise ValueError(f"the optax state follows a schedule, but {opt!r} has none")
    _check_nothing_lost(opt, arrays, (tree for part in parts for tree in part.slot_trees))
    state = _state.read(as_jax(opt_state), arrays, rules_of(opt, arrays) or {})
    # optax's own float16 slots would underflow from here on too.
    state["slots"] = jax.tree.map(widened, state["slots"])
    return opt, params, carried(opt, arrays, state)


def _unboxed(opt_state: Any) -> Any:
    """Return the bare arrays of a state that `nnx.Optimizer` keeps in variables."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return opt_state
    return (getattr(nnx, "as_pure", None) or nnx.pure)(opt_state)  # Flax has renamed it


def _check_nothing_lost(opt: Optimizer, arrays: Mapping[str, Array], slots: Iterable[Tree]) -> None:
    trained = rules_of(opt, arrays) or {}
    for tree in slots:
        for name, x in flatten(tree).by_name().items():
            if x is not None and name not in trained:
                reason = "opt freezes" if name in arrays else "params does not have"
                raise ValueError(f"the optax state has slots for {parameter(name)}, which {reason}")


def _check_holder(opt: Optimizer, part: _state.Part) -> None:
    """Raise if a wrapper around the optimizer's state knows something that `opt` does not."""
    if isinstance(part.node, optax.MultiStepsState) and part.node.mini_step != 0:
        raise ValueError("MultiSteps holds gradients that it has not applied: adopt after it has")
    injected = getattr(part.node, "hyperparams", {})
    for key, field in _INJECTED.items():
        values = [getattr(member, field) for member in opt._walk() if field in member._fields]
        if key not in injected or not values:
            continue
        found = jnp.asarray(injected[key])
        if key in part.node.hyperparams_states:
            fits = any(map(callable, values))
        else:
            numbers = (v(np.int32(0)) if isinstance(v, schedules.constant) else v for v in values)
            known = (0 if v is None else v for v in numbers if not callable(v))
            fits = any(jnp.asarray(v, found.dtype) == found for v in known)
        if not fits:
            label = key.replace("_", " ")
            raise ValueError(f"the injected {label}, now {found}, is not that of {opt!r}")


class _Factory(Generic[_P]):
    """A function of the dialect, returning a transformation in place of an optimizer."""

    def __init__(self, dialect: Callable[_P, Optimizer]) -> None:
        self._binder = Binder(dialect)
        self.__name__ = self.__qualname__ = dialect.__name__
        self.__doc__ = dialect.__doc__

    def __call__(
        self, *args: _P.args, **kwargs: _P.kwargs
    ) -> optax.GradientTransformationExtraArgs:
        arguments = self._binder.arguments(self.__name__, args, kwargs, defaults=False)
        for key, value in arguments.items():
            if key.endswith(("b1", "b2")) and _is_rounded_to_one(value):
                raise ValueError(
                    f"{self.__name__}: {key} has been rounded to 1 in {value.dtype}. "
                    "Give inject_hyperparams hyperparam_dtype=jnp.float32."
                )
        named = Named(self._binder.function, arguments)
        return optax.GradientTransformationExtraArgs(named.init, named.update)

    @property
    def __signature__(self) -> inspect.Signature:
        """Where `inject_hyperparams` finds the defaults. Importing must not yet make an array."""
        return self._binder.signature.replace(
            parameters=list(map(_injectable, self._binder.signature.parameters.values())),
            return_annotation=optax.GradientTransformationExtraArgs,
        )

    def __repr__(self) -> str:
        return f"{__name__}.{self.__name__}"


def _injectable(argument: inspect.Parameter) -> inspect.Parameter:
    """Give a default the type that `inject_hyperparams` leaves alone."""
    if type(argument.default) is float:  # beside bfloat16 parameters, 0.999 would become 1
        return argument.replace(default=jnp.array(argument.default, jnp.result_type(float)))
    if argument.annotation is int:  # a Python int would be traced, and this one shapes the state
        return argument.replace(default=np.int64(argument.default))
    return argument


def _is_rounded_to_one(value: Any) -> bool:
    concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return concrete and value.dtype.itemsize == 2 and bool(value == 1)


adadelta = _Factory(_dialect.adadelta)
adafactor = _Factory(_dialect.adafactor)
adagrad = _Factory(_dialect.adagrad)
adam = _Factory(_dialect.adam)
adamax = _Factory(_dialect.adamax)
adamaxw = _Factory(_dialect.adamaxw)
adamw = _Factory(_dialect.adamw)
amsgrad = _Factory(_dialect.amsgrad)
lamb = _Factory(_dialect.lamb)
lars = _Factory(_dialect.lars)
lion = _Factory(_dialect.lion)
muon = _Factory(_dialect.muon)
nadam = _Factory(_dialect.nadam)
nadamw = _Factory(_dialect.nadamw)
radam = _Factory(_dialect.radam)
rmsprop = _Factory(_dialect.rmsprop)
rprop = _Factory(_dialect.rprop)
sgd = _Factory(_dialect.sgd)
