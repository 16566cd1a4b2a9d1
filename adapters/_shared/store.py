"""State that follows each variable by its identity, for optimizers that keep their own."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import xpoptim as xo
from xpoptim import host
from xpoptim._util.messages import parameter
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array, State, Tree
from xpoptim.adapters._shared import variables as _variables
from xpoptim.adapters._shared.parked import Parked, signature
from xpoptim.adapters._shared.registry import Entry, Registry, checksum
from xpoptim.adapters._shared.variables import ARRAY, Variable
from xpoptim.host import Binding, Group, Storage, arrays


class Rules(NamedTuple):
    """The optimizer, and each variable's own group by `id`, where there are several."""

    group: Group
    own: Mapping[int, Group] | None = None

    def of(self, ids: Sequence[int]) -> list[Group | None] | None:
        return None if self.own is None else list(map(self.own.get, ids))


@stored("VariableStore")
class Store:
    """One state for all the variables seen so far, with its counters in NumPy's arrays.

    Nothing is recorded until a step has succeeded. The variables are not kept alive, unless the
    optimizer needs the whole model: that is then every one of them.
    """

    def __init__(self, storage: Storage, is_whole: bool) -> None:
        self.__setstate__({"precision": storage, "state": None, "variables": [], "whole": is_whole})

    def __getstate__(self) -> dict[str, Any]:
        # A copy or pickle of a model together with its optimizer keeps the two connected.
        self.refuse_to_save()
        self._gather()
        held = [(e.key, e.name, e.reference()) for e in self._entries.values()]
        fixed = {"precision": self._storage, "whole": self._whole}
        return fixed | {"state": self._state, "variables": held}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._storage: Storage = saved["precision"]
        self._whole: bool = saved.get("whole", False)
        self._full_call: Rules | None = None  # those of the last step, if it had every variable
        self.binding: Binding | None = None  # that of the last step
        self._held: Any = saved["state"]  # the binding's list of arrays, while there is a binding
        self._entries = Registry(keeps_alive=self._whole)
        self.is_evaluating = False
        self.is_swapped = False  # whether the state belongs to weights that have been taken out
        self._parked = Parked()
        for position, (key, name, variable) in enumerate(saved["variables"]):
            entry = Entry(key, name, _variables.access_to(variable, key), position)
            self._entries.record(entry, variable)

    @property
    def _state(self) -> Any:
        """The state under the variables' keys, or None before there is any."""
        return self._held if self.binding is None else self.binding.export(self._held)

    def _replace(self, state: State) -> None:
        self.binding, self._held = None, state

    @property
    def variables(self) -> list[Variable]:
        return [x for entry in self._entries.values() if (x := entry.reference()) is not None]

    @property
    def steps(self) -> Array:
        return (self._state or {}).get("step", 0)

    @property
    def grad_norm(self) -> Any:
        return self.binding and self.binding.grad_norm

    # Stepping

    def apply(
        self,
        rules: Rules,
        variables: Sequence[Variable],
        grads: Sequence[Any],
        values: Sequence[Array] | None = None,
    ) -> list[Array]:
        """Update the variables in one step, and return their new values.

        Args:
            values: Arrays to update in place of the variables, which are then left alone.
        """
        self._refuse_while_evaluating()
        entries, added = self._look_up(variables, grads)
        size = len(entries)
        if values is None and not self._whole and rules.group.keeps_time:
            entries, variables, grads = self._with_absent(entries, variables, grads)
        if "paddle" in sys.modules and _read_factors(rules, entries, variables):
            self._replace(self._state)  # a binding's factors are fixed
        everyone = self._entries | added if added else self._entries
        groups = rules.of(list(map(id, variables))) or [rules.group] * len(entries)
        # A variable that is not in this call has None for both its value and its gradient.
        params: list[Array] = [None] * len(everyone)
        given, have_slots = list(params), True
        for i, (entry, variable, grad) in enumerate(zip(entries, variables, grads, strict=True)):
            params[entry.position] = entry.access.read(variable) if values is None else values[i]
            has_slots = entry.structure == groups[i].structure  # type: ignore[union-attr]
            if i < size and not (has_slots and entry.access is ARRAY and arrays.library(grad)):
                grad = _variables.check_gradient(grad, variable, entry.access, parameter(entry.key))
            given[entry.position] = grad
            have_slots &= has_slots
        for entry in self._entries.values() if self._whole else ():
            if params[entry.position] is None:
                params[entry.position] = entry.access.read(entry.reference())

        is_full = len(entries) == len(everyone)
        if have_slots and self.binding is not None:
            binding, held = self.binding, self._held
            # Rules are chosen for the variables of a call, which usually are all, as last time.
            if not (is_full and self._full_call == rules and not rules.group.has_selector):
                binding.assign(rules.group, rules.of(list(everyone)))
        else:
            if (state := self._state) is None:
                host.check_patterns(rules.group.opt, [entry.name for entry in everyone.values()])
            binding = self._bind(rules, [e.key for e in everyone.values()], everyone, params)
            if not self._whole or added or state is None:
                state = binding.complete(params, state)
            held = binding.borrow(state)

        def keep(new: Sequence[Array], held: Sequence[Array]) -> None:
            is_new, self.binding, self._held = binding is not self.binding, binding, held
            self._full_call = rules if is_full else None
            if is_new:
                self._record_step(entries, variables, groups)
            for entry, variable in zip(entries, variables, strict=True) if values is None else ():
                entry.access.write(variable, new[entry.position])

        self._full_call = None
        binding.refresh(params)
        new = binding.step_flat(params, given, held, keep)[0]
        return [new[entry.position] for entry in entries[:size]]

    def _with_absent(
        self, entries: list[Entry], variables: Sequence[Variable], grads: Sequence[Any]
    ) -> tuple[list[Entry], list[Variable], list[Any]]:
        """Add the known variables that a call leaves out. A wrapper's time passes for them too."""
        keys = {entry.key for entry in entries}
        entries, variables, grads = list(entries), list(variables), list(grads)
        for entry in self._entries.values():
            if entry.key not in keys and (variable := entry.reference()) is not None:
                entries.append(entry)
                variables.append(variable)
                grads.append(None)
        return entries, variables, grads

    def _record_step(
        self, entries: list[Entry], variables: Sequence[Variable], groups: Any
    ) -> None:
        with_slots = () if self._whole else self._state["slots"]
        may_thaw = {group: group.has_selector and not self._whole for group in set(groups)}
        self._record_all(entries, variables)
        for entry, group in zip(entries, groups, strict=True):
            is_settled = entry.key in with_slots or not may_thaw[group]
            entry.structure = group.structure if is_settled else None

    def _refuse_while_evaluating(self) -> None:
        if self.is_evaluating:
            raise RuntimeError("cannot step while the variables hold the weights to evaluate")

    def refuse_to_save(self) -> None:
        """Raise if a checkpoint would have the weights to evaluate, and not those to train."""
        if self.is_swapped:
            raise RuntimeError(
                "cannot save an optimizer inside evaluating(): the run would resume from the "
                "weights to evaluate. Save the model alone here, and the optimizer outside"
            )

    @contextmanager
    def evaluating(self, rules: Rules) -> Iterator[None]:
        """Let the variables hold the weights to evaluate, and then put back what they held."""
        self._gather()
        if self._parked and rules.group.has_eval_weights:
            raise ValueError(
                "some variables were last passed as objects that have gone since, and so cannot "
                "be given the weights to evaluate. Keep the views that you pass. With mlx.nn, "
                "evaluate after apply_gradients, and before the next gradient."
            )
        named = {entry.key: entry.reference() for entry in self._entries.values()}
        binding, entries, params = self._open(rules, named)

        def write(position: int, value: Array) -> None:
            entries[position].access.assign(named[entries[position].key], value)

        was_evaluating, state = self.is_evaluating, self._state
        if state and not was_evaluating:
            binding.eval(params, state, write)
            self.is_swapped = bool(binding.training)
        self.is_evaluating = True
        try:
            yield
        finally:
            self.is_evaluating = was_evaluating
            params = [entry.access.read(named[entry.key]) for entry in entries]
            restarted = binding.train(params, state, write)
            if restarted is not state and self.is_swapped:  # a loaded state has its own copies
                self._replace(restarted)
            self.is_swapped &= was_evaluating

    # The state under the names of a tree of variables

    def bind(self, rules: Rules, tree: Tree) -> tuple[Binding, list[Array]]:
        binding, _, params = self._open(rules, _variables.by_name(tree))
        return binding, params

    def borrow(self, rules: Rules, names: Mapping[int, str]) -> State | None:
        """Return the state with its very slots, under a name for each variable's `id`."""
        keys = {entry.key: names[i] for i, entry in self._entries.items()}
        return self._state and host.rename_state(rules.group.opt, self._state, keys)

    def export(self, rules: Rules, tree: Tree) -> State:
        """Return a copy of the state of the variables in `tree`."""
        binding, entries, params = self._open(rules, _variables.by_name(tree), cpu_counts=False)
        names = {entry.key: name for entry, name in zip(entries, binding.names, strict=True)}
        state = self._state and host.rename_state(rules.group.opt, self._state, names)
        if not self._whole or state is None or len(entries) > len(self._entries):
            state = binding.complete(params, state)
        return binding.copy(params, state)

    def stats(self, rules: Rules, tree: Tree) -> dict[str, Any]:
        binding, entries, _ = self._open(rules, _variables.by_name(tree), cpu_counts=False)
        names = {entry.key: name for entry, name in zip(entries, binding.names, strict=True)}
        found = xo.stats(rules.group.opt, self._state or {})
        for key, norms in found.items():
            if isinstance(norms, dict):
                found[key] = {names[own]: x for own, x in norms.items() if own in names}
        return found

    def load(self, rules: Rules, tree: Tree, state: State) -> None:
        """Copy `state` in for the variables in `tree`, once all of it has been checked."""
        binding, entries, params = self._open(rules, named := _variables.by_name(tree))
        keys = {name: entry.key for entry, name in zip(entries, named, strict=True)}
        state = host.rename_state(rules.group.opt, binding.load(params, state), keys)
        if not self._whole:
            step, records = host.unpack(state)
            state = host.pack(step, (host.unpack(self._state)[1] if self._state else {}) | records)
        self._replace(state)
        self._record_all(entries, list(named.values()))
        self.is_swapped = False

    def _open(
        self, rules: Rules, named: Mapping[str, Variable], cpu_counts: bool = True
    ) -> tuple[Binding, list[Entry], list[Array]]:
        """Return a binding for some variables, with their entries and their values."""
        for name, variable in named.items():
            if rules.own is not None and id(variable) not in rules.own:
                raise ValueError(f"{parameter(name)} is not one of this optimizer's")
        entries, added = self._look_up(variables := list(named.values()))
        if self._whole and len(entries) < (size := len(self._entries) + len(added)):
            raise ValueError(f"expected all {size} variables of the model, found {len(entries)}")
        params = [entry.access.read(x) for entry, x in zip(entries, variables, strict=True)]
        by_id = dict(zip(map(id, variables), entries, strict=True))
        return self._bind(rules, list(named), by_id, params, cpu_counts), entries, params

    def _bind(
        self,
        rules: Rules,
        names: list[str],
        entries: Mapping[int, Entry],
        params: list[Array],
        cpu_counts: bool = True,
    ) -> Binding:
        factors = [{"lr": entry.rate_factor} for entry in entries.values()]
        return Binding(
            rules.group,
            dict(zip(names, params, strict=True)),
            groups=rules.of(list(entries)),
            factors=factors if any(x["lr"] != 1 for x in factors) else None,
            storage=self._storage,
            aliases=[entry.name for entry in entries.values()],
            cpu_counts=cpu_counts,
        )

    # Who is who

    def _look_up(
        self, variables: Sequence[Variable], grads: Sequence[Any] = ()
    ) -> tuple[list[Entry], dict[int, Entry]]:
        self._park(self._entries.bury())
        if "mlx.core" in sys.modules and not self._whole:
            self._set_aside_replaced(variables)
        entries, added = self._entries.look_up(variables, grads)
        if added and self._parked and self._bring_back(variables):
            return self._entries.look_up(variables)
        return entries, added

    def _record_all(self, entries: Sequence[Entry], variables: Sequence[Variable]) -> None:
        """Record the variables of a call, with what each would be known again by."""
        call = signature(variables)
        for i, (entry, variable) in enumerate(zip(entries, variables, strict=True)):
            self._entries.record(entry, variable)
            entry.place = call, i
            if entry.memory and _variables.is_borrowed(variable):
                entry.checksum = checksum(variable)

    def _park(self, dropped: Sequence[Entry]) -> None:
        if dropped:
            step, records = host.unpack(self._state)
            self._parked.add(dropped, records)
            self._replace(host.pack(step, records))

    def _set_aside_replaced(self, variables: Sequence[Variable]) -> None:
        """Park the MLX arrays that a new one may stand for, although someone still holds them."""
        if any(id(x) not in self._entries and _variables.is_value(x) for x in variables):
            given = set(map(id, variables))
            absent = [i for i, x in self._entries.items() if x.is_value and i not in given]
            self._park(self._entries.drop(absent))

    def _bring_back(self, variables: Sequence[Variable]) -> bool:
        """Give their state to those that are known from other objects. Return whether any is."""
        unknown = [i for i, x in enumerate(variables) if id(x) not in self._entries]
        if not (claimed := dict(sorted(self._parked.claim(variables, unknown).items()))):
            return False
        back = [variables[i] for i in claimed]
        entries, (step, records) = self._entries.look_up(back)[0], host.unpack(self._state)
        self._record_all(entries, back)
        keys = (entry.key for entry in entries)
        self._replace(host.pack(step, records | dict(zip(keys, claimed.values(), strict=True))))
        return True

    def _gather(self) -> None:
        """Let the entries be those of all the variables whose objects live."""
        self._park(self._entries.bury())
        self._bring_back(self._parked.alive())


def _read_factors(rules: Rules, entries: Sequence[Entry], variables: Sequence[Variable]) -> bool:
    """Note each Paddle parameter's multiple of the rate. Return whether any has changed."""
    limits = map(rules.group.settings.get, ("max_norm", "clip_norm", "clip_value"))
    clips = any(limit is not None and limit.is_on for limit in limits)
    pairs = list(zip(entries, variables, strict=True))
    factors = [_variables.rate_factor(x, clips, parameter(entry.key)) for entry, x in pairs]
    has_changed = factors != [entry.rate_factor for entry in entries]
    for entry, factor in zip(entries, factors, strict=True):
        entry.rate_factor = factor
    return has_changed
