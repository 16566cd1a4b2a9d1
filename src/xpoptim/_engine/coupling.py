"""What ties the parameters of a step together: slots that they share, and sums over them all.

Both are settled first, and go into each formula as scalars. So no target knows of either.
"""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any

from xpoptim._backends import Backend, backend_of, require_array, sole_backend
from xpoptim._engine.plan import Plan
from xpoptim._ir.formula import Formula
from xpoptim._ir.sums import Key, UnknownSumsError
from xpoptim._state.layout import STAMP
from xpoptim._targets.job import IDLE, Job, Terms
from xpoptim._util.cache import Cache
from xpoptim._util.lists import pick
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
                self._job.sums = sums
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
        params, count = pick(job.arrays, picked), len(wanted)
        spare: list[Array] = [None] * len(choices) * count
        for index, blank in zip(picked, _make_blanks(params), strict=True):
            spare[index * count : (index + 1) * count] = [blank] * count
        terms: Terms = []
        measurement = replace(
            job,
            arrays=[*job.arrays, *spare],
            formulas=[formula.measure_sums(wanted) for formula in formulas],
            choices=choices,
            sparse={i: grad for i, grad in job.sparse.items() if choices[i] != IDLE},
            mode="pure",
            results={},
            terms=terms,
        )
        with ExitStack() as stack:
            for backend in filter(None, set(map(backend_of, params))) if job.inplace else ():
                stack.enter_context(backend.untracked())
            for commit in self._plan.for_measuring(count).prepare(measurement):
                commit()
            singles = {k: x for k, x in sorted(measurement.results.items()) if k >= len(job.arrays)}
            return dict(zip(wanted, _add_terms(singles, terms, count), strict=True))


def _are_together(arrays: Sequence[Array]) -> bool:
    backend = sole_backend(arrays)
    return backend is not None and backend.are_together(arrays)


def _make_blanks(params: Sequence[Array]) -> list[Array]:
    """Return for each parameter a 0-d array like its terms. Those in one place share theirs."""
    if len(params) > 1 and _are_together(params):
        return _make_blanks(params[:1]) * len(params)
    by_place, blanks = dict[tuple[Backend, Hashable], Array](), []
    for param in params:
        backend = require_array(param, "a parameter")
        if (place := (backend, backend.place([param]))) not in by_place:
            with backend.on_device(param):
                dtype = backend.widest_float(param)
                by_place[place] = backend.xp.zeros((), dtype=dtype, **backend.at(param))
        blanks.append(by_place[place])
    return blanks


def _read_floats(arrays: Iterable[Array]) -> list[float] | None:
    """Read all elements of some arrays, unless that would wait for a device or cut a trace."""
    found: list[float] = []
    for x in arrays:
        if (view := require_array(x, "a shared slot").numpy_view(x)) is None:
            return None
        found += view.tolist() if view.ndim else [float(view)]
    return found


def _run_compiled(function: Any, lists: list[list[Array]]) -> Any:
    """Call a function on lists of arrays, where the first of them all is."""
    together = list(chain(*lists))
    backend = require_array(first := together[0], "a shared slot")
    with backend.on_device(first):
        if not _are_together(together):
            lists = [[backend.beside(x, first) for x in some] for some in lists]
        return backend.compiled(function)(lists)


def _add_terms(singles: dict[int, Array], terms: Terms, count: int) -> list[Any]:
    """Return `count` sums. Each parameter's terms are at so many positions in a row."""
    alone, vectors = list(singles.values()), [vector for _, vector in terms]
    if (found := _read_floats([*alone, *vectors])) is None:
        return [
            _run_compiled(_sum, [alone[k::count], [vector[k::count] for vector in vectors]])
            for k in range(count)
        ]
    # In the order of the parameters, so that a sum does not depend on which of them share a kernel.
    positions = chain(singles, *(own for own, _ in terms))
    ordered = [term for _, term in sorted(zip(positions, found, strict=True))]
    return [sum(ordered[k::count]) for k in range(count)]


def _sum(xp: Namespace, lists: list[list[Array]]) -> Array:
    singles, vectors = lists
    vectors = [xp.stack(singles), *vectors] if singles else vectors
    return xp.sum(xp.concat(vectors) if len(vectors) > 1 else vectors[0])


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
