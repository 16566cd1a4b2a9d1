"""A function of the dialect as a function that returns a transformation."""

import inspect
from collections.abc import Callable
from typing import Any, Generic, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
import optax

from xpoptim import Optimizer
from xpoptim._compat import versions
from xpoptim.adapters._shared.binder import Binder, refuse_residual
from xpoptim.adapters.optax._state import has_16_bits
from xpoptim.adapters.optax._transform import Named
from xpoptim.host import NATIVE

versions.require("optax")

_P = ParamSpec("_P")


class Factory(Generic[_P]):
    """A function of the dialect, returning a transformation in place of an optimizer.

    Its signature is optax's own, and so does not list `compensate`.
    """

    def __init__(self, dialect: Callable[_P, Optimizer], module: str = __package__) -> None:
        self.__module__ = module
        self._binder = Binder(dialect)
        self.__name__ = self.__qualname__ = dialect.__name__
        self.__doc__ = dialect.__doc__

    def __call__(
        self, *args: _P.args, **kwargs: _P.kwargs
    ) -> optax.GradientTransformationExtraArgs:
        compensate: Any = kwargs.pop("compensate", NATIVE.compensate)
        refuse_residual(compensate, "optax's state has no room for a residual or a seed")
        arguments = self._binder.arguments(self.__name__, args, kwargs, defaults=False)
        for key, value in arguments.items():
            if key.endswith(("b1", "b2", "b3")) and has_16_bits(value):
                arguments[key] = self._widen_beta(key, value)
        named = Named(self._binder.function, arguments, compensate)
        return optax.GradientTransformationExtraArgs(named.init, named.update)

    def _widen_beta(self, key: str, beta: jax.Array) -> jax.Array:
        """Return in float32 a β that `inject_hyperparams` has rounded to the parameters' dtype."""
        if not isinstance(beta, jax.core.Tracer):
            if beta == 1:
                raise ValueError(
                    f"{self.__name__}: {key} has been rounded to 1 in {beta.dtype}. "
                    "Give inject_hyperparams hyperparam_dtype=jnp.float32."
                )
            return beta
        # A trace cannot refuse by value. 1 stands for all that is within a quarter of eps of it,
        # and the middle of that is 0.99902 in bfloat16.
        below_one = 1 - float(jnp.finfo(beta.dtype).eps) / 8  # type: ignore[no-untyped-call]
        return jnp.where(beta == 1, jnp.float32(below_one), beta.astype(jnp.float32))

    @property
    def __signature__(self) -> inspect.Signature:
        """Where `inject_hyperparams` finds the defaults. Importing must not yet make an array."""
        return self._binder.signature.replace(
            parameters=list(map(_injectable, self._binder.signature.parameters.values())),
            return_annotation=optax.GradientTransformationExtraArgs,
        )

    def __reduce__(self) -> str:
        return self.__name__  # as a function is pickled: by its name in `__module__`

    def __repr__(self) -> str:
        return f"{self.__module__}.{self.__name__}"


def _injectable(argument: inspect.Parameter) -> inspect.Parameter:
    """Give a default the type that `inject_hyperparams` leaves alone."""
    if type(argument.default) is float:  # beside bfloat16 parameters, 0.999 would become 1
        return argument.replace(default=jnp.array(argument.default, jnp.result_type(float)))
    if argument.annotation is int:  # a Python int would be traced, and this one shapes the state
        return argument.replace(default=np.int64(argument.default))
    return argument
