"""State that follows each variable by its identity, for optimizers that keep their own."""

import sys
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from xpoptim import Optimizer, Rule, _engine
from xpoptim._backends import backend_of
from xpoptim._engine.checks import owner
from xpoptim._engine.state import assemble, check_layout, counts_by_name
from xpoptim._messages import parameter, suggest
from xpoptim._rule import PerArray
from xpoptim._typing import Array, Slots, State, Tree
from xpoptim.adapters import _variables
from xpoptim.adapters._settings import Precision
from xpoptim.adapters._snapshots import restored
from xpoptim.adapters._variables import ARRAY, Access, Variable

Overrides: TypeAlias = Mapping[int, Optimizer] | None
"""The optimizer of each variable, by `id`, where they do not all have the same."""


_SAME_OBJECT = (
    "State follows the variable object: pass the same one every time. Indexing, .data, detach() "
    "and a torch module's state_dict() make new ones; dict(model.named_parameters()) does not."
)


class _Pin:
    """Stands in for a weak reference to an object that allows none, such as `nnx.Param`.

    All stores share one pin for an object, so that they cannot keep it alive for each other.
    """

    def __init__(self, target: Variable) -> None:
        self._target = target

    @classmethod
    def of(cls, target: Variable) -> "_Pin":
        return _PINS.setdefault(id(target), cls(target))

    def holders(self) -> int:
        return sys.getrefcount(self._target)

    def __call__(self) -> Variable:
        return None if self.holders() <= _ABANDONED else self._target


_PINS: weakref.WeakValueDictionary[int, _Pin] = weakref.WeakValueDictionary()
_ABANDONED = _Pin(object()).holders()


@dataclass
class _Entry:
    key: str  # unique in the state, which a variable's own name need not be
    name: str
    access: Access
    reference: Callable[[], Variable] = lambda: None
    base: Callable[[], Any] = lambda: None  # the array of which it is a view
    fitted: bool = False  # whether its slots are those that its rule now needs


class _Part(NamedTuple):
    """One variable's share of the state."""

    updates: int
    slots: Slots
    residual: Array


class _Routed(PerArray):
    """Shows `base` the variables' own names in place of their keys, and applies the overrides."""

    base: Any
    names: Any
    chosen: Any

    def _assign(self, names: Sequence[str], params: Sequence[Array]) -> list[Rule | None]:
        shares = defaultdict(list)
        for position, member in enumerate(self.chosen):
            shares[id(member)].append(position)
        rules: dict[int, Rule | None] = {}
        for share in shares.values():
            picked = ([items[position] for position in share] for items in (self.names, params))
            rules.update(zip(share, self.chosen[share[0]]._assign(*picked), strict=True))
        return [rules[position] for position in range(len(names))]

    def _condition(
        self, names: Sequence[str], params: Sequence[Array], grads: list[Array], step: Array
    ) -> list[Array]:
        conditioned: list[Array] = self.base._condition(self.names, params, grads, step)
        return conditioned


class Store:
    """One core state for all the variables seen so far. It does not keep them alive.

    Nothing is recorded until a step has succeeded. The counters stay on the host.
    """

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._entries: dict[int, _Entry] = {}
        self._pinned: list[_Entry] = []
        self._deaths: list[Any] = []
        self._unused: set[str] = set()  # keys whose state was loaded, and has had no step since
        self._state = assemble(0, {}, {}, {}, ())

    @property
    def steps(self) -> Array:
        return self._state["step"]

    def refit(self, old: Optimizer, new: Optimizer) -> None:
        """Note a change of optimizer, after which the rules may need other slots."""
        forms = [[m._split[0] for m in opt._walk() if isinstance(m, Rule)] for opt in (old, new)]
        if forms[0] != forms[1] or any(member._takes_any_change() for member in new._walk()):
            for entry in self._entries.values():
                entry.fitted = False

    def apply(
        self,
        opt: Optimizer,
        variables: Sequence[Variable],
        grads: Sequence[Any],
        overrides: Overrides = None,
        values: Sequence[Array] | None = None,
    ) -> list[Array]:
        """Update the variables in one step, and return their new values.

        Args:
            values: Arrays to update in place of the variables, which are then left alone.
        """
        entries = self._look_up(variables, grads)
        keys = [entry.key for entry in entries]
        pairs = list(zip(entries, variables, strict=True))
        arrays = [e.access.read(v) for e, v in pairs] if values is None else values
        grads = [
            grad
            if entry.fitted and entry.access is ARRAY and backend_of(grad) is not None
            else _variables.checked_gradient(grad, variable, entry.access, parameter(entry.key))
            for (entry, variable), grad in zip(pairs, grads, strict=True)
        ]
        state = self._state
        unfitted = [position for position, entry in enumerate(entries) if not entry.fitted]
        if unfitted:
            picked = ([items[i] for i in unfitted] for items in (entries, variables, arrays))
            state = self._with(self._fitted(opt, overrides, *picked))
        if overrides is not None or not isinstance(opt, Rule):
            chosen = [opt if overrides is None else overrides[id(v)] for v in variables]
            opt = _Routed(base=opt, names=[entry.name for entry in entries], chosen=chosen)
        params = dict(zip(keys, arrays, strict=True))
        named_grads = dict(zip(keys, grads, strict=True))
        params, self._state = _engine.step(opt, params, named_grads, state, inplace=True)
        for position in unfitted:
            self._remember(*pairs[position])
        self._unused.difference_update(keys)
        for entry, variable in pairs if values is None else ():
            entry.access.write(variable, params[entry.key])
        return list(params.values())

    def export(self, opt: Optimizer, tree: Tree, overrides: Overrides = None) -> State:
        """Return a copy of the state of the variables in `tree`, under their names there."""
        names, variables, entries, arrays = self._open(tree, overrides)
        fitted = self._fitted(opt, overrides, entries, variables, arrays)
        parts = {
            name: fitted[e.key] for name, e in zip(names, entries, strict=True) if e.key in fitted
        }

        def copy(x: Array) -> Array:
            return owner(x, "a slot").copy(x)

        return assemble(
            int(self.steps),
            {name: part.updates for name, part in parts.items()},
            {name: {k: copy(x) for k, x in part.slots.items()} for name, part in parts.items()},
            {name: copy(p.residual) for name, p in parts.items() if p.residual is not None},
            arrays,
        )

    def load(self, opt: Optimizer, tree: Tree, state: State, overrides: Overrides = None) -> None:
        """Copy `state` in for the variables in `tree`, once all of it has been checked."""
        check_layout(state)
        names, variables, entries, arrays = self._open(tree, overrides)
        if stray := next(([name] for name in state["slots"] if name not in names), None):
            what, hint = parameter(stray[0]), suggest(stray[0], names)
            raise ValueError(f"the state has {what}, which is not among the variables.{hint}")
        step, counts = int(state["step"]), {n: int(c) for n, c in counts_by_name(state).items()}
        if (least := min([step, *counts.values()])) < 0:
            raise ValueError(f"the state's counts must not be negative, found {least}")
        parts = {}
        for name, variable, entry, array in zip(names, variables, entries, arrays, strict=True):
            if (fresh := self._fresh(opt, overrides, entry, variable, array)) is not None:
                loaded = restored(state, name, array, fresh.slots, fresh.residual)
                parts[entry.key] = _Part(counts[name], *loaded)
        self._state = self._with(parts, step=step)
        self._unused |= parts.keys()
        for entry, variable in zip(entries, variables, strict=True):
            self._remember(entry, variable)

    # Who is who

    def _look_up(self, variables: Sequence[Variable], grads: Sequence[Any] = ()) -> list[_Entry]:
        if self._deaths or (self._pinned and any(e.reference() is None for e in self._pinned)):
            self._forget_the_dead()
        ids = list(map(id, variables))
        entries: list[Any] = list(map(self._entries.get, ids))
        if not all(entries):
            taken = {entry.key for entry in self._entries.values()}
            numbers = count()
            known = {_variables.memory_of(e.reference()) for e in self._entries.values()} - {None}
            for position, variable in enumerate(variables):
                if entries[position] is None:
                    label = f"the variable at position {position}"
                    if grads and id(grads[position]) in self._entries:
                        raise _variables.swapped(label)
                    if grads:
                        _variables.refuse_swapped(grads[position], variable, label)
                    entries[position] = _new_entry(variable, label, taken, numbers)
                    if known and _variables.memory_of(variable) in known:
                        raise ValueError(
                            f"{label} is another object over the memory of a known variable, and "
                            f"would start without its state. {_SAME_OBJECT}"
                        )
        if len(set(ids)) < len(ids):
            twice = entries[ids.index(Counter(ids).most_common(1)[0][0])]
            raise ValueError(f"{parameter(twice.key)} is listed twice")
        return entries

    def _open(
        self, tree: Tree, overrides: Overrides
    ) -> tuple[list[str], list[Variable], list[_Entry], list[Array]]:
        named = _variables.by_name(tree)
        for name, variable in named.items():
            if overrides is not None and id(variable) not in overrides:
                raise ValueError(f"{parameter(name)} is not one of this optimizer's")
        variables = list(named.values())
        entries = self._look_up(variables)
        arrays = [entry.access.read(v) for entry, v in zip(entries, variables, strict=True)]
        return list(named), variables, entries, arrays

    def _remember(self, entry: _Entry, variable: Variable) -> None:
        entry.fitted = entry.key in self._state["slots"]
        if id(variable) not in self._entries:
            try:
                entry.reference = weakref.ref(variable, self._deaths.append)
            except TypeError:
                entry.reference = _Pin.of(variable)
                self._pinned.append(entry)
            if (base := _variables.base_of(variable)) is not None:
                entry.base = weakref.ref(base)
            self._entries[id(variable)] = entry

    def _forget_the_dead(self) -> None:
        """Runs before any look-up, since a new variable may have a dead one's id."""
        self._deaths.clear()
        old, counts = self._entries.values(), counts_by_name(self._state)
        self._entries = {i: e for i, e in self._entries.items() if e.reference() is not None}
        self._pinned = [e for e in self._entries.values() if isinstance(e.reference, _Pin)]
        alive = {entry.key for entry in self._entries.values()}
        self._state = self._with(dict.fromkeys(self._state["slots"].keys() - alive))
        views = [e.key for e in old if e.key not in alive and e.base() is not None]
        lost = any(counts.get(key) == 1 or key in self._unused for key in views)
        self._unused &= alive
        if lost:
            warnings.warn(
                "a view of a live array was given a state and then dropped, and the state with it. "
                + _SAME_OBJECT,
                RuntimeWarning,
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        # A copy or pickle of a model together with its optimizer keeps the two connected.
        self._forget_the_dead()
        held = [(e.key, e.name, e.reference()) for e in self._entries.values()]
        return {"precision": self._precision, "state": self._state, "variables": held}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Store.__init__(self, saved["precision"])
        self._state = saved["state"]
        for key, name, variable in saved["variables"]:
            self._remember(_Entry(key, name, _variables.access_to(variable, key)), variable)
            self._entries[id(variable)].fitted = False

    # The state, by parts

    def _parts(self) -> dict[str, _Part]:
        slots, residuals = self._state["slots"], self._state.get("residuals", {})
        counts = counts_by_name(self._state)
        return {key: _Part(counts[key], slots[key], residuals.get(key)) for key in slots}

    def _with(self, changes: Mapping[str, _Part | None], step: int | None = None) -> State:
        """Return the state with some parts replaced, or removed for None."""
        if not changes and step is None:
            return self._state
        parts = {key: p for key, p in {**self._parts(), **changes}.items() if p is not None}
        return assemble(
            int(self.steps) if step is None else step,
            {key: part.updates for key, part in parts.items()},
            {key: part.slots for key, part in parts.items()},
            {key: part.residual for key, part in parts.items() if part.residual is not None},
            (),
        )

    def _fresh(
        self, opt: Optimizer, overrides: Overrides, entry: _Entry, variable: Variable, array: Array
    ) -> _Part | None:
        owner(array, parameter(entry.key))
        member = opt if overrides is None else overrides[id(variable)]
        assert isinstance(member, PerArray)
        if (rule := member._assign([entry.name], [array])[0]) is None:
            return None
        state = _engine.init(
            rule,
            {entry.key: array},
            state=assemble(int(self.steps), {}, {}, {}, ()),
            **self._precision.options(array),
        )
        return _Part(0, state["slots"][entry.key], state.get("residuals", {}).get(entry.key))

    def _fitted(
        self, opt: Optimizer, overrides: Overrides, *columns: list[Any]
    ) -> dict[str, _Part]:
        """Given entries, variables and arrays, return the parts that their rules need."""
        held, parts = self._parts(), {}
        for entry, variable, array in zip(*columns, strict=True):
            old = held.get(entry.key)
            new = old if entry.fitted else self._fresh(opt, overrides, entry, variable, array)
            if new is not None and old is not None:
                new = old._replace(slots={k: old.slots.get(k, x) for k, x in new.slots.items()})
            if new is not None:
                parts[entry.key] = new
        return parts


def _new_entry(variable: Variable, label: str, taken: set[str], numbers: Iterator[int]) -> _Entry:
    access = _variables.access_to(variable, label)
    key = name = access.name(variable)
    while not key or key in taken:
        key = f"{name}#{next(numbers)}"
    taken.add(key)
    return _Entry(key, name, access)
