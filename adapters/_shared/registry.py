"""Knowing each variable again by its identity, without keeping it alive."""

import sys
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from xpoptim._util.messages import parameter
from xpoptim.adapters._shared import variables as _variables
from xpoptim.adapters._shared.variables import Access, Variable
from xpoptim.host import arrays

SAME_OBJECT = (
    "While a variable's object lives, pass the same one every time. Indexing, .data, detach() "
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
class Entry:
    key: str  # unique in the state, which a variable's own name need not be
    name: str
    access: Access
    position: int
    reference: Callable[[], Variable] = lambda: None
    base: Callable[[], Any] = lambda: None  # the array of which it is a view
    structure: Hashable = None  # that of the group whose slots it is known to have
    rate_factor: float = 1.0
    # What it is known by, should it come back as another object:
    memory: Hashable = None
    checksum: int | None = None  # of memory that is borrowed from an owner out of sight
    is_value: bool = False  # an MLX array, which has no memory to go by
    place: Hashable = None  # where such an array stood in its last step

    def last_value(self) -> Variable:
        """Return an MLX array, also once no one else holds it."""
        assert isinstance(self.reference, _Pin)
        return self.reference._target


def memory_of(variable: Variable) -> Hashable:
    memory = arrays.memory(variable)
    return memory and (memory, arrays.spec(variable))


def checksum(variable: Variable) -> int:
    return zlib.crc32(arrays.to_numpy(variable).tobytes())


class Registry(dict[int, Entry]):
    """The entry of each known variable, by `id` and in the order of their positions.

    An id is safe only while its variable lives: call `bury` before any look-up.
    """

    def __init__(self, keeps_alive: bool) -> None:
        self._keeps_alive = keeps_alive
        self._pinned: list[Entry] = []
        self._deaths: list[Any] = []

    def look_up(
        self, variables: Sequence[Variable], grads: Sequence[Any] = ()
    ) -> tuple[list[Entry], dict[int, Entry]]:
        """Return each variable's entry, and by `id` those that are new and not yet recorded."""
        ids = list(map(id, variables))
        entries: list[Any] = list(map(self.get, ids))
        added: dict[int, Entry] = {}
        if not all(entries):
            taken, numbers = {entry.key for entry in self.values()}, count()
            memories = {arrays.memory(entry.reference()) for entry in self.values()} - {None}
            for i in [i for i, entry in enumerate(entries) if entry is None]:
                variable, label = variables[i], f"the variable at position {i}"
                if grads:
                    _variables.refuse_swapped(grads[i], variable, label, id(grads[i]) in self)
                entries[i] = added[ids[i]] = _new_entry(variable, label, taken, numbers)
                if memories and arrays.memory(variable) in memories:
                    raise ValueError(
                        f"{label} is another object over the memory of a known variable, and "
                        f"would start without its state. {SAME_OBJECT}"
                    )
        if len(set(ids)) < len(ids):
            twice = entries[ids.index(Counter(ids).most_common(1)[0][0])]
            raise ValueError(f"{parameter(twice.key)} is listed twice")
        return entries, added

    def record(self, entry: Entry, variable: Variable) -> None:
        if self.setdefault(id(variable), entry).reference() is variable:
            return
        if self._keeps_alive:
            entry.reference = lambda: variable
            return
        entry.is_value = _variables.is_value(variable)
        try:
            reference = None if entry.is_value else weakref.ref(variable, self._deaths.append)
        except TypeError:
            reference = None
        entry.reference = reference or _Pin.of(variable)
        if reference is None:
            self._pinned.append(entry)
        if (base := _variables.base_of(variable)) is not None:
            entry.base = weakref.ref(base)
        if base is not None or _variables.is_borrowed(variable):
            entry.memory = memory_of(variable)

    def bury(self) -> list[Entry]:
        """Drop the entries whose variables are gone, and return them."""
        if not self._deaths and all(entry.reference() is not None for entry in self._pinned):
            return []
        self._deaths.clear()
        return self.drop([i for i, entry in self.items() if entry.reference() is None])

    def drop(self, ids: Sequence[int]) -> list[Entry]:
        dropped = list(map(self.pop, ids))
        self._pinned = [entry for entry in self.values() if isinstance(entry.reference, _Pin)]
        for position, entry in enumerate(self.values()):
            entry.position = position
        return dropped


def _new_entry(variable: Variable, label: str, taken: set[str], numbers: Iterator[int]) -> Entry:
    access = _variables.access_to(variable, label)
    key = name = access.name(variable)
    while not key or key in taken:
        key = f"{name}#{next(numbers)}"
    taken.add(key)
    return Entry(key, name, access, len(taken) - 1)
