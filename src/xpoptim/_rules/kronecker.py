"""One square matrix for each axis of an array, as Shampoo and SOAP keep them.

Here an array's first axis counts blocks, and so does that of its matrices. `axis` leaves it out.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from xpoptim._rules.matrices import Matrices, finite
from xpoptim._rules.shared import nonzero
from xpoptim._util.typing import Array, Namespace, Shape


class Run(NamedTuple):
    """Blocks of one size that follow each other along an axis."""

    span: slice
    blocks: int
    size: int


def cut_axis(length: int, size: int) -> list[Run]:
    """Return the blocks of `size`, and then any shorter one that is left."""
    blocks, rest = divmod(length, size)
    runs = Run(slice(0, length - rest), blocks, size), Run(slice(length - rest, length), 1, rest)
    return [run for run in runs if run.blocks and run.size]


def may_be_stack(shape: Shape) -> bool:
    """Tell whether an array is as likely to hold layers or experts as to be one tensor."""
    return len(shape) == 3 and min(shape) > 1


def identities(xp: Namespace, blocks: int, size: int, like: Array) -> Array:
    eye = xp.eye(size, dtype=like.dtype)
    return xp.zeros((blocks, size, size), dtype=like.dtype) + eye


def _fibres(x: Array, axis: int) -> Matrices:
    """The matrices whose rows, or for the last axis whose columns, run along `axis`."""
    own, rest = (axis + 1,), tuple(other for other in range(1, x.ndim) if other != axis + 1)
    return Matrices((0,), rest, own) if axis + 2 == x.ndim else Matrices((0,), own, rest)


def gram(xp: Namespace, x: Array, axis: int) -> Array:
    """The product of `x` with itself over all other axes: GGᵀ or GᵀG for a matrix."""
    m = _fibres(x, axis).of(xp, x)
    return m.mT @ m if axis + 2 == x.ndim else m @ m.mT


def transformed(xp: Namespace, x: Array, factors: Mapping[int, Array]) -> Array:
    """Multiply `x` by a factor along each of some axes: AᵀXB for a matrix."""
    for axis, factor in factors.items():
        fibres = _fibres(x, axis)
        m = fibres.of(xp, xp.astype(x, factor.dtype))  # `state_dtype` may have widened that
        x = fibres.back(xp, m @ factor if axis + 2 == x.ndim else factor.mT @ m, x.shape)
    return x


def normalised(xp: Namespace, squares: Array) -> tuple[Array, Array]:
    """Return matrices that are safe to decompose, and what they were divided by."""
    squares = finite(xp, squares)
    scale = nonzero(xp, xp.max(xp.abs(squares), axis=(-2, -1), keepdims=True))
    return squares / scale, scale


def check_sizes(rule: Any, *names: str) -> None:
    for name in names:
        if type(value := getattr(rule, name)) is not int or value < 1:
            raise ValueError(
                f"{type(rule).__name__}: {name} must be a positive integer, found {value!r}"
            )
