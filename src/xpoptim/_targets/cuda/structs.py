"""The one argument of every kernel: its C structs, and the dtypes that mirror them.

Both take their sizes from the same macros, which `emit.define_macros` gives.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

LAUNCH_BYTES = 4096  # the largest argument that every driver allows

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
struct Launch {
    long long tensor_count;
    double *uniforms, *partials;  // [tensor][node] and [block][reduction]
    const int* counts;
#if SCALARS
    Scalar scalars[SCALARS];
#endif
    Tensor tensors[CAPACITY];
};
"""

_POINTER = np.int64
_SCALAR = np.dtype([("value", np.float64), ("on_device", _POINTER)])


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
    """Mirror `Launch`, with unused bytes after it to make `LAUNCH_BYTES`."""
    fields = [
        *_list_header_fields(macros),
        ("tensors", tensor_dtype(macros), (macros["CAPACITY"],)),
    ]
    unused = LAUNCH_BYTES - np.dtype(fields).itemsize
    return np.dtype([*fields, ("unused", np.uint8, (unused,))])


def count_capacity(macros: Mapping[str, int]) -> int:
    """Return how many tensors one launch holds. `prepare` has one block, and a thread for each."""
    room = LAUNCH_BYTES - np.dtype(_list_header_fields(macros)).itemsize
    return min(room // tensor_dtype(macros).itemsize, macros["THREADS"])


def _list_header_fields(macros: Mapping[str, int]) -> list[Any]:
    return [
        ("tensor_count", np.int64),
        ("uniforms", _POINTER),
        ("partials", _POINTER),
        ("counts", _POINTER),
        ("scalars", _SCALAR, (macros["SCALARS"],)),
    ]
