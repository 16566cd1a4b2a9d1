"""What a rule can say beyond the Array API standard."""

from collections.abc import Callable
from typing import TypeVar

from xpoptim._typing import Array, Namespace

T = TypeVar("T")


def cond(xp: Namespace, predicate: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Return the result of one branch."""
    return if_true() if predicate else if_false()


def model_sum(xp: Namespace, x: Array) -> Array:
    """Add up all elements of `x` over the parameters of this step."""
    raise NotImplementedError
