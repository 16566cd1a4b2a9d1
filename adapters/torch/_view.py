"""torch's state seen as a stepper's list, at a cost per step that involves no tensor operation."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from itertools import count, repeat
from operator import is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from xpoptim._host import Stepper, record_for
from xpoptim._state.layout import LARGEST, Record, count_positions, pack
from xpoptim._util.lists import picker
from xpoptim._util.typing import State
from xpoptim.adapters.torch._entries import (
    EXACT_IN_FLOAT32,
    RESIDUAL,
    Entry,
    Member,
    count_dtype,
    entry_of,
    key_of,
    record_of,
)

_COUNTERS = ("step", "counts")


class _CpuCounts:
    """The stepper's counters, and the entries' "step": each a window on one vector of floats."""

    def __init__(self, state: State, shown: Any) -> None:
        self._counts, self._shown = state["counts"], shown
        self.counters = [torch.from_numpy(state[key]) for key in _COUNTERS]

    def window(self, position: int) -> Tensor:
        return torch.from_numpy(self._shown[position, ...])

    def remember(self, steps: list[Tensor]) -> None:
        self._addresses = list(map(Tensor.data_ptr, steps))

    def show(self) -> None:
        self._shown[:] = self._counts
        self._bytes = self._shown.tobytes()

    def is_current(self, steps: list[Tensor]) -> bool:
        in_place = list(map(Tensor.data_ptr, steps)) == self._addresses
        return in_place and self._shown.tobytes() == self._bytes


class _DeviceCounts:
    """The same without reading a value, so that a CUDA graph can capture all of it."""

    def __init__(self, state: State, shown: Any, device: torch.device) -> None:
        with torch.inference_mode(False):  # later steps may be outside it
            self._shown = torch.tensor(shown, device=device)
            self.counters = [torch.tensor(state[key], device=device) for key in _COUNTERS]

    def window(self, position: int) -> Tensor:
        return self._shown[position]

    def remember(self, steps: list[Tensor]) -> None:
        self._storage = self._shown.untyped_storage()

    def show(self) -> None:
        self._shown.copy_(self.counters[1])

    def is_current(self, steps: list[Tensor]) -> bool:
        self.counters[1].copy_(self._shown)  # so that a replay, too, sees a "step" that was reset
        return all(map(is_, map(Tensor.untyped_storage, steps), repeat(self._storage)))


class StateView:
    """Lends the tensors of `optimizer.state` to a stepper, until someone edits that state.

    Making one changes nothing: `publish` writes back what is new, once a step has succeeded.
    Between steps it holds no slot, so that a user who offloads or drops one frees its memory.

    Args:
        needed: For each member, whether it must have a state, if it has none yet.
        counted: Whether entries have a "step". In torch's SGD and Muon they do not.
        device: Where to keep the counts, so that a step reads none. The default is the host.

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
        device: torch.device | None = None,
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
                records[name] = record_for(rule, name, param, stepper.storage, old)
                new = entry_of(records[name], param).items()
                self._unpublished[name] = param, {k: x for k, x in new if entry.get(k) is None}
        self.covers_all = all(self.covered)

        largest = max((record.updates for record in records.values()), default=0)
        state = pack(largest, records)
        # With room for one more step. Past float32's range, `reopen` asks for a wider view.
        shown = state["counts"].astype(count_dtype(largest + 1))
        self._headroom = EXACT_IN_FLOAT32 - largest if shown.itemsize == 4 else LARGEST
        self.counts = (
            _CpuCounts(state, shown) if device is None else _DeviceCounts(state, shown, device)
        )
        self._counters = self.counts.counters
        self.step, self.device = self._counters[0], device
        self.arrays: Sequence[Any] = stepper.borrow(
            state | dict(zip(_COUNTERS, self._counters, strict=True))
        )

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
        steps = self._steps
        return same(values[2 : 2 + len(steps)], steps) and self.counts.is_current(steps)

    def publish(self, entries: MutableMapping[Tensor, Entry]) -> None:
        """Bring `entries` up to date with the stepper's state, and let go of their tensors."""
        if self._unpublished is not None:
            self._install(self._unpublished, entries)
        self._unpublished, self.arrays = None, ()
        self.counts.show()
        self._headroom -= 1

    def _install(
        self, new: dict[str, tuple[Tensor, Entry]], entries: MutableMapping[Tensor, Entry]
    ) -> None:
        positions = count_positions(new if self._counted else ())
        steps = {name: self.counts.window(i) for name, i in positions.items()}
        for name, (param, added) in new.items():
            # New tensor objects, which lie side by side and not among their data. Every step reads
            # them all, and on 1,000 small parameters the scattered ones cost a tenth of its time.
            added = {key: x if x.requires_grad else x.data for key, x in added.items()}
            if entry := ({"step": steps[name]} if steps else {}) | added:
                entries.setdefault(param, {}).update(entry)
        self._steps = [steps[name] for name in new if steps]
        self.counts.remember(self._steps)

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
