"""Plans: all that can be worked out once about a model, whichever parameters a step picks.

A step finds its `Selection` in the first of these ways that works:

1. `recall`: a recent selection still fits the arrays. Nearly every step ends here.
2. The cache has one for these parameters, as when two models with the same names take turns.
3. A new one is made. Only the parameters that are new, or whose arrays changed, are validated.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import compress, count
from operator import attrgetter

from xpoptim import _targets
from xpoptim._backends import backend_of, describe, guard, require_array
from xpoptim._engine.checks import checked_leaf
from xpoptim._engine.memory import footprint
from xpoptim._engine.selection import Known, Modes, Selection
from xpoptim._ir.encoding import GUARD_SLOTS
from xpoptim._ir.formula import term_slots
from xpoptim._state import sparse
from xpoptim._state.layout import COUNTER_LABELS, Record, StateLayout, check_counters, find_keeper
from xpoptim._state.schema import Schema
from xpoptim._targets.job import IDLE, NO_MEMORY, Commit, Job, Route
from xpoptim._util.cache import Cache
from xpoptim._util.lists import pick, picker

_MAX_RECENT = 4  # selections that can take turns without their arrays being described again
_MAX_SEEN = 4096  # choices of parameters that a plan remembers, by their hashes

_CACHE = Cache()  # plans and selections, within one budget
_CONTEXTS = Cache()  # one object for each context, so that `is` compares two of them
_GUARDS = Cache()  # parameters whose arrays are alike share a guard, which is slow to make

_KEY = attrgetter("key")

forget = _CACHE.clear


def plan_for(names: tuple[str, ...], layout: StateLayout, terms: int = 0) -> "Plan":
    """Return the plan for parameters with these names, whose state is laid out so."""
    return _CACHE.get((names, layout, terms), lambda: Plan(names, layout, terms), len(names))


class Plan:
    """Validates each parameter when it first has a gradient, and again when its arrays change.

    A plan holds no array and no scalar. What it has worked out is used only while a guard passes,
    so it can neither outlive its arrays nor be applied to others. All models with the same names
    and the same layout of state share one, whatever their shapes.

    Args:
        terms: It is for measurements. Each parameter has so many more slots, after all the state.

    Attributes:
        counts: Where the vector of counts is among the state's arrays. The step is the first.
        positions: Each parameter's record, with positions in a job for its count and its arrays.
        is_coupled: Whether a step of this model has had to look at several parameters together.
    """

    def __init__(self, names: tuple[str, ...], layout: StateLayout, terms: int = 0) -> None:
        self.names = names
        self.counts = layout.counts_position
        self.positions = _locate_records(names, layout, terms)
        self.is_coupled = layout.has_shared_slots
        self._layout = layout
        self._known: list[Known | None] = [None] * len(names)
        self._routes: dict[Route | None, Route | None] = {}
        self._recent: list[Selection] = []  # the latest first
        self._first_choices: tuple[int, ...] | None = None
        self._seen_choices: set[int] = set()

    @cached_property
    def history(self) -> list[int]:
        """Where a guard's arrays are in a job, if the state has them."""
        keeper = find_keeper(self.positions)
        return [] if keeper is None else [self.positions[keeper].slots[x] for x in GUARD_SLOTS]

    def for_measuring(self, terms: int) -> "Plan":
        return plan_for(self.names, self._layout, terms)

    def prepare(self, job: Job) -> list[Commit]:
        """Do all of a step that may fail, and return the functions that write it."""
        commits = self.select(job).prepare(job)
        if commits is None:
            # Every target that needs addresses refuses such a job, so this recurs only once.
            job.fuse = NO_MEMORY
            return self.prepare(job)
        return commits

    # Finding a job's selection

    def recall(self, job: Job, likely: Sequence[Selection] = ()) -> Selection | None:
        """Return a recent selection that fits `job`, whose gradients need not have been checked.

        Args:
            likely: The selections to try, in place of the plan's own.
        """
        signature = _signature_of(job)
        for selection in likely or self._recent:
            if selection.signature == signature and selection.fits(job):
                return selection
        return None

    def select(self, job: Job) -> Selection:
        """Validate `job`, make its sparse gradients dense where need be, and say how to run it."""
        selection = self.recall(job) or self._find_selection(job)
        if not selection.densify:
            return selection
        self._densify_gradients(job, selection.densify)
        return self.recall(job) or self._find_selection(job)

    def _densify_gradients(self, job: Job, indices: Sequence[int]) -> None:
        for index in indices:
            param = job.arrays[index]
            backend = require_array(param, "a parameter")
            with backend.on_device(param):
                grad = sparse.dense(backend, job.sparse.pop(index), param)
            job.arrays[len(self.names) + index] = grad

    def _find_selection(self, job: Job) -> Selection:
        """Take a selection from the cache or make one, and let it be the most recent."""
        # The first choice is taken to recur, since a model's unused parameters never get gradients.
        if self._first_choices is None:
            self._first_choices = job.choices
        job.recurs = job.complete or job.choices == self._first_choices

        # A mixture of experts comes here on every step, so no Python loop visits its idle ones.
        picked = list(compress(count(), map(IDLE.__ne__, job.choices)))
        modes = _modes_of(job)
        signature = _signature_of(job)
        key = (self, signature, describe(job.counters), *modes.items())

        def make_selection(known: list[Known] | None = None) -> Selection:
            if known is None:
                known = self._validate_parameters(picked, job, modes)
            check_counters(job.counters[0], job.counters[1], len(self._layout.names))
            return Selection(known, job, signature, modes)

        if job.recurs:
            # Other models may share this plan, so only the arrays tell whose selection it is.
            arrays = pick(job.arrays, self._list_positions(picked))
            selection = _CACHE.get((*key, describe(arrays)), make_selection, len(picked))
            # A step that picks only some of this model's parameters then finds them validated.
            for one in selection.known:
                self._known[one.leaf.index] = one
        elif self._note_choices(job.choices):
            # A part that comes again, as when a caller steps layer by layer. A `Known` is replaced
            # when its arrays change, so it stands for their description.
            known = self._validate_parameters(picked, job, modes)
            selection = _CACHE.get((*key, *known), lambda: make_selection(known), len(picked))
        else:
            # Choices that never come again would drive the others out of the cache.
            selection = make_selection()

        others = [recent for recent in self._recent if recent is not selection]
        self._recent = [selection, *others][:_MAX_RECENT]
        return selection

    def _note_choices(self, choices: tuple[int, ...]) -> bool:
        """Tell whether these choices have come before. A wrong answer costs only time."""
        mark = hash(choices)
        if mark in self._seen_choices:
            return True
        if len(self._seen_choices) >= _MAX_SEEN:
            self._seen_choices.clear()
        self._seen_choices.add(mark)
        return False

    def _list_positions(self, picked: list[int]) -> list[int]:
        """List all the arrays of some parameters, whether or not their rules use them."""
        positions = picked + [len(self.names) + index for index in picked]
        for index in picked:
            record = self.positions.get(self.names[index])
            if record is None:  # validation will say that its state is missing
                continue
            positions += record.slots.values()
            if record.residual is not None:
                positions.append(record.residual)
        return positions

    # Validating parameters

    def _validate_parameters(self, picked: list[int], job: Job, modes: Modes) -> list[Known]:
        """Return what is known of each picked parameter, after learning again what is outdated."""
        job.counts_on_cpu = _are_counters_on_cpu(job)
        contexts = _contexts_of(job, modes)
        arrays = job.arrays
        schemas: dict[Hashable, Schema] = {}
        # The result is a list of its own, since another thread's model may share this plan.
        known = pick(self._known, picked)
        for at, (index, one) in enumerate(zip(picked, known, strict=True)):
            if one is None or one.context is not contexts[index] or not one.fits(*one.pick(arrays)):
                known[at] = self._learn_parameter(index, job, contexts[index], schemas)
                self._known[index] = known[at]
        return known

    def _learn_parameter(
        self, index: int, job: Job, context: Hashable, schemas: dict[Hashable, Schema]
    ) -> Known:
        """Check one parameter's arrays, trace its rule, and choose its target."""
        name = self.names[index]
        leaf = checked_leaf(name, index, self.positions.get(name), job, schemas)
        route = self._intern_route(_targets.choose(leaf, job))
        fits = _GUARDS.get((leaf.kind, context), lambda: guard(leaf.take(job)))
        return Known(leaf, route, footprint(leaf, job), context, picker(leaf.arrays), fits)

    def _intern_route(self, route: Route | None) -> Route | None:
        """Return one object for all equal routes: a selection tells them apart by identity."""
        if len(self._routes) > 2 * len(self.names):  # so at least half are no longer taken
            self._routes = {one.route: one.route for one in self._known if one is not None}
        return self._routes.setdefault(route, route)


def _locate_records(names: tuple[str, ...], layout: StateLayout, terms: int) -> dict[str, Record]:
    """Return the record of each of `names` that has state, with positions in place of arrays.

    A job lists the parameters, their gradients, the state, and then each parameter's `terms`.
    """
    first_of_state = 2 * len(names)
    first_term = first_of_state + layout.size
    in_state = layout.locate_records(first_of_state)
    records = {}
    for index, name in enumerate(names):
        if name not in in_state:
            continue
        records[name] = in_state[name]
        for offset, slot in enumerate(term_slots(terms)):
            records[name].slots[slot] = first_term + index * terms + offset
    return records


def _signature_of(job: Job) -> tuple[object, ...]:
    """Return all that a selection depends on, but for the arrays and their libraries' modes."""
    laziness = None
    if job.sparse:
        laziness = tuple([(index, grad.lazy) for index, grad in job.sparse.items()])
    return job.choices, tuple(map(_KEY, job.formulas)), laziness, job.mode, job.fuse


def _modes_of(job: Job) -> Modes:
    """Return the present settings of each library that has an array in the job."""
    one_of_each_type = dict(zip(map(type, job.arrays), job.arrays, strict=True))
    backends = map(backend_of, one_of_each_type.values())
    return {backend: backend.modes() for backend in backends if backend is not None}


def _are_counters_on_cpu(job: Job) -> bool:
    for counter, label in zip(job.counters, COUNTER_LABELS, strict=True):
        if require_array(counter, label).numpy_view(counter) is None:
            return False
    return True


def _contexts_of(job: Job, modes: Modes) -> list[Hashable]:
    """Return each parameter's context: all that its validation depends on, but for its arrays."""
    setting = (job.mode, job.fuse, job.counts_on_cpu, *modes.items())
    by_choice = [_CONTEXTS.get((setting, formula.key), object) for formula in job.formulas]
    by_choice.append(None)  # for IDLE, which is -1
    contexts = pick(by_choice, job.choices)
    for index, grad in job.sparse.items():
        contexts[index] = _CONTEXTS.get((contexts[index], grad.lazy), object)
    return contexts
