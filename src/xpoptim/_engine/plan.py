"""Plans: all that can be worked out once about a model, whichever parameters a step picks."""

from collections.abc import Hashable, Sequence
from functools import partial
from itertools import compress, count
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from xpoptim import _targets
from xpoptim._backends import Backend, backend_of, describe, guard, require_array
from xpoptim._engine.checks import checked_leaf
from xpoptim._engine.memory import footprint
from xpoptim._engine.selection import Known, Selection
from xpoptim._ir.formula import term_slots
from xpoptim._state import sparse
from xpoptim._state.layout import STAMP, Record, StateLayout, check_counters, count_positions
from xpoptim._state.schema import Schema
from xpoptim._targets.job import IDLE, NO_MEMORY, Commit, Job, Route
from xpoptim._util.cache import Cache
from xpoptim._util.lists import pick, picker

_CACHE, _CONTEXTS, _GUARDS = Cache(), Cache(), Cache()
_KEY = attrgetter("key")
_SEEN = 4096  # choices of parameters, by their hashes
_RECENT = 4  # selections that can take turns without their arrays being described again

_UNKNOWN = SimpleNamespace(context=None)

forget = _CACHE.clear


def plan_for(names: tuple[str, ...], layout: StateLayout, terms: int = 0) -> "Plan":
    """Return the plan for parameters with these names, whose state is laid out so."""
    return _CACHE.get((names, layout, terms), lambda: Plan(names, layout, terms), len(names))


class Plan:
    """Validates each parameter when it first has a gradient, and again when its arrays change.

    A plan holds no array and no scalar. What it has worked out is used only while a guard passes,
    so it can neither outlive its arrays nor be applied to others.

    Args:
        terms: It is for measurements. Each parameter has so many more slots, after all the state.

    Attributes:
        counts: Where the vector of counts is among the state's arrays. The step is the first.
        places: Each parameter's record, with positions in a job for its count and its arrays.
        is_coupled: Whether a step of this model has had to look at several parameters together.
    """

    def __init__(self, names: tuple[str, ...], layout: StateLayout, terms: int = 0) -> None:
        self.names, self._layout = names, layout
        self.is_coupled = any(STAMP in slots for slots in layout.slots)
        self.counts = 1 + sum(map(len, layout.slots))
        positions = layout.filled(count(2 * len(names)))
        spare = count(2 * len(names) + self.counts + 1 + len(layout.residuals))
        extra = {name: dict(zip(term_slots(terms), spare, strict=False)) for name in names}
        counts = count_positions(layout.names)
        self.places = {
            name: Record(counts[name], held | extra[name], positions.get("residuals", {}).get(name))
            for name in names
            if (held := positions["slots"].get(name)) is not None
        }
        self._known: list[Any] = [_UNKNOWN] * len(names)
        self._routes: dict[Route | None, Route | None] = {}
        self._recent: list[Selection] = []
        self._seen: set[int] = set()
        self._first: tuple[int, ...] | None = None

    def for_measuring(self, terms: int) -> "Plan":
        return plan_for(self.names, self._layout, terms)

    def prepare(self, job: Job) -> list[Commit]:
        """Do all of a step that may fail, and return the functions that write it."""
        commits = self.select(job).prepare(job)
        if commits is None:
            job.fuse = NO_MEMORY
            return self.prepare(job)
        return commits

    def recall(self, job: Job, likely: Sequence[Selection] = ()) -> Selection | None:
        """Return a recent selection that fits `job`, whose gradients need not have been checked."""
        signature = _signature(job)
        for selection in likely or self._recent:
            if selection.signature == signature and selection.fits(job):
                return selection
        return None

    def select(self, job: Job) -> Selection:
        """Validate `job`, make its sparse gradients dense where need be, and say how to run it."""
        selection = self._selection(job)
        for index in selection.densify:
            param = job.arrays[index]
            backend = require_array(param, "a parameter")
            with backend.on_device(param):
                dense = sparse.dense(backend, job.sparse.pop(index), param)
            job.arrays[len(self.names) + index] = dense
        return self._selection(job) if selection.densify else selection

    def _selection(self, job: Job) -> Selection:
        if (recent := self.recall(job)) is not None:
            return recent
        picked = list(compress(count(), map(IDLE.__ne__, job.choices)))
        signature = _signature(job)
        samples = dict(zip(map(type, job.arrays), job.arrays, strict=True)).values()
        modes = {b: b.modes() for b in map(backend_of, samples) if b is not None}
        self._first = job.choices if self._first is None else self._first
        job.recurs = job.complete or job.choices == self._first

        validated = partial(self._validated, picked, job, modes)

        def make(known: list[Known]) -> Selection:
            check_counters(job.counters[0], job.counters[1], len(self._layout.names))
            return Selection(known, job, signature, modes)

        key = (self, signature, describe(job.counters), *modes.items())
        if job.recurs:  # other models may have these names, and so this plan
            key += (describe(pick(job.arrays, self._positions(picked))),)
            selection = _CACHE.get(key, lambda: make(validated()), len(picked))
            for one in selection.known:
                self._known[one.leaf.index] = one
        elif (mark := hash(job.choices)) in self._seen:  # as when a caller steps layer by layer
            known = validated()
            selection = _CACHE.get((*key, *known), lambda: make(known), len(picked))
        else:
            selection = make(validated())
            self._seen = self._seen if len(self._seen) < _SEEN else set()
            self._seen.add(mark)
        self._recent = [selection, *(x for x in self._recent if x is not selection)][:_RECENT]
        return selection

    def _positions(self, picked: list[int]) -> list[int]:
        """List all the arrays of some parameters, whether or not their rules use them."""
        positions = [*picked, *(len(self.names) + index for index in picked)]
        for places in filter(None, (self.places.get(self.names[index]) for index in picked)):
            positions += [*places.slots.values(), *filter(None, [places.residual])]
        return positions

    def _validated(
        self, picked: list[int], job: Job, modes: dict[Backend, Hashable]
    ) -> list[Known]:
        pairs = zip(job.counters, ("state['step']", "state['counts']"), strict=True)
        views = (require_array(x, label).numpy_view(x) for x, label in pairs)
        job.counts_on_cpu = all(view is not None for view in views)
        setting = (job.mode, job.fuse, job.counts_on_cpu, *modes.items())
        keys = [(setting, formula.key) for formula in job.formulas]
        contexts = pick([*(_CONTEXTS.get(key, object) for key in keys), None], job.choices)
        for index, grad in job.sparse.items():
            contexts[index] = _CONTEXTS.get((contexts[index], grad.lazy), object)
        arrays, schemas = job.arrays, dict[Hashable, Schema]()
        found = pick(self._known, picked)
        for i, (index, one) in enumerate(zip(picked, found, strict=True)):
            if one.context is not contexts[index] or not one.fits(*one.pick(arrays)):
                found[i] = self._known[index] = self._learn(index, job, contexts[index], schemas)
        return found

    def _learn(
        self, index: int, job: Job, context: Hashable, schemas: dict[Hashable, Schema]
    ) -> Known:
        name = self.names[index]
        leaf = checked_leaf(name, index, self.places.get(name), job, schemas)
        route = _targets.choose(leaf, job)
        route = self._routes.setdefault(route, route)  # a selection tells them apart by identity
        fits = _GUARDS.get((leaf.kind, context), lambda: guard(leaf.take(job)))
        return Known(leaf, route, footprint(leaf, job), context, picker(leaf.arrays), fits)


def _signature(job: Job) -> tuple[object, ...]:
    lazy = tuple([(i, grad.lazy) for i, grad in job.sparse.items()]) if job.sparse else None
    return job.choices, tuple(map(_KEY, job.formulas)), lazy, job.mode, job.fuse
