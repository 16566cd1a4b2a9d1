"""All that is used of Keras's private names, and of those that differ between its releases."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras.src.backend import Variable as _Variable
from keras.src.backend.common.stateless_scope import in_stateless_scope

from xpoptim._compat import versions
from xpoptim._util.typing import Array

__all__ = ["in_stateless_scope"]

versions.require("keras")

Variable = Any
Around = Callable[[Any, dict[str, Any]], AbstractContextManager[None]]
"""Takes a model, and a call's arguments by name, which it may change."""

_ALL_LAYERS = {"_layers", "_modules", "_operations", "_self_tracked_trackables", "_tracked"}
_MOMENTS = {"exp_avg": "_momentums", "exp_avg_sq": "_velocities"}
SLOTS = {
    "SGD": {"momentum_buffer": "momentums"},
    "Adam": _MOMENTS | {"max_exp_avg_sq": "_velocity_hats"},
    "AdamW": _MOMENTS | {"max_exp_avg_sq": "_velocity_hats"},
    "Adamax": {"exp_avg": "_m", "exp_inf": "_u"},
    "Nadam": _MOMENTS | {"mu_product": "_u_product"},
    "Adagrad": {"sum": "_accumulators"},
    "Adadelta": {"square_avg": "_accumulated_grads", "acc_delta": "_accumulated_delta_vars"},
    "RMSprop": {
        "square_avg": "_velocities",
        "momentum_buffer": "_momentums",
        "grad_avg": "_average_gradients",
    },
    "Ftrl": {"accumulator": "_accumulators", "linear": "_linears"},
    "Lamb": _MOMENTS,
    "Lion": {"exp_avg": "_momentums"},
    "Adafactor": {"variance": "_v", "row_var": "_r", "col_var": "_c"},
    "Muon": {"exp_avg": "momentums", "exp_avg_sq": "adam_velocities"},
    "ScheduleFreeAdamW": {"z": "_momentums", "exp_avg_sq": "_velocities"},
}
"""For each optimizer of Keras, the attribute with the variables of each slot."""


def is_variable(x: Any) -> bool:
    return isinstance(x, _Variable)


def slot_variables(optimizer: Any, kind: str, index: int) -> dict[str, Variable]:
    """Return the variable of each slot that a trainable variable has. One may serve them all."""
    held = {slot: getattr(optimizer, key, None) for slot, key in SLOTS[kind].items()}
    each = {s: x if is_variable(x) else x and x[index] for s, x in held.items()}
    return {slot: x for slot, x in each.items() if is_variable(x)}


def trainables(optimizer: Any) -> list[Variable]:
    return optimizer._trainable_variables  # type: ignore[no-any-return]


def index_of(optimizer: Any, variable: Variable) -> int:
    return optimizer._get_variable_index(variable)  # type: ignore[no-any-return]


def decays(optimizer: Any, variable: Variable) -> bool:
    return bool(optimizer._use_weight_decay(variable))


def is_overwritten(variable: Variable) -> bool:
    """Tell whether Keras assigns the gradient to `variable`, in place of a step."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


def given_rate(optimizer: Any) -> Any:
    """Return the rate's variable, or the schedule or function that stands for it."""
    return optimizer._learning_rate


def calls(optimizer: Any) -> Variable:
    """Return the count of calls, which under accumulation is more than `iterations`."""
    return optimizer._iterations


def beside(owner: Variable) -> dict[str, Any]:
    """Return the options of `add_variable` for one that is distributed as `owner` is."""
    layout = getattr(owner, "_layout", None)
    return {} if layout is None else {"layout": layout}


def sync(model: Any) -> None:
    """Bring the variables up to date: on JAX, a running loop keeps their values elsewhere."""
    if keras.config.backend() == "jax":
        model.jax_state_sync()


def surround_model_methods(contexts: Mapping[str, Around]) -> None:
    """Run each of these methods of every model in its context, from now on and only once."""
    for name, around in contexts.items():
        method = getattr(keras.Model, name)
        if getattr(method, "xpoptim_context", None) is not around:
            setattr(keras.Model, name, _surround(method, around))


def _surround(method: Callable[..., Any], around: Around) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def surrounded(model: Any, /, *args: Any, **keywords: Any) -> Any:
        call = signature.bind(model, *args, **keywords)
        with around(model, call.arguments):
            return method(*call.args, **call.kwargs)

    vars(surrounded)["xpoptim_context"] = around
    return surrounded


class Hooked(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Sends the private methods that Keras calls to those of a subclass."""

    def _update_all(self, grads: Sequence[Array], variables: Sequence[Variable], rate: Any) -> None:
        raise NotImplementedError

    def _rate_now(self) -> Any:
        return super()._get_current_learning_rate()

    def _backend_update_step(self, *arguments: Any) -> None:
        self._update_all(*arguments)

    def _get_current_learning_rate(self) -> Any:
        return self._rate_now()

    def _apply_weight_decay(self, variables: Any) -> None:
        """Leave the decay to the rule, so that it shares the update's one pass and one rounding."""


def find_sublayers(layer: Any) -> list[tuple[tuple[str, ...], Any]]:
    """List the layers that one holds itself, in order, each with any attribute that leads to it."""
    labels: dict[int, tuple[str, ...]] = {}
    held = vars(layer) | vars(layer).get("_modules", {})  # where torch keeps its modules
    for key, value in held.items():
        if key in _ALL_LAYERS:
            continue
        labels.setdefault(id(value), (key,))
        if isinstance(value, list | tuple | dict):
            for position, item in value.items() if isinstance(value, dict) else enumerate(value):
                labels.setdefault(id(item), (key, str(position)))
    children = layer._flatten_layers(include_self=False, recursive=False)
    if isinstance(layer, keras.Sequential):  # which also holds the same as a Functional model
        children = layer.layers
    return [(labels.get(id(child), ()), child) for child in children]


def find_output_layers(model: Any) -> list[Any]:
    """Return the last layer with weights before each output, if the model has a graph."""
    found = []
    for tensor in getattr(model, "outputs", None) or ():
        layer, call, _ = tensor._keras_history
        while not getattr(layer, "weights", None) or hasattr(layer, "gamma"):
            inputs = layer._inbound_nodes[call].input_tensors
            if len(inputs) != 1:
                break
            layer, call, _ = inputs[0]._keras_history
        else:
            found += find_output_layers(layer) or [layer]
    return found
