"""The Newton-Schulz iteration X ← aX + (bA + cA²)X with A = XXᵀ, in two equal forms."""

from collections.abc import Sequence
from typing import TypeAlias

from xpoptim._util.typing import Array, Namespace

Quintic: TypeAlias = tuple[float, float, float]

_LEAST_SIDE, _LEAST_ASPECT = 64, 1.5  # below either, the Gram form's extra calls cost more
_FIRST_STRETCH, _STRETCH = 2, 3  # the iterations after which it starts again from X


def iterate(xp: Namespace, x: Array, gram: Array, steps: Sequence[Quintic]) -> Array:
    """Iterate on matrices of norm 1. Tall ones go through it transposed, with no copy.

    Args:
        gram: The first A, or None.
    """
    short, long = sorted(x.shape[-2:])
    # With bfloat16's 8 bits, the Gram form is two thirds further off than the plain one.
    is_exact_enough = xp.dtype_name(x) != "bfloat16"
    takes_gram_form = is_exact_enough and short >= _LEAST_SIDE and long >= _LEAST_ASPECT * short
    done = 0
    while done < len(steps):
        length = (_STRETCH if done else _FIRST_STRETCH) if takes_gram_form else 1
        x, gram = _stretch(xp, x, gram, steps[done : done + length]), None
        done += length
    return x


def _stretch(xp: Namespace, x: Array, gram: Array, steps: Sequence[Quintic]) -> Array:
    """Take some iterations with only two products that have the long side.

    Each multiplies X by the polynomial aI + Z of A. So it is enough to keep their product Q, and
    A ← (aI + Z)A(aI + Z). All these commute, which makes every product of two symmetric. Rounding
    leaves A with negative eigenvalues, which grow with each iteration: a stretch must be short.
    """
    is_tall = x.shape[-2] > x.shape[-1]
    if gram is None:
        gram = x.mT @ x if is_tall else x @ x.mT
    product = None
    for number, (a, b, c) in enumerate(steps, 1):
        z = b * gram + c * xp.symmetric_product(gram, gram)
        if len(steps) == 1:
            return a * x + (x @ z if is_tall else z @ x)
        if product is None:
            product = z + a * xp.eye(z.shape[-1], dtype=z.dtype)
        else:
            product = a * product + xp.symmetric_product(product, z)
        if number < len(steps):
            half = a * gram + xp.symmetric_product(gram, z)
            gram = a * half + xp.symmetric_product(z, half)
    return x @ product if is_tall else product @ x
