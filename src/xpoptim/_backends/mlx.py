"""MLX."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from xpoptim._backends.base import Backend, NumPyArray
from xpoptim._backends.facade import clip_by
from xpoptim._util.dtypes import in_numpy
from xpoptim._util.typing import Array, DType


def _full(shape: Any, fill_value: Any, dtype: DType) -> Array:
    value = mx.array(fill_value, dtype)  # a Python number on its own would pass through float32
    return value if shape == () else mx.full(shape, value, dtype)  # `mx.compile` inlines the first


def _argsort(x: Array, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    return mx.argsort(-x if descending else x, axis)


def _qr(x: Array, mode: str = "reduced") -> Any:
    if mode != "reduced" and x.shape[-2] > x.shape[-1]:
        raise ValueError(f"MLX has only the reduced QR decomposition, found mode={mode!r}")
    return mx.linalg.qr(x, stream=mx.cpu)


class Mlx(Backend):
    def __init__(self) -> None:
        super().__init__("MLX", mx)
        self.overrides = {
            "bool": mx.bool_,
            "argsort": _argsort,
            "clip": clip_by(mx.maximum, mx.minimum),
            "full": _full,
            # Its decompositions exist only on the CPU, which shares its memory with the GPU.
            "eigh": partial(mx.linalg.eigh, stream=mx.cpu),
            "qr": _qr,
            # These operators take no Python value on their left.
            **{f"bitwise_{x}": getattr(mx, f"bitwise_{x}") for x in ("and", "or", "xor")},
            **{f"bitwise_{x}": getattr(mx, x) for x in ("left_shift", "right_shift")},
        }

    def dtype(self, name: str) -> DType:
        return mx.bool_ if name == "bool" else getattr(mx, name)

    def name_of(self, dtype: DType) -> str:
        return str(dtype).removeprefix("mlx.core.")

    def widest_float(self, x: Array) -> DType:
        return mx.float64 if mx.default_device() == mx.cpu else mx.float32

    def device(self, x: Array) -> Any:
        return None

    def describe(self, x: Array) -> Hashable:
        return x.shape, self.dtype_name(x), self.numpy_view(x) is None

    def modes(self) -> Hashable:
        return str(mx.default_device())

    def targets(self, arrays: Sequence[Array]) -> Sequence[str]:
        return "branches", "mlx", "staged"

    def numpy_view(self, x: Array) -> NumPyArray | None:
        # Reading a float would force all the work that has been put off, and cut a derivative.
        if not mx.issubdtype(x.dtype, mx.integer):
            return None
        try:
            mx.eval(x)
        except ValueError:  # it is an input of `mx.compile`
            return None
        return np.array(x)

    def from_numpy(self, values: NumPyArray, like: Array) -> Array:
        name = values.dtype.name
        return mx.array(
            values.astype("float32") if name == "bfloat16" else values, self.dtype(name)
        )

    put = from_numpy

    def astype(self, x: Array, dtype: DType) -> Array:
        return x.astype(dtype)

    def copy(self, x: Array) -> Array:
        return mx.array(x)

    def is_mutable(self, x: Array) -> bool:
        return True

    def fetch(self, x: Array) -> NumPyArray:
        wide = x.astype(mx.float32) if x.dtype == mx.bfloat16 else x
        return np.array(wide, in_numpy(self.dtype_name(x)))

    def add_rows(self, table: Array, indices: Array, values: Array) -> Array:
        return table.at[indices].add(values)


BACKEND = Mlx()
