"""torch's state seen as the core's, at a cost per step that involves no tensor operation."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from itertools import repeat
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
        state: What the core steps. It is complete at first, and again after `reopen`.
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
        self._names, self._compensated = list(slots), list(residuals)
        self._slot_names = list(map(tuple, slots.values()))
        self._complex = [m.name for m, _ in self._unpublished if m.param.is_complex()]
        self._counts = np.asarray(self.state["counts"])
        # With room for one more step. Past float32's range, `reopen` asks for a wider ledger.
        largest = int(self._counts.max(initial=0))
        self._shown = self._counts.astype(count_dtype(largest + 1))
        self._headroom = EXACT_IN_FLOAT32 - largest if self._shown.itemsize == 4 else LARGEST

    def reopen(self, entries: Mapping[Tensor, Entry]) -> bool:
        """Make `state` complete, or return False if `entries` are not as `publish` left them."""
        if self._unpublished is not None or self._headroom <= 0:
            return False
        if not same(list(entries), self._owners):
            return False
        values = [*entries.values(), {}]
        try:
            copies = list(map(dict.copy, map(values.__getitem__, self._positions)))
        except TypeError:  # an entry is no longer a dict
            return False
        if list(map(len, copies)) != self._sizes or not self._take_counts(copies):
            return False
        slots = dict(zip(self._names, copies, strict=True))
        self.state["slots"] = slots
        if self._compensated:
            self.state["residuals"] = {n: slots[n].pop(RESIDUAL, None) for n in self._compensated}
        for name, slot_names in self._irregular.items():
            slots[name] = {slot: slots[name].get(key_of(slot)) for slot in slot_names}
        return True

    def _take_counts(self, copies: list[Entry]) -> bool:
        """Remove each "step", and tell whether all counts are still what the core has."""
        if not self._counted:  # torch's SGD starts again from a buffer that is set to None
            return not any(x is None for entry in copies for x in entry.values())
        return (
            same(list(map(dict.pop, copies, repeat("step"), repeat(None))), self._steps)
            and list(map(Tensor.data_ptr, self._steps)) == self._addresses
            and self._shown.tobytes() == self._shown_bytes
        )

    def real(self, model: Model, grads: list[Tensor]) -> tuple[Model, list[Tensor]]:
        """Put real views in place of complex slots, and return such parameters and gradients."""
        if not self._complex:
            return model, grads
        params = dict(zip(model.names, model.params, strict=True))
        by_name = dict(zip(model.names, grads, strict=True))
        for name in filter(params.__contains__, self._complex):
            params[name], by_name[name] = as_real(params[name]), as_real(by_name[name])
            slots = self.state["slots"][name]
            slots.update({slot: as_real(x) for slot, x in slots.items()})
        return Model.of(params), list(by_name.values())

    def has_advanced(self) -> bool:
        """Tell whether the core has taken a step that `publish` has not seen."""
        return bool((self._counts != self._shown).any())

    def publish(self, entries: MutableMapping[Tensor, Entry]) -> None:
        """Bring `entries` up to date with the core's state, and let go of their tensors."""
        if self._unpublished is not None:
            self._install(self._unpublished, entries)
        self._unpublished = None
        self._shown[:] = self._counts
        self._shown_bytes = self._shown.tobytes()
        self._headroom -= 1
        self.state = {"step": self.state["step"], "counts": self.state["counts"]}

    def _install(
        self, new: list[tuple[Member, Entry]], entries: MutableMapping[Tensor, Entry]
    ) -> None:
        # Each "step" is a window on one vector, so that one assignment updates them all.
        names = sorted(self._names) if self._counted else []
        steps = {name: torch.from_numpy(self._shown[i, ...]) for i, name in enumerate(names)}
        for member, held in new:
            if entry := ({"step": steps[member.name]} if steps else {}) | held:
                entries.setdefault(member.param, {}).update(entry)
        self._steps = [steps[name] for name in self._names if steps]
        self._addresses = list(map(Tensor.data_ptr, self._steps))

        self._owners = list(entries)
        position = {id(owner): i for i, owner in enumerate(self._owners)}
        self._positions = [position.get(id(member.param), -1) for member, _ in new]
        found = [entries.get(member.param, {}) for member, _ in new]
        self._sizes = list(map(len, found))
        # Most entries are the core's slots and a count. These have other keys too.
        self._irregular = {
            member.name: slots
            for (member, held), slots, entry in zip(new, self._slot_names, found, strict=True)
            if len(entry) > len(held) + self._counted or tuple(map(key_of, slots)) != slots
        }


def same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    """Compare by identity, since `==` on tensors is slow and elementwise."""
    return len(these) == len(those) and all(map(is_, these, those))
