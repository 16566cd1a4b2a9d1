"""Plans: everything about a step that can be worked out once, and the cache of them."""

import math
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xpoptim import _process  # noqa: F401  (it has to see the process before any fork)
from xpoptim._compiler.trace import UntraceableError
from xpoptim._engine import cache, routing
from xpoptim._engine.call import Call, Leaf, Runner
from xpoptim._engine.checks import check_writable, leaves_of
from xpoptim._engine.counters import Counters
from xpoptim._engine.memory import Memory

_LONG_STEP = 1 << 16  # elements, from which the cost of holding back Ctrl-C is lost in the step


class Plan:
    """How to take any step with one outline and one description of its arrays.

    A plan holds no array and no scalar. It is looked up afresh on every step by all that it
    depends on, so it cannot be applied to arrays that it does not fit.

    Attributes:
        densify: Parameters whose sparse gradients must be made dense, for another plan.
        routes: Each parameter's route, by name.
    """

    def __init__(self, call: Call, mode: str) -> None:
        self._mode = mode
        self._leaves = list(leaves_of(call))
        self._counters = Counters(self._leaves, call)
        self._memory: Memory | None = None
        self._runners: list[Runner] = []
        self.routes: dict[str, routing.Route] = {}
        self.densify: list[int] = []
        batches: dict[routing.Route, list[Leaf]] = defaultdict(list)
        for leaf in self._leaves:
            route = routing.choose(leaf, call, self._counters.on_host, mode)
            if route is None:
                self.densify.append(leaf.index)
            else:
                batches[route].append(leaf)
        if not self.densify:
            for route, leaves in batches.items():
                self._add_runner(route, leaves, call)
        self._counted = any(getattr(runner, "counts", False) for runner in self._runners)
        size = sum(math.prod(call.arrays[leaf.index].shape) for leaf in self._leaves)
        self._shielded = call.outline.inplace and size >= _LONG_STEP

    def _add_runner(self, route: routing.Route, leaves: Sequence[Leaf], call: Call) -> None:
        try:
            self._runners.append(route.runner(leaves, call))
        except UntraceableError as error:
            self._add_runner(routing.eager(str(error)), leaves, call)
        else:
            self.routes.update((leaf.name, route) for leaf in leaves)

    def run(self, call: Call) -> None:
        """Take the step. Nothing is written until every check and every `prepare` has passed."""
        if self._memory is None:
            self._memory = self._check_memory(call)
        if (
            not self._memory.locate(call)
            and any(r.path in ("fused", "rows") for r in self.routes.values())
            and self._mode != "hollow"
        ):
            Plan(call, "hollow").run(call)
            return
        count = [] if self._counted else [self._counters.prepare(call)]
        commits = [runner.prepare(call) for runner in self._runners] + count
        if self._shielded:
            with _interrupt_deferred():
                for commit in commits:
                    commit()
        else:
            for commit in commits:
                commit()

    def _check_memory(self, call: Call) -> Memory:
        for leaf in self._leaves if call.outline.inplace else ():
            if leaf.backend.is_mutable(call.arrays[leaf.index]):
                for position in leaf.written:
                    check_writable(call.arrays[position], leaf.label(position))
        return Memory(self._leaves, call)


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Hold back Ctrl-C, so that it leaves a whole step behind and not a part of one."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pending = []
    signal.signal(signal.SIGINT, lambda *args: pending.append(args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for args in pending[:1]:
            handler(*args)


def plan_for(call: Call) -> Plan:
    """Return the plan for `call`. Making one validates the call."""
    mode = os.environ.get("XPOPTIM_FUSE", "1")
    kinds = [tuple(map(type, scalars)) for scalars in call.scalars]
    key = (call.outline, mode, *kinds)
    return cache.cached(key, call.arrays + call.counters, lambda: Plan(call, mode))


forget = cache.clear
