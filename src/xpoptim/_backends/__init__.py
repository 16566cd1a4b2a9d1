"""What a step needs from an array library beyond the standard: a file each, and this registry.

A library is looked at only once one of its arrays turns up, so none is ever imported for nothing.
"""

import importlib
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import Any

import array_api_compat
import numpy as np

from xpoptim._backends.base import Backend, Guard, MemoryLayout, NumPyArray, Threads
from xpoptim._backends.numpy import NUMPY
from xpoptim._compat import versions
from xpoptim._util.messages import type_name
from xpoptim._util.objects import is_a
from xpoptim._util.typing import Array, Spec

__all__ = ["NUMPY", "Backend", "Guard", "Host", "MemoryLayout", "NumPyArray", "Threads"]

Host = NumPyArray

_REGISTRY = {
    "numpy": ["numpy.ndarray", "numpy.number", "numpy.bool_", "ml_dtypes.bfloat16"],
    "torch": ["torch.Tensor"],
    "jax": ["jax.Array", "jax.core.Tracer"],
    "cupy": ["cupy.ndarray"],
    "tensorflow": ["tensorflow.Tensor", "tensorflow.Variable", "tensorflow.IndexedSlices"],
    "mlx": ["mlx.core.array"],
    "paddle": ["paddle.Tensor"],
    "ndonnx": ["ndonnx.Array"],
    "mindspore": ["mindspore.Tensor"],
    "relax": ["xpoptim._backends.relax.Value"],
    "autograd": ["autograd.numpy.numpy_boxes.ArrayBox"],
}
"""Each module of this package that has a `BACKEND`, and the types of its arrays."""

_NOT_ARRAYS = ("jax.Ref", "numpy.generic")  # though they have a namespace

BACKENDS: dict[type, Backend] = {}
"""The backend of each array type met lately."""

_MAX_TYPES = 256  # a program may make subclasses as it runs

_PLAIN = {dict, list, tuple, str, int, float, bool, type(None)}


def backend_of(value: Any) -> Backend | None:
    """Return the backend of an array, or None for anything else."""
    kind = type(value)
    backend = BACKENDS.get(kind)
    if backend is None and kind not in _PLAIN and (backend := _identify(value)) is not None:
        if len(BACKENDS) >= _MAX_TYPES:
            BACKENDS.clear()
        BACKENDS[kind] = backend
    return backend


def backend_of_template(value: Any) -> Backend | None:
    """Return the backend of an array, or of what describes one without having its values."""
    return _load("jax") if is_a(value, "jax.ShapeDtypeStruct") else backend_of(value)


def _identify(value: Any) -> Backend | None:
    for module, classes in _REGISTRY.items():
        if is_a(value, *classes):
            return _load(module)
    is_standard = hasattr(type(value), "__array_namespace__") or is_a(value, "dask.array.Array")
    if is_standard and not is_a(value, *_NOT_ARRAYS):
        return _standard(array_api_compat.array_namespace(value))
    return None


def _load(module: str) -> Backend:
    versions.require(module)
    backend: Backend = importlib.import_module(f"{__name__}.{module}").BACKEND
    return backend


@cache
def _standard(xp: Any) -> Backend:
    return Backend(xp.__name__.removeprefix("array_api_compat."), xp)


def require_array(x: Any, label: str) -> Backend:
    """Return the backend of `x`, which must be an array that a step can take."""
    backend = backend_of(x)
    if backend is None:
        raise TypeError(f"{label} must be an array, found {type_name(x)}")
    if (found := backend.refusal(x)) is not None:
        raise TypeError(f"{label} is {found}")
    return backend


def spec_of(x: Array, label: str = "an array") -> Spec:
    return require_array(x, label).spec(x)


def sole_backend(values: Iterable[Any]) -> Backend | None:
    """Return quickly the backend that all of `values` have. A first meeting gives None."""
    kinds = set(map(type, values))
    if len(kinds) == 1:
        return BACKENDS.get(kinds.pop())
    backends = set(map(BACKENDS.get, kinds))
    return backends.pop() if len(backends) == 1 else None


def describe(values: Iterable[Any]) -> Hashable:
    """Return all that a plan may know of some arrays. It holds none of them."""
    return tuple([(b := backend_of(x)) and (b, b.describe(x)) for x in values])


def guard(arrays: Sequence[Array]) -> Guard:
    """Return a test that passes only for as many arrays, with the same description as these."""
    backend = sole_backend(arrays)
    if backend is not None and (quick := backend.guard(arrays)) is not None:
        return quick
    known = describe(arrays)
    return lambda *new: describe(new) == known


def move_array(x: Any, like: Array, label: str, dtype: str | None = None) -> Array:
    """Return a copy of `x` in the library, place and memory order of `like`."""
    source, target = require_array(x, label), require_array(like, "a parameter")
    dtype = dtype or source.dtype_name(x)
    if source is target:
        return target.copy_beside(x, like, target.dtype(dtype))
    if not target.holds(dtype, like):
        raise ValueError(
            f"{label} is {dtype}, which {target.name} would round to float32. "
            "Enable 64-bit types, or cast it first."
        )
    if (found := source.fetch_refusal(x)) is not None:
        raise TypeError(f"{label} is {found}")
    return target.put(np.array(source.fetch(x), NUMPY.dtype(dtype)), like)
