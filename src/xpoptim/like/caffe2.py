"""Caffe2's `Lars` operator, as a function of any backend's arrays."""

import math
import numbers
from typing import Any

import numpy as np

from xpoptim._backends import Backend, backend_of, require_array
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._rules.layerwise import clipped_local_rate
from xpoptim._state.schema import check_parameter
from xpoptim._util.typing import Array

__all__ = ["lars"]


def lars(
    X: Array, dX: Array, wd: Any, trust: Any, lr_max: Any, offset: float = 0.5, lr_min: float = 0.02
) -> Array:
    """Return a layer's local learning rate as a 0-d array, without reading a value on a device.

        rate = trust / (‖dX‖ / ‖X‖ + wd + offset) if ‖X‖ > 0, else 1
        result = max(min(rate, lr_max), lr_min)

    A rate that is NaN gives `lr_max`. The result is float64 if `X` is, and otherwise float32.

    Args:
        X: The parameter.
        dX: Its gradient, with as many elements.
        wd, trust, lr_max: Numbers, or arrays of one element.
        offset, lr_min: Numbers that are not negative.

    >>> import numpy as np
    >>> lars(np.array([3.0, 4.0]), np.array([0.0, 7.5]), wd=0.0, trust=1.0, lr_max=10.0)
    array(0.5)
    """
    backend = check_parameter("X", X)
    _check_beside(dX, "dX", X, backend)
    if (found := math.prod(dX.shape)) != (size := math.prod(X.shape)):
        raise ValueError(f"dX has {found} elements, expected {size} as in X")
    xp = EagerNamespace(backend, X, backend.working_dtype(X))
    given = {"wd": wd, "trust": trust, "lr_max": lr_max, "offset": offset, "lr_min": lr_min}
    with np.errstate(all="ignore"), backend.untracked(), backend.on_device(X):
        scalars = {name: _scalar(value, name, X, backend) for name, value in given.items()}
        for name in ("offset", "lr_min"):
            if isinstance(value := scalars[name], float) and not value >= 0:
                raise ValueError(f"{name} must not be negative, found {value}")
        rate = clipped_local_rate(
            xp,
            *(xp.hand_over(xp.astype(x, xp.working)) for x in (X, dX)),
            weight_decay=xp.number(scalars["wd"]),
            trust=xp.number(scalars["trust"]),
            offset=xp.number(scalars["offset"]),
            lowest=xp.number(scalars["lr_min"]),
            highest=xp.number(scalars["lr_max"]),
        )
        return backend.astype(xp.array(rate), xp.working)


def _check_beside(x: Array, name: str, param: Array, backend: Backend) -> None:
    if (found := require_array(x, name)) is not backend:
        raise TypeError(f"{name} is a {found.name} array, expected {backend.name} as X is")
    if not backend.is_real(x):
        raise TypeError(f"{name} is {backend.dtype_name(x)}, expected a real dtype")
    if not backend.same_place(x, param):
        raise ValueError(f"{name} is on {x.device}, expected {param.device}")


def _scalar(value: Any, name: str, param: Array, backend: Backend) -> Any:
    """Return a float if `value` is in CPU memory, and otherwise a 0-d array."""
    if isinstance(value, numbers.Real):
        return float(value)
    if (source := backend_of(value)) is None or not source.is_real(value):
        raise TypeError(f"{name} must be a real number or an array of one, found {value!r}")
    if math.prod(value.shape) != 1:
        raise ValueError(f"{name} must have one element, found shape {tuple(value.shape)}")
    if (view := source.numpy_view(value)) is not None:
        return float(view.item())
    _check_beside(value, name, param, backend)
    return backend.xp.reshape(value, ())
