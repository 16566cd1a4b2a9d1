"""CuPy."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import array_api_compat.cupy
import cupy
import numpy as np
import numpy.typing as npt

from xpoptim._backends.base import MemoryLayout, NumPyArray
from xpoptim._backends.facade import clip_by
from xpoptim._backends.numpy import WithNumPyDtypes
from xpoptim._util.typing import Array

_FACTS = attrgetter("__class__", "shape", "strides", "dtype", "device.id")


def _where(condition: Array, x: Array, y: Array) -> Array:
    return cupy.where(condition, x, y).astype(cupy.result_type(x, y), copy=False)  # for bfloat16


class CuPy(WithNumPyDtypes):
    def __init__(self) -> None:
        super().__init__("CuPy", array_api_compat.cupy)
        # array-api-compat's `clip` and `sign` write through a mask, which waits for the device.
        self.overrides = {
            "clip": clip_by(cupy.maximum, cupy.minimum),
            "sign": lambda x: _where(cupy.isnan(x), x, cupy.sign(x)),
            "where": _where,
        }

    def describe(self, x: Array) -> Hashable:
        return _FACTS(x)

    def targets(self, arrays: Sequence[Array]) -> Sequence[str]:
        return "rows", "branches", "cuda", "staged"

    def layout(self, x: Array) -> MemoryLayout | None:
        return MemoryLayout(x.shape, x.strides, x.itemsize)

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        return [x.data.ptr for x in arrays]

    def numpy_view(self, x: Array) -> NumPyArray | None:
        return None

    def from_numpy(self, values: NumPyArray, like: Array) -> Array:
        with like.device:
            return cupy.array(values)

    def counter(self, values: npt.NDArray[np.int32], like: Array) -> Array:
        # On the CPU: scalars are then computed without launching a kernel for each.
        return np.array(values)

    def beside(self, x: Array, like: Array) -> Array:
        with self.on_device(like):
            return cupy.asarray(x)

    def are_together(self, arrays: Sequence[Array]) -> bool:
        return len({x.device.id for x in arrays}) == 1

    def on_device(self, x: Array) -> AbstractContextManager[Any]:
        device: AbstractContextManager[Any] = cupy.cuda.Device(x.device.id)
        return device

    def gpu(self, x: Array) -> int | str:
        return (
            "there is no kernel for ROCm devices" if cupy.cuda.runtime.is_hip else int(x.device.id)
        )

    def prefers_float16(self, x: Array) -> bool:
        return True

    def lacks_products(self, x: Array) -> bool:
        return self.dtype_name(x) == "bfloat16"  # it has no batched product for that

    def stream(self, gpu: int) -> int:
        return int(cupy.cuda.get_current_stream(gpu).ptr)

    def is_capturing(self, x: Array) -> bool:
        return not cupy.cuda.runtime.is_hip and bool(
            cupy.cuda.get_current_stream(x.device.id).is_capturing()
        )

    def empty_like(self, x: Array) -> Array:
        with self.on_device(x):
            return cupy.empty_like(x)

    def result(self, x: Array, others: Sequence[Array]) -> Array:
        return x.copy(order="K") if x.base is not None or any(x is y for y in others) else x

    def is_mutable(self, x: Array) -> bool:
        return True

    def write(self, target: Array, value: Array) -> None:
        with self.on_device(target):
            target[...] = value

    def fetch(self, x: Array) -> NumPyArray:
        with self.on_device(x):
            return np.asarray(x.get())

    def put(self, values: NumPyArray, like: Array) -> Array:
        made = self.from_numpy(np.asarray(values, order="C"), like)
        return made if like.flags.c_contiguous else self.copy_beside(made, like, made.dtype)

    def add_rows(self, table: Array, indices: Array, values: Array) -> Array:
        cupy.add.at(table, indices, values)
        return table


CUPY = BACKEND = CuPy()
