"""Sums over the model, as one parameter's update sees them.

They are known before the update runs, and reach it as scalars. To find them, the engine first runs
the same update as a *measurement*, which writes only each parameter's terms.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from xpoptim._ir.mapped import MappedNamespace
from xpoptim._ir.symbol import Symbol
from xpoptim._util.typing import Array, Namespace

T = TypeVar("T")
Key = tuple[Hashable, int]
"""Whose sum it is, which is mostly a rule's class, and which of its calls of `model_sum`."""


class UnknownSumsError(Exception):
    """An update needs sums that have not been measured yet."""

    def __init__(self, keys: Sequence[Key]) -> None:
        super().__init__("it adds over the whole model")
        self.keys = tuple(keys)


class _Measured(BaseException):
    """Ends a measurement early, whatever the rule catches."""


@dataclass
class _Caller:
    """One call of a rule's `update`, with the sums and the branches that it has entered."""

    scope: Hashable
    sums: int = 0
    branches: int = 0


@dataclass
class Run:
    """One parameter's update.

    Attributes:
        terms: The sums that are being measured, each with this parameter's term once it is found.
        guards: The predicates of the branches that a measurement runs without knowing if it should.
    """

    known: Mapping[Key, Any] = field(default_factory=dict)
    terms: dict[Key, Any] = field(default_factory=dict)
    guards: list[Any] = field(default_factory=list)
    callers: list[_Caller] = field(default_factory=lambda: [_Caller(None)])
    _asked: set[Key] = field(default_factory=set)

    def measure(self, wanted: Sequence[Key], update: Callable[[], object]) -> list[Any]:
        self.terms = dict.fromkeys(wanted)
        with suppress(_Measured):
            update()
        return [0.0 if term is None else term for term in self.terms.values()]

    def in_turn(self, updates: Iterable[Callable[[], T]]) -> list[T]:
        """Run the updates of a parameter's pieces. Each asks for the same sums, and adds a term."""
        asked, callers, guards = self._asked, len(self.callers), len(self.guards)
        wanted = [key for key, term in self.terms.items() if term is None]
        results: list[T] = []
        totals: dict[Key, Any] = {}
        is_cut_short = False
        for update in updates:
            self._asked = set(asked)
            self.terms.update(dict.fromkeys(wanted))
            try:
                results.append(update())
            except _Measured:
                is_cut_short = True
                del self.callers[callers:], self.guards[guards:]
            for key in wanted:
                if (term := self.terms[key]) is not None:
                    totals[key] = totals[key] + term if key in totals else term
        self.terms.update(totals)
        if is_cut_short:
            raise _Measured
        return results

    @contextmanager
    def branch(self, guard: Any = None) -> Iterator[None]:
        caller = self.callers[-1]
        caller.branches += 1
        self.guards.append(guard)
        yield  # an exception ends the run
        self.guards.pop()
        caller.branches -= 1

    def total(self, xp: Namespace, x: Array) -> Array:
        caller = self.callers[-1]
        key = caller.scope, caller.sums
        if caller.branches:
            raise ValueError("a rule cannot call model_sum in a branch of its own cond")
        if key in self._asked:
            raise ValueError("one parameter cannot have two updates by a rule that calls model_sum")
        caller.sums += 1
        self._asked.add(key)
        if key in self.known:
            return self.known[key]
        term = xp.sum(xp.asarray(x))
        if key in self.terms:
            for guard in (guard for guard in self.guards if guard is not None):
                term = xp.cond(guard, lambda x=term: x, lambda x=term: xp.zeros_like(x))
        if isinstance(xp, MappedNamespace):
            term = xp.sum_pieces(term)
        if key in self.terms:
            self.terms[key] = term
            if all(found is not None for found in self.terms.values()):
                raise _Measured
        if not isinstance(term, Symbol):
            raise UnknownSumsError([key])
        return xp.unknown(key, term)  # a graph can tell later whether anything depends on it


RUN = ContextVar[Run | None]("run", default=None)


@contextmanager
def running() -> Iterator[Run]:
    token = RUN.set(run := Run())
    try:
        yield run
    finally:
        RUN.reset(token)


def in_scope(scope: Hashable, update: Callable[..., Any], /, *args: Any, **slots: Any) -> Any:
    """Call a rule's `update`, whose sums belong to `scope`."""
    if (run := RUN.get()) is None:
        return update(*args, **slots)
    run.callers.append(_Caller(scope))
    result = update(*args, **slots)
    run.callers.pop()
    return result
