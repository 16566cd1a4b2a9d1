"""torch's state seen as the core's, at a cost per step that involves no tensor operation."""

from collections.abc import Iterable, Mapping, MutableMapping
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpoptim._engine.counters import LARGEST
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
        contents = _contents(entries)
        # A new slot at an old one's id does no harm, since the slots are read from `contents`.
        if (
            list(map(id, contents)) != self._ids
            or self._shown.tobytes() != self._shown_bytes
            or list(map(Tensor.data_ptr, self._steps)) != self._addresses
        ):
            return False
        tensors = map(contents.__getitem__, self._positions)
        slots = map(dict, map(zip, self._slot_names, repeat(tensors)))
        self.state["slots"] = dict(zip(self._names, slots, strict=True))
        if self._compensated:
            self.state["residuals"] = dict(zip(self._compensated, tensors, strict=True))
        return True

    def real(self, params: dict[str, Tensor], grads: dict[str, Any]) -> dict[str, Tensor]:
        """Put real views in place of complex slots and gradients, and return such parameters."""
        views = {}
        for name in filter(params.__contains__, self._complex):
            views[name], grads[name] = as_real(params[name]), as_real(grads[name])
            slots = self.state["slots"][name]
            slots.update({slot: as_real(x) for slot, x in slots.items()})
        return params | views if views else params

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
        self._steps = list(steps.values())
        self._addresses = list(map(Tensor.data_ptr, self._steps))
        self._ids = list(map(id, _contents(entries)))

        places = [(id(param), key) for param, entry in _entries(entries) for key in entry]
        position = {place: i for i, place in enumerate(places)}
        lent = [
            (id(member.param), key_of(slot))
            for (member, _), slots in zip(new, self._slot_names, strict=True)
            for slot in slots
        ]
        lent += [(id(member.param), RESIDUAL) for member, held in new if RESIDUAL in held]
        self._positions = list(map(position.__getitem__, lent))


def _entries(state: Mapping[Tensor, Any]) -> list[tuple[Tensor, Mapping[str, Any]]]:
    """Leave out the values that some tools keep beside the entries."""
    return [(param, entry) for param, entry in state.items() if isinstance(entry, Mapping)]


def _contents(state: Mapping[Tensor, Entry]) -> list[Any]:
    """List the values in every entry, then the entries and their parameters."""
    try:
        values = list(chain.from_iterable(map(dict.values, state.values())))
    except TypeError:
        values = [value for _, entry in _entries(state) for value in entry.values()]
    return [*values, *state.values(), *state]
