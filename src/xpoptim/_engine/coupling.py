"""What ties the parameters of a step together: slots that they share, and sums over them all.

Both are settled first, and go into each formula as scalars. So no target knows of either.
"""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any

from xpoptim._backends import Backend, backend_of, require_array
from xpoptim._engine.plan import Plan
from xpoptim._ir.formula import Formula
from xpoptim._ir.sums import Key, UnknownSumsError
from xpoptim._state.layout import STAMP
from xpoptim._targets.job import IDLE, Job
from xpoptim._util.cache import Cache
from xpoptim._util.typing import Array, Namespace

_ROUNDS = Cache()


class Coupling:
    """One step's. It learns which sums to measure, and in which order, from the steps that fail.

    Args:
        choices: Each parameter's formula, whether or not it has a gradient this time.
    """

    def __init__(self, plan: Plan, job: Job, choices: Sequence[int]) -> None:
        self._plan, self._job, self._choices = plan, job, choices
        self._formulas = list(job.formulas)
        # An eager run cannot tell which sums could share a round, and a trace can.
        key: Any = (job.fuse, type(job.counters[1]), *(formula.key for formula in job.formulas))
        self._rounds: list[tuple[Key, ...]] = _ROUNDS.get(key, list)
        self._tried: set[Hashable] = set()

    def settle(self, lacking: Sequence[Key] = ()) -> bool:
        """Give the job formulas that need nothing of other parameters. Tell whether any did.

        Args:
            lacking: Sums that those of the last call turned out to need.
        """
        rounds = self._reorder_rounds(self._rounds, len(self._rounds), lacking)
        shared = self._read_shared_slots()
        while True:
            sums: dict[Key, Any] = {}
            try:
                for done, wanted in enumerate(rounds):  # noqa: B007
                    sums |= self._measure_sums(self._bind_formulas(shared, sums), wanted)
            except UnknownSumsError as error:
                rounds = self._reorder_rounds(rounds, done, error.keys)
            else:
                self._rounds[:], self._job.formulas = rounds, self._bind_formulas(shared, sums)
                return bool(shared or sums)

    def _reorder_rounds(
        self, rounds: list[tuple[Key, ...]], at: int, keys: Sequence[Key]
    ) -> list[tuple[Key, ...]]:
        """Give `keys` a round of their own, before the one at `at`."""
        if not keys:
            return list(rounds)
        others = [tuple(key for key in old if key not in keys) for old in rounds]
        rounds = list(filter(None, [*others[:at], tuple(keys), *others[at:]]))
        if tuple(rounds) in self._tried:
            raise ValueError("the rules' calls of model_sum wait for each other in a circle")
        self._tried.add(tuple(rounds))
        return rounds

    def _bind_formulas(
        self, shared: dict[Hashable, dict[str, Any]], sums: dict[Key, Any]
    ) -> list[Formula]:
        formulas = []
        for formula in self._formulas:
            scopes = dict(formula.scopes)
            slots = dict(chain.from_iterable(shared.get(scope, {}).items() for scope in scopes))
            known = {key: total for key, total in sums.items() if key[0] in scopes}
            formulas.append(formula.given(slots, known) if slots or known else formula)
        return formulas

    def _read_shared_slots(self) -> dict[Hashable, dict[str, Any]]:
        """Return the newest copy of each scope's shared slots. An idle parameter may hold it."""
        found, arrays, records = {}, self._job.arrays, self._plan.positions
        for scope, own in dict(chain.from_iterable(x.scopes for x in self._formulas)).items():
            if not own:
                continue
            names, rows = (STAMP, *own), []
            belongs = [*(scope in dict(x.scopes) for x in self._formulas), True]  # or is frozen
            for name, choice in zip(self._plan.names, self._choices, strict=True):
                held = records[name].slots if belongs[choice] and name in records else {}
                if all(map(held.__contains__, names)) and backend_of(arrays[held[STAMP]]):
                    rows.append([arrays[held[slot]] for slot in names])
            found[scope] = dict(zip(names, _newest(rows), strict=True)) if rows else {}
        return found

    def _measure_sums(self, formulas: list[Formula], wanted: tuple[Key, ...]) -> dict[Key, Any]:
        job, scopes = self._job, {scope for scope, _ in wanted}
        asked = [*(not scopes.isdisjoint(dict(formula.scopes)) for formula in formulas), False]
        choices = tuple([choice if asked[choice] else IDLE for choice in job.choices])
        picked = [index for index, choice in enumerate(choices) if choice != IDLE]
        if not picked:
            return dict.fromkeys(wanted, 0.0)
        blanks, spare = dict[tuple[Backend, Hashable], Array](), [None] * len(choices) * len(wanted)
        for index in picked:
            backend = require_array(param := job.arrays[index], "a parameter")
            if (place := (backend, backend.place([param]))) not in blanks:
                with backend.on_device(param):
                    dtype = backend.widest_float(param)
                    blanks[place] = backend.xp.zeros((), dtype=dtype, **backend.at(param))
            spare[index * len(wanted) : (index + 1) * len(wanted)] = [blanks[place]] * len(wanted)
        measurement = replace(
            job,
            arrays=[*job.arrays, *spare],
            formulas=[formula.measure_sums(wanted) for formula in formulas],
            choices=choices,
            sparse={i: grad for i, grad in job.sparse.items() if choices[i] != IDLE},
            mode="pure",
            results={},
        )
        with ExitStack() as stack:
            for backend, _ in blanks if job.inplace else ():
                stack.enter_context(backend.untracked())
            for commit in self._plan.for_measuring(len(wanted)).prepare(measurement):
                commit()
            firsts = [len(job.arrays) + index * len(wanted) for index in picked]
            return {
                key: _total([measurement.results[first + offset] for first in firsts])
                for offset, key in enumerate(wanted)
            }


def _read_floats(arrays: Sequence[Array]) -> list[float] | None:
    """Read 0-d arrays, unless that would wait for a device or cut a trace."""
    found = []
    for x in arrays:
        if (view := require_array(x, "a shared slot").numpy_view(x)) is None:
            return None
        found.append(float(view))
    return found


def _run_compiled(function: Any, rows: Sequence[Sequence[Array]]) -> Any:
    backend = require_array(first := rows[0][0], "a shared slot")
    with backend.on_device(first):
        return backend.compiled(function)([[backend.beside(x, first) for x in row] for row in rows])


def _total(terms: Sequence[Array]) -> Any:
    found = _read_floats(terms)
    return _run_compiled(_sum, [terms]) if found is None else sum(found)


def _sum(xp: Namespace, rows: list[list[Array]]) -> Array:
    return xp.sum(xp.stack(rows[0]))


def _newest(rows: list[list[Array]]) -> Sequence[Any]:
    """Return the first row of those that start with the largest stamp."""
    if (stamps := _read_floats([row[0] for row in rows])) is not None:
        row = rows[stamps.index(max(stamps))]
        return _read_floats(row) or row
    newest: Sequence[Any] = _run_compiled(_row_of_largest, rows)
    return newest


def _row_of_largest(xp: Namespace, rows: list[list[Array]]) -> list[Array]:
    table = xp.reshape(xp.stack([x for row in rows for x in row]), (len(rows), -1))
    stamps, backend = table[:, :1], require_array(table, "a shared slot")
    order = xp.reshape(xp.arange(len(rows), dtype=table.dtype, **backend.at(table)), (-1, 1))
    first = xp.min(xp.where(stamps == xp.max(stamps), order, order + len(rows)))
    row = xp.sum(xp.where(order == first, table, xp.zeros_like(table)), axis=0)
    return [row[column] for column in range(table.shape[1])]
