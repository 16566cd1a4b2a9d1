"""torch's state seen as the core's, at a cost per step that involves no tensor operation."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from itertools import chain, count
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpoptim._engine.call import Held
from xpoptim._engine.counters import LARGEST
from xpoptim._engine.model import Model
from xpoptim._engine.state import assemble
from xpoptim.adapters._torch_state import (
    EXACT_IN_FLOAT32,
    RESIDUAL,
    Entry,
    Member,
    Storage,
    as_real,
    checked,
    count_dtype,
    key_of,
)


class Ledger:
    """Lends the tensors of `optimizer.state` to the core, until someone edits that state.

    Making one changes nothing: `publish` writes back what is new, once a step has succeeded.
    Between steps it holds no slot, so that a user who offloads or drops one frees its memory.

    Attributes:
        members: Every parameter of the optimizer.
        covered: For each member, whether it can be stepped without another ledger.
        state: The core's state. After the first `publish` it has only the counters.
    """

    def __init__(
        self,
        members: list[Member],
        entries: Mapping[Tensor, Entry],
        needed: Iterable[bool],
        storage: Storage,
    ) -> None:
        self.members = members
        self.covered: list[bool] = []
        self._counted = storage.counted
        self._unpublished: list[tuple[Member, Entry]] | None = []
        counts, slots, residuals = {}, {}, {}
        for member, is_needed in zip(members, needed, strict=True):
            name, param, _, rule = member
            entry = entries.get(param, {})
            self.covered.append(rule is None or is_needed or bool(entry))
            if rule is None or not self.covered[-1]:
                continue
            counts[name], wanted = checked(member, entry, storage.counted)
            keys = list(map(key_of, wanted))
            if param.element_size() == 2 and (storage.compensate or RESIDUAL in entry):
                keys.append(RESIDUAL)
            held = {key: entry[key] for key in keys if entry.get(key) is not None}
            if len(held) < len(keys):
                held = storage.new(name, param, rule) | held
            self._unpublished.append((member, held))
            slots[name] = {slot: held[key_of(slot)] for slot in wanted}
            if RESIDUAL in held:
                residuals[name] = held[RESIDUAL]

        like = [member.param for member in members[:1]]
        self.state = assemble(max(counts.values(), default=0), counts, slots, residuals, like)
        self._slot_names = {name: tuple(held) for name, held in slots.items()}
        self._compensated = set(residuals)
        self._complex = {m.name for m, _ in self._unpublished if m.param.is_complex()}
        self._survey([held for _, held in self._unpublished])
        self._values = _values_of(held for _, held in self._unpublished)
        self._counts = np.asarray(self.state["counts"])
        # With room for one more step. Past float32's range, `reopen` asks for a wider ledger.
        largest = int(self._counts.max(initial=0))
        self._shown = self._counts.astype(count_dtype(largest + 1))
        self._headroom = EXACT_IN_FLOAT32 - largest if self._shown.itemsize == 4 else LARGEST

    def _survey(self, found: list[Entry]) -> None:
        """Note where each thing is, among the values of all these entries one after another."""
        self._keys, self._sizes = _keys_of(found), list(map(len, found))
        numbers = count()
        self._places = {
            name: dict(zip(dict.keys(entry), numbers, strict=False))
            for name, entry in zip(self._slot_names, found, strict=True)
        }
        self._last: tuple[tuple[str, ...], Held] | None = None

    def reopen(self, entries: Mapping[Tensor, Entry]) -> bool:
        """Borrow the tensors again, or return False if `entries` are not as `publish` left them."""
        if self._unpublished is not None or self._headroom <= 0:
            return False
        if not same(list(entries), self._owners):
            return False
        found = list(map([*entries.values(), {}].__getitem__, self._positions))
        try:
            if _keys_of(found) != self._keys or list(map(len, found)) != self._sizes:
                return False
        except TypeError:  # an entry is no longer a dict
            return False
        self._values = _values_of(found)
        if not self._counted:  # torch's SGD starts again from a buffer that is set to None
            return not any(x is None for x in self._values)
        return (
            same(list(map(self._values.__getitem__, self._step_places)), self._steps)
            and list(map(Tensor.data_ptr, self._steps)) == self._addresses
            and self._shown.tobytes() == self._shown_bytes
        )

    def held(self, names: tuple[str, ...]) -> Held:
        """Look up these members for the core."""
        if self._last is None or self._last[0] != names:
            self._last = names, self._locate(names)
        slot_names, compensated, counted, places = self._last[1]
        arrays = map(self._values.__getitem__, places)
        return Held(
            slot_names, compensated, counted, map(as_real, arrays) if self._complex else arrays
        )

    def _locate(self, names: tuple[str, ...]) -> Held:
        """Return what `held` does, with positions in place of the arrays."""
        slot_names = tuple(self._slot_names[name] for name in names)
        places = [self._places[n][key_of(slot)] for n in names for slot in self._slot_names[n]]
        places += [self._places[name][RESIDUAL] for name in names if name in self._compensated]
        compensated = tuple(name in self._compensated for name in names)
        return Held(slot_names, compensated, tuple(self._slot_names), places)

    def real(self, model: Model, grads: list[Tensor]) -> tuple[Model, list[Tensor]]:
        """Put real views in place of complex parameters and their gradients."""
        if not self._complex:
            return model, grads
        params = dict(zip(model.names, map(as_real, model.params), strict=True))
        pairs = zip(model.names, grads, strict=True)
        return Model.of(params), [as_real(x) if name in self._complex else x for name, x in pairs]

    def has_advanced(self) -> bool:
        """Tell whether the core has taken a step that `publish` has not seen."""
        return bool((self._counts != self._shown).any())

    def publish(self, entries: MutableMapping[Tensor, Entry]) -> None:
        """Bring `entries` up to date with the core's state, and let go of their tensors."""
        if self._unpublished is not None:
            self._install(self._unpublished, entries)
            self.state = {"step": self.state["step"], "counts": self.state["counts"]}
        self._unpublished = None
        self._shown[:] = self._counts
        self._shown_bytes = self._shown.tobytes()
        self._headroom -= 1
        self._values = []

    def _install(
        self, new: list[tuple[Member, Entry]], entries: MutableMapping[Tensor, Entry]
    ) -> None:
        # Each "step" is a window on one vector, so that one assignment updates them all.
        names = sorted(self._slot_names) if self._counted else []
        steps = {name: torch.from_numpy(self._shown[i, ...]) for i, name in enumerate(names)}
        for member, held in new:
            if entry := ({"step": steps[member.name]} if steps else {}) | held:
                entries.setdefault(member.param, {}).update(entry)
        self._steps = [steps[name] for name in self._slot_names if steps]
        self._addresses = list(map(Tensor.data_ptr, self._steps))

        self._owners = list(entries)
        position = {id(owner): i for i, owner in enumerate(self._owners)}
        self._positions = [position.get(id(member.param), -1) for member, _ in new]
        self._survey([entries.get(member.param, {}) for member, _ in new])
        self._step_places = [places["step"] for places in self._places.values() if steps]


def _keys_of(entries: Iterable[Entry]) -> list[str]:
    return list(chain.from_iterable(map(dict.keys, entries)))


def _values_of(entries: Iterable[Entry]) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, entries)))


def same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    """Compare by identity, since `==` on tensors is slow and elementwise."""
    return len(these) == len(those) and all(map(is_, these, those))
