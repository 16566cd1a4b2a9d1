"""Keeping arithmetic among scalars out of the kernels that `jax.jit` makes.

While JAX traces a rule, that arithmetic is recorded on a tape. Each result that meets an array gets
a place in one of two inputs:

- The *vector* has those that depend on Python floats alone. It is computed by NumPy in float64,
  so `1 - beta` keeps its digits, and a new value is only a new input.
- The *table* has those that depend on `t`, in a row per count, computed once for all parameters.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xpoptim._backends import NUMPY
from xpoptim._backends.jax import JAX
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._compat.jax import is_tracing
from xpoptim._ir.passes import Stage, stages
from xpoptim._ir.symbol import Symbol
from xpoptim._ir.trace import Tracer
from xpoptim._util.typing import Array, DType


class Tape:
    """The vector and a row are `capacity` long. A trace that needs more is redone after `grow`."""

    def __init__(self, scalars: int) -> None:
        self.xp = Tracer((), "float64", scalars)
        self.capacity = 16
        self._in_vector: dict[int, int] = {}
        self._in_table: dict[int, int] = {}
        self._last: tuple[Any, Array, bool] = (None, None, False)

    def grow(self) -> bool:
        """Make room for every place that has been given out. Return whether any was lacking."""
        needed = max(len(self._in_vector), len(self._in_table))
        lacking, self.capacity = needed > self.capacity, max(needed, self.capacity)
        return lacking

    def blank(self) -> Array:
        return np.zeros(self.capacity, JAX.widest_float(None))

    def _from_vector(self, index: int, vector: Sequence[Array]) -> Any:
        node = self.xp.nodes[index]
        if node.op == "constant":
            return node.value
        place = min(self._in_vector.setdefault(index, len(self._in_vector)), len(vector) - 1)
        found = vector[place]
        return found != 0 if node.dtype == "bool" else found

    def read(self, index: int, vector: Sequence[Array], table: Array, row: Array) -> Any:
        """Return the value of a node inside a trace."""
        if stages(self.xp.so_far())[index] == Stage.SCALAR:
            return self._from_vector(index, vector)
        place = min(self._in_table.setdefault(index, len(self._in_table)), len(vector) - 1)
        found = item(table, row, place)
        return found != 0 if self.xp.nodes[index].dtype == "bool" else found

    def table(self, counts: Array, vector: Sequence[Array]) -> Array:
        """Compute the table inside a trace, once every rule has been traced."""
        graph, dtype = self.xp.so_far(), vector[0].dtype
        xp, stage = EagerNamespace(JAX, None, dtype.name), stages(graph)
        values = graph.given((), t=counts.astype(dtype))
        for index in graph.needed_for(self._in_table, lambda i: stage[i] == Stage.SCALAR):
            if stage[index] == Stage.SCALAR:
                values[index] = self._from_vector(index, vector)
        found = graph.evaluate(xp, values, list(self._in_table))
        columns = [column.astype(dtype) for column in found][: len(vector)]
        unused = jnp.zeros((len(counts), len(vector) - len(columns)), dtype)
        return jnp.concatenate([*(column[:, None] for column in columns), unused], axis=1)

    def vector(self, scalars: tuple[float, ...]) -> Array:
        """Compute the vector for one step. One that comes again is kept on the device."""
        key, vector, has_recurred = self._last
        if key != scalars:
            xp = EagerNamespace(NUMPY, None, "float64")
            graph, vector = self.xp.so_far(), self.blank()
            with np.errstate(all="ignore"):
                given = graph.given(map(xp.number, scalars))
                found = graph.evaluate(xp, given, list(self._in_vector))
                vector[: len(found)] = list(map(float, found))
            self._last = (scalars, vector, False)
        elif not has_recurred and not is_tracing():
            self._last = (scalars, _put_unless_tied(vector), True)
        return vector


def _put_unless_tied(vector: Array) -> Array:
    """Return a copy on the device, unless a mesh is set: it would serve under no other."""
    copy = jax.device_put(vector)
    is_free = not copy.committed and isinstance(copy.sharding, jax.sharding.SingleDeviceSharding)
    return copy if is_free else vector


class TapeReader:
    """The `ScalarMath` of one parameter's trace."""

    def __init__(self, tape: Tape, vector: Sequence[Array], table: Array, row: Array) -> None:
        self.xp = tape.xp
        self._read = partial(tape.read, vector=vector, table=table, row=row)

    def number(self, value: Any) -> Symbol:
        return self.xp.number(value)

    def operand(self, value: Symbol, dtype: DType) -> Any:
        x = self._read(value.index)
        return x if value.node.op == "constant" or value.dtype == "bool" else x.astype(dtype)


def item(matrix: Array, row: Array, column: int) -> Array:
    """Read an item in as few operations as can be. A row beyond either end is the nearest one."""
    start = (row, np.int32(column))
    return jax.lax.dynamic_slice(matrix, start, (1, 1), allow_negative_indices=False).reshape(())
