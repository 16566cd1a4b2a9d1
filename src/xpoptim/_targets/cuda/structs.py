"""The arguments of a kernel's functions: their C structs, and the dtypes that mirror them.

Both take their sizes from the same macros, which `emit.define_macros` gives.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

STRUCTS = """
struct Scalar { double value; const double* on_device; };
struct Tensor {
    const void* sources[SOURCES];
    void* targets[TARGETS];
#if BUFFERS + RANK > 1
    long long grid[RANK + BUFFERS];  // each axis's length, and each buffer's offset from `uniforms`
#endif
#if INDEXED
    long long first_index;
#endif
#if CONSTANTS
    double constants[CONSTANTS];
#endif
    long long size, whole_size;
    int first_block, count;  // the count itself, or its place among those on the device
};
struct Step {
    long long tensor_count;
    double *uniforms, *partials;  // [tensor][node] and [block][reduction]
    Tensor* tensors;
};
struct Launch {
    Step step;  // the first, so that the two have one address
    long long first_tensor;
    const int* counts;
#if SCALARS
    Scalar scalars[SCALARS];
#endif
    Tensor tensors[CAPACITY];
};
"""

_POINTER = np.int64
_SCALAR = np.dtype([("value", np.float64), ("on_device", _POINTER)])
_STEP = np.dtype(
    [
        ("tensor_count", np.int64),
        ("uniforms", _POINTER),
        ("partials", _POINTER),
        ("tensors", _POINTER),
    ]
)


def tensor_dtype(macros: Mapping[str, int]) -> np.dtype[np.void]:
    fields: list[Any] = [
        ("sources", _POINTER, (macros["SOURCES"],)),
        ("targets", _POINTER, (macros["TARGETS"],)),
    ]
    if macros["BUFFERS"] + macros["RANK"] > 1:
        fields.append(("grid", np.int64, (macros["RANK"] + macros["BUFFERS"],)))
    if macros["INDEXED"]:
        fields.append(("first_index", np.int64))
    if macros["CONSTANTS"]:
        fields.append(("constants", np.float64, (macros["CONSTANTS"],)))
    fields += [("size", np.int64), ("whole_size", np.int64)]
    fields += [("first_block", np.int32), ("count", np.int32)]
    return np.dtype(fields)


def launch_dtype(macros: Mapping[str, int]) -> np.dtype[np.void]:
    tensors = ("tensors", tensor_dtype(macros), (macros["CAPACITY"],))
    return np.dtype([*_list_header_fields(macros), tensors])


def count_capacity(macros: Mapping[str, int], argument_bytes: int) -> int:
    """Return how many tensors one `Launch` holds."""
    room = argument_bytes - np.dtype(_list_header_fields(macros)).itemsize
    return room // tensor_dtype(macros).itemsize


def _list_header_fields(macros: Mapping[str, int]) -> list[Any]:
    return [
        ("step", _STEP),
        ("first_tensor", np.int64),
        ("counts", _POINTER),
        ("scalars", _SCALAR, (macros["SCALARS"],)),
    ]
