"""Sums and shared slots of a model that is divided among processes, each with a step of its own.

The processes may hold other rules, and learn at other times that they need a sum. So all that
decides on a further exchange is itself exchanged, and each measures whatever any of them asks for.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeVar

from xpoptim._engine.coupling import Coupling
from xpoptim._engine.plan import Plan
from xpoptim._ir.formula import Formula
from xpoptim._ir.sums import Key, UnknownSumsError
from xpoptim._state.layout import STAMP
from xpoptim._targets.job import Job
from xpoptim._util.typing import Array

T = TypeVar("T")


@dataclass(eq=False)
class Peers:
    """The processes among which a model is divided. No element is in two of them.

    Each keeps one of these for as long as the run lasts, and all take every step together.

    Attributes:
        gather: Takes plain Python data, and returns that of every process, in one order for all.
        outline: Returns something that has the shape of the whole of a parameter.
    """

    gather: Callable[[Any], Sequence[Any]]
    outline: Callable[[Array], Array] = lambda param: param
    # What they have learnt together, and so is the same in all.
    _is_coupled: bool = field(default=False, init=False)
    _rounds: list[tuple[Key, ...]] = field(default_factory=list, init=False)


def once_coupled(
    peers: Peers, plan: Plan, job: Job, choices: Sequence[int], attempt: Callable[[], T]
) -> T:
    """Return what `attempt` gives once no process lacks a sum or a shared slot."""
    coupling = _JointCoupling(peers, plan, job, choices)
    lacking: list[Key] = []
    while True:
        was_settled = peers._is_coupled
        if was_settled:
            coupling.settle(lacking)
        try:
            result, lacking = attempt(), []
        except UnknownSumsError as error:
            lacking = coupling.name_keys(error.keys)
        shares_slots = any(slots for formula in job.formulas for _, slots in formula.scopes)
        asked, sharing = zip(*peers.gather((lacking, shares_slots)), strict=True)
        lacking = coupling.find_keys(asked)
        if not lacking and (was_settled or not any(sharing)):
            return result
        peers._is_coupled = True


class _JointCoupling(Coupling):
    """Between processes a scope goes by a name, which also stands for one that this has not."""

    def __init__(self, peers: Peers, plan: Plan, job: Job, choices: Sequence[int]) -> None:
        super().__init__(plan, job, choices)
        self._peers = peers
        self._scopes = {_name(scope): scope for x in job.formulas for scope, _ in x.scopes}
        self._rounds = [tuple(self.find_keys([keys])) for keys in peers._rounds]

    def name_keys(self, keys: Iterable[Key]) -> list[Key]:
        return [(_name(scope), number) for scope, number in keys]

    def find_keys(self, named: Iterable[Iterable[Key]]) -> list[Key]:
        """Return each key that any process has named, once."""
        distinct = dict.fromkeys(chain.from_iterable(named))
        return [(self._scopes.get(str(name), name), number) for name, number in distinct]

    def settle(self, lacking: Sequence[Key] = ()) -> bool:
        is_coupled = super().settle(lacking)
        self._peers._rounds = [tuple(self.name_keys(keys)) for keys in self._rounds]
        return is_coupled

    def _read_shared_slots(self) -> dict[Hashable, dict[str, Any]]:
        own = {
            _name(scope): {slot: float(x) for slot, x in slots.items()}
            for scope, slots in super()._read_shared_slots().items()
        }
        replies, newest = self._peers.gather(own), {}
        for name, scope in self._scopes.items():
            if copies := [reply[name] for reply in replies if reply.get(name)]:
                newest[scope] = max(copies, key=lambda slots: slots[STAMP])
        return newest

    def _measure_sums(self, formulas: list[Formula], wanted: tuple[Key, ...]) -> dict[Key, Any]:
        terms: list[float] = []
        lacking: list[Key] = []
        try:
            terms = list(map(float, super()._measure_sums(formulas, wanted).values()))
        except UnknownSumsError as error:
            lacking = self.name_keys(error.keys)
        asked, rows = zip(*self._peers.gather((lacking, terms)), strict=True)
        if any(asked):
            raise UnknownSumsError(self.find_keys(asked))
        return dict(zip(wanted, map(sum, zip(*rows, strict=True)), strict=True))


def _name(scope: Hashable) -> str:
    return scope if isinstance(scope, str) else repr(scope)
