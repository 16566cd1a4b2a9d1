"""The layout of a state.

- `step`: the number of calls, a 0-d int32.
- `slots`: each parameter's arrays, by its name and theirs. `_ir.encoding` has the names of those
  that are the storage's and not the rule's.
- `counts`: one int32 vector of each parameter's number of updates, in the order of the sorted
  names in `slots`. Sorting makes it survive whatever reorders dicts, as JAX does.
- `residuals`: what rounding took from each compensated 16-bit parameter. Absent if there is none.

`_core.windows` adds a key under `Accumulate`, which is not among the arrays of a step.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, count, repeat
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from xpoptim._backends import NUMPY, require_array, spec_of
from xpoptim._ir.encoding import GUARD_SLOTS
from xpoptim._util.messages import parameter, type_name
from xpoptim._util.typing import Array, Namespace, Slots, State

LARGEST = 2**31 - 1
"""The count at which counting stops."""

STAMP = "shared_updates"
"""Each parameter has its own copy of shared slots, and in this slot the count of their updates."""

COUNTER_LABELS = ("state['step']", "state['counts']")
"""What messages call the two counters."""

_VALUES = methodcaller("values")


class Record(NamedTuple):
    """One parameter's share of a state. Its count is an int, or 0-d if Python cannot read it."""

    updates: Any
    slots: Slots
    residual: Array = None

    def map(self, change: Callable[[Array], Array]) -> "Record":
        """Return the record with each of its arrays passed through `change`."""
        slots = {slot: change(x) for slot, x in self.slots.items()}
        residual = None if self.residual is None else change(self.residual)
        return Record(self.updates, slots, residual)


def find_keeper(records: Mapping[str, Record]) -> str | None:
    """Name the parameter whose record has a guard's history."""
    return min((name for name, x in records.items() if GUARD_SLOTS[0] in x.slots), default=None)


def check_keys(state: Any) -> None:
    if type(state) is not dict and not isinstance(state, Mapping):
        raise TypeError(f"state must be the dict that init returned, found {type_name(state)}")
    for key in ("step", "slots", "counts"):
        if key not in state:
            raise ValueError(f"state has no {key!r}: expected the dict that init returned")


def count_positions(names: Iterable[str]) -> dict[str, int]:
    """Return where each parameter's count is in the vector, in that order."""
    return {name: position for position, name in enumerate(sorted(names))}


def as_count(value: Any, label: str) -> int:
    """Return a number, or a 0-d array of one, as a count. This may wait for a device."""
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        number = float("nan")
    if not (number >= 0 and number.is_integer()):
        raise ValueError(f"{label} must be a count, whole and not negative, found {value!r}")
    return min(int(number), LARGEST)


def advance_counters(
    xp: Namespace, step: Array, counts: Array, updated: Array
) -> tuple[Array, Array]:
    """Add one to `step`, and to `counts` where `updated`. Both stop at `LARGEST`."""
    return (
        step + xp.astype(xp.asarray(step < LARGEST), step.dtype),
        counts + xp.astype((counts < LARGEST) & updated, counts.dtype),
    )


def check_counters(step: Array, counts: Array, size: int) -> None:
    """Raise unless these have the dtype and shape of the counters for `size` parameters."""
    found = spec_of(step, "state['step']")
    if found not in (("int32", ()), ("int64", ())):
        raise ValueError(f"state['step'] must be one integer, an int32 of shape (), found {found}")
    found = spec_of(counts, "state['counts']")
    if found not in (("int32", (size,)), ("int64", (size,))):
        raise ValueError(
            f"the state has slots for {size} parameters, but counts that are {found[0]} of shape "
            f"{found[1]}, expected int32 of shape ({size},). Is this the state of another model?"
        )


def unpack(state: State, *, wait: bool = False) -> tuple[Any, dict[str, Record]]:
    """Return the number of steps and each parameter's record, with the state's own arrays.

    Args:
        wait: Fetch counts that are on a device, so that all are ints.
    """
    names = StateLayout.of(state)[0].names
    step, counts = state["step"], state["counts"]
    is_number = type(step) is int
    check_counters(np.int32(0) if is_number else step, counts, len(names))

    readable_step = step if is_number else _read_counter(step, wait)
    if readable_step is not None:
        step = as_count(readable_step, "state['step']")

    readable_counts = _read_counter(counts, wait)
    updates = {}
    for name, position in count_positions(names).items():
        if readable_counts is None:
            updates[name] = counts[position]
        else:
            updates[name] = as_count(readable_counts[position], f"the count of {parameter(name)}")

    residuals = state.get("residuals", {})
    records = {
        name: Record(updates[name], dict(slots), residuals.get(name))
        for name, slots in state["slots"].items()
    }
    return step, records


def _read_counter(counter: Array, wait: bool) -> Any:
    """Return a counter in NumPy. Without `wait`, one that is traced or on a device gives None."""
    backend = require_array(counter, "a count")
    return backend.fetch(counter) if wait else backend.numpy_view(counter)


def pack(step: Any, records: Mapping[str, Record], like: Sequence[Array] = ()) -> State:
    """Build a state. Counts that are ints go where the parameters `like` want them."""
    counts = [records[name].updates for name in count_positions(records)]
    arrays = [x for x in (step, *counts) if type(x) is not int]
    if arrays:
        step, vector = _stack_counters(step, counts, arrays[0])
    else:
        step, vector = _make_counters(step, counts, like)
    slots = {name: record.slots for name, record in records.items()}
    state = {"step": step, "slots": slots, "counts": vector}
    residuals = {name: x.residual for name, x in records.items() if x.residual is not None}
    if residuals:
        state["residuals"] = residuals
    return state


def _make_counters(step: int, counts: list[int], params: Sequence[Array]) -> tuple[Array, Array]:
    """Return the counters in the library of `params`, or in NumPy unless they have just one."""
    backends = {require_array(param, "a parameter") for param in params}
    if len(backends) == 1:
        backend, like = backends.pop(), params[0]
    else:
        backend, like = NUMPY, None
    return (
        backend.counter(np.array(step, np.int32), like),
        backend.counter(np.array(counts, np.int32), like),
    )


def _stack_counters(step: Any, counts: list[Any], like: Array) -> tuple[Array, Array]:
    """Return the counters beside the 0-d `like`, without reading those that are arrays."""
    backend = require_array(like, "a count")
    # Adding to this zero makes an array of an int, in the right place.
    zero = backend.xp.zeros_like(like, dtype=backend.dtype("int32"))
    if len(set(map(id, counts))) > 1:
        vector = backend.xp.stack([zero + updates for updates in counts])
    else:  # one count for all, which a trace then has once and not once for each parameter
        zeros = backend.xp.zeros(len(counts), dtype=zero.dtype, **backend.at(zero))
        vector = zeros + (counts[0] if counts else 0)
    return zero + step, vector


class StateLayout(NamedTuple):
    """A state without its arrays, which are in one list: step, slots, counts, residuals.

    Attributes:
        slots: For each of `names`, the names of its slots.
        residuals: The names that have one.
    """

    names: tuple[str, ...] = ()
    slots: tuple[tuple[str, ...], ...] = ()
    residuals: tuple[str, ...] = ()

    @classmethod
    def of(cls, state: State) -> tuple["StateLayout", list[Array]]:
        """Take a state apart."""
        check_keys(state)
        by_name = state["slots"]
        residuals = state.get("residuals") or {}
        # Every call of `Optimizer.step` comes here, so no Python loop visits the parameters.
        try:
            slot_dicts = by_name.values()
            slot_arrays = chain.from_iterable(map(_VALUES, slot_dicts))
            arrays = [state["step"], *slot_arrays, state["counts"], *residuals.values()]
        except (AttributeError, TypeError):
            raise TypeError("state['slots'] must be a dict of dicts of arrays") from None
        return cls(tuple(by_name), tuple(map(tuple, slot_dicts)), tuple(residuals)), arrays

    def filled(self, arrays: Iterable[Array]) -> State:
        """Put a state together."""
        rest = iter(arrays)  # each part takes its arrays from the front
        state = {"step": next(rest)}
        slot_dicts = map(dict, map(zip, self.slots, repeat(rest)))  # `zip` stops at the last name
        state["slots"] = dict(zip(self.names, slot_dicts, strict=True))
        state["counts"] = next(rest)
        if self.residuals:
            state["residuals"] = dict(zip(self.residuals, rest, strict=False))
        return state

    @property
    def counts_position(self) -> int:
        """Where the vector of counts is in the list."""
        return 1 + sum(map(len, self.slots))

    @property
    def size(self) -> int:
        """The length of the list."""
        return self.counts_position + 1 + len(self.residuals)

    @property
    def has_shared_slots(self) -> bool:
        return any(STAMP in slots for slots in self.slots)

    def locate_records(self, first: int) -> dict[str, Record]:
        """Return each record with positions: of its count in the vector, and of its arrays.

        Args:
            first: The position at which the state's arrays start.
        """
        state = self.filled(count(first))
        residuals = state.get("residuals", {})
        return {
            name: Record(position, state["slots"][name], residuals.get(name))
            for name, position in count_positions(self.names).items()
        }
