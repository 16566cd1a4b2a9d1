"""The layout of a state.

- `step`: the number of calls, a 0-d int32.
- `slots`: each parameter's arrays, by its name and theirs. `_ir.stored` has the names of those
  that are the storage's and not the rule's.
- `counts`: one int32 vector of each parameter's number of updates, in the order of the sorted
  names in `slots`. Sorting makes it survive whatever reorders dicts, as JAX does.
- `residuals`: what rounding took from each compensated 16-bit parameter. Absent if there is none.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from xpoptim._backends import NUMPY, require_array, spec_of
from xpoptim._util.messages import parameter, type_name
from xpoptim._util.typing import Array, Namespace, Slots, State

LARGEST = 2**31 - 1
"""The count at which counting stops."""

STAMP = "shared_updates"
"""Each parameter has its own copy of shared slots, and in this slot the count of their updates."""

_VALUES = methodcaller("values")


class Record(NamedTuple):
    """One parameter's share of a state. Its count is an int, or 0-d if it is off the host."""

    updates: Any
    slots: Slots
    residual: Array = None

    def map(self, change: Callable[[Array], Array]) -> "Record":
        """Return the record with each of its arrays passed through `change`."""
        slots = {slot: change(x) for slot, x in self.slots.items()}
        return Record(self.updates, slots, None if self.residual is None else change(self.residual))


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


def ticked(xp: Namespace, step: Array, counts: Array, updated: Array) -> tuple[Array, Array]:
    """Add one to `step`, and to `counts` where `updated`. Both stop at `LARGEST`."""
    return (
        step + xp.astype(xp.asarray(step < LARGEST), step.dtype),
        counts + xp.astype((counts < LARGEST) & updated, counts.dtype),
    )


def check_counters(step: Array, counts: Array, size: int) -> None:
    """Raise unless these have the dtype and shape of the counters for `size` parameters."""
    if (found := spec_of(step, "state['step']")) not in (("int32", ()), ("int64", ())):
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
    layout, (step, *_) = StateLayout.of(state)
    counts = state["counts"]
    check_counters(np.int32(0) if type(step) is int else step, counts, len(layout.names))

    def read(x: Array) -> Any:
        backend = require_array(x, "a count")
        return backend.fetch(x) if wait else backend.numpy_view(x)

    if (host := step if type(step) is int else read(step)) is not None:
        step = as_count(host, "state['step']")
    host, residuals = read(counts), state.get("residuals", {})
    numbers = {
        name: counts[i] if host is None else as_count(host[i], f"the count of {parameter(name)}")
        for name, i in count_positions(layout.names).items()
    }
    held = state["slots"].items()
    return step, {name: Record(numbers[name], dict(x), residuals.get(name)) for name, x in held}


def pack(step: Any, records: Mapping[str, Record], like: Sequence[Array] = ()) -> State:
    """Build a state. Counts that are ints go where the parameters `like` want them."""
    counts = [records[name].updates for name in count_positions(records)]
    if unread := [x for x in (step, *counts) if type(x) is not int]:
        backend = require_array(unread[0], "a count")
        zero = backend.xp.zeros_like(unread[0], dtype=backend.dtype("int32"))
        if len(set(map(id, counts))) > 1:
            vector = backend.xp.stack([zero + count for count in counts])
        else:
            vector = backend.xp.zeros(len(counts), dtype=zero.dtype, **backend.at(zero))
            vector = vector + (counts[0] if counts else 0)
        step = zero + step
    else:
        backends = {require_array(param, "a parameter") for param in like}
        backend, beside = (backends.pop(), like[0]) if len(backends) == 1 else (NUMPY, None)
        step, vector = (backend.counter(np.array(x, np.int32), beside) for x in (step, counts))
    state = {"step": step, "slots": {n: x.slots for n, x in records.items()}, "counts": vector}
    residuals = {name: x.residual for name, x in records.items() if x.residual is not None}
    return state | {"residuals": residuals} if residuals else state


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
        by_name, residuals = state["slots"], state.get("residuals") or {}
        try:
            held = by_name.values()
            slots = chain.from_iterable(map(_VALUES, held))
            arrays = [state["step"], *slots, state["counts"], *residuals.values()]
        except (AttributeError, TypeError):
            raise TypeError("state['slots'] must be a dict of dicts of arrays") from None
        return cls(tuple(by_name), tuple(map(tuple, held)), tuple(residuals)), arrays

    def filled(self, arrays: Iterable[Array]) -> State:
        """Put a state together."""
        rest = iter(arrays)
        state = {"step": next(rest)}
        pairs = zip(self.names, self.slots, strict=True)
        state["slots"] = {n: dict(zip(x, islice(rest, len(x)), strict=True)) for n, x in pairs}
        state["counts"] = next(rest)
        if self.residuals:
            state["residuals"] = dict(zip(self.residuals, rest, strict=False))
        return state
