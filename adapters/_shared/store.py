"""State that follows each variable by its identity, for optimizers that keep their own."""

import sys
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, TypeAlias

from xpoptim import Optimizer, Rule
from xpoptim._backends import backend_of, require_array
from xpoptim._host import (
    Hosted,
    Stepper,
    Storage,
    bind,
    eval_weights,
    is_per_array,
    renamed,
    require_optimizer,
    warn_of_unmatched,
)
from xpoptim._state.layout import pack, unpack
from xpoptim._util.lists import pick
from xpoptim._util.messages import parameter
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array, State, Tree
from xpoptim.adapters._shared import variables as _variables
from xpoptim.adapters._shared.variables import ARRAY, Access, Variable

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
    position: int
    reference: Callable[[], Variable] = lambda: None
    base: Callable[[], Any] = lambda: None  # the array of which it is a view
    fitted: bool = False  # whether its slots are those that its rule now needs


@stored("VariableStore")
class Store:
    """One state for all the variables seen so far, with its counters on the host.

    Nothing is recorded until a step has succeeded. The variables are not kept alive, unless the
    optimizer needs the whole model: that is then every one of them.
    """

    def __init__(self, opt: Optimizer, storage: Storage) -> None:
        whole = not is_per_array(require_optimizer(opt))
        self.__setstate__({"precision": storage, "state": None, "variables": [], "whole": whole})

    def __getstate__(self) -> dict[str, Any]:
        # A copy or pickle of a model together with its optimizer keeps the two connected.
        self._forget_the_dead()
        held = [(e.key, e.name, e.reference()) for e in self._entries.values()]
        fixed = {"precision": self._storage, "whole": self._whole}
        return fixed | {"state": self._state, "variables": held}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._storage: Storage = saved["precision"]
        self._whole: bool = saved.get("whole", False)
        self._stepper: Stepper | None = None
        self._held: Any = saved["state"]  # the stepper's list of arrays, while there is a stepper
        self._entries: dict[int, _Entry] = {}
        self._pinned: list[_Entry] = []
        self._deaths: list[Any] = []
        self._evaluating = False
        self._unused: set[str] = set()  # keys whose state was loaded, and has had no step since
        for position, (key, name, variable) in enumerate(saved["variables"]):
            entry = _Entry(key, name, _variables.access_to(variable, key), position)
            self._remember(None, [entry], [variable])

    @property
    def _state(self) -> Any:
        """The state under the variables' keys, or None before there is any."""
        return self._held if self._stepper is None else self._stepper.export(self._held)

    @property
    def variables(self) -> list[Variable]:
        return [x for entry in self._entries.values() if (x := entry.reference()) is not None]

    @property
    def steps(self) -> Array:
        return (self._state or {}).get("step", 0)

    @property
    def grad_norm(self) -> Any:
        return self._stepper and self._stepper.grad_norm

    def hosted(self, opt: Optimizer, tree: Tree, overrides: Overrides = None) -> Hosted:
        stepper, entries, variables, params = self._open(opt, tree, overrides)
        overrides = overrides or dict.fromkeys(map(id, variables), opt)
        in_order = [replace(entry, position=i) for i, entry in enumerate(entries)]
        rules = self._overruled(overrides, in_order, variables, params)
        named = dict(zip(stepper.names, params, strict=True))
        return Hosted(opt, named, self._storage, rules=None if self._whole else rules)

    def refit(self, old: Optimizer, new: Optimizer) -> None:
        """Note a change of optimizer, after which the rules may need other slots."""
        keys = [[m._template.key for m in opt._walk() if isinstance(m, Rule)] for opt in (old, new)]
        if keys[0] != keys[1] or any(member._takes_any_change() for member in new._walk()):
            for entry in () if self._whole else self._entries.values():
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
        self._refuse_while_evaluating()
        entries, added = self._look_up(variables, grads)
        params: list[Array] = [None] * (len(self._entries) + len(added))
        given, fitted = list(params), True
        for i, (entry, variable, grad) in enumerate(zip(entries, variables, grads, strict=True)):
            params[entry.position] = entry.access.read(variable) if values is None else values[i]
            if not (entry.fitted and entry.access is ARRAY and backend_of(grad) is not None):
                label, fitted = parameter(entry.key), fitted and entry.fitted
                grad = _variables.checked_gradient(grad, variable, entry.access, label)
            given[entry.position] = grad
        for entry in self._entries.values() if self._whole else ():
            if params[entry.position] is None:
                params[entry.position] = entry.access.read(entry.reference())

        rules = self._overruled(overrides, entries, variables, params)
        if fitted and self._stepper is not None:
            stepper, arrays = self._stepper, self._held
            stepper.assign(opt, params, rules)
        else:
            everyone, state = [*self._entries.values(), *added], self._state
            warn_of_unmatched(opt, [entry.name for entry in everyone if state is None])
            stepper = self._bind(opt, [entry.key for entry in everyone], everyone, params, rules)
            is_same = self._whole and not added and state is not None
            arrays = stepper.borrow(state) if is_same else stepper.init(params, state)

        def keep(new: Sequence[Array], arrays: Sequence[Array]) -> None:
            is_new, self._stepper, self._held = stepper is not self._stepper, stepper, arrays
            if is_new:
                self._remember(opt, entries, variables)
            if self._unused:
                self._unused.difference_update(entry.key for entry in entries)
            for entry, variable in zip(entries, variables, strict=True) if values is None else ():
                entry.access.write(variable, new[entry.position])

        new = stepper.step(params, given, arrays, "inplace", keep)[0]
        return [new[entry.position] for entry in entries]

    def _refuse_while_evaluating(self) -> None:
        if self._evaluating:
            raise RuntimeError("cannot step while the variables hold the weights to evaluate")

    @contextmanager
    def evaluating(self, opt: Optimizer, overrides: Overrides = None) -> Iterator[None]:
        """Let the variables hold the weights to evaluate, and then put back what they held."""
        with ExitStack() as undo:
            undo.callback(setattr, self, "_evaluating", self._evaluating)
            self._forget_the_dead()
            swaps = [] if self._evaluating or not self._state else self._swaps(opt, overrides)
            self._evaluating = True
            while swaps:
                variable, access, weights = swaps.pop()
                backend = require_array(weights, "a parameter")
                with backend.untracked():
                    training = backend.copy(access.read(variable))
                undo.callback(_variables.assign, variable, access, training)
                _variables.assign(variable, access, weights)
            yield

    def _swaps(self, opt: Any, overrides: Overrides) -> list[tuple[Variable, Access, Array]]:
        """List the variables that have other weights to evaluate, with those."""
        entries = list(self._entries.values())
        variables = [entry.reference() for entry in entries]
        params = {e.key: e.access.read(v) for e, v in zip(entries, variables, strict=True)}
        if self._whole:
            weights = opt.eval_params(params, self._state)
        else:
            arrays, (step, records) = list(params.values()), unpack(self._state)
            rules = self._overruled(overrides, entries, variables, arrays)
            rules = rules or opt._assign([entry.name for entry in entries], arrays)
            weights = params | {
                key: eval_weights(rule, key, params[key], records[key], step)
                for key, rule in zip(params, rules, strict=True)
                if rule is not None and key in records
            }
        pairs = zip(entries, variables, strict=True)
        return [
            (v, e.access, weights[e.key]) for e, v in pairs if weights[e.key] is not params[e.key]
        ]

    def borrow(self, opt: Optimizer, names: Mapping[int, str]) -> State | None:
        """Return the state with its very slots, under a name for each variable's `id`."""
        keys = {entry.key: names[i] for i, entry in self._entries.items()}
        return self._state and renamed(opt, self._state, keys)

    def export(self, opt: Optimizer, tree: Tree, overrides: Overrides = None) -> State:
        """Return a copy of the state of the variables in `tree`, under their names there."""
        stepper, entries, _, params = self._open(opt, tree, overrides, cpu_counts=False)
        names = {entry.key: name for entry, name in zip(entries, stepper.names, strict=True)}
        state = self._state and renamed(opt, self._state, names)
        if not self._whole or state is None or len(entries) > len(self._entries):
            state = stepper.export(stepper.init(params, state))
        return stepper.export(stepper.load(state, params))

    def load(self, opt: Optimizer, tree: Tree, state: State, overrides: Overrides = None) -> None:
        """Copy `state` in for the variables in `tree`, once all of it has been checked."""
        stepper, entries, variables, params = self._open(opt, tree, overrides)
        keys = {name: entry.key for entry, name in zip(entries, stepper.names, strict=True)}
        state = renamed(opt, stepper.export(stepper.load(state, params, convert=True)), keys)
        if not self._whole:
            step, records = unpack(state)
            self._unused |= records.keys()
            state = pack(step, (unpack(self._state)[1] if self._state else {}) | records)
        self._replace(state)
        self._remember(opt, entries, variables)

    def _replace(self, state: State) -> None:
        self._stepper, self._held = None, state

    def _bind(
        self,
        opt: Optimizer,
        names: Sequence[str],
        entries: Sequence[_Entry],
        params: Sequence[Array],
        rules: list[Rule | None] | None,
        cpu_counts: bool = True,
    ) -> Stepper:
        options: dict[str, Any] = {"storage": self._storage, "cpu_counts": cpu_counts}
        return bind(opt, names, params, rules=rules, aliases=[e.name for e in entries], **options)

    def _overruled(
        self,
        overrides: Overrides,
        entries: Sequence[_Entry],
        variables: Sequence[Variable],
        params: Sequence[Array],
    ) -> list[Rule | None] | None:
        """Return a rule for each of `params`, which are in the positions of the entries."""
        if overrides is None:
            return None
        if self._whole and len(set(map(id, overrides.values()))) > 1:
            raise ValueError("an optimizer of the whole model takes only one parameter group")
        shares: dict[int, list[int]] = defaultdict(list)
        for i, variable in enumerate(() if self._whole else variables):
            shares[id(overrides[id(variable)])].append(i)
        rules: list[Rule | None] = [None] * len(params)
        for share in shares.values():
            opt: Any = overrides[id(variables[share[0]])]
            names = [entries[i].name for i in share]
            positions = [entries[i].position for i in share]
            for i, rule in zip(positions, opt._assign(names, pick(params, positions)), strict=True):
                rules[i] = rule
        return rules

    # Who is who

    def _look_up(
        self, variables: Sequence[Variable], grads: Sequence[Any] = ()
    ) -> tuple[list[_Entry], list[_Entry]]:
        """Return each variable's entry, and those of them that are new and not yet recorded."""
        if self._deaths or (self._pinned and any(e.reference() is None for e in self._pinned)):
            self._forget_the_dead()
        ids = list(map(id, variables))
        entries: list[Any] = list(map(self._entries.get, ids))
        added: list[_Entry] = []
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
                    added.append(entries[position])
                    if known and _variables.memory_of(variable) in known:
                        raise ValueError(
                            f"{label} is another object over the memory of a known variable, and "
                            f"would start without its state. {_SAME_OBJECT}"
                        )
        if len(set(ids)) < len(ids):
            twice = entries[ids.index(Counter(ids).most_common(1)[0][0])]
            raise ValueError(f"{parameter(twice.key)} is listed twice")
        return entries, added

    def _open(
        self, opt: Optimizer, tree: Tree, overrides: Overrides, cpu_counts: bool = True
    ) -> tuple[Stepper, list[_Entry], list[Variable], list[Array]]:
        """Return a stepper for the variables of `tree`, under their names there."""
        named = _variables.by_name(tree)
        for name, variable in named.items():
            if overrides is not None and id(variable) not in overrides:
                raise ValueError(f"{parameter(name)} is not one of this optimizer's")
        variables = list(named.values())
        entries, added = self._look_up(variables)
        if self._whole and len(entries) < (size := len(self._entries) + len(added)):
            raise ValueError(f"expected all {size} variables of the model, found {len(entries)}")
        params = [entry.access.read(v) for entry, v in zip(entries, variables, strict=True)]
        in_order = [replace(entry, position=i) for i, entry in enumerate(entries)]
        rules = self._overruled(overrides, in_order, variables, params)
        stepper = self._bind(opt, list(named), entries, params, rules, cpu_counts)
        return stepper, entries, variables, params

    def _remember(
        self, opt: Optimizer | None, entries: Sequence[_Entry], variables: Sequence[Variable]
    ) -> None:
        may_thaw = opt is None or any(member._takes_any_change() for member in opt._walk())
        slots = self._state["slots"] if opt and may_thaw and not self._whole else ()
        for entry, variable in zip(entries, variables, strict=True):
            entry.fitted = not may_thaw or entry.key in slots
            if id(variable) in self._entries:
                continue
            self._entries[id(variable)] = entry
            if self._whole:
                entry.reference = partial(lambda held: held, variable)
                continue
            try:
                entry.reference = weakref.ref(variable, self._deaths.append)
            except TypeError:
                entry.reference = _Pin.of(variable)
                self._pinned.append(entry)
            if (base := _variables.base_of(variable)) is not None:
                entry.base = weakref.ref(base)

    def _forget_the_dead(self) -> None:
        """Runs before any look-up, since a new variable may have a dead one's id."""
        self._deaths.clear()
        old = self._entries.values()
        self._entries = {i: e for i, e in self._entries.items() if e.reference() is not None}
        if len(self._entries) == len(old):
            return
        self._pinned = [e for e in self._entries.values() if isinstance(e.reference, _Pin)]
        for position, entry in enumerate(self._entries.values()):
            entry.position = position
        alive, (step, records) = {e.key for e in self._entries.values()}, unpack(self._state)
        self._replace(pack(step, {key: x for key, x in records.items() if key in alive}))
        views = {e.key for e in old if e.base() is not None} & records.keys() - alive
        lost = any(records[key].updates == 1 or key in self._unused for key in views)
        self._unused &= alive
        if lost:
            warnings.warn(
                "a view of a live array was given a state and then dropped, and the state with it. "
                + _SAME_OBJECT,
                RuntimeWarning,
                stacklevel=2,
            )


def _new_entry(variable: Variable, label: str, taken: set[str], numbers: Iterator[int]) -> _Entry:
    access = _variables.access_to(variable, label)
    key = name = access.name(variable)
    while not key or key in taken:
        key = f"{name}#{next(numbers)}"
    taken.add(key)
    return _Entry(key, name, access, len(taken) - 1)
