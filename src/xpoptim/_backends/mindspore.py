"""MindSpore's tensors, as far as clipping and checkpoints need them."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from xpoptim._backends.base import Backend, NumPyArray
from xpoptim._backends.facade import Facade, clip_by
from xpoptim._util.dtypes import in_numpy
from xpoptim._util.typing import Array, DType

# Under NumPy 2, a process's first arithmetic raises SystemError if an operand is a Python number.
ms.Tensor(1.0) + ms.Tensor(1.0)

_XP = Facade(
    "MindSpore",
    ops,
    "abs maximum minimum sqrt square stack where",
    all=ops.all,
    astype=lambda x, dtype, copy=True: x.copy() if x.dtype == dtype else x.astype(dtype),
    clip=clip_by(ops.maximum, ops.minimum),
    full=lambda shape, fill_value, dtype: ms.Tensor(np.full(shape, fill_value)).astype(dtype),
    isfinite=lambda x: ops.isfinite(x.astype(ms.float32) if x.dtype == ms.bfloat16 else x),
    sum=lambda x, axis=None, keepdims=False: ops.sum(x, axis, keepdims),
)


class MindSpore(Backend):
    def dtype(self, name: str) -> DType:
        return getattr(ms, name)

    def name_of(self, dtype: DType) -> str:
        return str(dtype).lower()

    def widest_float(self, x: Array) -> DType:
        return ms.float64

    def device(self, x: Array) -> Any:
        return None

    def numpy_view(self, x: Array) -> NumPyArray | None:
        return self.fetch(x) if x.device == "CPU" else None

    def from_numpy(self, values: NumPyArray, like: Array) -> Array:
        if values.dtype.name == "bfloat16":
            return ms.Tensor(values.astype("float32")).astype(ms.bfloat16)
        return ms.Tensor(values)

    put = from_numpy

    def is_mutable(self, x: Array) -> bool:
        return False

    def fetch(self, x: Array) -> NumPyArray:
        """Return the values of `x`: a view, if it is on the CPU and not in bfloat16."""
        if x.dtype == ms.bfloat16:  # which it cannot hand to NumPy 2
            return self.fetch(x.astype(ms.float32)).astype(in_numpy("bfloat16"))
        return x.asnumpy()  # type: ignore[no-any-return]


BACKEND = MindSpore("MindSpore", _XP)
