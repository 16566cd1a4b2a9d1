"""The function that `jax.jit` compiles: the updates of a fixed list of parameters."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain, islice
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from xpoptim._backends.jax import JAX, explicit_sharding, is_traced
from xpoptim._backends.namespace import EagerNamespace, Number
from xpoptim._ir.formula import Formula, advance
from xpoptim._ir.symbol import UntraceableError
from xpoptim._state.layout import advance_counters
from xpoptim._targets.jax.dealing import find_mesh, step_dealt
from xpoptim._targets.jax.flat import flatten_arrays, step_flat
from xpoptim._targets.jax.tape import Tape, TapeReader, item
from xpoptim._targets.job import Mode
from xpoptim._util.lists import pick
from xpoptim._util.typing import Array

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, UntraceableError)
"""What tracing raises for a rule that works, but only on concrete arrays."""

_SCALARS, _FLOATS = attrgetter("scalars"), frozenset([float])


class Member(NamedTuple):
    """One parameter of a program.

    Attributes:
        formula: The position of its formula.
        size: How many arrays it has besides its gradient.
        row: The position of its count.
        multiplies: Whether its rule has matrix products.
        is_better_flat: Whether to step it as a vector, unless its type has a sharding.
    """

    formula: int
    slot_names: tuple[str, ...]
    size: int
    row: int
    multiplies: bool
    is_better_flat: bool


class Program:
    """Making one traces it.

    Args:
        arguments: Any that `prepare` will take.
    """

    def __init__(self, members: Sequence[Member], mode: Mode, *arguments: Any) -> None:
        formulas, written, grads, counters = arguments
        self._members, self._delta = members, mode == "delta"
        self._advances = not counters[0].shape
        self._starts = [0, *accumulate(len(formula.scalars) for formula in formulas)]
        self._tape = Tape(self._starts[-1])
        donates = mode == "inplace" and not any(map(is_traced, (*written, *grads)))
        # Inside a user's `jax.jit`, XLA would copy all of a nested call to inline it.
        self._all = jax.jit(self._update_all, donate_argnums=(0,) if donates else (), inline=True)
        inputs = (written, grads, counters, self._split_scalars(formulas)[0])
        try:
            self._all.trace(*inputs, self._tape.blank())
            if self._tape.grow():
                self._all.trace(*inputs, self._tape.blank())
        except _NEEDS_VALUES as error:
            raise UntraceableError("the rule reads values, which jax.jit does not allow") from error

    def _split_scalars(self, formulas: Sequence[Formula]) -> tuple[Any, tuple[float, ...]]:
        """Return each formula's arrays by position, and all the floats with 0 in place of those."""
        scalars = tuple(chain.from_iterable(map(_SCALARS, formulas)))
        if _FLOATS.issuperset(map(type, scalars)):
            self._fills = formulas  # JAX may trace again
            return [{}] * len(formulas), scalars
        self._fills = [formula._replace(scalars=()) for formula in formulas]  # so no array is kept
        traced = [{i: x for i, x in enumerate(f.scalars) if type(x) is not float} for f in formulas]
        return traced, tuple([x if type(x) is float else 0.0 for x in scalars])

    def prepare(self, formulas: Sequence[Formula], *arrays: Any) -> Callable[[], Any]:
        """Return the call that gives the new arrays, and the new counters if it advances them.

        Args:
            arrays: Those to write; the gradients; and either the state's two counters, or a vector
                of new counts and where the members are in it.
        """
        traced, known = self._split_scalars(formulas)
        return partial(self._all, *arrays, traced, self._tape.vector(known))

    def _update_all(
        self,
        written: Sequence[Array],
        grads: Sequence[Array],
        counters: list[Array],
        traced: Any,
        vector: Array,
    ) -> tuple[list[Array], list[Array]]:
        if self._advances:
            counters = list(advance_counters(jnp, counters[0], counters[1], True))
        counts = counters[1] if self._advances else counters[0][counters[1]]
        unknown = jnp.ravel(counters[0])[0].astype(np.int32)  # to XLA: any input would do

        remaining, calls, kinds = iter(written), list[Any](), defaultdict(list)
        flat = dict[int, Array]()  # the parameters that are stepped as vectors
        for member, grad in zip(self._members, grads, strict=True):
            param, *slots = islice(remaining, member.size)
            arrays, row = [param, grad, *slots], _HiddenRow.of(member.row, unknown)
            if member.is_better_flat and not any(map(explicit_sharding, arrays)):
                flat[len(calls)], arrays = param, flatten_arrays(arrays)
            kinds[member[:2], *(x.aval for x in arrays)].append(len(calls))
            calls.append((member.formula, member.slot_names, arrays, traced[member.formula], row))

        # One trace for each shape. Taking the vector apart in there would give XLA that work to
        # do again for every parameter.
        items = jnp.unstack(vector)
        one = jax.jit(self._update_one, static_argnums=(1, 2))
        blank = np.zeros((len(calls), len(items)), vector.dtype)
        for first, *_ in kinds.values():  # finds out what the table has to hold
            one.trace(items, *calls[first], blank)
        table, new = self._tape.table(counts, items), dict[int, list[Array]]()
        if flat:
            results = step_flat(one, vector, [(*calls[i], table) for i in flat], [*flat.values()])
            new.update(zip(flat, results, strict=True))
        for kind in kinds.values():
            if not (alike := [i for i in kind if i not in flat]):
                continue
            some, member = pick(calls, alike), self._members[alike[0]]
            mesh = find_mesh(some[0][2][0], len(some)) if member.multiplies else None
            if mesh is None:
                results = [one(items, *arguments, table) for arguments in some]
            else:
                results = self._update_dealt(mesh, some, items, table)
            new.update(zip(alike, results, strict=True))
        return [x for i in range(len(calls)) for x in new[i]], counters if self._advances else []

    def _update_dealt(
        self, mesh: Any, calls: Sequence[Any], vector: Sequence[Array], table: Array
    ) -> list[list[Array]]:
        formula, slot_names, arrays, traced, _ = calls[0]
        olds = pick(arrays, self._fills[formula].outputs(len(slot_names), len(arrays)))

        def step(own: Any, shared: Any) -> list[Array]:
            vector, traced, table = shared
            return self._advance_one(formula, slot_names, vector, own[0], traced, own[1], table)

        each = [(arrays, row) for _, _, arrays, _, row in calls]
        return step_dealt(mesh, step, each, (vector, traced, table), olds)

    def _update_one(
        self, vector: Sequence[Array], formula: int, slot_names: tuple[str, ...], *inputs: Any
    ) -> list[Array]:
        arrays = inputs[0]
        olds = pick(arrays, self._fills[formula].outputs(len(slot_names), len(arrays)))
        advance_one = partial(self._advance_one, formula, slot_names)
        return JAX.laid_out_freely(advance_one, (vector, *inputs), olds)

    def _advance_one(
        self,
        formula: int,
        slot_names: tuple[str, ...],
        vector: Sequence[Array],
        arrays: list[Array],
        traced: dict[int, Array],
        row: "_HiddenRow",
        table: Array,
    ) -> list[Array]:
        reader = TapeReader(self._tape, vector, table, row.number())
        xp = EagerNamespace(JAX, arrays[0], JAX.working_dtype(arrays[0]), reader)
        symbols = self._tape.xp.scalars[self._starts[formula] : self._starts[formula + 1]]
        scalars = [
            xp.number(traced[i]) if i in traced else Number(xp, symbol)
            for i, symbol in enumerate(symbols)
        ]
        t = Number(xp, self._tape.xp.t)
        with JAX.exact(arrays[0]):
            new = advance(self._fills[formula], xp, scalars, t, slot_names, arrays, self._delta)
        return [xp.array(x) for x in new]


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
