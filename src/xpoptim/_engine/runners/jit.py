"""The eager path under `jax.jit`, with scalars as inputs so that new values never recompile."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from xpoptim._backends import backend_of
from xpoptim._backends.jax import JAX, is_traced
from xpoptim._compiler.trace import UntraceableError
from xpoptim._engine.advance import advance
from xpoptim._engine.call import Call, Commit, Leaf
from xpoptim._engine.counters import ticked
from xpoptim._engine.namespace import EagerNamespace, Number
from xpoptim._engine.runners.tape import Tape, TapeReader, item
from xpoptim._typing import Array

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, UntraceableError)
"""What tracing raises for a rule that works, but only on concrete arrays."""


class Jitted:
    """The leaves share their devices. Under a user's own transformation, this nests inside it.

    Attributes:
        counts: Whether it advances the counters too, which saves a compilation and a dispatch. It
            does unless that would tie them to some parameters' devices.
    """

    def __init__(self, leaves: Sequence[Leaf], call: Call) -> None:
        self._leaves = leaves
        self._forms, self._additive = call.outline.forms, call.outline.additive
        self._starts = [0, *accumulate(form.size for form in self._forms)]
        self._written = [position for leaf in leaves for position in leaf.written]
        self._grads = [leaf.arrays[1] for leaf in leaves]
        self._tape = Tape(self._starts[-1])
        self.counts = (
            len(leaves) == len(call.outline.counted)
            and all(backend_of(x) is JAX for x in call.counters)
            and not JAX.place(call.arrays + call.counters)
        )
        concrete = not any(is_traced(call.arrays[p]) for leaf in leaves for p in leaf.arrays)
        donated = (0,) if call.outline.inplace and concrete else ()
        self._all = jax.jit(self._update_all, donate_argnums=donated)
        try:
            self._trace(call)
            if self._tape.grow():
                self._trace(call)
        except _NEEDS_VALUES as error:
            raise UntraceableError("the rule reads values, which jax.jit does not allow") from error

    def _trace(self, call: Call) -> None:
        blank = np.zeros(self._tape.capacity, JAX.widest_float(None))
        counts = np.zeros(len(call.outline.counted), np.int32)
        self._all.trace(*self._arguments(call, counts), blank)

    def _arguments(self, call: Call, counts: Array) -> tuple[Any, ...]:
        take = call.arrays.__getitem__
        traced = [{i: x for i, x in enumerate(xs) if type(x) is not float} for xs in call.scalars]
        counters = call.counters if self.counts else [counts]
        return list(map(take, self._written)), list(map(take, self._grads)), counters, traced

    def prepare(self, call: Call) -> Commit:
        known = [x if type(x) is float else 0.0 for scalars in call.scalars for x in scalars]
        arguments = (*self._arguments(call, call.counts), self._tape.vector((*known,)))

        def commit() -> None:
            new, counters = self._all(*arguments)
            call.results.update(zip(self._written, new, strict=True))
            call.counters = counters or call.counters

        return commit

    def _update_all(
        self,
        written: list[Array],
        grads: list[Array],
        counters: list[Array],
        traced: Any,
        vector: Array,
    ) -> tuple[list[Array], list[Array]]:
        if self.counts:
            counters = list(ticked(jnp, counters[0], counters[1], True))
        rows = {count: row for row, count in enumerate(sorted(x.count for x in self._leaves))}
        counts = counters[-1] if len(rows) == len(counters[-1]) else counters[-1][np.array([*rows])]
        unknown = jnp.ravel(counters[0])[0].astype(np.int32)  # to XLA: any input would do

        remaining, calls, kinds = iter(written), [], {}
        for leaf, grad in zip(self._leaves, grads, strict=True):
            param, *slots = islice(remaining, len(leaf.written))
            arrays, row = [param, grad, *slots], _HiddenRow.of(rows[leaf.count], unknown)
            calls.append((leaf.rule, leaf.slot_names, arrays, traced[leaf.rule], row))
            kinds[leaf.rule, *((x.shape, x.dtype) for x in arrays)] = calls[-1]

        # One trace for each shape. Taking the vector apart in there would give XLA that work to
        # do again for every parameter.
        items = jnp.unstack(vector)
        one = jax.jit(partial(self._update_one, items), static_argnums=(0, 1))
        blank = np.zeros((len(rows), len(items)), vector.dtype)
        for arguments in kinds.values():  # finds out what the table has to hold
            one.trace(*arguments, blank)
        table = self._tape.table(counts, items)
        new = [x for arguments in calls for x in one(*arguments, table)]
        return new, counters if self.counts else []

    def _update_one(
        self,
        vector: Sequence[Array],
        rule: int,
        slot_names: tuple[str, ...],
        arrays: list[Array],
        traced: dict[int, Array],
        row: "_HiddenRow",
        table: Array,
    ) -> list[Array]:
        host = TapeReader(self._tape, vector, table, row.number())
        xp = EagerNamespace(JAX, arrays[0], JAX.working_dtype(arrays[0]), host)
        symbols = self._tape.xp.scalars[self._starts[rule] : self._starts[rule + 1]]
        scalars = (
            xp.number(traced[i]) if i in traced else Number(xp, symbol)
            for i, symbol in enumerate(symbols)
        )
        bound, t = self._forms[rule].bind(scalars), Number(xp, self._tape.xp.t)
        return [xp.array(x) for x in advance(bound, xp, t, slot_names, arrays, self._additive)]


class _HiddenRow(NamedTuple):
    """A parameter's row of the table, in a form that keeps compilation short.

    XLA compiles equal kernels once. It would copy a plain row number into each parameter's kernel,
    and so make them all different: seven times the compile time for a hundred parameters. But a
    constant matrix stays an input, as long as its items differ and the index is not known.
    """

    twice: Array
    unknown: Array

    @classmethod
    def of(cls, number: int, unknown: Array) -> "_HiddenRow":
        return cls(np.array([[number, -1], [number, -1]], np.int32), unknown)

    def number(self) -> Array:
        return item(self.twice, self.unknown, 0)
