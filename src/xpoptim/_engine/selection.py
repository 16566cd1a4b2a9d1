"""One choice of validated parameters, with the runners that update them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from xpoptim._backends import Backend, Guard, guard
from xpoptim._engine.counters import Counters
from xpoptim._engine.memory import Footprint, Memory
from xpoptim._ir.symbol import UntraceableError
from xpoptim._targets.eager import eagerly
from xpoptim._targets.job import IDLE, NO_MEMORY, Backlog, Commit, Job, Leaf, Route, Runner
from xpoptim._util.lists import picker

Modes = dict[Backend, Hashable]
"""The settings of each library that a plan may depend on, such as whether autograd is on."""


@dataclass(slots=True, eq=False)
class Known:
    """What a plan knows of one parameter, for as long as its arrays pass `fits`.

    Attributes:
        route: None if its sparse gradient must be made dense first.
        context: All else that this depends on.
        pick: Takes its arrays from a job's.
    """

    leaf: Leaf
    route: Route | None
    footprint: Footprint
    context: Hashable
    pick: Callable[[Sequence[Any]], tuple[Any, ...]]
    fits: Guard


class Selection:
    """It is cheap to make, since a mixture of experts picks other parameters on every step.

    Attributes:
        signature: What a job must have in common with the first, its arrays apart.
        densify: The parameters whose sparse gradients must be made dense, for another selection.
        routes: Each route that is taken, with its leaves.
        sole_call: The runner that counts for itself, if there is one, and the first formula's key.
    """

    def __init__(self, known: list[Known], job: Job, signature: object, modes: Modes) -> None:
        self.signature, self.known, self._modes = signature, known, list(modes.items())
        leaves = [one.leaf for one in known]
        self._counters = Counters(leaves, job)
        self._counters_fit = guard(job.counters)
        self._quick: tuple[Guard, Callable[[Sequence[Any]], tuple[Any, ...]]] | None = None
        self._memory = Memory(leaves, [one.footprint for one in known], job)
        self._runners: list[Runner] = []
        self.routes: list[tuple[Route, list[Leaf]]] = []

        batches: dict[tuple[int, int], list[Leaf]] = defaultdict(list)
        routes = {id(one.route): one.route for one in known}
        if len(routes) == len(job.formulas) == 1 and known[0].route is not None:
            batches[id(known[0].route), 0] = leaves
        for one in () if batches else known:
            mixes = one.route is None or one.route.mixes_formulas
            batches[id(one.route), IDLE if mixes else job.choices[one.leaf.index]].append(one.leaf)
        self.densify = [leaf.index for leaf in batches.get((id(None), IDLE), ())]
        for (key, _), batch in () if self.densify else batches.items():
            self._add_runner(routes[key], batch, job)
        self._counts = not any(runner.advances_counters for runner in self._runners)
        self.sole_call = None if self._counts else (self._runners[0], job.formulas[0].key)
        self._is_staged = any(route.path == "staged" for route, _ in self.routes)

    def _add_runner(self, route: Any, leaves: list[Leaf], job: Job) -> None:
        try:
            self._runners.append(route.build(leaves, job))
        except UntraceableError as error:
            self._add_runner(eagerly(str(error)), leaves, job)
        else:
            self.routes.append((route, leaves))

    def fits(self, job: Job) -> bool:
        """Tell whether the arrays of a job with this signature are like those of the first."""
        for backend, modes in self._modes:
            if backend.modes() != modes:
                return False
        if not self._counters_fit(*job.counters):
            return False
        if self._quick is not None:
            return self._quick[0](*self._quick[1](job.arrays))
        if alike := all(one.fits(*one.pick(job.arrays)) for one in self.known):
            # One guard for all is quicker, and worth making now that this has come again.
            pick = picker([position for one in self.known for position in one.leaf.arrays])
            self._quick = guard(pick(job.arrays)), pick
        return alike

    def is_captured(self, job: Job) -> bool:
        for _, leaves in self.routes:
            if leaves[0].backend.is_capturing(job.arrays[leaves[0].index]):
                return True
        return False

    def _uses_addresses(self) -> bool:
        return any(route.path in ("fused", "rows", "staged") for route, _ in self.routes)

    def prepare(self, job: Job) -> list[Commit] | None:
        """Return what writes the step, or None if a kernel would meet an array with no memory."""
        if not self._memory.locate(job) and job.fuse != NO_MEMORY and self._uses_addresses():
            return None
        if self._counts:
            count = self._counters.prepare(job)
        else:
            self._counters.check(job)
            count = partial(self._counters.note, job)
        if self._is_staged:
            # A measurement has no caller who could tell of a failure.
            is_step = not any(formula.terms for formula in job.formulas)
            job.backlog = Backlog(may_defer=is_step and self._counters.are_overwritten)
            count = partial(self._counters.commit_all_but, job.backlog.untouched, count, job)
        return [*[runner.prepare(job) for runner in self._runners], count]
