"""Running a rule's own code on the library's arrays."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from xpoptim._backends.base.memory import MemoryMethods
from xpoptim._util.typing import Array


class RunningMethods(MemoryMethods):
    defers = False
    """Whether its operators give way to an unknown right operand. The standard does not ask it."""

    widens_scalars = False
    """Whether scalars that Python cannot read are computed in float64 by the library itself."""

    def function(self, name: str) -> Callable[..., Array]:
        """Return one of the standard's functions."""
        found: Callable[..., Array] = self.overrides.get(name) or getattr(self.xp, name)
        return found

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Pass `function` this library's namespace first, and compile it if the library can."""
        return partial(function, self.xp)

    # Handing arrays to a rule, and taking them back

    def argument(self, x: Array) -> Array:
        """Return `x` as a rule should get it."""
        return x

    def lent(self, x: Array) -> Array:
        """Return `x` for a rule that may write to it."""
        return self.copy(x) if self.is_mutable(x) else x

    def result(self, x: Array, others: Sequence[Array]) -> Array:
        """Return what a rule made as an array of its own, sharing no memory with `others`."""
        return self.copy(x) if self.is_mutable(x) else x

    # Contexts

    def exact(self, x: Array) -> AbstractContextManager[Any]:
        """Return a context in which products with `x` keep its precision, whatever the user set."""
        return nullcontext()

    def untracked(self) -> AbstractContextManager[Any]:
        """Return a context in which operations record no autograd graph."""
        return nullcontext()

    # Under a compiler

    def cond(
        self, predicate: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        """Return what one branch does, given a 0-d array that is being traced."""
        holds, where = self.astype(predicate, self.dtype("bool")), self.function("where")

        def chosen(yes: Any, no: Any) -> Any:
            return tuple(map(chosen, yes, no)) if isinstance(yes, tuple) else where(holds, yes, no)

        return chosen(if_true(), if_false())

    def unless_one(self, scale: Any, known: Any, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, or, if that is quicker, `known` where `scale` is all ones."""
        return compute()

    def pin(self, x: Array) -> Array:
        """Keep a compiler from skipping the rounding that produced `x`."""
        return x
