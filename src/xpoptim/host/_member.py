"""One parameter with its rule, for a host that keeps a state for each parameter apart."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpoptim._backends import spec_of
from xpoptim._core.complex import as_pairs, viewed
from xpoptim._core.rule import slots_of
from xpoptim._ir.encoding import rule_slots
from xpoptim._state.layout import Record
from xpoptim._state.records import complete_record, recode_slots, recycle_record, slot_of
from xpoptim._state.schema import Schema, fit, new_slots, trace_rule
from xpoptim._state.storage import Storage
from xpoptim._util.typing import Array, Spec


class Member(NamedTuple):
    """A parameter's name, its array, and its rule, which is None if it is frozen.

    A complex parameter has real slots, with one more axis of length 2.
    """

    name: str
    param: Array
    rule: Any

    def _schema(self) -> Schema:
        return slots_of(self.rule, self.name, self.param)

    def slots(self, record: Record | None = None) -> dict[str, Spec]:
        """Return the dtype and shape of each slot, if possible without allocating it.

        Args:
            record: List the arrays that stand for them in this, which may be stored in 8 bits.
        """
        return self._schema().as_in(() if record is None else record.slots).slots

    def count_bytes(self, storage: Storage) -> int:
        """Return the size of the arrays that `complete` would make, without making them."""
        return storage.count_bytes(as_pairs(self.param), self._schema())

    def complete(self, storage: Storage, record: Record | None = None) -> Record:
        """Return the record that the rule needs: what `record` has of that, and the rest new."""
        rule, param = viewed(self.rule, self.name, self.param)
        return complete_record(rule._template.at(0), self.name, param, storage, record)

    def resize(self, storage: Storage, record: Record) -> Record:
        """Return what `Optimizer.init` would keep of the record, for the shape that it has now."""
        rule, param = viewed(self.rule, self.name, self.param)
        return recycle_record(rule._template.at(0), self.name, param, record, storage)

    def check(
        self, record: Record, may_keep: Callable[[str], bool] | None = None, is_used: bool = True
    ) -> None:
        """Raise unless `complete` can go on from `record`. It may lack a term that was off.

        Args:
            may_keep: Given if the record comes from elsewhere: whether it may have a slot of this
                name, which the rule has not.
            is_used: Whether some optimizer has stepped it. If not, other slots are a wrapper's.
        """
        wanted = self._schema()
        has_others = not set(rule_slots(record.slots)) <= wanted.slots.keys()
        may_be_foreign = may_keep is not None and is_used and has_others

        def may_lack(slot: str) -> bool:
            return not may_be_foreign and (not record.updates or self._is_optional(slot))

        def may_stay(slot: str) -> bool:
            return may_keep is None or may_keep(slot_of(slot))

        fit(wanted, self.name, record, may_lack=may_lack, may_keep=may_stay)

    def _is_optional(self, slot: str) -> bool:
        """Tell whether `slot` may start late, or is of a term such as momentum that can be off."""
        for rule in self.rule._walk():  # a wrapper may be put around a running optimizer
            if slot in getattr(rule, "late_slots", ()) or slot == getattr(rule, "_slot", None):
                return True
        fields = (pair for rule in self.rule._walk() for pair in rule._fields.items())
        for term in {key for key, field in fields if field.optional}:
            try:
                if slot not in self._replace(rule=self.rule.replace(**{term: None})).slots():
                    return True
            except (TypeError, ValueError):  # the rule cannot do without this term
                continue
        return False

    def copies(self) -> list[str]:
        """Name the slots that start as the weights themselves, as the average of `EMA` does."""
        probe = np.full((2,) * len(self.param.shape), 0.390625)
        formula = self.rule._template.at(0)  # whose scalars may be traced, or on a device
        slots = new_slots(formula._replace(scalars=(0.5,) * len(formula.scalars)), probe)
        return [name for name, x in slots.items() if np.array_equal(x, probe)]

    def has_started(self, record: Record) -> bool:
        """Tell whether `record` has any of the rule's slots, however it is stored."""
        return not self.slots().keys().isdisjoint(map(slot_of, record.slots))

    def convert(
        self, record: Record, storage: Storage, place: Callable[[Array, str], Array]
    ) -> Record:
        """Return the rule's part of a saved record, stored as `storage` says but with all digits.

        Args:
            place: Returns a copy of an array beside the parameter, in the dtype that is named.
        """
        like, residual = as_pairs(self.param), record.residual
        slots = recode_slots(self._schema(), like, record.slots, storage.loaded_dtype, place)
        if residual is not None:
            residual = storage.residual(like, place(residual, spec_of(residual)[0]))
        return Record(record.updates, slots, residual)

    def why_untraceable(self) -> str | None:
        """Say why no kernel or graph can take the rule for such a parameter, if none can."""
        rule, param = viewed(self.rule, self.name, self.param)
        graph = trace_rule(rule._template.at(0), self.name, param)
        return graph if isinstance(graph, str) else None
