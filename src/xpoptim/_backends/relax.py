"""Relax, TVM's graph language: each operation adds a binding to the function being built."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from xpoptim._backends.base import Backend, NumPyArray
from xpoptim._backends.facade import Facade, clip_by
from xpoptim._ir.operators import Operand
from xpoptim._util.dtypes import FLOATS, in_numpy
from xpoptim._util.typing import Array, DType, Shape


class Value(Operand):
    """An expression of a tensor type with a static shape."""

    def __init__(self, expression: Any) -> None:
        self.expression = relax.BlockBuilder.current().emit(expression)
        self.shape, self.dtype = (
            tuple(map(int, self.expression.ty.shape)),
            dtype_of(self.expression),
        )

    def operate(self, function: str, *operands: Any) -> "Value":
        arrays = (x if isinstance(x, Value) else _constant(x, self.dtype) for x in operands)
        result: Value = getattr(_XP, function)(*arrays)
        return result

    def __bool__(self) -> bool:
        raise TypeError("a Relax function is being built, so its values cannot be read")

    def __getitem__(self, key: Any) -> "Value":
        keys, x = list(key) if isinstance(key, tuple) else [key], self.expression
        if ... in keys:
            spanned = len(self.shape) - sum(k not in (None, ...) for k in keys)
            keys[keys.index(...) : keys.index(...) + 1] = [slice(None)] * spanned
        lengths, shape = iter(enumerate(self.shape)), []
        for k in keys:
            if k is None:
                shape.append(1)
                continue
            axis, length = next(lengths)
            taken = range(length)[k]
            if taken != range(length):
                x = op.take(x, relax.const(np.array(taken, "int64", ndmin=1)), axis)
            shape += [len(taken)] if isinstance(taken, range) else []
        return Value(op.reshape(x, (*shape, *(length for _, length in lengths))))


def dtype_of(expression: Any) -> str:
    return str(expression.ty.dtype.dtype)


def _constant(x: Any, dtype: DType = None) -> Value:
    values = np.array(x, dtype and in_numpy(dtype))
    return Value(relax.const(values, values.dtype.name))  # unasked, it would narrow to 32 bits


def _lift_function(function: Callable[..., Any]) -> Callable[..., Value]:
    def bare(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(bare, x))
        return x.expression if isinstance(x, Value) else x

    return lambda *args, **options: Value(
        function(*map(bare, args), **{key: bare(x) for key, x in options.items()})
    )


def _full(shape: Shape | int, fill_value: Any, dtype: DType) -> Value:
    fill, shape = _constant(fill_value, dtype), shape if isinstance(shape, tuple) else (shape,)
    return Value(op.full(shape, fill.expression, dtype)) if shape else fill


def _full_like(x: Value, fill_value: Any, dtype: DType = None) -> Value:
    return _full(x.shape, fill_value, dtype or x.dtype)


def _asarray(x: Any, dtype: DType = None) -> Value:
    return _XP.astype(x, dtype or x.dtype) if isinstance(x, Value) else _constant(x, dtype)


def _all(x: Value, **options: Any) -> Value:
    return _XP.astype(_XP.min(_XP.astype(x, "int32"), **options), "bool")  # type: ignore[no-any-return]


_RENAMED = {"pow": "power", "remainder": "floor_mod", "bitwise_invert": "logical_not"}
_RENAMED |= {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor")}
_SAME = """abs add argmax broadcast_to ceil concat cos divide equal exp expand_dims floor
    floor_divide greater greater_equal isfinite isinf isnan less less_equal log logical_and
    logical_not logical_or logical_xor matmul max maximum mean min minimum multiply negative
    not_equal permute_dims prod reshape round sign sin sqrt square squeeze stack subtract sum take
    tanh trunc where"""

_XP: Any = Facade(
    "Relax",
    math,
    "e inf nan pi",
    **{
        name: _lift_function(getattr(op, _RENAMED.get(name, name)))
        for name in (*_SAME.split(), *_RENAMED)
    },
    **{name: name for name in (*FLOATS, "bool", "int32", "int64")},
    all=_all,
    asarray=_asarray,
    astype=lambda x, dtype, copy=True: _lift_function(op.astype)(x, dtype),
    clip=clip_by(_lift_function(op.maximum), _lift_function(op.minimum)),
    # Relax has neither. The rules take them of scalars alone, which have float64's digits to spare.
    expm1=lambda x: _XP.exp(x) - 1,
    log1p=lambda x: _XP.log(1 + x),
    finfo=lambda x: np.finfo(getattr(x, "dtype", x)),
    full=_full,
    full_like=_full_like,
    ones=partial(_full, fill_value=1),
    ones_like=partial(_full_like, fill_value=1),
    zeros=partial(_full, fill_value=0),
    zeros_like=partial(_full_like, fill_value=0),
    arange=lambda *bounds, dtype=None: _constant(np.arange(*bounds), dtype),
    eye=lambda *lengths, dtype: _constant(np.eye(*lengths), dtype),
)


class Relax(Backend):
    widens_scalars = True

    def numpy_view(self, x: Array) -> NumPyArray | None:
        return None

    def from_numpy(self, values: NumPyArray, like: Array) -> Array:
        return _constant(values)

    def is_mutable(self, x: Array) -> bool:
        return False


BACKEND = Relax("Relax", _XP)
