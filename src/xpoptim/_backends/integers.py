"""The operations of `_ir.integers` on a library's own arrays."""

import math
from typing import Any

from xpoptim._backends.base import Backend
from xpoptim._ir.integers import BINARY, BLOCK, lines, scales_shape
from xpoptim._util.typing import Array, Shape


def compute_op(backend: Backend, op: str, args: list[Array], constant: int | None) -> Array:
    x, xp, int32 = args[0], backend.xp, backend.dtype("int32")

    def binary(function: str, x: Array, y: Any) -> Array:
        y = backend.function("full")((), y, dtype=int32, **backend.at(x)) if type(y) is int else y
        return backend.function(function)(x, y)

    if op in BINARY:
        shift = constant if op == "bitwise_right_shift" else None
        if shift and (shifted := backend.shift_in_zeros(x, shift)) is not None:
            return shifted
        x = binary(op, x, args[1] if constant is None else constant)
        return binary("bitwise_and", x, (1 << 32 - shift) - 1) if shift else x
    match op:
        case "bits" | "float":
            return backend.reinterpret_bits(x, "int32" if op == "bits" else "float32")
        case "short" | "long":
            return x
        case "rarely":
            return backend.astype(binary("greater", x, constant), int32)
        case "bfloat16":
            upper = backend.reinterpret_bits(binary("bitwise_and", x, -(1 << 16)), "float32")
            return backend.astype(upper, backend.dtype(op))
        case "widen" | "narrow":
            return backend.astype(x, int32 if op == "widen" else backend.dtype("int8"))
        case "index":
            return indices(backend, xp.arange((*x.shape, 1)[0], dtype=int32, **backend.at(x)), x)
        case "scales":
            return backend.astype(_blocks(xp, x)[..., 0], backend.dtype("int8"))
        case "repeat":
            return _repeat_blocks(backend, backend.astype(x, int32), _shape(args[1]))
    low, high = backend.max_of_each([_blocks(xp, byte) for byte in args])
    return _repeat_blocks(backend, low + high * 256, _shape(x))


def _blocks(xp: Any, x: Array) -> Array:
    """Give each block an axis. A short one is filled up with its last element."""
    shape = _shape(x)
    x = _reshape_array(xp, x, lines(shape))
    if lacking := -x.shape[-1] % BLOCK:
        x = xp.concat([x, *[x[..., -1:]] * lacking], axis=-1)
    return _reshape_array(xp, x, (*scales_shape(shape), BLOCK))


def indices(backend: Backend, rows: Array, like: Array) -> Array:
    """Return the index of each element of `like`, whose rows have these numbers in a tensor."""
    xp, int32, width = backend.xp, backend.dtype("int32"), math.prod(like.shape[1:])
    starts = backend.astype(rows, int32)[:, None] * width
    return _reshape_array(
        xp, starts + xp.arange(width, dtype=int32, **backend.at(like)), _shape(like)
    )


def _shape(x: Array) -> Shape:
    """In a TensorFlow graph, a sparse gradient has an unknown number of rows."""
    return tuple(-1 if length is None else int(length) for length in x.shape)


def _reshape_array(xp: Any, x: Array, shape: Shape) -> Array:
    return x if _shape(x) == shape else xp.reshape(x, shape)


def _repeat_blocks(backend: Backend, x: Array, shape: Shape) -> Array:
    xp, (*leading, length) = backend.xp, lines(shape)
    spread = x[..., None] + xp.zeros((BLOCK,), dtype=x.dtype, **backend.at(x))
    x = _reshape_array(xp, spread, (*leading, BLOCK * x.shape[-1]))
    return _reshape_array(xp, x[..., :length] if length % BLOCK else x, shape)
