"""A library's namespace, and its dtypes by the names that the rest of the code uses."""

from collections.abc import Callable, Sequence

from xpoptim._backends.facade import LackingError
from xpoptim._util.dtypes import COMPLEX, FLOATS, working
from xpoptim._util.typing import Array, DType, Namespace, Spec

_DTYPES = (
    *("float32", "float64", "float16", "bfloat16", "bool", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


class DtypeMethods:
    def __init__(self, name: str, xp: Namespace) -> None:
        self.name = name
        self.xp = xp
        self.overrides: dict[str, Callable[..., Array]] = {}

    def dtype(self, name: str) -> DType:
        return getattr(self.xp, name)

    def name_of(self, dtype: DType) -> str:
        known = (n for n in _DTYPES if hasattr(self.xp, n) and dtype == getattr(self.xp, n))
        return next(known, str(dtype))

    def dtype_name(self, x: Array) -> str:
        return self.name_of(x.dtype)

    def is_real(self, x: Array) -> bool:
        name = self.dtype_name(x)
        return name in FLOATS or name.startswith(("int", "uint"))

    def working_dtype(self, param: Array) -> str:
        """Name the dtype that a parameter is computed in."""
        return working(self.dtype_name(param))

    def spec(self, x: Array) -> Spec:
        return self.dtype_name(x), tuple(map(int, x.shape))

    def astype(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    def reinterpret_bits(self, x: Array, dtype: str) -> Array:
        """Return the bits of `x` as another dtype of the same size. The standard cannot."""
        if not hasattr(x, "view"):
            raise LackingError(self.name, "way to take a float's bits for an integer")
        return x.view(self.dtype(dtype)) if x.shape else x[None].view(self.dtype(dtype))[0]

    def shift_in_zeros(self, x: Array, bits: int) -> Array | None:
        """Shift an int32 right as if it had no sign, if the library has one operation for that."""
        return None

    def max_of_each(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """Return the largest along the last axis of each of some like int32 arrays."""
        return [self.xp.max(x, axis=-1) for x in arrays]

    # Complex numbers

    def as_pairs(self, x: Array) -> Array:
        """Return the real and imaginary parts of `x` along a new last axis."""
        return self.xp.stack([self.xp.real(x), self.xp.imag(x)], axis=-1)

    def views_pairs(self, x: Array) -> bool:
        """Tell whether `as_pairs` shares the memory of `x`."""
        return False

    def from_pairs(self, x: Array) -> Array:
        wide = self.astype(x, self.dtype(COMPLEX[self.dtype_name(x)]))
        return wide[..., 0] + 1j * wide[..., 1]
