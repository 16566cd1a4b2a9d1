"""TensorFlow: its tensors, eager or in a graph, and its variables, which are the mutable kind."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from xpoptim._backends.base import Backend, NumPyArray
from xpoptim._backends.facade import Facade, LackingError, clip_by, pick_functions
from xpoptim._compat.tensorflow import new_variable, optimization_barrier, under_xla
from xpoptim._util.typing import Array, DType, Spec


def _asarray(x: Any, dtype: DType = None, copy: bool | None = None) -> Array:
    x = x if tf.is_tensor(x) else tf.constant(x, dtype)
    return tf.cast(x, dtype or x.dtype)


def _full(shape: Any, fill_value: Any, dtype: DType) -> Array:
    return tf.constant(fill_value, dtype, shape if np.ndim(shape) else [shape])


def _full_like(x: Array, fill_value: Any, dtype: DType = None) -> Array:
    # From a static shape, so that a variable is not read.
    shape = x.shape if x.shape.is_fully_defined() else tf.shape(x)
    return tf.fill(shape, tf.constant(fill_value, dtype or x.dtype))


def _eye(rows: int, columns: int | None = None, *, dtype: DType) -> Array:
    return tf.eye(rows, columns, dtype=dtype)


def _eigh(x: Array) -> Any:
    if x.dtype == tf.float64 and under_xla():  # whose iteration stops at an error of 1e-9
        raise LackingError("TensorFlow", "float64 eigh under XLA")
    return tf.linalg.eigh(x)


def _adapt_sort(function: Callable[..., Array]) -> Callable[..., Array]:
    def sort(x: Array, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
        return function(x, axis, "DESCENDING" if descending else "ASCENDING")

    return sort


_XP = Facade(
    "TensorFlow",
    tf.math,
    """abs acos acosh add asin asinh atan atan2 atanh ceil cos cosh divide equal exp expm1 floor
    greater greater_equal less less_equal log log1p logical_and logical_not logical_or logical_xor
    maximum minimum multiply negative not_equal pow reciprocal round sign sin sinh sqrt square
    subtract tan tanh""",
    **pick_functions(
        tf, "bool broadcast_to float16 float32 float64 int8 int32 int64 matmul ones reshape"
    ),
    **pick_functions(tf, "searchsorted squeeze stack tensordot where zeros"),
    **pick_functions(tf, "all any max mean min prod sum", prefix="reduce_"),
    **pick_functions(np, "e inf nan newaxis pi"),
    **{f"is{name}": getattr(tf.math, f"is_{name}") for name in ("finite", "inf", "nan")},
    **pick_functions(tf.bitwise, "bitwise_and bitwise_or bitwise_xor"),
    bitwise_left_shift=tf.bitwise.left_shift,
    bitwise_right_shift=tf.bitwise.right_shift,
    arange=tf.range,
    argmax=lambda x, axis=None: tf.argmax(tf.reshape(x, [-1]) if axis is None else x, axis),
    argsort=_adapt_sort(tf.argsort),
    asarray=_asarray,
    astype=lambda x, dtype, copy=True: tf.cast(x, dtype),
    clip=clip_by(tf.maximum, tf.minimum),
    concat=lambda arrays, axis=0: tf.concat(arrays, axis),
    expand_dims=lambda x, axis=0: tf.expand_dims(x, axis),
    eye=_eye,
    finfo=lambda x: np.finfo(tf.as_dtype(getattr(x, "dtype", x)).as_numpy_dtype),
    flip=lambda x, axis=None: tf.reverse(
        x, np.ravel(range(len(x.shape)) if axis is None else axis)
    ),
    full=_full,
    full_like=_full_like,
    linalg=Facade("TensorFlow", tf.linalg, "cholesky inv qr solve", eigh=_eigh),
    linspace=lambda *args, dtype: tf.constant(np.linspace(*args), dtype),
    matrix_transpose=tf.linalg.matrix_transpose,
    ones_like=partial(_full_like, fill_value=1),
    permute_dims=lambda x, axes: tf.transpose(x, axes),
    remainder=tf.math.floormod,
    sort=_adapt_sort(tf.sort),
    take=lambda x, indices, axis=0: tf.gather(x, indices, axis=axis),
    zeros_like=partial(_full_like, fill_value=0),
)


def _home(like: Array) -> AbstractContextManager[Any]:
    """Return the context in which a new variable is placed and mirrored as `like` is."""
    strategy = getattr(like, "distribute_strategy", None)
    if strategy is None:
        return tf.device(like.device)  # type: ignore[no-any-return]
    return nullcontext() if tf.distribute.has_strategy() else strategy.scope()


class TensorFlow(Backend):
    widens_scalars = True

    def dtype(self, name: str) -> DType:
        return tf.as_dtype(name)

    def name_of(self, dtype: DType) -> str:
        return str(tf.as_dtype(dtype).name)

    def spec(self, x: Array) -> Spec:
        return self.dtype_name(x), tuple(x.shape)

    def widest_float(self, x: Array) -> DType:
        return tf.float64

    def device(self, x: Array) -> Any:
        return None  # TensorFlow copies between devices by itself

    def describe(self, x: Array) -> Hashable:
        return x.__class__, x.shape, x.dtype, x.device

    def modes(self) -> Hashable:
        return bool(tf.executing_eagerly())

    def refusal(self, x: Array) -> str | None:
        """Let an unknown length pass: a sparse gradient has as many rows as its batch."""
        is_dense = not isinstance(x, tf.IndexedSlices)
        return "a tensor of unknown rank" if is_dense and x.shape.rank is None else None

    def targets(self, arrays: Sequence[Array]) -> Sequence[str]:
        return "rows", "xla"

    def numpy_view(self, x: Array) -> NumPyArray | None:
        # A tape may be watching a float, and no public call tells.
        is_count = x.dtype.is_integer and tf.executing_eagerly() and "CPU" in x.device
        return self.fetch(x) if is_count else None

    def from_numpy(self, values: NumPyArray, like: Array) -> Array:
        return tf.constant(values)

    def counter(self, values: npt.NDArray[np.int32], like: Array) -> Array:
        # An int32 variable cannot be placed on a GPU.
        return self.put(values.astype("int64") if self.is_mutable(like) else values, like)

    def as_state(self, x: Array, like: Array, trainable: bool = False) -> Array:
        if not self.is_mutable(like):
            return tf.convert_to_tensor(x)
        with _home(like):
            return new_variable(tf.convert_to_tensor(x), trainable=trainable)

    def astype(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else tf.cast(self.copy(x), dtype)

    def reinterpret_bits(self, x: Array, dtype: str) -> Array:
        return tf.bitcast(x, dtype)

    def copy(self, x: Array) -> Array:
        tensor = tf.convert_to_tensor(x)
        if self.is_mutable(x) and not tensor.shape.is_compatible_with(x.shape):
            raise ValueError(
                f"the variable {x.name!r} has no value until tf.function has been traced, and the "
                "optimizer's state starts from it: build the model first"
            )
        return tensor

    def lent(self, x: Array) -> Array:
        return tf.convert_to_tensor(x)

    def result(self, x: Array, others: Sequence[Array]) -> Array:
        return tf.convert_to_tensor(x)

    def unless_one(self, scale: Any, known: Any, compute: Callable[[], Any]) -> Any:
        xp = scale.xp
        return xp.cond(xp.all(scale == 1), lambda: known, compute)

    def cond(
        self, predicate: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        def read(branch: Callable[[], Any]) -> Any:
            return tf.nest.map_structure(tf.convert_to_tensor, branch())

        branches = partial(read, if_true), partial(read, if_false)
        return tf.compat.v1.cond(tf.cast(predicate, tf.bool), *branches, strict=True)

    def pin(self, x: Array) -> Array:
        # XLA may drop a narrowing conversion that is followed by a widening one.
        return optimization_barrier(x)[0] if under_xla() else x

    def is_mutable(self, x: Array) -> bool:
        return isinstance(x, tf.Variable)

    def write(self, target: Array, value: Array) -> None:
        target.assign(tf.cast(value, target.dtype), read_value=False)

    def fetch_refusal(self, x: Array) -> str | None:
        return None if tf.executing_eagerly() else "traced: save outside tf.function"

    def fetch(self, x: Array) -> NumPyArray:
        return np.asarray(tf.convert_to_tensor(x))

    def put(self, values: NumPyArray, like: Array) -> Array:
        return self.as_state(tf.constant(values), like)

    def put_parameter(self, values: NumPyArray, like: Array) -> Array:
        return self.as_state(tf.constant(values), like, getattr(like, "trainable", False))

    def copy_beside(self, x: Array, like: Array, dtype: DType) -> Array:
        return self.as_state(tf.cast(x, dtype), like)

    def all_dense(self, arrays: Sequence[Array]) -> bool:
        return not any(isinstance(x, tf.IndexedSlices) for x in arrays)

    def sparse_rows(self, x: Array) -> tuple[Array, Array] | Array:
        return x.indices, x.values

    def add_rows(self, table: Array, indices: Array, values: Array) -> Array:
        return tf.tensor_scatter_nd_add(table, indices[:, None], values)

    def take_rows(self, table: Array, indices: Array) -> Array:
        return tf.gather(table, indices)

    def put_rows(self, table: Array, indices: Array, values: Array) -> Array:
        if not self.is_mutable(table):
            return tf.tensor_scatter_nd_update(table, indices[:, None], values)
        table.scatter_update(tf.IndexedSlices(values, indices))
        return table


TENSORFLOW = BACKEND = TensorFlow("TensorFlow", _XP)
