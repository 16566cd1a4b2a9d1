"""The eager path under `jax.jit`, with scalars as inputs so that new values never recompile."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, islice
from typing import Any

import jax
import numpy as np

from xpoptim._backends.jax import JAX, is_traced
from xpoptim._compiler.trace import UntraceableError
from xpoptim._engine.advance import advance
from xpoptim._engine.call import Call, Commit, Leaf
from xpoptim._engine.namespace import EagerNamespace, Number
from xpoptim._engine.runners.tape import Tape, TapeReader
from xpoptim._typing import Array

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, UntraceableError)
"""What tracing raises for a rule that works, but only on concrete arrays."""


class Jitted:
    """The leaves share their devices. Under a user's own transformation, this nests inside it."""

    def __init__(self, leaves: Sequence[Leaf], call: Call) -> None:
        self._leaves = leaves
        self._forms, self._additive = call.outline.forms, call.outline.additive
        self._starts = [0, *accumulate(form.size for form in self._forms)]
        self._written = [position for leaf in leaves for position in leaf.written]
        self._grads = [leaf.arrays[1] for leaf in leaves]
        self._tape = Tape(self._starts[-1])
        self._one = jax.jit(self._update_one, static_argnums=(0, 1))  # one trace per shape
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
        self._all.trace(*self._arguments(call, call.counters[1]), blank)

    def _arguments(self, call: Call, counts: Array) -> tuple[Any, ...]:
        take = call.arrays.__getitem__
        traced = [{i: x for i, x in enumerate(xs) if type(x) is not float} for xs in call.scalars]
        return list(map(take, self._written)), list(map(take, self._grads)), counts, traced

    def prepare(self, call: Call) -> Commit:
        known = [x if type(x) is float else 0.0 for scalars in call.scalars for x in scalars]
        run = partial(self._all, *self._arguments(call, call.counts), self._tape.vector((*known,)))
        return lambda: call.results.update(zip(self._written, run(), strict=True))

    def _update_all(
        self, written: list[Array], grads: list[Array], counts: Array, traced: Any, vector: Array
    ) -> list[Array]:
        remaining, kinds = iter(written), defaultdict(list)
        for leaf, grad in zip(self._leaves, grads, strict=True):
            param, *slots = islice(remaining, len(leaf.written))
            arrays = [param, grad, *slots]
            kinds[leaf.rule, *((x.shape, x.dtype) for x in arrays)].append((leaf, arrays))
        members = [member for kind in kinds.values() for member in kind]
        counts = counts[np.array([leaf.count for leaf, _ in members])]
        rows = _row_numbers(counts, list(map(len, kinds.values())))

        def arguments(leaf: Leaf, arrays: list[Array]) -> tuple[Any, ...]:
            return leaf.rule, leaf.slot_names, arrays, traced[leaf.rule], vector

        blank = np.zeros((len(counts), len(vector)), vector.dtype)
        for kind in kinds.values():  # finds out what the table has to hold
            self._one.trace(*arguments(*kind[0]), rows[0], blank)
        table = self._tape.table(counts, vector)
        results = {
            leaf.index: self._one(*arguments(leaf, arrays), row, table)
            for (leaf, arrays), row in zip(members, rows, strict=True)
        }
        return [new for leaf in self._leaves for new in results[leaf.index]]

    def _update_one(
        self,
        rule: int,
        slot_names: tuple[str, ...],
        arrays: list[Array],
        traced: dict[int, Array],
        vector: Array,
        row: Array,
        table: Array,
    ) -> list[Array]:
        host = TapeReader(
            self._tape, vector, jax.lax.dynamic_index_in_dim(table, row, keepdims=False)
        )
        xp = EagerNamespace(JAX, arrays[0], JAX.working_dtype(arrays[0]), host)
        symbols = self._tape.xp.scalars[self._starts[rule] : self._starts[rule + 1]]
        scalars = (
            xp.number(traced[i]) if i in traced else Number(xp, symbol)
            for i, symbol in enumerate(symbols)
        )
        bound, t = self._forms[rule].bind(scalars), Number(xp, self._tape.xp.t)
        return [xp.array(x) for x in advance(bound, xp, t, slot_names, arrays, self._additive)]


def _row_numbers(counts: Array, kinds: list[int]) -> list[Any]:
    """Return 0, 1, 2, ..., one for each count, in a way that keeps compilation short.

    XLA compiles equal kernels once, but a constant row number would make each parameter's kernel
    different: seven times the compile time for a hundred parameters. So among parameters of one
    kind, a number comes from an earlier one by a remainder that changes nothing, which XLA can
    neither fold nor fuse. Each remainder is a small kernel, so a large kind takes one per block,
    and has a kernel for each place in a block. On an accelerator a remainder would cost a launch
    on every step, so there the numbers stay constants.

    Args:
        kinds: The number of parameters of each kind, which have consecutive rows.
    """
    total = len(counts)
    if max(kinds) <= 2 or jax.default_backend() != "cpu":
        return list(np.arange(total, dtype=np.uint32))
    modulus = jax.numpy.maximum(counts[0], total).astype(np.uint32)
    rows: list[Any] = []
    for size in kinds:
        block = min(max(size // 32, 1), 8)
        base: Array = np.uint32(len(rows))
        for position in range(size):
            offset = np.uint32(position % block)
            if not offset and size > 1:
                base = jax.lax.rem(base + np.uint32(block if position else 0), modulus)
            rows.append(base + offset if offset else base)
    return rows
