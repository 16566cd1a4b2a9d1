"""The one 2-norm, behind `xp.linalg.vector_norm` and all clipping.

Squares leave a dtype's range long before their root does: in float32, from 2e19 up and from 1e-19
down. So where their sum is near either end, it is taken of the values times a power of two, which
changes no digit. Each path has its own way to get that second sum:

- A kernel squares float32 in float64, and needs none. Otherwise it takes all three in one pass.
- The eager path takes it afterwards, unless it can see for free that the first `is_safe`.
"""

from collections.abc import Callable

from xpoptim._util.typing import Array, Namespace

_BOUNDS = {"float32": 2.0**88, "float64": 2.0**720}  # on the sum, and on its reciprocal
_FACTORS = {"float32": 2.0**84, "float64": 2.0**700}


def is_safe(total: Array, dtype: str) -> Array:
    """Tell whether a sum of squares that was taken in `dtype` has lost nothing."""
    return (total <= _BOUNDS[dtype]) & (total >= 1 / _BOUNDS[dtype])


def two_norm(xp: Namespace, dtype: str, total: Array, rescaled: Callable[[Array], Array]) -> Array:
    """Return the norm of some values. Its derivative at zero is zero.

    Args:
        total: The sum of their squares.
        rescaled: Returns that sum for the values times its argument.
    """
    factor = _FACTORS[dtype]
    scale = xp.where(is_safe(total, dtype), 1.0, xp.where(total > 1, 1 / factor, factor))
    total = rescaled(scale)
    return xp.where(total == 0, 0.0, xp.sqrt(xp.where(total == 0, 1.0, total)) / scale)


def in_one_pass(xp: Namespace, dtype: str, squares: Callable[[float], Array]) -> Array:
    """Do the same with sums that do not depend on each other, for a path with no derivatives."""
    small, total, large = map(squares, (_FACTORS[dtype], 1.0, 1 / _FACTORS[dtype]))
    return two_norm(
        xp,
        dtype,
        total,
        lambda scale: xp.where(scale == 1, total, xp.where(scale > 1, small, large)),
    )
