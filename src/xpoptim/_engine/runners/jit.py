"""The eager path under `jax.jit`, with scalars as inputs so that new values never recompile."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import numpy as np

from xpoptim._backends import NUMPY
from xpoptim._backends.jax import JAX, is_traced
from xpoptim._compiler.graph import Graph
from xpoptim._compiler.trace import Symbol, Tracer, UntraceableError
from xpoptim._engine.advance import advance
from xpoptim._engine.call import Call, Commit, Leaf
from xpoptim._engine.namespace import EagerNamespace, Number
from xpoptim._typing import Array, DType

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, UntraceableError)
"""What tracing raises for a rule that works, but only on concrete arrays."""


class _Tape:
    """Records arithmetic among host scalars while JAX traces, to repeat it in float64 each step.

    Each result that meets an array gets a place in the vector that the compiled step is given.
    """

    def __init__(self, scalars: int) -> None:
        self.xp = Tracer((), "float64", scalars)
        self.places: dict[int, int] = {}
        self._last: tuple[Any, Any] = (None, None)

    def values(self, scalars: tuple[float, ...], capacity: int) -> Any:
        key, vector = self._last
        if key != (scalars, capacity, len(self.places)):
            host = EagerNamespace(NUMPY, None, "float64")
            with np.errstate(all="ignore"):
                inputs = [host.number(value) for value in (*scalars, 0, 0)]
                nodes = Graph(tuple(self.xp.nodes), ()).evaluate(host, inputs)
                vector = np.zeros(capacity, JAX.widest_float(None))
                vector[: len(self.places)] = [float(nodes[index]) for index in self.places]
            self._last = ((scalars, capacity, len(self.places)), vector)
        return vector


class _TapeReader:
    """The `Host` of one trace."""

    def __init__(self, tape: _Tape, vector: Array) -> None:
        self.xp = tape.xp
        self._places = tape.places
        self._vector = vector

    def number(self, value: Any) -> Symbol:
        return self.xp.number(value)

    def operand(self, value: Symbol, dtype: DType) -> Any:
        if value.node.op == "constant":
            return value.node.value
        place = self._places.setdefault(value.index, len(self._places))
        # Past the end only in a trace that is then thrown away for one with a longer vector.
        item = self._vector[min(place, len(self._vector) - 1)]
        return item != 0 if value.dtype == "bool" else item.astype(dtype)


class Jitted:
    """The leaves share their devices. Under a user's own transformation, this nests inside it."""

    def __init__(self, leaves: Sequence[Leaf], call: Call) -> None:
        self._leaves = leaves
        self._forms, self._additive = call.outline.forms, call.outline.additive
        self._starts = [0, *accumulate(form.size for form in self._forms)]
        self._written = [position for leaf in leaves for position in leaf.written]
        self._grads = [leaf.arrays[1] for leaf in leaves]
        self._tape = _Tape(self._starts[-1])
        self._capacity = 16
        # Parameters of one shape share a trace.
        self._one = jax.jit(self._update_one, static_argnums=(0, 1))
        concrete = not any(is_traced(call.arrays[p]) for leaf in leaves for p in leaf.arrays)
        donated = (0,) if call.outline.inplace and concrete else ()
        self._all = jax.jit(self._update_all, donate_argnums=donated)
        while True:
            blank = np.zeros(self._capacity, JAX.widest_float(None))
            try:
                self._all.trace(*self._arguments(call, call.counters[1]), blank)
            except _NEEDS_VALUES as error:
                raise UntraceableError(
                    "the rule needs concrete values, so cannot be jitted"
                ) from error
            if len(self._tape.places) <= self._capacity:
                break
            self._capacity = len(self._tape.places)

    def _arguments(self, call: Call, counts: Array) -> tuple[Any, ...]:
        arrays = call.arrays
        traced = [[None if type(x) is float else x for x in scalars] for scalars in call.scalars]
        return [arrays[p] for p in self._written], [arrays[p] for p in self._grads], counts, traced

    def prepare(self, call: Call) -> Commit:
        known = tuple(x if type(x) is float else 0.0 for scalars in call.scalars for x in scalars)
        vector = self._tape.values(known, self._capacity)
        run = partial(self._all, *self._arguments(call, call.counts), vector)
        return lambda: call.results.update(zip(self._written, run(), strict=True))

    def _update_all(
        self, written: list[Array], grads: list[Array], counts: Array, traced: Any, vector: Array
    ) -> list[Array]:
        results: list[Array] = []
        for leaf, grad in zip(self._leaves, grads, strict=True):
            param, *slots = written[len(results) : len(results) + len(leaf.written)]
            t = jax.lax.index_in_dim(counts, leaf.count, keepdims=False)
            arrays = [param, grad, *slots]
            results += self._one(leaf.rule, leaf.slot_names, arrays, t, traced[leaf.rule], vector)
        return results

    def _update_one(
        self,
        rule: int,
        slot_names: tuple[str, ...],
        arrays: list[Array],
        t: Array,
        traced: list[Array],
        vector: Array,
    ) -> list[Array]:
        working = JAX.working_dtype(arrays[0])
        xp = EagerNamespace(JAX, arrays[0], working, _TapeReader(self._tape, vector))
        symbols = self._tape.xp.scalars[self._starts[rule] : self._starts[rule + 1]]
        scalars = (
            Number(xp, symbol) if array is None else xp.number(array)
            for symbol, array in zip(symbols, traced, strict=True)
        )
        bound = self._forms[rule].bind(scalars)
        new = advance(bound, xp, xp.number(t), slot_names, arrays, self._additive)
        return [xp.array(x) for x in new]
