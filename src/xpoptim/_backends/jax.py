"""JAX."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from xpoptim._backends.base import NO_DERIVATIVE, Backend, Guard, NumPyArray
from xpoptim._backends.numpy import NUMPY
from xpoptim._compat.jax import is_tracing
from xpoptim._util.typing import Array, DType, Shape, Spec

_FACTS = attrgetter("aval", "sharding", "committed")
_Spec: Any = jax.sharding.PartitionSpec


def is_traced(x: Array) -> bool:
    return isinstance(x, jax.core.Tracer)


def _committed_devices(x: Array) -> Any:
    return None if is_traced(x) or not getattr(x, "committed", False) else x.sharding.device_set


def explicit_sharding(x: Array) -> Any:
    """Return the sharding that is part of the type of `x`, as it is on an Explicit mesh."""
    sharding = getattr(getattr(x, "aval", None), "sharding", None)
    return sharding if any(getattr(sharding, "spec", ())) else None


def _is_key(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def _set_rows(table: Array, indices: Array, values: Array) -> Array:
    return jnp.asarray(table).at[indices].set(values)


_set_rows_donating = jax.jit(_set_rows, donate_argnums=0)


@jax.custom_jvp
def _bits(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(x, jnp.int32)


@_bits.defjvp
def _no_derivative(primals: Any, tangents: Any) -> Any:  # JAX would take it for 0
    raise ValueError(f"{NO_DERIVATIVE} with jax.lax.stop_gradient")


def _larger_of_each(ones: list[Array], others: list[Array]) -> list[Array]:
    return list(map(jax.lax.max, ones, others))


def _clip(x: Array, /, min: Array = None, max: Array = None) -> Array:
    """Do as `jnp.clip` does, with no call that XLA would have to clone for each parameter."""
    x = x if min is None else jnp.maximum(min, x)
    return x if max is None else jnp.minimum(max, x)


def _fit_sharding(sharding: Any, shape: Shape) -> Any:
    """Return `sharding` without the cuts that do not divide an array of this shape."""
    kept = []
    for names, length in zip(sharding.spec, shape, strict=False):
        axes = names if isinstance(names, tuple) else filter(None, [names])
        parts = math.prod(sharding.mesh.shape[axis] for axis in axes)
        kept.append(None if length % parts else names)
    return jax.NamedSharding(sharding.mesh, _Spec(*kept))


def _on_auto_axes(
    function: Callable[..., list[Array]], arrays: Any, outs: list[Any]
) -> list[Array]:
    """Leave it to XLA to shard what lies between `arrays` and the results, which get `outs`.

    On an Explicit mesh, each product and reshape would have to say how its result is sharded.
    """
    first = next((x for x in jax.tree.leaves(arrays) if explicit_sharding(x)), None)
    if first is None or not hasattr(jax, "set_mesh"):
        return function(*arrays)
    outs = [out or jax.NamedSharding(explicit_sharding(first).mesh, _Spec()) for out in outs]
    auto = jax.sharding.auto_axes(lambda *args: function(*args), out_sharding=outs)
    # Outside a trace, only a context can tell each operation of the devices.
    with nullcontext() if is_tracing() else jax.set_mesh(first.sharding.mesh):
        results: list[Array] = auto(*arrays)
    return results


@lru_cache(maxsize=64)
def _jit_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(partial(function, jnp))


class Jax(Backend):
    defers = True
    takes_numpy = True
    donates = True
    queues = True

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

    def laid_out_freely(
        self, function: Callable[..., list[Array]], arrays: Any, likes: Sequence[Array]
    ) -> list[Array]:
        shardings = list(map(explicit_sharding, likes))
        return _on_auto_axes(function, arrays, shardings)

    def by_parts(
        self, function: Callable[..., list[Array]], arrays: Sequence[Array], shapes: Sequence[Shape]
    ) -> list[Array]:
        cut = explicit_sharding(arrays[0])
        return _on_auto_axes(function, arrays, [cut and _fit_sharding(cut, x) for x in shapes])

    def describe(self, x: Array) -> Hashable:
        return x.shape, x.dtype, is_traced(x) or (x.sharding, x.committed, x.is_deleted())

    def guard(self, arrays: Sequence[Array]) -> Guard | None:
        kinds = set(map(type, arrays))
        if len(kinds) > 1 or is_traced(arrays[0]):
            return None
        known, is_deleted = list(map(_FACTS, arrays)), type(arrays[0]).is_deleted

        def fits(*new: Array) -> bool:
            if set(map(type, new)) != kinds or any(map(is_deleted, new)):
                return False
            if (found := list(map(_FACTS, new))) != known:
                return False
            known[:] = found  # comparing shardings is slow, unless they are the very same objects
            return True

        return fits

    def modes(self) -> Hashable:
        return bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]

    def refusal(self, x: Array) -> str | None:
        if not is_traced(x) and x.is_deleted():
            return "deleted: an in-place step donates its inputs, so go on with what it returned"
        return None

    def targets(self, arrays: Sequence[Array]) -> Sequence[str]:
        return "rows", "jax"

    def numpy_view(self, x: Array) -> NumPyArray | None:
        if is_traced(x) or not x.is_fully_addressable:
            return None
        return np.asarray(x) if all(d.platform == "cpu" for d in x.devices()) else None

    def from_numpy(self, values: NumPyArray, like: Array) -> Array:
        return jnp.array(values)

    def beside(self, x: Array, like: Array) -> Array:
        return x

    def astype(self, x: Array, dtype: DType) -> Array:
        return jnp.asarray(x, dtype=dtype)

    def reinterpret_bits(self, x: Array, dtype: str) -> Array:
        return _bits(x) if dtype == "int32" else x.view(dtype)

    def shift_in_zeros(self, x: Array, bits: int) -> Array:
        return jax.lax.shift_right_logical(x, np.int32(bits))

    def max_of_each(self, arrays: Sequence[Array]) -> Sequence[Array]:
        # One reduction, since XLA copies all the work before one into its kernel.
        lowest = [np.int32(-(2**31))] * len(arrays)
        return jax.lax.reduce(list(arrays), lowest, _larger_of_each, [arrays[0].ndim - 1])  # type: ignore[no-any-return]

    def from_pairs(self, x: Array) -> Array:
        return jax.lax.complex(x[..., 0], x[..., 1])

    def copy(self, x: Array) -> Array:
        return jnp.array(x, copy=True)

    # One dispatch for all the gradients, where the defaults would take several for each.
    sum_of_squares = jax.jit(Backend.sum_of_squares, static_argnums=0)
    scaled = jax.jit(Backend.scaled, static_argnums=0)
    all_finite = jax.jit(Backend.all_finite, static_argnums=0)

    def prefers_float16(self, x: Array) -> bool:
        if is_traced(x) or not isinstance(x, jax.Array):  # which will go to the default device
            return bool(jax.default_backend() == "gpu")
        return all(device.platform == "gpu" for device in x.devices())

    def argument(self, x: Array) -> Array:
        return jnp.asarray(x)

    def exact(self, x: Array) -> AbstractContextManager[Any]:
        # An accelerator's default keeps 10 bits.
        return cast(AbstractContextManager[Any], jax.default_matmul_precision("highest"))

    def result(self, x: Array, others: Sequence[Array]) -> Array:
        # A buffer that is in the state twice cannot be donated.
        return self.copy(x) if not is_traced(x) and any(x is y for y in others) else x

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _jit_function(function)

    def unless_one(self, scale: Any, known: Any, compute: Callable[[], Any]) -> Any:
        def skipping() -> Any:  # on an accelerator, XLA would wait for the condition
            return jax.lax.cond(jnp.all(scale == 1), lambda: known, compute)

        if not is_traced(scale):
            return compute()
        return jax.lax.platform_dependent(cpu=skipping, default=compute)

    def cond(
        self, predicate: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        return jax.lax.cond(predicate != 0, if_true, if_false)

    def pin(self, x: Array) -> Array:
        # XLA may drop a narrowing conversion that is followed by a widening one.
        return jax.lax.optimization_barrier(x)  # type: ignore[no-untyped-call]

    def is_mutable(self, x: Array) -> bool:
        return False

    # In these, `like` may also be a `ShapeDtypeStruct`, or an array that has been donated.

    def fetched_spec(self, x: Array) -> Spec:
        return self.spec(jax.eval_shape(jax.random.key_data, x) if _is_key(x) else x)

    def fetch_refusal(self, x: Array) -> str | None:
        if is_traced(x):
            return "traced: save outside jax.jit"
        if isinstance(x, jax.ShapeDtypeStruct):
            return "a ShapeDtypeStruct, which has no values"
        if not (x.is_fully_addressable or x.is_fully_replicated):
            return "sharded over several processes: gather it first"
        return self.refusal(x)

    def fetch(self, x: Array) -> NumPyArray:
        x = jax.random.key_data(x) if _is_key(x) else x
        # An array keeps any CPU copy that is made of it, so the copy is made of a temporary.
        in_place = [device.platform for device in x.devices()] == ["cpu"]
        return np.asarray(x if in_place else x.copy())

    def holds(self, dtype: str, like: Array) -> bool:
        return bool(jax.dtypes.canonicalize_dtype(NUMPY.dtype(dtype)).name == dtype)

    def put(self, values: NumPyArray, like: Array) -> Array:
        placed = not is_traced(like) and getattr(like, "committed", True)
        sharding = getattr(like, "sharding", None) if placed else None
        if sharding is not None and values.shape != like.shape and len(sharding.device_set) > 1:
            mesh = getattr(sharding, "mesh", None)
            whole = jax.sharding.PartitionSpec()  # type: ignore[no-untyped-call]
            sharding = None if mesh is None else jax.NamedSharding(mesh, whole)
        return jax.device_put(values, sharding)

    def put_parameter(self, values: NumPyArray, like: Array) -> Array:
        made = self.put(values, like)
        if not _is_key(like):
            return made
        found = []
        jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), like)
        return jax.random.wrap_key_data(made, impl=found[0])

    def as_indices(self, indices: Array, values: Array) -> Array:
        return jnp.asarray(indices)

    def add_rows(self, table: Array, indices: Array, values: Array) -> Array:
        return table.at[indices].add(values)

    def put_rows(self, table: Array, indices: Array, values: Array) -> Array:
        return (_set_rows if is_traced(values) else _set_rows_donating)(table, indices, values)


JAX = BACKEND = Jax("JAX", jnp)
JAX.overrides["clip"] = _clip
