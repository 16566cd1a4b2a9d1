"""A namespace in which a rule that is written for one piece runs on all pieces at once.

It stands on any other, traced or eager, and has what a `Tracer` has. Each function is one call of
the namespace below, whatever the number of pieces. A scalar that all pieces share stays a value of
that namespace.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from xpoptim._ir.graph import ELEMENTWISE
from xpoptim._ir.operators import BINARY, SPELLED_AS_OPERATOR, Operand, Transposable
from xpoptim._ir.pieces import Pieces, with_shape
from xpoptim._ir.shapes import from_the_end, pad_shape
from xpoptim._ir.symbol import UntraceableError
from xpoptim._util.typing import Array, DType, Namespace, Shape

_POINTWISE = ELEMENTWISE | {"clip", "square", "reciprocal", "positive", "isnan", "isinf"}
_POINTWISE |= {"isfinite", "astype", "asarray", "zeros_like", "ones_like", "full_like"}
_REDUCTIONS = {"sum", "max", "min", "mean", "any", "all"}
_CREATORS = {"zeros", "ones", "full", "eye", "linspace"}


class Mapped(Operand, Transposable):
    """A value of each piece, with the shape that it has there.

    It has one or both of the two forms that `Pieces` describes, and makes the other on demand.
    """

    __slots__ = ("placed", "shape", "stacked", "xp")
    __array_ufunc__ = None
    outranks = True

    def __init__(
        self, xp: "MappedNamespace", shape: Shape, placed: Array = None, stacked: Array = None
    ) -> None:
        self.xp, self.shape, self.placed, self.stacked = xp, shape, placed, stacked

    @property
    def either(self) -> Array:
        return self.stacked if self.placed is None else self.placed

    @property
    def dtype(self) -> DType:
        return self.either.dtype

    @property
    def device(self) -> Any:
        return self.either.device

    def operate(self, function: str, *operands: Any) -> Any:
        if function == "matmul":
            return self.xp.matmul(*operands)
        return self.xp.map_pointwise(SPELLED_AS_OPERATOR[function], *operands)

    def __array_namespace__(self, api_version: str | None = None) -> Namespace:
        return self.xp

    def __bool__(self) -> NoReturn:
        raise UntraceableError("reads the value of an array")

    def __getitem__(self, key: Any) -> Any:
        key = key if type(key) is tuple else (key,)
        key = key if ... in key else (*key, ...)
        every_piece = (slice(None),) * len(self.xp.pieces.stack)
        return self.xp.from_stacked(self.xp.get_stacked(self)[(*every_piece, *key)])


def _make_inplace_operator(function: str) -> Callable[[Mapped, Any], Any]:
    def method(self: Mapped, other: Any) -> Any:
        result = self.operate(function, self, other)
        if not self.shape:
            return result
        self.placed, self.stacked = result.placed, result.stacked  # every alias sees the change
        return self

    return method


for _dunder, _function in BINARY.items():
    setattr(Mapped, f"__i{_dunder}__", _make_inplace_operator(_function))


def _shape_of(x: Any) -> Shape:
    return tuple(x.shape) if hasattr(x, "ndim") and not isinstance(x, type | np.dtype) else ()


def _hollow(x: Any) -> Any:
    """An array of the same shape that takes no memory, for NumPy to work out another's."""
    return np.empty(_shape_of(x), [])


class MappedNamespace:
    """Computes with the namespace `base`, for each of `pieces`."""

    def __init__(self, base: Namespace, pieces: Pieces) -> None:
        self.base, self.pieces, self._counts = base, pieces, pieces.counts
        self.linalg = _Linalg(self)
        self._made_in_branch: list[Mapped] | None = None  # whose stacked form a `cond` has made

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.base, name)
        if name in _POINTWISE:
            return partial(self.map_pointwise, found)
        if name in _REDUCTIONS:
            return partial(self.map_reduction, found)
        if name in _CREATORS:
            return partial(self._create, name)
        return found

    # The two forms

    def from_stacked(self, x: Array) -> Any:
        if not x.ndim:  # of the only piece, so it is a scalar like any other
            return x
        return Mapped(self, tuple(x.shape[len(self._counts) :]), stacked=x)

    def from_placed(self, x: Array, shape: Shape) -> Any:
        return Mapped(self, shape, placed=x) if x.ndim else x

    def get_stacked(self, x: Any) -> Array:
        if not isinstance(x, Mapped):
            x, shape = self.base.asarray(x), (*self._counts, *_shape_of(x))
            return self.base.broadcast_to(x, shape) if self._counts else x
        if x.stacked is None:
            x.stacked = self.pieces.to_stacked(self.base, x.placed, x.shape)
            if self._made_in_branch is not None:
                self._made_in_branch.append(x)
        return x.stacked

    def get_placed(self, x: Any) -> Array:
        if not isinstance(x, Mapped):
            return self.pieces.to_placed(self.base, self.get_stacked(x), _shape_of(x))
        if x.placed is None:
            return self.pieces.to_placed(self.base, x.stacked, x.shape)
        return x.placed

    def _pad_stacked(self, x: Any, rank: int) -> Any:
        """Return `x` so that it broadcasts against stacked values that have `rank` axes."""
        if not isinstance(x, Mapped):
            return x
        shape = (*self._counts, *pad_shape(x.shape, rank))
        return with_shape(self.base, self.get_stacked(x), shape)

    def sum_pieces(self, x: Any) -> Array:
        """Add up a scalar that each piece has."""
        if isinstance(x, Mapped):
            return self.base.sum(x.either)
        return x * int(np.prod(self._counts)) if self._counts else x

    # Whole kinds of functions

    def map_pointwise(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        given = (*args, *options.values())
        mapped = [x for x in given if isinstance(x, Mapped)]
        if not mapped:
            return function(*args, **options)
        shape = np.broadcast_shapes(*map(_shape_of, given))
        # Between products, values stay stacked. All else returns to where a kernel can do it.
        is_stacked = all(x.stacked is not None for x in mapped if x.shape or not shape)
        in_place = self.pieces.can_place(shape) and not is_stacked

        def convert(x: Any) -> Any:
            if not in_place:
                return self._pad_stacked(x, len(shape))
            return self.get_placed(x) if isinstance(x, Mapped) or _shape_of(x) else x

        result = function(*map(convert, args), **{k: convert(x) for k, x in options.items()})
        return self.from_placed(result, shape) if in_place else self.from_stacked(result)

    def map_reduction(
        self,
        function: Callable[..., Any],
        x: Any,
        /,
        axis: Any = None,
        keepdims: bool = False,
        **options: Any,
    ) -> Any:
        if not isinstance(x, Mapped):
            return function(x, axis=axis, keepdims=keepdims, **options)
        axes = from_the_end(axis, x.ndim)
        if len(axes) == x.ndim and not self._counts:
            total = function(x.either, **options)
            return self.reshape(total, (1,) * x.ndim) if keepdims else total
        if not axes:  # libraries disagree on what an empty tuple of axes means
            return self.map_reduction(function, self.expand_dims(x, axis=0), axis=0, **options)
        if x.placed is None or x.ndim > len(self.pieces.groups):
            stacked = self.get_stacked(x)
            return self.from_stacked(function(stacked, axis=axes, keepdims=keepdims, **options))
        own = tuple(sorted(each for axis in axes for each in self.pieces.groups[axis]))
        lengths = list(enumerate(x.shape, -x.ndim))
        kept = tuple(1 if axis in axes else length for axis, length in lengths)
        total = self.from_placed(function(x.placed, axis=own, keepdims=True, **options), kept)
        if keepdims:
            return total
        return self.reshape(total, tuple(length for axis, length in lengths if axis not in axes))

    def _create(self, name: str, /, *args: Any, **options: Any) -> Any:
        if name in ("zeros", "ones", "full"):
            shape, *fill = args
            shape = (shape,) if isinstance(shape, int) else tuple(shape)
            if fill and isinstance(fill[0], Mapped):
                return self.zeros(shape, **options) + fill[0]
            if shape and self.pieces.can_place(shape):
                made = getattr(self.base, name)(self.pieces.placed_shape(shape), *fill, **options)
                return self.from_placed(made, shape)
        made = getattr(self.base, name)(*args, **options)
        return self.from_stacked(self.get_stacked(made)) if made.ndim else made

    def full_like(self, x: Any, /, fill_value: Any, **options: Any) -> Any:
        if isinstance(fill_value, Mapped):
            return self.zeros_like(x, **options) + fill_value
        return self.map_pointwise(self.base.full_like, x, fill_value, **options)

    # What the engine asks of each of its namespaces

    def dtype_name(self, x: Any) -> str:
        return str(self.base.dtype_name(x.either if isinstance(x, Mapped) else x))

    def finfo(self, x: Any) -> Any:
        return self.base.finfo(x.dtype if isinstance(x, Mapped) else x)

    def cond(self, predicate: Any, *branches: Callable[[], Any]) -> Any:
        """Where the pieces may go different ways, both branches are computed."""
        if isinstance(predicate, Mapped):
            is_boolean = self.dtype_name(predicate) == "bool"
            holds = predicate if is_boolean else self.not_equal(predicate, 0)
            return _map_nest(partial(self.where, holds), *(branch() for branch in branches))

        def run(branch: Callable[[], Any]) -> Any:
            outer, self._made_in_branch = self._made_in_branch, []
            results = _map_nest(self.get_stacked, branch())
            for x in self._made_in_branch:  # only its results may leave a library's conditional
                x.stacked = None
            self._made_in_branch = outer
            return results

        stacked = self.base.cond(predicate, *(partial(run, branch) for branch in branches))
        return _map_nest(self.from_stacked, stacked)

    # Shapes

    def reshape(self, x: Any, /, shape: Shape, *, copy: bool | None = None) -> Any:
        shape = _hollow(x).reshape(shape).shape
        if isinstance(x, Mapped) and x.placed is not None and self.pieces.can_place(shape):
            rank = len(self.pieces.groups)
            if pad_shape(shape, rank) == pad_shape(x.shape, rank):
                placed = with_shape(self.base, x.placed, self.pieces.placed_shape(shape))
                return self.from_placed(placed, shape)
        stacked = self.get_stacked(x)
        return self.from_stacked(with_shape(self.base, stacked, (*self._counts, *shape)))

    def expand_dims(self, x: Any, /, axis: int = 0) -> Any:
        return self.reshape(x, np.expand_dims(_hollow(x), axis).shape)

    def squeeze(self, x: Any, /, axis: int | tuple[int, ...]) -> Any:
        return self.reshape(x, _hollow(x).squeeze(axis).shape)

    def permute_dims(self, x: Any, /, axes: Sequence[int]) -> Any:
        first = len(self._counts)
        order = (*range(first), *(first + axis % x.ndim for axis in axes))
        return self.from_stacked(self.base.permute_dims(self.get_stacked(x), order))

    def matrix_transpose(self, x: Any, /) -> Any:
        return self.moveaxis(x, -1, -2)

    def moveaxis(self, x: Any, source: Any, destination: Any, /) -> Any:
        order = np.moveaxis(np.empty(tuple(range(x.ndim)), []), source, destination).shape
        return self.permute_dims(x, order)

    def broadcast_to(self, x: Any, /, shape: Shape) -> Any:
        shape = tuple(shape)
        is_stacked = isinstance(x, Mapped) and x.placed is None
        if is_stacked or not self.pieces.can_place(shape):
            padded = self._pad_stacked(x, len(shape))
            return self.from_stacked(self.base.broadcast_to(padded, (*self._counts, *shape)))
        wanted = self.pieces.placed_shape(shape)
        return self.from_placed(self.base.broadcast_to(self.get_placed(x), wanted), shape)

    def concat(self, arrays: Sequence[Any], /, *, axis: int = 0) -> Any:
        (axis,) = from_the_end(axis, arrays[0].ndim)
        return self.from_stacked(self.base.concat(list(map(self.get_stacked, arrays)), axis=axis))

    def stack(self, arrays: Sequence[Any], /, *, axis: int = 0) -> Any:
        return self.concat([self.expand_dims(x, axis) for x in arrays], axis=axis)

    def flip(self, x: Any, /, *, axis: Any = None) -> Any:
        axes = from_the_end(axis, x.ndim)
        return self.from_stacked(self.base.flip(self.get_stacked(x), axis=axes))

    # Order

    def argsort(self, x: Any, /, *, axis: int = -1, **options: bool) -> Any:
        (axis,) = from_the_end(axis, x.ndim)
        return self.from_stacked(self.base.argsort(self.get_stacked(x), axis=axis, **options))

    def take_along_axis(self, x: Any, indices: Any, /, *, axis: int = -1) -> Any:
        (axis,) = from_the_end(axis, x.ndim)
        stacks = map(self.get_stacked, (x, indices))
        return self.from_stacked(self.base.take_along_axis(*stacks, axis=axis))

    def take(self, x: Any, indices: Any, /, *, axis: int = 0) -> Any:
        (axis,) = from_the_end(axis, x.ndim)
        if not self._counts:
            return self.from_stacked(
                self.base.take(*map(self.get_stacked, (x, indices)), axis=x.ndim + axis)
            )
        along = self.reshape(indices, pad_shape((-1, *[1] * (-1 - axis)), x.ndim))
        return self.take_along_axis(x, along, axis=axis)

    # Matrices

    def symmetric_product(self, x: Any, y: Any, /) -> Any:
        return self.from_stacked(self.base.symmetric_product(*map(self.get_stacked, (x, y))))

    def matmul(self, x: Any, y: Any, /) -> Any:
        if x.ndim == 1:
            return self.squeeze(self.matmul(x[None], y), -1 - (y.ndim > 1))
        if y.ndim == 1:
            return self.squeeze(self.matmul(x, y[:, None]), -1)
        rank = max(x.ndim, y.ndim)
        x, y = (z if isinstance(z, Mapped) else self.reshape(z, z.shape) for z in (x, y))
        return self.from_stacked(self._pad_stacked(x, rank) @ self._pad_stacked(y, rank))


class _Linalg:
    """Its functions take the last two axes for a matrix, so they serve a stack as they are."""

    def __init__(self, xp: MappedNamespace) -> None:
        self._xp = xp

    def __getattr__(self, name: str) -> Any:
        xp = self._xp
        if name in ("matmul", "matrix_transpose"):
            return getattr(xp, name)
        function = getattr(xp.base.linalg, name)
        if name == "vector_norm":
            return partial(xp.map_reduction, function)

        def apply(x: Any, /, **options: Any) -> Any:
            return _map_nest(xp.from_stacked, function(xp.get_stacked(x), **options))

        return apply


def _map_nest(function: Callable[..., Any], *nests: Any) -> Any:
    """Apply a function to arrays, or to those that are at one place in equal tuples."""
    if not isinstance(nests[0], tuple | list):
        return function(*nests)
    items = [_map_nest(function, *same) for same in zip(*nests, strict=True)]
    return type(nests[0])(*items) if hasattr(nests[0], "_fields") else tuple(items)
