"""Reading and writing variables: mutable arrays, and the objects that frameworks keep one in.

A framework is looked at only if it is already imported.
"""

import importlib
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from xpoptim import RowSparse
from xpoptim._compat import versions
from xpoptim._compat.versions import FLAX_VARIABLES, KERAS_VARIABLE
from xpoptim._util.messages import type_name
from xpoptim._util.objects import is_a
from xpoptim._util.typing import Array, Tree
from xpoptim.host import arrays, flatten

Variable: TypeAlias = Any


class Access:
    """How to reach one kind of variable. This base is for an array that is its own variable."""

    def read(self, variable: Variable) -> Array:
        """Return the value as an array that an in-place step may overwrite or donate."""
        return variable

    def write(self, variable: Variable, value: Array) -> None:
        """Store what a step made of the array that `read` returned."""

    def assign(self, variable: Variable, value: Array) -> None:
        """Overwrite a variable with an array like the one that `read` returns."""
        if arrays.is_mutable(held := self.read(variable)):
            arrays.write(held, value)
            value = held
        self.write(variable, value)

    def gradient(self, grad: Any) -> Any:
        """Return a gradient of this framework's as an array or a `RowSparse`."""
        return grad

    def name(self, variable: Variable) -> str:
        name = getattr(variable, "name", None)
        return name if isinstance(name, str) else ""


class _JaxRef(Access):
    def read(self, variable: Variable) -> Array:
        return variable[...]

    def write(self, variable: Variable, value: Array) -> None:
        variable[...] = value


class _TensorFlow(Access):
    def read(self, variable: Variable) -> Array:
        return np.require(variable.numpy(), requirements="W")

    def write(self, variable: Variable, value: Array) -> None:
        variable.assign(value)

    def gradient(self, grad: Any) -> Any:
        if is_a(grad, "tensorflow.IndexedSlices"):
            return RowSparse(np.asarray(grad.indices), np.asarray(grad.values))
        return np.asarray(grad) if is_a(grad, "tensorflow.Tensor") else grad


class _MindSpore(Access):
    def read(self, variable: Variable) -> Array:
        # MindSpore's own assign refuses such a view, and its other ways to write drop the values.
        if not variable.is_contiguous():
            raise ValueError(
                f"cannot update in place: parameter {variable.name!r} is a strided view. "
                "Make the Parameter from tensor.contiguous()."
            )
        return arrays.to_numpy(variable)

    def write(self, variable: Variable, value: Array) -> None:
        ms = sys.modules["mindspore"]
        if variable.dtype == ms.bfloat16:
            value = value.astype(np.float32)
        elif variable.device == "CPU":
            return  # the step wrote through a view
        # ops.assign lacks bfloat16, and after set_data a compiled function keeps the old value.
        variable.copy_(ms.Tensor(value).astype(variable.dtype))

    def gradient(self, grad: Any) -> Any:
        if is_a(grad, "mindspore.RowTensor"):
            return RowSparse(grad.indices.asnumpy(), arrays.to_numpy(grad.values))
        return arrays.to_numpy(grad) if is_a(grad, "mindspore.Tensor") else grad


def _unshared(value: Array) -> Array:
    """Copy an immutable array, since donating it would delete it for whoever else holds it."""
    return arrays.copy(value) if arrays.library(value) and not arrays.is_mutable(value) else value


class _Keras(_TensorFlow):
    def read(self, variable: Variable) -> Array:
        value = variable.value
        return super().read(value) if is_a(value, "tensorflow.Variable") else _unshared(value)

    def write(self, variable: Variable, value: Array) -> None:
        if value is not variable.value:
            variable.assign(value)

    def name(self, variable: Variable) -> str:
        return str(variable.path or variable.name)


def _content(box: Any) -> Any:
    value = box.get_value() if hasattr(box, "get_value") else box.value
    return value[...] if is_a(value, "jax.Ref") else value


class _Flax(Access):
    def read(self, variable: Variable) -> Array:
        return _unshared(_content(variable))

    def write(self, variable: Variable, value: Array) -> None:
        if not hasattr(variable, "set_value"):  # before Flax had `jax.Ref`s
            variable.value = value
        elif is_a(raw := variable.get_raw_value(), "jax.Ref"):
            raw[...] = value
        else:
            variable.set_value(value)

    def gradient(self, grad: Any) -> Any:
        return _content(grad) if is_a(grad, *FLAX_VARIABLES) else grad


ARRAY = Access()
_HOLDERS = {
    "mindspore.Parameter": _MindSpore(),
    "tensorflow.Variable": _TensorFlow(),
    KERAS_VARIABLE: _Keras(),
    "flax.nnx.Variable": _Flax(),  # not an old `VariableState`: that is a copy
    "jax.Ref": _JaxRef(),
}


def holder_of(value: Any) -> Access | None:
    """Return the access to an object that holds an array, or None for anything else."""
    return next((access for kind, access in _HOLDERS.items() if is_a(value, kind)), None)


def access_to(variable: Variable, label: str) -> Access:
    """Return the access to `variable`, or raise if it cannot be updated in place."""
    if (holder := holder_of(variable)) is not None:
        return holder
    library = arrays.library(variable)
    if library is None or is_a(variable, "tensorflow.Tensor", "mindspore.Tensor"):
        raise TypeError(
            f"{label} must be a mutable array, or a mindspore.Parameter, tf.Variable, "
            f"keras.Variable, nnx.Param or jax.Ref, found {_describe(variable)}"
        )
    if not arrays.is_mutable(variable):
        raise TypeError(
            f"{label} is a {library} array, which cannot be updated in place. Hold a JAX "
            "array in jax.new_ref(array), or use the pure opt.step(params, grads, state)."
        )
    return ARRAY


def base_of(variable: Variable) -> Array:
    """Return the array or storage whose memory `variable` is a view of, or None."""
    if arrays.library(variable) is None:
        return None
    if is_a(variable, "torch.Tensor"):  # after detach or .data, only the storage tells
        is_plain = arrays.memory(variable) is not None
        return variable.untyped_storage() if is_plain else _private("torch").find_base(variable)
    base = getattr(variable, "base", None)
    if arrays.library(base) is None:
        return None
    further = base_of(base)  # as of `tensor.numpy()`, whose base is a short-lived tensor
    return base if further is None else further


def is_borrowed(variable: Variable) -> bool:
    """Tell whether its memory belongs to an object that `base_of` cannot reach."""
    base = base_of(variable)
    root = variable if base is None else base
    if is_a(root, "torch.UntypedStorage"):  # as after `torch.from_numpy`
        return not root.resizable()
    return isinstance(root, np.ndarray) and root.base is not None


def is_value(variable: Variable) -> bool:
    """Tell whether it is an MLX array. A model gets new objects for those all the time."""
    return is_a(variable, "mlx.core.array")


def rate_factor(variable: Variable, clips: bool, label: str) -> float:
    """Return what a Paddle parameter multiplies the rate by, and refuse its other attributes."""
    if not is_a(variable, versions.PADDLE_PARAMETER):
        return 1.0
    if variable.regularizer is not None:
        raise ValueError(
            f"{label} has a regularizer of its own, which this optimizer cannot apply. Set its "
            ".regularizer to None, and give it its weight_decay through xo.Groups."
        )
    if clips and not variable.need_clip:
        raise ValueError(
            f"{label} has need_clip=False, but this optimizer clips. Set its .need_clip to True, "
            "and choose what to clip through xo.Groups."
        )
    return float((variable.optimize_attr or {}).get("learning_rate", 1.0))


def _describe(value: Any) -> str:
    if any(kind.__module__.startswith("mxnet") for kind in type(value).__mro__):
        return "an MXNet NDArray, which is no Array API array: convert it with asnumpy()"
    return type_name(value)


def check_gradient(grad: Any, variable: Variable, access: Access, label: str) -> Any:
    """Return `grad` as the core takes it, unless it has evidently changed places with its pair."""
    refuse_swapped(grad, variable, label)
    found = access.gradient(grad)
    if arrays.library(found) is None and not isinstance(found, RowSparse):
        raise TypeError(
            f"the gradient of {label} must be an array of the same library or an xo.RowSparse, "
            f"found {_describe(grad)}"
        )
    return found


def _is_trainable(value: Any) -> bool:
    if is_a(value, "torch.Tensor"):
        return bool(value.requires_grad and value.is_leaf)
    return holder_of(value) is not None or is_a(value, versions.PADDLE_PARAMETER)


def refuse_swapped(grad: Any, variable: Variable, label: str, is_known: bool = False) -> None:
    """Raise if `grad` is known as a variable, or looks more like one than `variable` does."""
    if is_known or (_is_trainable(grad) and not _is_trainable(variable)):
        raise ValueError(f"{label} and its gradient seem to be swapped")


def by_name(tree: Tree) -> dict[str, Variable]:
    """Return the variables of a tree under the names that the core gives to their arrays."""
    leaves = flatten(tree, _is_variable).by_name()
    for name, x in leaves.items():
        if not _is_variable(x) and (not name or hasattr(x, "shape") or arrays.may_hold_weights(x)):
            raise TypeError(f"expected variables in dicts, lists or tuples, found {_describe(x)}")
    return {name: leaf for name, leaf in leaves.items() if _is_variable(leaf)}


def _is_variable(value: Any) -> bool:
    return arrays.library(value) is not None or holder_of(value) is not None


@cache
def _private(framework: str) -> Any:
    """Return what can look inside a framework, or None if it is too old to take part in a step."""
    try:
        versions.require(framework)
    except ImportError:
        return None
    return importlib.import_module(f"xpoptim._compat.{framework}")


def active_trace() -> str | None:
    """Name the framework that is recording this call to replay it without Python, if any."""
    loaded = sys.modules.get
    if loaded("jax") and (jax := _private("jax")) and jax.is_tracing():
        return "JAX"
    if (tf := loaded("tensorflow")) is not None and not tf.executing_eagerly():
        return "TensorFlow"
    if loaded("torch") and (torch := _private("torch")) and torch.is_recording():
        return "torch"
    if (ms := loaded("mindspore.graph.jit_context")) is not None and ms.jit_context():
        return "MindSpore"
    return None


def refuse_ms_jit(*args: Any) -> None:
    """Raise what MindSpore's compiler then reports, in place of the syntax that it cannot parse."""
    raise TypeError(
        "MindSpore cannot compile this optimizer's step: compile the forward and backward pass, "
        "and call the optimizer outside mindspore.jit"
    )


def _mlx_trace(seen: Sequence[Any]) -> str | None:
    """MLX shows a trace only in its arrays, which it then refuses to compute."""
    if (mx := sys.modules.get("mlx.core")) is None:
        return None
    try:
        mx.async_eval([x for x in seen if isinstance(x, mx.array)])
    except ValueError as error:
        if "transformation" not in str(error):
            raise
        return "MLX"
    return None


def refuse_traces(*seen: Any) -> None:
    """Raise inside a trace. `seen` are the step's variables and gradients."""
    if (framework := active_trace() or _mlx_trace(seen)) is not None:
        raise TypeError(
            f"this optimizer keeps its state in Python, so a trace by {framework} would freeze its "
            "step count. Call it outside the traced function, or trace the pure "
            "opt.step(params, grads, state)."
        )
