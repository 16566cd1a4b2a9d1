"""NumPy."""

import ctypes
import sys
from collections.abc import Hashable, Sequence
from functools import lru_cache
from operator import attrgetter, eq
from typing import Any

import array_api_compat.numpy
import numpy as np

from xpoptim._backends.base import Backend, Guard, MemoryLayout, NumPyArray
from xpoptim._util.dtypes import COMPLEX, in_numpy
from xpoptim._util.typing import Array, DType

_FACTS = attrgetter("__class__", "shape", "strides", "dtype", "flags.writeable")
_pointer_at = ctypes.c_size_t.from_address
_HEADER = object.__basicsize__


def _addresses_from_structs(arrays: Sequence[Array]) -> list[int]:
    # NumPy's C ABI puts the data pointer right after the object header. Reading it there is
    # several times faster than `x.ctypes.data`, which matters with thousands of small arrays.
    return [_pointer_at(id(x) + _HEADER).value for x in arrays]


def _addresses_from_attribute(arrays: Sequence[Array]) -> list[int]:
    return [x.ctypes.data for x in arrays]


_probe = [np.zeros(3)[1:]]
_CPYTHON = sys.implementation.name == "cpython"
addresses = (
    _addresses_from_structs
    if _CPYTHON and _addresses_from_structs(_probe) == _addresses_from_attribute(_probe)
    else _addresses_from_attribute
)


@lru_cache(maxsize=64)
def _name_of(dtype: DType) -> str:
    return str(np.dtype(dtype).name)


class WithNumPyDtypes(Backend):
    """A library whose dtypes are NumPy's."""

    def dtype(self, name: str) -> DType:
        return in_numpy(name)

    def name_of(self, dtype: DType) -> str:
        return _name_of(dtype)

    def widest_float(self, x: Array) -> DType:
        return np.dtype("float64")

    def as_pairs(self, x: Array) -> Array:
        return x[..., None].view(x.real.dtype)

    def views_pairs(self, x: Array) -> bool:
        return True

    def from_pairs(self, x: Array) -> Array:
        pairs = x if x.strides[-1] == x.itemsize else x.copy(order="C")
        return pairs.view(COMPLEX[self.dtype_name(x)])[..., 0]


class NumPy(WithNumPyDtypes):
    defers = True

    def device(self, x: Array) -> Any:
        return None

    def are_together(self, arrays: Sequence[Array]) -> bool:
        return True

    def describe(self, x: Array) -> Hashable:
        return _FACTS(x)

    def guard(self, arrays: Sequence[Array]) -> Guard:
        known = list(map(_FACTS, arrays))

        def fits(*new: Array) -> bool:
            try:
                return all(map(eq, map(_FACTS, new), known))
            except AttributeError:  # another kind of thing altogether
                return False

        return fits

    def refusal(self, x: Array) -> str | None:
        return "a masked array" if hasattr(x, "mask") else None

    def targets(self, arrays: Sequence[Array]) -> Sequence[str]:
        return "rows", "branches", "cpu", "staged"

    def obstacle(self, arrays: Sequence[Array], inplace: bool) -> str | None:
        if not all(isinstance(x, np.ndarray) for x in arrays):
            return "one of its arrays is a NumPy scalar"
        if not all(x.dtype.isnative for x in arrays):
            return "one of its arrays has its bytes swapped"
        return None

    def layout(self, x: Array) -> MemoryLayout | None:
        return MemoryLayout(x.shape, x.strides, x.itemsize) if isinstance(x, np.ndarray) else None

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        return addresses(arrays)

    def numpy_view(self, x: Array) -> NumPyArray:
        return np.asarray(x)

    def from_numpy(self, values: NumPyArray, like: Array) -> Array:
        return np.array(values)

    def astype(self, x: Array, dtype: DType) -> Array:
        return np.asarray(x, dtype=dtype)

    def copy(self, x: Array) -> Array:
        return np.array(x)

    def empty_like(self, x: Array) -> Array:
        return np.empty_like(x, subok=False)

    def scratch(self, size: int, like: Array) -> Array:
        return np.empty(size)

    def argument(self, x: Array) -> Array:
        view = np.asarray(x).view()  # a plain array, since np.matrix redefines `*`
        view.flags.writeable = False
        return view

    def lent(self, x: Array) -> Array:
        return x  # `argument` makes it read-only

    def result(self, x: Array, others: Sequence[Array]) -> Array:
        x = np.asarray(x)
        return x.copy(order="K") if x.base is not None or any(x is y for y in others) else x

    def is_mutable(self, x: Array) -> bool:
        return True

    def write_refusal(self, x: Array) -> str | None:
        if not isinstance(x, np.ndarray):
            return "is a NumPy scalar (np.array(x) makes a 0-d array of it)"
        return None if x.flags.writeable else "is read-only"

    def fetch(self, x: Array) -> NumPyArray:
        return np.asarray(x)

    def put(self, values: NumPyArray, like: Array) -> Array:
        if values.shape != like.shape or like.flags.c_contiguous:
            return np.asarray(values, order="C")
        return self.copy_beside(values, like, values.dtype)

    def copy_beside(self, x: Array, like: Array, dtype: DType) -> Array:
        return super().copy_beside(x, np.asarray(like), dtype)  # a slot is of no subclass

    def as_indices(self, indices: Array, values: Array) -> Array:
        return np.asarray(indices, dtype=np.intp)

    def add_rows(self, table: Array, indices: Array, values: Array) -> Array:
        # np.add.at is slow, so it gets only the repeats.
        order = np.argsort(indices, kind="stable")
        repeats = order[1:][indices[order[1:]] == indices[order[:-1]]]
        if not repeats.size:
            table[indices] += values
            return table
        firsts = np.delete(np.arange(len(indices)), repeats)
        table[indices[firsts]] += values[firsts]
        np.add.at(table, indices[repeats], values[repeats])
        return table


NUMPY = BACKEND = NumPy("NumPy", array_api_compat.numpy)
