"""What the engine needs from an array library beyond the standard.

A library is looked at only once one of its arrays turns up, so none is ever imported for nothing.
"""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import array_api_compat

from xpoptim._backends.base import FLOATS, Backend, Layout, Target, Threads
from xpoptim._backends.numpy import NUMPY

__all__ = [
    "BACKENDS",
    "FLOATS",
    "NUMPY",
    "Backend",
    "Layout",
    "Target",
    "Threads",
    "all_arrays",
    "backend_of",
]

BACKENDS: dict[type, Backend] = {}
"""The backend of each array type met so far."""

_PLAIN = {dict, list, tuple, str, int, float, bool, type(None)}


def backend_of(value: Any) -> Backend | None:
    """Return the backend of an array, or None for anything else."""
    kind = type(value)
    backend = BACKENDS.get(kind)
    if backend is None and kind not in _PLAIN and (backend := _identify(value)) is not None:
        BACKENDS[kind] = backend
    return backend


def all_arrays(values: Iterable[Any]) -> bool:
    """Tell quickly whether every value is of a known array type. A first meeting gives False."""
    return BACKENDS.keys() >= set(map(type, values))


def _is(value: Any, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return any(issubclass(type(value), getattr(loaded, name, ())) for name in classes)


def _identify(value: Any) -> Backend | None:
    if _is(value, "numpy", "ndarray", "number", "bool_") or _is(value, "ml_dtypes", "bfloat16"):
        return NUMPY
    if _is(value, "torch", "Tensor"):
        from xpoptim._backends.torch import TORCH

        return TORCH
    if _is(value, "jax", "Array") or _is(value, "jax.core", "Tracer"):
        from xpoptim._backends.jax import JAX

        return JAX
    if _is(value, "cupy", "ndarray"):
        from xpoptim._backends.cupy import CUPY

        return CUPY
    if _is(value, "autograd.numpy.numpy_boxes", "ArrayBox"):
        from xpoptim._backends.autograd import AUTOGRAD

        return AUTOGRAD
    if _is(value, "jax", "Ref") or _is(value, "numpy", "generic"):
        return None
    if hasattr(type(value), "__array_namespace__") or _is(value, "dask.array", "Array"):
        return _standard(array_api_compat.array_namespace(value))
    return None


@cache
def _standard(xp: Any) -> Backend:
    return Backend(xp.__name__.removeprefix("array_api_compat."), xp)
