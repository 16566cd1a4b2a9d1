"""torch's state seen as a stepper's list, at a cost per step that involves no tensor operation."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from itertools import count
from operator import is_, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpoptim._host import Stepper, record_for
from xpoptim._lists import picker
from xpoptim._state import LARGEST, Record, count_positions, pack
from xpoptim.adapters.torch._entries import (
    EXACT_IN_FLOAT32,
    RESIDUAL,
    Entry,
    Member,
    as_real,
    count_dtype,
    entry_of,
    key_of,
    record_of,
)


class StateView:
    """Lends the tensors of `optimizer.state` to a stepper, until someone edits that state.

    Making one changes nothing: `publish` writes back what is new, once a step has succeeded.
    Between steps it holds no slot, so that a user who offloads or drops one frees its memory.

    Args:
        needed: For each member, whether it must have a state, if it has none yet.
        counted: Whether entries have a "step". In torch's SGD and Muon they do not.

    Attributes:
        covered: For each member, whether it can be stepped without another view.
        arrays: The stepper's list, from `reopen` until `publish`.
        step: The count of steps, which is the first of those.
    """

    def __init__(
        self,
        stepper: Stepper,
        members: list[Member],
        entries: Mapping[Tensor, Entry],
        needed: Iterable[bool],
        counted: bool,
    ) -> None:
        self.stepper, self._counted = stepper, counted
        self.is_complex = any(member.param.is_complex() for member in members)
        self.covered: list[bool] = []
        self._unpublished: dict[str, tuple[Tensor, Entry]] | None = {}
        records: dict[str, Record] = {}
        for member, is_needed in zip(members, needed, strict=True):
            name, param, rule = member
            entry = entries.get(param, {})
            self.covered.append(rule is None or is_needed or bool(entry))
            if rule is not None and self.covered[-1]:
                old = record_of(member, entry, counted)
                records[name] = record_for(rule, name, as_real(param), stepper.storage, old)
                new = entry_of(records[name], param).items()
                self._unpublished[name] = param, {k: x for k, x in new if entry.get(k) is None}
        self.covers_all = all(self.covered)

        largest = max((record.updates for record in records.values()), default=0)
        state = pack(largest, records, [member.param for member in members[:1]])
        self.arrays: Sequence[Any] = stepper.borrow(state)
        self._counters = [state["step"], state["counts"]]
        self.step, self._counts = state["step"], np.asarray(state["counts"])
        # With room for one more step. Past float32's range, `reopen` asks for a wider view.
        self._shown = self._counts.astype(count_dtype(largest + 1))
        self._headroom = EXACT_IN_FLOAT32 - largest if self._shown.itemsize == 4 else LARGEST

    def reopen(self, entries: Mapping[Tensor, Entry]) -> bool:
        """Borrow the tensors again, or return False if `entries` are not as `publish` left them."""
        if self._unpublished is not None or self._headroom <= 0:
            return False
        if not same(entries, self._owners):
            return False
        found, values = list(entries.values()), self._counters.copy()
        try:
            for take, pick_entries in self._columns:
                values += map(take, pick_entries(found))
        except (KeyError, TypeError):  # a slot is gone, or an entry is no longer a dict
            return False
        self.arrays = self._pick_arrays(values)
        if not self._counted:  # torch's SGD starts again from a buffer that is set to None
            return not any(x is None for x in self.arrays)
        return (
            same(values[2 : 2 + len(self._steps)], self._steps)
            and list(map(Tensor.data_ptr, self._steps)) == self._addresses
            and self._shown.tobytes() == self._shown_bytes
        )

    def publish(self, entries: MutableMapping[Tensor, Entry]) -> None:
        """Bring `entries` up to date with the stepper's state, and let go of their tensors."""
        if self._unpublished is not None:
            self._install(self._unpublished, entries)
        self._unpublished, self.arrays = None, ()
        self._shown[:] = self._counts
        self._shown_bytes = self._shown.tobytes()
        self._headroom -= 1

    def _install(
        self, new: dict[str, tuple[Tensor, Entry]], entries: MutableMapping[Tensor, Entry]
    ) -> None:
        # Each "step" is a window on one vector, so that one assignment updates them all.
        positions = count_positions(new if self._counted else ())
        steps = {name: torch.from_numpy(self._shown[i, ...]) for name, i in positions.items()}
        for name, (param, added) in new.items():
            # New tensor objects, which lie side by side and not among their data. Every step reads
            # them all, and on 1,000 small parameters the scattered ones cost a tenth of its time.
            added = {key: x.data for key, x in added.items()}
            if entry := ({"step": steps[name]} if steps else {}) | added:
                entries.setdefault(param, {}).update(entry)
        self._steps = [steps[name] for name in new if steps]
        self._addresses = list(map(Tensor.data_ptr, self._steps))

        # The tensors are read a key at a time, from all the entries that have it.
        self._owners = list(entries)
        rows = {id(owner): row for row, owner in enumerate(self._owners)}
        columns = {"step": list(new) if steps else []}
        wanted = [
            (key_of(k[2]) if k[2:] else RESIDUAL, k[1]) if k[1:] else k for k in self.stepper.keys
        ]
        for key, name in (pair for pair in wanted if len(pair) == 2):
            columns.setdefault(key, []).append(name)
        self._columns = [
            (itemgetter(key), picker([rows[id(new[name][0])] for name in names]))
            for key, names in columns.items()
        ]
        order = [("step",), ("counts",), *((k, n) for k, names in columns.items() for n in names)]
        self._pick_arrays = picker(list(map(dict(zip(order, count())).__getitem__, wanted)))


def same(these: Any, those: Sequence[Any]) -> bool:
    """Compare by identity, since `==` on tensors is slow and elementwise."""
    return len(these) == len(those) and all(map(is_, these, those))
