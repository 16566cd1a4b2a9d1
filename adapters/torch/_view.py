"""torch's state seen as a binding's list, at a cost per step that involves no tensor operation."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from xpoptim._compat.torch import is_fake
from xpoptim._util.lists import picker, same
from xpoptim.adapters.torch import _entries
from xpoptim.adapters.torch._counts import COUNTERS, CpuCounts, DeviceCounts
from xpoptim.adapters.torch._entries import Entry
from xpoptim.host import MAX_COUNT, Binding, Record, pack


class StateView:
    """Lends the tensors of `optimizer.state` to a binding, until someone edits that state.

    Making one changes nothing: `publish` writes back what is new, once a step has succeeded.
    Between steps it holds no slot, so that a user who offloads or drops one frees its memory.

    Args:
        needed: For each parameter, whether it must have a state, if it has none yet.
        counted: Whether entries have a "step". In torch's SGD and Muon they do not.
        device: Where to keep the counts, so that a step reads none. The default is the CPU.
        aside: If entries have no "step", it holds from view to view that of whatever has 16 bits.

    Attributes:
        covered: For each parameter, whether it can be stepped without another view.
        arrays: The binding's list, from `reopen` until `publish`.
        step: The count of steps, which is the first of those.
    """

    def __init__(
        self,
        binding: Binding,
        params: list[Tensor],
        entries: Mapping[Tensor, Entry],
        needed: Iterable[bool],
        counted: bool,
        device: torch.device | None = None,
        aside: dict[Tensor, Tensor] | None = None,
    ) -> None:
        self._counted, self.device, self._aside = counted, device, aside
        self.is_complex = any(param.is_complex() for param in params)
        self.covered: list[bool] = []
        # For each name, the parameter and what its entry lacks. None once that is published.
        self._additions: dict[str, tuple[Tensor, Entry]] | None = {}
        records: dict[str, Record] = {}
        owners: dict[str, Tensor] = {}
        for i, (member, is_needed) in enumerate(zip(binding.members(params), needed, strict=True)):
            name, param, rule = member
            entry = entries.get(param, {})
            self.covered.append(rule is None or is_needed or bool(entry))
            if rule is not None and self.covered[-1]:
                old = _entries.read_record(member, entry, counted)
                if aside and param in aside and (old.updates or not member.slots()):
                    old = old._replace(updates=int(aside[param]))
                storage = binding.storage_of(i)
                if binding.names == ("0",) and not binding.is_part and storage.is_random:
                    member = member._replace(name="")  # or all lone parameters would share a seed
                records[name] = member.complete(storage, old)
                owners[name] = param
        binding.complete_records(params, records)
        for name, param in owners.items():
            entry, whole = entries.get(param, {}), _entries.make_entry(records[name], param)
            # A guard's history may be one of another length.
            added = {k: x for k, x in whole.items() if _is_lacking(entry.get(k), x)}
            self._additions[name] = param, added
        self.covers_all = all(self.covered)
        self._is_packed = any(
            x.dtype is torch.int8 for r in records.values() for x in r.slots.values()
        )

        self._narrow = {
            name
            for name, record in records.items()
            if any(x.element_size() == 2 for x in (owners[name], *record.slots.values()))
        }

        largest = max((record.updates for record in records.values()), default=0)
        state = pack(largest, records)
        # With room for one more step. Past float32's range, `reopen` asks for a wider view.
        shown = state["counts"].astype(_entries.count_dtype(largest + 1))
        self._headroom = _entries.EXACT_IN_FLOAT32 - largest if shown.itemsize == 4 else MAX_COUNT
        self._counts = (
            CpuCounts(state, shown) if device is None else DeviceCounts(state, shown, device)
        )
        self.step = self._counts.counters[0]
        state.update(zip(COUNTERS, self._counts.counters, strict=True))
        self.arrays: Sequence[Any] = binding.borrow(state)
        self._keys = binding.keys

    def reopen(self, entries: Mapping[Tensor, Entry]) -> bool:
        """Borrow the tensors again, or return False if `entries` are not as `publish` left them."""
        if self._additions is not None or self._headroom <= 0 or not same(entries, self._owners):
            return False
        rows, values = list(entries.values()), self._counts.counters.copy()
        try:
            if (
                self._is_packed and sum(map(len, rows)) != self._size
            ):  # a new key may stand for a slot in 8 bits
                return False
            for read_key, pick_rows in self._columns:
                values += map(read_key, pick_rows(rows))
        except (KeyError, TypeError):  # a slot is gone, or an entry is no longer a dict
            return False
        self.arrays = self._put_in_order(values)
        if not self._counted:  # torch's SGD starts again from a buffer that is set to None
            return not any(x is None for x in self.arrays)
        steps = self._steps  # which are the first column, after the two counters
        return same(values[2 : 2 + len(steps)], steps) and self._counts.is_current(steps)

    def lend(self, calls: int | None) -> Sequence[Any]:
        """Return the binding's list, with the count of steps at `calls` if that is known."""
        if calls is not None:
            self.step.fill_(calls)
        return list(map(_entries.as_real, self.arrays)) if self.is_complex else self.arrays

    def is_ahead_of_counts(self) -> bool:
        """Tell whether a new view, which starts from the largest count, would lose steps."""
        step, counts = (x.numpy() for x in self._counts.counters)
        return bool(step > counts.max(initial=0))

    def publish(self, entries: MutableMapping[Tensor, Entry]) -> None:
        """Bring `entries` up to date with the binding's state, and let go of their tensors."""
        if self._additions is not None:
            self._install(self._additions, entries)
            self._plan_reads({name: x for name, (x, _) in self._additions.items()}, entries)
        self._additions, self.arrays = None, ()
        self._counts.show()
        self._headroom -= 1

    def _install(
        self, additions: dict[str, tuple[Tensor, Entry]], entries: MutableMapping[Tensor, Entry]
    ) -> None:
        positions = {name: i for i, name in enumerate(sorted(additions))}  # as the counts lie
        # Every step reads all the tensor objects, and on 1,000 small parameters scattered ones cost
        # a tenth of its time. So the counts are made together, and then the slots anew.
        windows = {x: self._counts.window(positions[x]) for x in additions if self._counted}
        self._steps = list(windows.values())
        for name, (param, added) in additions.items():
            added = {key: x if x.requires_grad else x.data for key, x in added.items()}
            if self._counted:
                added = {"step": windows[name]} | added
            elif self._aside is not None and name in self._narrow and not is_fake(param):
                self._aside[param] = self._counts.window(positions[name])
            if added:
                entries.setdefault(param, {}).update(added)
        self._counts.remember(self._steps)

    def _plan_reads(self, params: dict[str, Tensor], entries: Mapping[Tensor, Entry]) -> None:
        """Let `reopen` read by columns: one key at a time, from all the entries that have it."""
        self._owners = list(entries)
        self._size = sum(len(entry) for entry in entries.values() if isinstance(entry, dict))
        rows = {id(owner): row for row, owner in enumerate(self._owners)}
        cells = list(map(_cell_of, self._keys))
        columns = {"step": list(params) if self._counted else []}
        for key, name in cells:
            if name is not None:
                columns.setdefault(key, []).append(name)
        self._columns = [
            (itemgetter(key), picker([rows[id(params[name])] for name in names]))
            for key, names in columns.items()
        ]
        as_read: list[tuple[str, str | None]] = [(key, None) for key in COUNTERS]
        as_read += [(key, name) for key, names in columns.items() for name in names]
        places = {cell: place for place, cell in enumerate(as_read)}
        self._put_in_order = picker([places[cell] for cell in cells])


def _is_lacking(held: Any, wanted: Tensor) -> bool:
    return held is None or held.shape != wanted.shape


def _cell_of(path: tuple[str, ...]) -> tuple[str, str | None]:
    """Return an array's key in an entry and its parameter's name, which a counter has not."""
    match path:
        case ("slots", name, slot):
            return _entries.key_of(slot), name
        case ("residuals", name):
            return _entries.RESIDUAL, name
    return path[0], None
