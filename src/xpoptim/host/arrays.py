"""The few things that a host does to an array itself, whichever library it belongs to."""

import importlib
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from xpoptim._backends import backend_of, move_array, require_array, spec_of
from xpoptim._core.complex import as_pairs, from_pairs, is_complex
from xpoptim._state.sparse import from_native
from xpoptim._state.tree import may_hold_weights
from xpoptim._targets import cuda
from xpoptim._util.typing import Array, Namespace, Spec

__all__ = [
    "as_pairs",
    "as_rows",
    "as_state",
    "cast",
    "copy",
    "from_pairs",
    "from_relax",
    "has_gpu_kernel",
    "holds",
    "is_capturing",
    "is_complex",
    "is_mutable",
    "is_sharded",
    "library",
    "map_local",
    "may_hold_weights",
    "memory",
    "namespace",
    "spec",
    "to_numpy",
    "widen_float16",
    "write",
]


def library(x: Any) -> str | None:
    """Name the library of an array. For anything else, return None."""
    backend = backend_of(x)
    return None if backend is None else backend.name


def namespace(x: Array) -> Namespace:
    """Return the Array API functions for `x`."""
    return require_array(x, "x").xp


def spec(x: Array) -> Spec:
    """Return the name of its dtype, and its shape."""
    return spec_of(x)


def holds(like: Array, dtype: str) -> bool:
    """Tell whether an array beside `like` can have this dtype."""
    return require_array(like, "like").holds(dtype, like)


def copy(x: Array, like: Array = None, dtype: str | None = None, label: str = "an array") -> Array:
    """Return a copy outside any autograd graph: in the library, place and memory order of `like`.

    Args:
        label: What an error should call `x`.
    """
    backend = require_array(x, label)
    with backend.untracked():
        if like is None and dtype is None:
            return backend.copy(x)
        return move_array(x, x if like is None else like, label, dtype)


def cast(x: Array, dtype: str) -> Array:
    """Return `x` in the dtype of this name. Unlike a copy, that is differentiable."""
    backend = require_array(x, "x")
    return backend.astype(x, backend.dtype(dtype))


def widen_float16(x: Any) -> Any:
    """Return a float16 slot in float32, and anything else as it is.

    In float16, g² underflows from g = 2e-4 down, and Adam then divides by zero.
    """
    return cast(x, "float32") if library(x) and spec_of(x)[0] == "float16" else x


def as_state(x: Array, param: Array) -> Array:
    """Return `x` as state beside `param` is kept. In TensorFlow, that is a new variable."""
    return require_array(param, "a parameter").as_state(x, param)


def to_numpy(x: Array) -> np.ndarray[Any, Any]:
    """Return the values of `x`, without a copy if they are in CPU memory."""
    return require_array(x, "x").fetch(x)


def is_mutable(x: Array) -> bool:
    """Tell whether an in-place step overwrites `x`, and does not return a new array."""
    return require_array(x, "x").is_mutable(x)


def write(target: Array, value: Array) -> None:
    """Overwrite an array, outside any autograd graph."""
    backend = require_array(target, "the target")
    if not backend.is_mutable(target):
        raise TypeError(f"a {backend.name} array cannot be overwritten")
    with backend.untracked():
        backend.write(target, value)


def memory(x: Any) -> Hashable:
    """Return what is equal for two arrays over the same elements, or None if it is unknown."""
    backend = backend_of(x)
    layout = None if backend is None else backend.layout(x)
    if backend is None or layout is None or 0 in layout.shape or backend.any_sharded([x]):
        return None
    address = backend.addresses([x])[0]
    return (backend, address, layout) if address else None


def as_rows(grad: Any) -> Any:
    """Return a library's own sparse gradient as a `RowSparse`, and anything else as it is."""
    return from_native(grad)


def is_sharded(x: Array) -> bool:
    """Tell whether `x` is spread over processes."""
    return require_array(x, "x").any_sharded([x])


def map_local(function: Callable[[Array], Array], x: Array) -> Array:
    """Return the array whose part in each process is `function` of that process's part of `x`."""
    if not is_sharded(x):
        return function(x)
    dtensor = importlib.import_module("xpoptim._backends.dtensor")  # loads torch.distributed
    return dtensor.from_part(function(dtensor.local(x)), x)


def has_gpu_kernel(x: Array) -> bool:
    """Tell whether a kernel can run beside `x`, and read its scalars and its count there."""
    return cuda.missing(require_array(x, "a parameter"), x) is None


def is_capturing(x: Array) -> bool:
    """Tell whether work on `x` now goes into a CUDA graph."""
    backend = backend_of(x)
    return backend is not None and backend.is_capturing(x)


def from_relax(expression: Any) -> Array:
    """Return a tensor of the Relax function being built as an array, which has an `expression`."""
    return importlib.import_module("xpoptim._backends.relax").Value(expression)
