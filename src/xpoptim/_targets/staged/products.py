"""Products of stacks of matrices, in whichever way their shape and their device make quickest."""

from typing import Any

from xpoptim._backends import Backend
from xpoptim._util.dtypes import has_16_bits
from xpoptim._util.typing import Array

_BAND = 128  # rows. With fewer, a library's product loses more speed than the band saves
_MOST_BANDS = 8


def multiply(
    backend: Backend,
    is_symmetric: bool,
    a: Array,
    b: Array,
    x: Array = None,
    beta: Any = 1.0,
    alpha: Any = 1.0,
) -> Array:
    """Return α(ab) + βx, or only ab.

    Args:
        is_symmetric: Whether ab is, so that one triangle gives the other.
    """
    if has_16_bits(backend.dtype_name(a)) and backend.lacks_products(a):
        # As hardware does it: 16-bit factors, sums in float32, and one rounding of the result.
        wide = [y if y is None else backend.astype(y, backend.dtype("float32")) for y in (a, b, x)]
        return backend.astype(multiply(backend, is_symmetric, *wide, beta, alpha), a.dtype)  # type: ignore[call-arg]
    bands = min(a.shape[-2] // _BAND, _MOST_BANDS)
    if not is_symmetric or bands < 2 or backend.prefers_float16(a):  # a GPU prefers one launch
        return a @ b if x is None else backend.add_product(x, a, b, beta, alpha)
    product = _mirror_triangle(backend, a, b, bands)
    if x is not None:
        product *= alpha
        product += beta * x
    return product


def _mirror_triangle(backend: Backend, a: Array, b: Array, bands: int) -> Array:
    """Compute each band of rows as far as the diagonal, and copy the rest."""
    size = a.shape[-2]
    product = backend.xp.empty((*a.shape[:-1], size), dtype=a.dtype, **backend.at(a))
    height = 16 * -(-size // (16 * bands))  # whole vectors
    for start in range(0, size, height):
        stop = start + height
        band = a[..., start:stop, :] @ b[..., :stop]
        product[..., start:stop, :stop] = band
        product[..., :start, start:stop] = band[..., :start].mT
    return product
