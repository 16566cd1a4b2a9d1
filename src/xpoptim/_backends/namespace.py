"""The `xp` that a rule gets when it runs on real arrays.

It is the library's own namespace, except that scalars keep their promises on every library:
arithmetic among them is done in float64 on the CPU, so `1 - beta` loses nothing, and they take
the dtype and device of whatever array they meet.
"""

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import array_api_compat.numpy
import numpy as np

from xpoptim._backends import Backend, backend_of, integers
from xpoptim._backends.facade import LackingError
from xpoptim._ir.calls import Eigh
from xpoptim._ir.graph import ELEMENTWISE
from xpoptim._ir.norm import is_safe, two_norm
from xpoptim._ir.operators import SPELLED_AS_OPERATOR, Operand, Shaped
from xpoptim._ir.symbol import UntraceableError
from xpoptim._util.dtypes import FLOATS
from xpoptim._util.typing import Array, DType, Shape

_POINTWISE = ELEMENTWISE | SPELLED_AS_OPERATOR.keys() - {"matmul"}
_POINTWISE |= {"clip", "square", "reciprocal", "isnan", "isinf", "isfinite"}
_MISSING: Any = object()
_CREATORS = {"zeros", "ones", "empty", "eye", "linspace"}


class ScalarMath(Protocol):
    """A way to do the arithmetic among scalars."""

    xp: Any

    def number(self, value: Any) -> Any:
        """Return a Python number as a value of `xp`."""

    def operand(self, value: Any, dtype: DType) -> Any:
        """Return a value of `xp` as a Python number, or as a 0-d array of the library."""


class Immediate:
    """Computes with NumPy's float64 scalars, on the spot."""

    xp = array_api_compat.numpy

    def number(self, value: Any) -> Any:
        return np.bool_(value) if isinstance(value, bool | np.bool_) else np.float64(value)

    def operand(self, value: Any, dtype: DType) -> Any:
        return value.item()


class Widened:
    """Computes with the library's own float64 scalars, where Python cannot read them."""

    def __init__(self, backend: Backend, like: Array) -> None:
        self.xp = EagerNamespace(backend, like, "float64")

    def number(self, value: Any) -> Any:
        return self.xp.number(value)

    def operand(self, value: Any, dtype: DType) -> Any:
        x = self.xp.operand(value)
        is_final = isinstance(value, Number) or self.xp.dtype_name(value) == "bool"
        return x if is_final else self.xp.backend.astype(x, dtype)


class _StandIn(Operand):
    __slots__ = ("value", "xp")

    def __init__(self, xp: "EagerNamespace", value: Any) -> None:
        self.xp = xp
        self.value = value

    def operate(self, function: str, *operands: Any) -> Any:
        return self.xp.operate(function, *operands)

    def __array_namespace__(self, api_version: str | None = None) -> "EagerNamespace":
        return self.xp

    def __bool__(self) -> bool:
        return bool(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __repr__(self) -> str:
        return str(self.value)


class Number(_StandIn):
    """A scalar of a `ScalarMath`, which behaves as a 0-d array that never widens another."""

    __slots__ = ()
    shape = ()
    ndim = 0
    size = 1

    @property
    def dtype(self) -> DType:
        return self.xp.dtype("bool") if self.value.dtype == "bool" else self.xp.working

    @property
    def device(self) -> Any:
        return self.xp.backend.device(self.xp.like)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """Serve NumPy's own operators, which come here when a Number is on their right."""
        name = {"power": "pow"}.get(ufunc.__name__, ufunc.__name__)
        is_operator = method == "__call__" and not options and name in SPELLED_AS_OPERATOR
        if is_operator and all(isinstance(x, Number | np.float64) for x in inputs):
            return self.xp.operate(name, *inputs)
        return getattr(ufunc, method)(*map(self.xp.operand, inputs), **options)


class Boxed(_StandIn, Shaped):
    """An array with the standard's attributes, and operators that take a `Number`."""

    __slots__ = ()
    __array_ufunc__ = None

    @property
    def shape(self) -> Shape:
        return tuple(self.value.shape)

    @property
    def T(self) -> Any:
        return self.xp.permute_dims(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Any:
        return self.xp.permute_dims(self, (*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.value, name)
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(attribute) and backend_of(attribute) is None:
            return partial(self.xp.call, name, attribute)
        return self.xp.wrap(attribute)

    def __getitem__(self, key: Any) -> Any:
        return self.xp.wrap(self.value[self.xp.operand(key)])

    def __setitem__(self, key: Any, item: Any) -> None:
        self.value[self.xp.operand(key)] = self.xp.operand(item)


class EagerNamespace:
    """The namespace for arrays beside `like`, computed in the dtype named `working`."""

    def __init__(
        self, backend: Backend, like: Array, working: str, scalar_math: ScalarMath | None = None
    ) -> None:
        self.backend = backend
        self.like = like
        self.working = backend.dtype(working)
        self._widens = backend.widens_scalars and working != "float64"
        self._scalar_math = scalar_math or (Widened(backend, like) if self._widens else Immediate())

    def __getattr__(self, name: str) -> Any:
        return self.lookup(self.backend.xp, name)

    def lookup(self, module: Any, name: str) -> Any:
        if name in ("linalg", "fft"):
            return _Extension(self, name)
        if name == "bfloat16":
            return self.dtype(name)
        found: Any = self.backend.overrides.get(name) or getattr(module, name, _MISSING)
        if found is _MISSING:
            raise LackingError(self.backend.name, name)
        is_function = callable(found) and not isinstance(found, type)
        return partial(self.call, name, found) if is_function else found

    # Between the rule's values and the library's

    def number(self, value: Any) -> Any:
        """Return a scalar, given as a number or as a 0-d array of this library, for a rule."""
        if self._widens or isinstance(value, numbers.Real | np.bool_):
            return Number(self, self._scalar_math.number(value))
        return self.wrap(self.backend.astype(self.backend.beside(value, self.like), self.working))

    def wrap(self, x: Any) -> Any:
        if self.backend.defers:
            return x
        if isinstance(x, tuple | list):
            items = [self.wrap(item) for item in x]
            return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
        return x if backend_of(x) is None else Boxed(self, x)

    def operand(self, x: Any) -> Any:
        """Return `x` as the library's operators take it."""
        if isinstance(x, Number):
            return self._scalar_math.operand(x.value, self.working)
        if type(x) in (tuple, list):
            return type(x)(map(self.operand, x))
        return x.value if isinstance(x, Boxed) else x

    def array(self, x: Any, dtype: DType = None) -> Array:
        """Return `x` as an array of the library. A number takes `dtype`, or the working one."""
        x = self.operand(x)
        if type(x) not in (bool, int, float):
            return x
        dtype = self.dtype("bool") if type(x) is bool else dtype or self.working
        return self.backend.function("full")((), x, dtype=dtype, **self.backend.at(self.like))

    def _argument(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(self._argument, x))
        return self.array(x) if isinstance(x, _StandIn) else x

    # Calls

    def _among_scalars(
        self, name: str, args: tuple[Any, ...], options: dict[str, Any]
    ) -> Number | None:
        given = (*args, *options.values())
        if not all(x is None or isinstance(x, Number | int | float) for x in given):
            return None

        def value(x: Any) -> Any:
            return x if x is None else (x if isinstance(x, Number) else self.number(x)).value

        try:
            function = SPELLED_AS_OPERATOR.get(name) or getattr(self._scalar_math.xp, name)
            return Number(
                self, function(*map(value, args), **{k: value(options[k]) for k in options})
            )
        except UntraceableError:
            return None

    def operate(self, name: str, *operands: Any) -> Any:
        if (number := self._among_scalars(name, operands, {})) is not None:
            return number
        if not self.backend.defers and name in self.backend.overrides:
            return self.call(name, self.backend.overrides[name], *operands)
        return self.wrap(SPELLED_AS_OPERATOR[name](*map(self.operand, operands)))

    def call(self, name: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        convert = self._argument
        if name in _POINTWISE:
            if (number := self._among_scalars(name, args, options)) is not None:
                return number
            # Libraries disagree on which functions take Python numbers, and on what comes out.
            arrays = (x for x in args if not isinstance(x, Number) and hasattr(x, "dtype"))
            dtype = next((x.dtype for x in arrays if self.dtype_name(x) != "bool"), self.working)
            if self.backend.name_of(dtype) in FLOATS:
                convert = partial(self.array, dtype=dtype)
        elif name in _CREATORS:
            options = self._place_options(options)
        elif name == "arange":
            options = self.backend.at(self.like) | options
        return self.wrap(function(*map(convert, args), **{k: convert(options[k]) for k in options}))

    def _place_options(self, options: dict[str, Any]) -> dict[str, Any]:
        given = {key: value for key, value in options.items() if value is not None}
        return {"dtype": self.working} | self.backend.at(self.like) | given

    # What the engine asks of each of its namespaces

    @property
    def prefers_float16(self) -> bool:
        return self.backend.prefers_float16(self.like)

    def dtype(self, name: str) -> DType:
        return self.backend.dtype(name)

    def dtype_name(self, x: Any) -> str:
        return self.backend.name_of(x.dtype)

    def hand_over(self, x: Any) -> Any:
        return self.wrap(self.backend.argument(self.array(x)))

    def pin(self, x: Any) -> Any:
        return self.wrap(self.backend.pin(self.array(x)))

    def integer(self, op: str, *args: Any, constant: int | None = None) -> Any:
        if op == "bits":  # a graph leaves out the cast of a scalar
            args = (self.backend.astype(self.array(args[0]), self.dtype("float32")),)
        return self.wrap(
            integers.compute_op(self.backend, op, list(map(self.array, args)), constant)
        )

    def cond(self, predicate: Any, *branches: Callable[[], Any]) -> Any:
        def arrays(x: Any) -> Any:
            return tuple(map(arrays, x)) if isinstance(x, tuple | list) else self.array(x)

        lowered = (lambda branch=branch: arrays(branch()) for branch in branches)
        return self.wrap(self.backend.cond(self.array(predicate), *lowered))

    # Functions that need more than their arguments converted

    def astype(self, x: Any, dtype: DType, *, copy: bool = False) -> Any:
        if isinstance(x, Number) and x.dtype == dtype:
            return x
        cast = self.backend.astype(self.array(x), dtype)
        return self.wrap(self.backend.copy(cast) if copy else cast)

    def asarray(self, x: Any, **options: Any) -> Any:
        if isinstance(x, float | Number) or (hasattr(x, "dtype") and not isinstance(x, np.ndarray)):
            x = self.number(x) if isinstance(x, float) else x
            dtype = x.dtype if options.get("dtype") is None else options["dtype"]
            return self.astype(x, dtype, copy=bool(options.get("copy")))
        if np.asarray(x).dtype.kind != "f" or isinstance(x, np.ndarray):
            return self.wrap(self.backend.xp.asarray(x, **self.backend.at(self.like) | options))
        return self.wrap(self.backend.xp.asarray(x, **self._place_options(options)))

    def full(self, shape: Any, fill_value: Any, **options: Any) -> Any:
        if type(fill_value) in (bool, int) and options.get("dtype") is None:
            options["dtype"] = self.dtype("bool" if type(fill_value) is bool else "int32")
        return self.full_like(self.zeros(shape, **options), fill_value)

    def full_like(self, x: Any, fill_value: Any, **options: Any) -> Any:
        xp, x, fill = self.backend.xp, self.array(x), self.operand(fill_value)
        if isinstance(fill, int | float):
            return self.wrap(xp.full_like(x, fill, **options))
        zeros = xp.zeros_like(x, **options)
        return self.wrap(self.backend.astype(zeros + fill, zeros.dtype))

    def symmetric_product(self, a: Any, b: Any) -> Any:
        return a @ b

    def norm(self, dtype: str, squares: Callable[[Any], Any]) -> Any:
        """Return a 2-norm, given the sum of squares of its values times a scale, or times None."""
        total = squares(None)
        if FLOATS[self.dtype_name(total)] > FLOATS[dtype]:
            return self.sqrt(total)
        view = self.backend.numpy_view(self.array(total))
        if view is not None and is_safe(view, dtype).all():
            return self.sqrt(total)

        def rescaled(scale: Any) -> Any:
            return self.backend.unless_one(scale, total, lambda: squares(scale))

        return two_norm(self, dtype, total, rescaled)

    def vector_norm(
        self, x: Any, *, ord: float = 2, axis: Any = None, keepdims: bool = False
    ) -> Any:
        if ord != 2 or (dtype := self.dtype_name(x)) not in ("float32", "float64"):
            native = self.lookup(getattr(self.backend.xp, "linalg", None), "vector_norm")
            return native(x, ord=ord, axis=axis, keepdims=keepdims)

        def squares(scale: Any) -> Any:  # torch's own norm is 3% off at 50M float32 elements
            scaled = x if scale is None else x * scale
            return self.sum(scaled * scaled, axis=axis, keepdims=axis is not None or keepdims)

        norm = self.astype(self.norm(dtype, squares), x.dtype)
        return norm if keepdims or axis is None else self.squeeze(norm, axis=axis)


class _Extension:
    """`xp.linalg` or `xp.fft`. A library need have neither for the 2-norm."""

    def __init__(self, xp: EagerNamespace, name: str) -> None:
        self._xp, self._name, self.vector_norm = xp, name, xp.vector_norm

    def __getattr__(self, name: str) -> Any:
        return self._xp.lookup(getattr(self._xp.backend.xp, self._name, None), name)

    def eigh(self, x: Any, /) -> Any:
        """Try again in float64 if the library gives up, as LAPACK and cuSOLVER now and then do."""
        xp, native = self._xp, self.__getattr__("eigh")
        try:
            return native(x)
        except Exception as error:
            wide = xp.backend.widest_float(xp.like)
            if "LinAlgError" not in type(error).__name__ or x.dtype == wide:
                raise
        return Eigh(*(xp.astype(part, x.dtype) for part in native(xp.astype(x, wide))))
