"""Optimizers that treat each array on its own."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from typing import Any, TypeGuard

from xpoptim import _engine
from xpoptim._engine.form import Form, Setting
from xpoptim._optimizer import Optimizer
from xpoptim._typing import Array, DType, Namespace, Slots, State, Tree


class PerArray(Optimizer):
    """An optimizer that comes down to one rule per parameter, which the engine then runs."""

    def _assign(self, names: Sequence[str], params: Sequence[Array]) -> list["Rule | None"]:
        """Return each parameter's rule, or None where it is frozen."""
        raise NotImplementedError

    def _condition(
        self, names: Sequence[str], params: Sequence[Array], grads: list[Array], step: Array
    ) -> list[Array]:
        """Return the gradients that the rules should see."""
        return grads

    def _check_model(self, names: Sequence[str], params: Sequence[Array]) -> None:
        """Raise if this optimizer was evidently written for another whole model."""

    def _steps_itself(self) -> bool:
        """Tell whether a subclass has a `step` of its own, which running its rules would skip."""
        return type(self).step is not PerArray.step

    def init(
        self,
        params: Tree,
        *,
        state: State | None = None,
        state_dtype: DType = None,
        compensate: bool = True,
    ) -> State:
        return _engine.init(
            self, params, state=state, state_dtype=state_dtype, compensate=compensate, whole=True
        )

    def step(
        self, params: Tree, grads: Tree, state: State, *, inplace: bool = False
    ) -> tuple[Tree, State]:
        return _engine.step(self, params, grads, state, inplace=inplace)


def is_per_array(opt: Optimizer) -> TypeGuard[PerArray]:
    """Tell whether the engine can run all of `opt`. If not, only its `init` and `step` can."""
    return all(isinstance(x, PerArray) and not x._steps_itself() for x in opt._walk())


class Rule(PerArray):
    """An optimizer written for one array, against the Array API standard.

    Declare the hyperparameters, `slots` and `update`. Backends, fused kernels, schedules, groups
    and adapters follow from those. Fields annotated `Scalar` are run-time inputs; others are
    static, and a rule may branch on them, on `is None` and on shapes.

    Args:
        lazy: With a `RowSparse` gradient, leave the rows that it does not list alone.

    >>> import numpy as np, xpoptim as xo
    >>> class SignMomentum(xo.Rule):
    ...     lr: xo.Scalar = 1e-3
    ...     beta: xo.Scalar = 0.9
    ...
    ...     def slots(self, xp, param):
    ...         return {"m": xp.zeros_like(param)}
    ...
    ...     def update(self, xp, param, grad, t, m):
    ...         m = self.beta * m + (1 - self.beta) * grad
    ...         return -self.lr * xp.sign(m), {"m": m}
    >>> opt, w = SignMomentum(0.5), np.ones(2)
    >>> opt.step(w, np.array([3.0, -0.1]), opt.init(w))[0]
    array([0.5, 1.5])
    """

    _: KW_ONLY
    lazy: bool = False

    def slots(self, xp: Namespace, param: Array) -> Slots:
        """Return the initial state of one parameter, by name. The default is no state."""
        return {}

    def update(
        self, xp: Namespace, param: Array, grad: Array, t: Array, *args: Any, **slots: Any
    ) -> tuple[Array, Slots]:
        """Return the change to add to `param`, and the new slots. Modify no argument.

        Args:
            xp: The Array API namespace to compute with.
            param: The parameter, in float32 or float64.
            grad: Its gradient, of the same shape and dtype.
            t: This parameter's count of updates, from 1, as a 0-d floating value.
            **slots: What `slots` or the last update returned.
        """
        raise TypeError(f"{type(self).__name__} does not define update")

    def _assign(self, names: Sequence[str], params: Sequence[Array]) -> list["Rule | None"]:
        return [self] * len(names)

    @cached_property
    def _split(self) -> tuple[Form, Setting]:
        """The static part, which kernels are cached by, and the scalars, which are their input."""
        return Form.split(self)


def bias_correction(xp: Namespace, beta: Array, t: Array) -> Array:
    """Return 1 − βᵗ, accurately even for β near 1 on a backend that has only float32.

    Rounding β to float32 first would cost 1% at β = 0.999999. Inside `update`, the logarithm of
    a concrete β is taken in float64 on the host, and survives the rounding.

    >>> import numpy as np
    >>> round(float(bias_correction(np, 0.9, 2.0)), 12)
    0.19
    """
    if isinstance(beta, int | float):
        log_beta = math.log(beta) if beta else -math.inf
        exponent = t * log_beta
        return -(math.expm1 if isinstance(exponent, float) else xp.expm1)(exponent)
    return -xp.expm1(t * xp.log(beta))
