"""Gradients that list only some rows."""

import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any

import numpy as np

from xpoptim._backends import Backend, backend_of, sole_backend
from xpoptim._util.messages import parameter, type_name
from xpoptim._util.typing import Array, DType


@dataclass(frozen=True, eq=False)
class RowSparse:
    """A gradient that is zero except in the listed rows. Repeated indices add up.

    A step gives the same result as with the dense form. Where the other rows cannot change
    (Adagrad, or plain SGD, without decay), it touches only the listed rows.

    Args:
        indices: Integer row numbers, of shape (k,).
        values: The rows, of shape (k, ...), from the same library as the parameter.
        lazy: Leave the other rows and their slots alone under any rule, as a rule's own
            `lazy=True` does.

    >>> import numpy as np, xpoptim as xo
    >>> opt, table = xo.SGD(0.5), np.ones(3)
    >>> opt.step(table, xo.RowSparse(np.array([2, 2]), np.ones(2)), opt.init(table))[0]
    array([1., 1., 0.])
    """

    indices: Array
    values: Array
    _: KW_ONLY
    lazy: bool = False

    def __post_init__(self) -> None:
        if "jax" in sys.modules:
            _register_pytree()


@cache
def _register_pytree() -> None:
    sys.modules["jax"].tree_util.register_dataclass(RowSparse, ["indices", "values"], ["lazy"])


def all_dense(grads: Sequence[Any]) -> bool:
    """Tell quickly whether every gradient is a dense array. A first meeting gives False."""
    return not grads or ((b := sole_backend(grads)) is not None and b.all_dense(grads))


def from_native(grad: Any) -> Any:
    """Turn a library's own sparse array into a `RowSparse`, or failing that a dense array."""
    backend = None if isinstance(grad, RowSparse) else backend_of(grad)
    if backend is None or backend.all_dense([grad]):
        return grad
    rows = backend.sparse_rows(grad)
    return RowSparse(*rows) if isinstance(rows, tuple) else rows


def check_rows(grad: RowSparse, label: str, rows: int | None = None) -> tuple[Backend, RowSparse]:
    """Validate `grad`, and return it with its indices in the library and place of its values."""
    indices, values = grad.indices, grad.values
    backend = backend_of(values)
    if backend is None:
        raise TypeError(f"the values of {label} must be an array, found {type_name(values)}")
    if isinstance(indices, list | tuple):
        indices = np.asarray(indices, dtype=None if indices else int)
    source = backend_of(indices)
    if source is None or "int" not in source.dtype_name(indices):
        found = type_name(indices) if source is None else source.dtype_name(indices)
        raise TypeError(f"the indices of {label} must be an array of integers, found {found}")
    if len(indices.shape) != 1 or tuple(values.shape[:1]) != tuple(indices.shape):
        raise ValueError(
            f"{label} needs indices of shape (k,) and values of shape (k, ...), "
            f"found {tuple(indices.shape)} and {tuple(values.shape)}"
        )
    readable = source.numpy_view(indices)
    if source is not backend and readable is None:
        raise TypeError(f"{label} has {source.name} indices and {backend.name} values")
    indices = backend.as_indices(indices if source is backend else readable, values)
    if readable is None:  # a subclass's are plain by now
        readable = backend.numpy_view(indices)
    if readable is not None and rows is not None and readable.size:
        for row in (readable.min(), readable.max()):
            if not 0 <= row < rows:
                raise ValueError(f"{label} lists row {row}, expected 0 to {rows - 1}")
    return backend, RowSparse(indices, values, lazy=grad.lazy)


def gradient_of(name: str, param: Array, grad: Any) -> Any:
    """Return a sparse gradient as a `RowSparse` that fits `param`, and any other as it is."""
    grad = from_native(grad)
    if not isinstance(grad, RowSparse):
        return grad
    label, shape = f"the gradient of {parameter(name)}", tuple(param.shape)
    if not shape:
        raise ValueError(f"{label} is sparse, but a 0-d parameter has no rows")
    grad = check_rows(grad, label, shape[0])[1]
    if (found := tuple(grad.values.shape[1:])) != shape[1:]:
        raise ValueError(f"{label} has rows of shape {found}, expected {shape[1:]}")
    return grad


def merge_rows(backend: Backend, grad: RowSparse, dtype: DType) -> tuple[Array, Array]:
    """Add up repeated rows, in shapes that do not depend on the data, so that nothing is read.

    Returns:
        An array that holds each distinct row's total once and zeros elsewhere, and, for each
        index, the position of its total in that array.
    """
    xp = backend.xp
    values = backend.astype(grad.values, dtype)
    positions = xp.searchsorted(xp.sort(grad.indices, stable=False), grad.indices)
    return backend.add_rows(xp.zeros_like(values), positions, values), positions


def dense(backend: Backend, grad: RowSparse, param: Array) -> Array:
    """Return the dense form of `grad`, in the layout of `param` and the dtype it is computed in."""
    dtype = backend.dtype(backend.working_dtype(param))
    zeros = backend.xp.zeros_like(param, dtype=dtype)
    return backend.add_rows(zeros, grad.indices, backend.astype(grad.values, dtype))


def listed_rows(backend: Backend, grad: RowSparse, param: Array) -> Array:
    """Return a mask of the rows that `grad` lists, which broadcasts against `param`."""
    xp, rest = backend.xp, (1,) * (len(param.shape) - 1)
    options = {"dtype": backend.dtype("float32"), **backend.at(param)}
    hits = xp.zeros((param.shape[0], *rest), **options)
    ones = xp.reshape(xp.ones_like(grad.indices, **options), (-1, *rest))
    return backend.add_rows(hits, grad.indices, ones) > 0
