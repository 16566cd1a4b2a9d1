"""Tracing the functions that no kernel does: products, decompositions and changes of shape.

Each becomes a `call` node, whose axes count from the end. So the same call serves a stack of
parameters.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xpoptim._ir.graph import Call, Node
from xpoptim._ir.shapes import OTHER, axes_of, from_the_end, pad_shape
from xpoptim._ir.symbol import Symbol, UntraceableError
from xpoptim._util.dtypes import FLOATS
from xpoptim._util.typing import DType, Namespace, Shape

_NO_BYTES = np.dtype([])


class Eigh(NamedTuple):
    eigenvalues: Symbol
    eigenvectors: Symbol


class QR(NamedTuple):
    Q: Symbol
    R: Symbol


class SVD(NamedTuple):
    U: Symbol
    S: Symbol
    Vh: Symbol


def _hollow(shape: Shape) -> Any:
    """An array that takes no memory, so that NumPy can work out shapes and refuse wrong ones."""
    return np.empty(shape, _NO_BYTES)


def call(
    xp: Namespace, name: str, args: Sequence[Symbol], shape: Shape, dtype: str, /, **options: Any
) -> Symbol:
    """Record a call to the array library."""
    if 0 in xp.shape or 0 in shape:
        raise UntraceableError(f"calls xp.{name} on an empty array")
    value = Call(name, tuple(options.items()), tuple([x.shape for x in args]), shape)
    node = Node("call", tuple([x.index for x in args]), dtype, axes_of(shape, xp.shape), value)
    made: Symbol = xp.record(node, shape)
    return made


class Functions:
    """The part of a `Tracer` that records calls."""

    def __init__(self, xp: Namespace) -> None:
        self._xp = xp

    def _like(self, name: str, x: Symbol, shape: Shape, /, **options: Any) -> Symbol:
        return call(self._xp, name, [x], shape, x.node.dtype, **options)

    def _view(self, x: Symbol, index: int, shape: Shape) -> Symbol:
        view = Symbol(self._xp, index, shape)
        view.is_aliased = x.is_aliased = True
        return view

    # Shapes

    def reshape(self, x: Symbol, /, shape: Shape, *, copy: bool | None = None) -> Symbol:
        shape, source = _hollow(x.shape).reshape(shape).shape, x
        if x.node.op == "call" and x.node.value.name == "reshape":
            source = Symbol(self._xp, x.node.args[0], x.node.value.shapes[0])
        axes = axes_of(shape, self._xp.shape)
        if shape != source.shape and (axes == OTHER or axes != source.node.axes):
            source = self._like("reshape", source, shape)
        return self._view(x, source.index, shape)

    def expand_dims(self, x: Symbol, /, axis: int = 0) -> Symbol:
        return self.reshape(x, np.expand_dims(_hollow(x.shape), axis).shape)

    def squeeze(self, x: Symbol, /, axis: int | tuple[int, ...]) -> Symbol:
        return self.reshape(x, _hollow(x.shape).squeeze(axis).shape)

    def permute_dims(self, x: Symbol, /, axes: Sequence[int]) -> Symbol:
        shape, order = _hollow(x.shape).transpose(axes).shape, from_the_end(axes, x.ndim)
        if (moved := [axis for axis in order if x.shape[axis] != 1]) == sorted(moved):
            return self.reshape(x, shape)
        return self._view(x, self._like("permute_dims", x, shape, axes=order).index, shape)

    def matrix_transpose(self, x: Symbol, /) -> Symbol:
        return self.moveaxis(x, -1, -2)

    def moveaxis(self, x: Symbol, source: Any, destination: Any, /) -> Symbol:
        order = np.moveaxis(_hollow(tuple(range(x.ndim))), source, destination).shape
        return self.permute_dims(x, order)

    def broadcast_to(self, x: Symbol, /, shape: Shape) -> Symbol:
        shape = np.broadcast_to(_hollow(x.shape), shape).shape
        return self._view(x, self._xp.spread(x, x.node.dtype, shape).index, shape)

    def index_array(self, x: Symbol, key: Any) -> Symbol:
        key = key if type(key) is tuple else (key,)
        if not all(item is None or item is ... or type(item) in (int, slice) for item in key):
            raise UntraceableError("indexes an array by an array")
        shape = _hollow(x.shape)[key if ... in key else (*key, ...)].shape
        items = [item for item in key if item is not None]
        gap = items.index(...) if ... in items else len(items)
        items[gap : gap + 1] = [slice(None)] * (x.ndim - len(items) + (... in items))
        taken = [range(length)[item] for length, item in zip(x.shape, items, strict=True)]
        ranges = tuple(range(r, r + 1) if isinstance(r, int) else r for r in taken)
        if any(r.step < 0 for r in ranges):
            raise UntraceableError("slices an array backwards")
        if (lengths := tuple(map(len, ranges))) != x.shape:
            x = self._view(x, self._like("slice", x, lengths, ranges=ranges).index, lengths)
        return self.reshape(x, shape)

    def concat(self, arrays: Sequence[Symbol], /, *, axis: int = 0) -> Symbol:
        shape = np.concatenate([_hollow(x.shape) for x in arrays], axis).shape
        (dtype,), (axis,) = {x.node.dtype for x in arrays}, from_the_end(axis, len(shape))
        return call(self._xp, "concat", arrays, shape, dtype, axis=axis)

    def stack(self, arrays: Sequence[Symbol], /, *, axis: int = 0) -> Symbol:
        return self.concat([self.expand_dims(x, axis) for x in arrays], axis=axis)

    def flip(self, x: Symbol, /, *, axis: Any = None) -> Symbol:
        flipped = self._like("flip", x, x.shape, axis=from_the_end(axis, x.ndim))
        return self._view(x, flipped.index, x.shape)

    # Order

    def argsort(self, x: Symbol, /, *, axis: int = -1, **options: bool) -> Symbol:
        (axis,) = from_the_end(axis, x.ndim)
        return call(self._xp, "argsort", [x], x.shape, "int64", axis=axis, **options)

    def take_along_axis(self, x: Symbol, indices: Symbol, /, *, axis: int = -1) -> Symbol:
        (axis,), rest = from_the_end(axis, x.ndim), list(x.shape)
        rest[axis] = 1
        shape = np.broadcast_shapes(tuple(rest), indices.shape)
        return call(self._xp, "take_along_axis", [x, indices], shape, x.node.dtype, axis=axis)

    def take(self, x: Symbol, indices: Symbol, /, *, axis: int = 0) -> Symbol:
        (axis,), (length,) = from_the_end(axis, x.ndim), indices.shape
        along = self.reshape(indices, pad_shape((length, *[1] * (-1 - axis)), x.ndim))
        return self.take_along_axis(x, along, axis=axis)

    # Matrices

    def _make_array(self, name: str, shape: Shape, dtype: DType, *arguments: float) -> Symbol:
        if any(isinstance(x, Symbol) for x in arguments):
            raise UntraceableError(f"gives xp.{name} a value that is not static")
        dtype = self._xp.working if dtype is None else self._xp.name_of(dtype)
        return call(self._xp, name, [], shape, dtype, arguments=arguments)

    def eye(self, rows: int, /, *, dtype: DType = None, device: Any = None) -> Symbol:
        return self._make_array("eye", (rows, rows), dtype, rows)

    def linspace(
        self, start: float, stop: float, /, num: int, *, dtype: DType = None, device: Any = None
    ) -> Symbol:
        return self._make_array("linspace", (num,), dtype, start, stop, num)

    def matmul(self, x: Symbol, y: Symbol, /) -> Symbol:
        if x.ndim == 1:
            return self.squeeze(self.matmul(x[None], y), -1 - (y.ndim > 1))
        if y.ndim == 1:
            return self.squeeze(self.matmul(x, y[:, None]), -1)
        return self._multiply(x, y, _is_transpose(x, y) or _is_transpose(y, x))

    def symmetric_product(self, x: Symbol, y: Symbol, /) -> Symbol:
        """Multiply matrices whose product the rule knows to be symmetric."""
        return self._multiply(x, y, is_symmetric=True)

    def _multiply(self, x: Symbol, y: Symbol, is_symmetric: bool) -> Symbol:
        if x.shape[-1] != y.shape[-2] or x.node.dtype != y.node.dtype or x.node.dtype not in FLOATS:
            raise UntraceableError("multiplies matrices that do not match")
        shape = (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
        return call(self._xp, "matmul", [x, y], shape, x.node.dtype, is_symmetric=is_symmetric)


def _is_transpose(x: Symbol, other: Symbol) -> bool:
    if x.node.op != "call" or x.node.args != (other.index,):
        return False
    swapped = (*range(-x.ndim, -2), -1, -2)
    return bool(x.node.value[:3] == ("permute_dims", (("axes", swapped),), (other.shape,)))


class Linalg:
    """A `Tracer`'s `xp.linalg`."""

    def __init__(self, xp: Namespace) -> None:
        self._xp, self.vector_norm = xp, xp.vector_norm
        self.matmul, self.matrix_transpose = xp.matmul, xp.matrix_transpose

    def __getattr__(self, name: str) -> Any:
        raise UntraceableError(f"calls xp.linalg.{name}")

    def _parts(self, name: str, x: Symbol, *shapes: Shape, **options: Any) -> list[Symbol]:
        xp, dtype = self._xp, x.node.dtype
        value = Call(f"linalg.{name}", tuple(options.items()), (x.shape,), None)
        whole = xp.record(Node("call", (x.index,), dtype, OTHER, value))
        parts = enumerate((*x.shape[:-2], *shape) for shape in shapes)
        return [call(xp, "item", [whole], shape, dtype, position=i) for i, shape in parts]

    def diagonal(self, x: Symbol, /) -> Symbol:
        shape = (*x.shape[:-2], min(x.shape[-2], x.shape[-1]))
        return call(self._xp, "linalg.diagonal", [x], shape, x.node.dtype)

    def eigh(self, x: Symbol, /) -> Eigh:
        return Eigh(*self._parts("eigh", x, x.shape[-1:], x.shape[-2:]))

    def qr(self, x: Symbol, /, *, mode: str = "reduced") -> QR:
        rows, columns = x.shape[-2:]
        inner = min(rows, columns) if mode == "reduced" else rows
        return QR(*self._parts("qr", x, (rows, inner), (inner, columns), mode=mode))

    def svd(self, x: Symbol, /, *, full_matrices: bool = True) -> SVD:
        (rows, columns), rank = x.shape[-2:], min(x.shape[-2:])
        left, right = (rows, columns) if full_matrices else (rank, rank)
        shapes = (rows, left), (rank,), (right, columns)
        return SVD(*self._parts("svd", x, *shapes, full_matrices=full_matrices))
