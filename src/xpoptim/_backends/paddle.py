"""Paddle's dynamic graph."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import numpy.typing as npt
import paddle

from xpoptim._backends.base import Backend, NumPyArray
from xpoptim._backends.facade import Facade, clip_by, pick_functions
from xpoptim._compat.paddle import read_selected_rows
from xpoptim._util.dtypes import in_numpy
from xpoptim._util.typing import Array, DType


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
        return x if axis == () else function(x, axis=axis, keepdim=keepdims)  # () means all

    return reduce


def _name_of(dtype: DType) -> str:
    return str(dtype).removeprefix("paddle.")


_REDUCTIONS = "all any argmax max mean min prod sum"
_XP = Facade(
    "Paddle",
    paddle,
    """abs acos acosh add arange argsort asin asinh atan atan2 atanh bfloat16 bool
    bitwise_left_shift bitwise_right_shift
    broadcast_to ceil concat copysign cos cosh divide e equal exp expm1 eye float16 float32 float64
    floor full full_like greater_equal inf int8 int32 int64 isfinite isinf isnan less_equal
    log log10 log1p log2 logical_and logical_not logical_or logical_xor matmul matrix_transpose
    maximum minimum multiply nan negative newaxis not_equal ones ones_like pi pow reciprocal
    remainder reshape round searchsorted sign sin sinh sort sqrt square squeeze stack subtract tan
    tanh tensordot trunc where zeros zeros_like""",
    **{name: _reduction(x) for name, x in pick_functions(paddle, _REDUCTIONS).items()},
    asarray=lambda x, dtype=None, copy=None: paddle.to_tensor(x, dtype),
    astype=lambda x, dtype, copy=True: x.clone() if x.dtype == dtype else x.astype(dtype),
    clip=clip_by(paddle.maximum, paddle.minimum),
    expand_dims=lambda x, axis=0: x.unsqueeze(axis),
    finfo=lambda x: np.finfo(_name_of(getattr(x, "dtype", x))),
    flip=lambda x, axis=None: x.flip(list(range(x.ndim)) if axis is None else axis),
    greater=paddle.greater_than,
    less=paddle.less_than,
    linalg=Facade("Paddle", paddle.linalg, "cholesky eigh inv qr solve"),
    linspace=lambda *args, dtype: paddle.to_tensor(np.linspace(*args), dtype),
    permute_dims=lambda x, axes: x.transpose([axis % x.ndim for axis in axes]),
    take=lambda x, indices, axis=0: paddle.index_select(x, indices, axis),
)


class Paddle(Backend):
    def __init__(self) -> None:
        super().__init__("Paddle", _XP)
        # As operators, these round a Python exponent to float32, or refuse a Python value.
        self.overrides = {"pow": paddle.pow, "bitwise_or": paddle.bitwise_or}
        self.overrides |= {"bitwise_and": paddle.bitwise_and, "bitwise_xor": paddle.bitwise_xor}

    def name_of(self, dtype: DType) -> str:
        return _name_of(dtype)

    def device(self, x: Array) -> Any:
        return x.place

    def same_place(self, x: Array, y: Array) -> bool:
        return str(x.place) == str(y.place)

    def at(self, x: Array) -> dict[str, Any]:
        return {}  # a process has one device, and before Paddle 3 no function takes another

    def describe(self, x: Array) -> Hashable:
        return super().describe(x), x.is_dense()

    def targets(self, arrays: Sequence[Array]) -> Sequence[str]:
        return ("rows",)

    def numpy_view(self, x: Array) -> NumPyArray | None:
        return self.fetch(x) if x.place.is_cpu_place() and x.stop_gradient else None

    def from_numpy(self, values: NumPyArray, like: Array) -> Array:
        if values.dtype.name == "bfloat16":
            return self.from_numpy(values.astype("float32"), like).astype("bfloat16")
        return paddle.to_tensor(np.array(values, order="C"), place=like.place)

    put = from_numpy

    def put_parameter(self, values: NumPyArray, like: Array) -> Array:
        made = self.put(values, like)
        made.stop_gradient = like.stop_gradient
        return made

    def counter(self, values: npt.NDArray[np.int32], like: Array) -> Array:
        # On the CPU: scalars are then computed without launching a kernel for each.
        return np.array(values)

    def beside(self, x: Array, like: Array) -> Array:
        if isinstance(x, np.ndarray | np.generic):
            return self.from_numpy(np.asarray(x), like)
        return x if self.same_place(x, like) else x.to(like.place)

    def untracked(self) -> AbstractContextManager[Any]:
        return paddle.no_grad()  # type: ignore[no-any-return]

    def exact(self, x: Array) -> AbstractContextManager[Any]:
        return paddle.amp.auto_cast(enable=False)  # type: ignore[no-any-return]

    def is_mutable(self, x: Array) -> bool:
        return True

    def write(self, target: Array, value: Array) -> None:
        with paddle.no_grad():
            paddle.assign(value, target)

    def fetch(self, x: Array) -> NumPyArray:
        return x.numpy().view(in_numpy(self.dtype_name(x)))  # type: ignore[no-any-return]

    def all_dense(self, arrays: Sequence[Array]) -> bool:
        return all(x.is_dense() for x in arrays)

    def sparse_rows(self, x: Array) -> tuple[Array, Array] | Array:
        if not x.is_selected_rows():
            return x.to_dense()
        return self.from_numpy(np.array(x.rows(), "int64"), x), read_selected_rows(x)

    def add_rows(self, table: Array, indices: Array, values: Array) -> Array:
        return paddle.index_add(table, indices, 0, values)

    def put_rows(self, table: Array, indices: Array, values: Array) -> Array:
        with paddle.no_grad():
            return super().put_rows(table, indices, values)


BACKEND = Paddle()
