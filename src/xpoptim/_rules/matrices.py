"""What the rules that multiply matrices have in common."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from xpoptim._state.shapes import ShapeError
from xpoptim._util.typing import Array, Namespace, Shape

Axes: TypeAlias = tuple[int, ...]


class Matrices(NamedTuple):
    """A way to see an array as a stack of matrices, by what each of its axes counts."""

    batch: Axes
    rows: Axes
    columns: Axes

    def size(self, shape: Shape) -> tuple[int, int]:
        """Return the numbers of rows and of columns."""
        return count_elements(shape, self.rows), count_elements(shape, self.columns)

    def of(self, xp: Namespace, x: Array) -> Array:
        """Return the matrices of `x`. One alone is 2-d."""
        stack = (count_elements(x.shape, self.batch),) if self.batch else ()
        ordered = permuted(xp, x, self.batch + self.rows + self.columns)
        return reshaped(xp, ordered, stack + self.size(x.shape))

    def back(self, xp: Namespace, matrices: Array, shape: Shape) -> Array:
        """Return the array of `shape` that has these matrices."""
        order = self.batch + self.rows + self.columns
        x = reshaped(xp, matrices, tuple(shape[axis] for axis in order))
        return permuted(xp, x, tuple(map(order.index, range(len(order)))))


def count_elements(shape: Shape, axes: Axes) -> int:
    return math.prod(shape[axis] for axis in axes)


def permuted(xp: Namespace, x: Array, order: Axes) -> Array:
    return x if order == tuple(range(x.ndim)) else xp.permute_dims(x, order)


def reshaped(xp: Namespace, x: Array, shape: Sequence[int]) -> Array:
    return x if tuple(x.shape) == tuple(shape) else xp.reshape(x, tuple(shape))


def finite(xp: Namespace, x: Array) -> Array:
    """`x` with 0 for what is not finite. A decomposition would raise on that, or never return."""
    return xp.where(xp.isfinite(x), x, 0.0)


def as_axes(label: str, given: Any) -> Axes | None:
    """Check an argument that is an axis, several, or None."""
    if given is None:
        return None
    try:
        return tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        raise TypeError(f"{label} must be an axis or a tuple of axes, found {given!r}") from None


def make_guess_error(rule: object) -> ShapeError:
    """Return the refusal of an array whose axes nobody has explained."""
    return ShapeError(
        f"can be read in several ways, and {type(rule).__name__} does not guess. Use "
        "xo.for_model(model, opt), or else give it xo.Layout(opt, stack=0, outputs=1) for a stack "
        "of (out, in) matrices, xo.Layout(opt, outputs=0) for a kernel of (out, in, ...), or "
        "xo.Layout(opt, outputs=-1) for one of (..., in, out)"
    )
