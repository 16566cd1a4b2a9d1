"""What a rule can say beyond the Array API standard."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from xpoptim._backends import require_array
from xpoptim._ir.sums import RUN, Run
from xpoptim._ir.symbol import UntraceableError
from xpoptim._util.typing import Array, Namespace

T = TypeVar("T")


def cond(xp: Namespace, predicate: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Run one of two branches, also under `jax.jit`, and return its result.

    Args:
        predicate: A scalar. One made of `t` and hyperparameters is decided on the host.
        if_true: Returns an array or a tuple of them.
        if_false: Returns the same shapes.

    >>> import numpy as np, xpoptim as xo
    >>> class EverySecond(xo.Descent):
    ...     def descend(self, xp, param, grad, t):
    ...         return xo.cond(xp, t % 2 == 0, lambda: -self.lr * grad, lambda: 0 * grad), {}
    >>> opt, w = EverySecond(0.5), np.ones(1)
    >>> w, state = opt.step(w, w, opt.init(w))
    >>> w, opt.step(w, w, state)[0]
    (array([1.]), array([0.5]))
    """
    if shape := tuple(getattr(predicate, "shape", ())):
        raise ValueError(f"cond needs a scalar predicate, found shape {shape}: use xp.where")
    run = RUN.get() or Run()

    def branch(taken: bool, guard: Any = None) -> T:
        with run.branch(guard):
            return if_true() if taken else if_false()

    try:
        taken = bool(predicate)
    except (UntraceableError, RuntimeError, TypeError, ValueError):  # it has no value yet
        pass
    else:
        return branch(taken)
    choose = getattr(xp, "cond", None) or require_array(predicate, "the predicate").cond
    if run.terms:  # a term of a sum could not leave a library's own conditional
        holds = predicate if xp.dtype_name(predicate) == "bool" else predicate != 0
        yes, no = branch(True, holds), branch(False, xp.logical_not(holds))
        return cast(T, choose(predicate, lambda: yes, lambda: no))
    return cast(T, choose(predicate, lambda: branch(True), lambda: branch(False)))


def model_sum(xp: Namespace, x: Array) -> Array:
    """Add all elements of `x`, over every parameter of this step whose rule has the same class.

    That spans groups and shards. The result is a scalar. Sums that do not depend on each other
    share one pass over memory.

    >>> import numpy as np, xpoptim as xo
    >>> class Normalised(xo.Descent):
    ...     def descend(self, xp, param, grad, t):
    ...         return -self.lr * grad / xp.sqrt(xo.model_sum(xp, grad * grad)), {}
    >>> opt, params = Normalised(1.0), [np.zeros(1), np.zeros(1)]
    >>> opt.step(params, [np.array([3.0]), np.array([4.0])], opt.init(params))[0]
    [array([-0.6]), array([-0.8])]
    """
    if (run := RUN.get()) is None:
        raise ValueError("model_sum works only in a rule's update, while an optimizer takes a step")
    return run.total(xp, x)
