"""Making the arrays of narrow storage, and changing their form, outside a step.

`storage` decides which form an array gets. A step needs neither: its kernel decodes and encodes.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpoptim._backends import Backend, require_array
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir import codecs
from xpoptim._ir.encoding import FLOAT, EncodedArrays, Encoding
from xpoptim._ir.integers import BLOCK, scales_shape
from xpoptim._util.typing import Array, Shape, Slots

_SLAB = 1 << 18  # elements that are converted at a time

_Conversion = Callable[..., Sequence[Array]]
"""Takes a namespace and some arrays. Each row of a result depends only on that row of theirs."""


def fill_like(param: Array, value: float, dtype: str) -> Array:
    """Return an array for the state that has the shape of `param`, and `value` throughout."""
    backend = require_array(param, "a parameter")
    xp = EagerNamespace(backend, param, "float32")
    full = xp.full_like(param, value, dtype=xp.dtype(dtype))
    return backend.as_state(xp.array(full), param)


def make_seed(name: str, param: Array) -> Array:
    """Return the seed with which the parameter `name` is rounded at random."""
    backend = require_array(param, "a parameter")
    number = zlib.crc32(ascii(name).encode()) >> 8  # 24 bits fit a float32, which any host keeps
    if not name:  # nothing but its values tells it from another, and a negative seed mixes those in
        number = -number
    seed = EagerNamespace(backend, param, "float32").array(float(number))
    return backend.as_state(seed, param)


def encode_slot(slot: str, values: Array, param: Array, encoding: Encoding = FLOAT) -> Slots:
    """Return the two arrays of a slot in 8 bits, with each value at its nearest code."""
    shapes = [values.shape, scales_shape(values.shape)]
    codes, scales = _convert(encoding.pack, [values], shapes, param)
    return encoding.name_arrays(slot, codes, scales)


def encode_constant(slot: str, value: float, param: Array, encoding: Encoding = FLOAT) -> Slots:
    """Return a slot in 8 bits that has one value throughout, without making its floats."""
    block = encode_slot(slot, np.full(BLOCK, value, np.float32), np.zeros(BLOCK), encoding)
    code = int(block[slot + encoding.codes][0])
    scale = int(block[slot + encoding.scales][0])

    def fill_scales(xp: Any, codes: Array) -> Sequence[Array]:
        return [xp.full_like(xp.integer("scales", codes), scale)]

    # The scales are derived from the codes so that they are sharded alike.
    codes = fill_like(param, code, "int8")
    (scales,) = _convert(fill_scales, [codes], [scales_shape(param.shape)], param)
    return encoding.name_arrays(slot, codes, scales)


def decode_slot(codes: Array, scales: Array, param: Array, encoding: Encoding = FLOAT) -> Array:
    """Return the float32 values of a slot in 8 bits."""

    def decode(xp: Any, codes: Array, scales: Array) -> Sequence[Array]:
        return [encoding.unpack(xp, codes, scales)]

    return _convert(decode, [codes, scales], [codes.shape], param)[0]


def convert_residual(param: Array, residual: Array, dtype: str) -> Array:
    """Return in `dtype`, which is int8 or float32, what rounding took from a 16-bit parameter."""
    param_dtype = require_array(param, "a parameter").dtype_name(param)

    def convert(xp: Any, weight: Array, residual: Array) -> Sequence[Array]:
        exact = EncodedArrays(xp, weight, t=None, names=(), arrays=[residual]).weight()
        rounded = xp.astype(weight, xp.working)
        if dtype == "int8":
            return [codecs.residual_of(xp, exact, rounded, param_dtype)]
        # 8 bits can stand for a tie. If that rounded to the other side, it would pass for stale.
        stays = xp.astype(xp.pin(xp.astype(exact, weight.dtype)), xp.working) == rounded
        return [xp.where(stays, exact - rounded, (exact - rounded) * (1 - 2**-10))]

    return _convert(convert, [param, residual], [param.shape], param)[0]


def _convert(
    conversion: _Conversion, arrays: Sequence[Array], shapes: Sequence[Shape], param: Array
) -> list[Array]:
    """Apply `conversion` to `arrays`, and return its results as state for `param`.

    Args:
        shapes: Those of the results. Each is that of the first array, or of that one's scales.
    """
    backend = require_array(arrays[0], "a slot")

    def convert_parts(*parts: Array) -> list[Array]:
        """Take this process's part of each array, which is all of it unless it is sharded."""
        first = parts[0]
        # Only an array whose memory can be addressed is sure to be writable slab by slab.
        if backend.layout(first) is None or math.prod(first.shape) <= _SLAB:
            return _convert_at_once(backend, conversion, parts)
        part_shapes = [
            first.shape if shape == arrays[0].shape else scales_shape(first.shape)
            for shape in shapes
        ]
        return _convert_by_slabs(backend, conversion, parts, part_shapes)

    with np.errstate(all="ignore"), backend.untracked(), backend.on_device(arrays[0]):
        results = backend.by_parts(convert_parts, arrays, shapes)
        return [backend.as_state(x, param) for x in results]


def _convert_at_once(
    backend: Backend, conversion: _Conversion, arrays: Sequence[Array]
) -> list[Array]:
    xp = EagerNamespace(backend, arrays[0], "float32")
    results = conversion(xp, *map(xp.hand_over, arrays))
    return [backend.result(xp.array(x), arrays) for x in results]


def _convert_by_slabs(
    backend: Backend, conversion: _Conversion, arrays: Sequence[Array], shapes: Sequence[Shape]
) -> list[Array]:
    """Convert a few rows at a time, which keeps the temporaries small."""
    first = arrays[0]
    # No block spans two rows of a matrix, and a slab of a vector is a whole number of blocks.
    height = max(1, _SLAB * len(first) // math.prod(first.shape))

    def cut_slab(x: Array, start: int) -> Array:
        rows_per_item = 1 if len(x) == len(first) else BLOCK  # a vector has a scale for each block
        return x[start // rows_per_item : (start + height) // rows_per_item]

    results: list[Array] = []
    for start in range(0, len(first), height):
        slabs = _convert_at_once(backend, conversion, [cut_slab(x, start) for x in arrays])
        if not results:  # only now are their dtypes known
            for shape, slab in zip(shapes, slabs, strict=True):
                results.append(backend.xp.empty(shape, dtype=slab.dtype, **backend.at(first)))
        for result, slab in zip(results, slabs, strict=True):
            backend.write(cut_slab(result, start), slab)
    return results
