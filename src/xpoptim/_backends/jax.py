"""JAX."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from xpoptim._backends.base import Backend, Target
from xpoptim._backends.numpy import NUMPY
from xpoptim._typing import Array, DType


def is_traced(x: Array) -> bool:
    return isinstance(x, jax.core.Tracer)


def _committed_devices(x: Array) -> Any:
    return None if is_traced(x) or not getattr(x, "committed", False) else x.sharding.device_set


def _set_rows(table: Array, indices: Array, values: Array) -> Array:
    return jnp.asarray(table).at[indices].set(values)


_set_rows_donating = jax.jit(_set_rows, donate_argnums=0)


@cache
def _jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(partial(function, jnp))


class Jax(Backend):
    defers = True
    takes_numpy = True
    donates = True
    indexes_rows = True

    def name_of(self, dtype: DType) -> str:
        try:
            return NUMPY.name_of(dtype)
        except TypeError:  # a PRNG key
            return str(dtype)

    def widest_float(self, x: Array) -> DType:
        return jnp.result_type(float)

    def device(self, x: Array) -> Any:
        return None  # an uncommitted array follows whatever it is combined with

    def same_place(self, x: Array, y: Array) -> bool:
        here, there = _committed_devices(x), _committed_devices(y)
        return here is None or there is None or bool(here == there)

    def place(self, arrays: Sequence[Array]) -> Hashable:
        return frozenset(next(filter(None, map(_committed_devices, arrays)), ()))

    def describe(self, arrays: Sequence[Array]) -> Hashable:
        facts = tuple(
            (x.shape, x.dtype, is_traced(x) or (x.sharding, x.committed, x.is_deleted()))
            for x in arrays
        )
        return facts, jnp.result_type(float)

    def refusal(self, x: Array) -> str | None:
        if not is_traced(x) and x.is_deleted():
            return "deleted: an in-place step donates its inputs, so go on with what it returned"
        return None

    def route(self, arrays: Sequence[Array], inplace: bool) -> tuple[Target, str]:
        return "jit", ""

    def host_view(self, x: Array) -> npt.NDArray[Any] | None:
        if is_traced(x) or not x.is_fully_addressable:
            return None
        return np.asarray(x) if all(d.platform == "cpu" for d in x.devices()) else None

    def from_host(self, values: npt.NDArray[Any], like: Array) -> Array:
        return jnp.array(values)

    def beside(self, x: Array, like: Array) -> Array:
        return x

    def astype(self, x: Array, dtype: DType) -> Array:
        return jnp.asarray(x, dtype=dtype)

    def copy(self, x: Array) -> Array:
        return jnp.array(x, copy=True)

    # One dispatch for all the gradients, where the defaults would take several for each.

    @partial(jax.jit, static_argnums=0)
    def sum_of_squares(self, arrays: Sequence[Array]) -> Array:
        return super().sum_of_squares(arrays)

    @partial(jax.jit, static_argnums=0)
    def scaled(self, arrays: Sequence[Array], factor: Array) -> list[Array]:
        return super().scaled(arrays, factor)

    @partial(jax.jit, static_argnums=0)
    def all_finite(self, arrays: Sequence[Array]) -> Array:
        return super().all_finite(arrays)

    def argument(self, x: Array) -> Array:
        return jnp.asarray(x)

    def result(self, x: Array, others: Sequence[Array]) -> Array:
        # A buffer that is in the state twice cannot be donated.
        return self.copy(x) if not is_traced(x) and any(x is y for y in others) else x

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _jitted(function)

    def pin(self, x: Array) -> Array:
        # XLA may drop a narrowing conversion that is followed by a widening one.
        return jax.lax.optimization_barrier(x)  # type: ignore[no-untyped-call]

    def is_mutable(self, x: Array) -> bool:
        return False

    def as_indices(self, indices: Array, values: Array) -> Array:
        return jnp.asarray(indices)

    def add_rows(self, table: Array, indices: Array, values: Array) -> Array:
        return table.at[indices].add(values)

    def put_rows(self, table: Array, indices: Array, values: Array) -> Array:
        return (_set_rows if is_traced(values) else _set_rows_donating)(table, indices, values)


JAX = Jax("JAX", jnp)
