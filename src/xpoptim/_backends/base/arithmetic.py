"""Arithmetic that a library may do in fewer calls than the standard needs."""

from collections.abc import Sequence
from typing import Any

from xpoptim._backends.base.devices import DeviceMethods
from xpoptim._util.typing import Array


class ArithmeticMethods(DeviceMethods):
    def prefers_float16(self, x: Array) -> bool:
        """Tell whether `x` is on a GPU, which multiplies matrices many times faster in float16."""
        return not isinstance(self.gpu(x), str)

    def lacks_products(self, x: Array) -> bool:
        """Tell whether matrices like `x`, of 16 bits, are multiplied faster as float32."""
        return True

    def add_product(self, x: Array, a: Array, b: Array, beta: Any = 1.0, alpha: Any = 1.0) -> Array:
        """Return βx + α(ab) for stacks of matrices."""
        return beta * x + alpha * (a @ b)

    def sum_of_squares(self, arrays: Sequence[Array], scale: Array = None) -> Array:
        """Return the total over `arrays` times any 0-d `scale`, as a 0-d array beside the first.

        It is in the dtype that they are computed in, or in a wider one if that costs nothing.
        """
        xp, dtype = self.xp, self.dtype(max(map(self.working_dtype, arrays)))
        terms = (self.astype(x, dtype) for x in arrays)
        totals = (
            xp.sum(xp.square(x if scale is None else self.scaled([x], scale)[0])) for x in terms
        )
        return xp.sum(xp.stack([self.beside(total, arrays[0]) for total in totals]))

    def scaled(self, arrays: Sequence[Array], factor: Array) -> list[Array]:
        """Return each of `arrays` times the 0-d `factor`, in its own dtype."""
        products = (x * self.astype(self.beside(factor, x), x.dtype) for x in arrays)
        return [self.astype(product, x.dtype) for product, x in zip(products, arrays, strict=True)]

    def all_finite(self, arrays: Sequence[Array]) -> Array:
        """Return a 0-d boolean array beside the first of `arrays`."""
        xp = self.xp
        verdicts = []
        for x in arrays:
            with self.on_device(x):
                verdicts.append(self.beside(xp.all(xp.isfinite(x)), arrays[0]))
        with self.on_device(arrays[0]):
            return xp.all(xp.stack(verdicts))
