"""HIPS autograd, whose boxes stand in for NumPy arrays while a function is differentiated."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpoptim._backends.base import NumPyArray
from xpoptim._backends.numpy import NUMPY, WithNumPyDtypes
from xpoptim._util.typing import Array, DType


class Autograd(WithNumPyDtypes):
    wraps_numpy = True

    def device(self, x: Array) -> Any:
        return None

    def numpy_view(self, x: Array) -> NumPyArray | None:
        return None

    def from_numpy(self, values: NumPyArray, like: Array) -> Array:
        return np.array(values)

    def astype(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else x.astype(dtype)

    def copy(self, x: Array) -> Array:
        return x * 1

    def result(self, x: Array, others: Sequence[Array]) -> Array:
        return NUMPY.result(x, others) if isinstance(x, np.ndarray | np.generic) else x

    def is_mutable(self, x: Array) -> bool:
        return False


BACKEND = Autograd("autograd", importlib.import_module("autograd.numpy"))
