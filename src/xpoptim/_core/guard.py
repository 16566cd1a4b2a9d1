"""Deciding by the gradients' norm whether a step is taken, and keeping the history for that."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xpoptim._backends import require_array
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir.encoding import GUARD_SLOTS
from xpoptim._state.layout import Record, find_keeper
from xpoptim._util.typing import Array, Namespace

NORMS, STREAK, SKIPPED = GUARD_SLOTS
_NONE_YET = -1.0  # in the history, which fills from its end
_ROUNDING = 1e-5  # or else one of equal norms could be any number of deviations over their mean


class Guard(NamedTuple):
    """The settings of a `Guarded`.

    Attributes:
        measure: Takes names and gradients, and returns their norm: a float, or a 0-d array.
    """

    spike: float | None
    window: int
    patience: int
    measure: Callable[[Sequence[str], Sequence[Any]], Any]

    def judge(self, xp: Namespace, norm: Array, held: Sequence[Array]) -> tuple[Array, list[Array]]:
        """Return whether to skip, and the new values of `GUARD_SLOTS`. It has no branch."""
        norms, streak, skipped = held
        is_finite = xp.isfinite(norm)
        is_bad = xp.logical_not(is_finite)
        if self.spike is not None:
            mean = xp.mean(norms)
            shares = norms / xp.where(mean > 0, mean, 1.0) - 1  # whose squares cannot overflow
            limit = mean * (1 + _ROUNDING + self.spike * xp.sqrt(xp.mean(shares * shares)))
            is_bad = xp.logical_or(is_bad, xp.logical_and(xp.min(norms) >= 0, norm > limit))
        skip = xp.logical_and(is_bad, streak < self.patience)
        later = xp.concat([norms, xp.zeros_like(norms[:1]) + norm])[1:]
        norms = xp.where(xp.logical_and(is_finite, xp.logical_not(skip)), later, norms)
        streak = xp.where(is_bad, streak + 1, xp.zeros_like(streak))
        return skip, [norms, streak, xp.where(skip, skipped + 1, skipped)]

    def decide(self, norm: Any, held: Sequence[Array]) -> tuple[Any, list[Array]]:
        """Do the same beside `held`. The verdict is a bool if the norm is a float, else 0 or 1."""
        backend = require_array(held[0], f"slot {NORMS!r}")
        views = list(map(backend.numpy_view, held))
        with np.errstate(all="ignore"), backend.on_device(held[0]):
            if type(norm) is float and all(view is not None for view in views):
                skip, new = self.judge(np, np.float32(norm), views)
                return bool(skip), [backend.from_numpy(np.array(x, "f4"), held[0]) for x in new]
            xp = EagerNamespace(backend, held[0], "float32")
            skip, new = self.judge(xp, xp.wrap(xp.array(xp.number(norm))), xp.wrap(list(held)))
            skip = xp.array(xp.astype(skip, xp.float32))
            return bool(skip) if type(norm) is float else skip, list(map(xp.array, new))


def place_history(
    guard: Guard | None, records: dict[str, Record], params: Mapping[str, Array]
) -> None:
    """Have one of `records` keep a history that suits `guard`, or none if there is no guard."""
    keeper, held = find_keeper(records), dict[str, Array]()
    for name, record in records.items():
        if NORMS in record.slots:
            slots = dict(record.slots)
            own = {slot: slots.pop(slot) for slot in GUARD_SLOTS}
            records[name], held = record._replace(slots=slots), own if name == keeper else held
    present = [name for name in records if params.get(name) is not None]
    if guard is None or not (held or present):
        return
    keeper = min(present) if keeper is None else keeper
    backend = require_array(like := held[NORMS] if held else params[keeper], "a parameter")
    length = 1 if guard.spike is None else guard.window
    if not held or tuple(held[NORMS].shape) != (length,):
        old = backend.fetch(held[NORMS]) if held else np.empty(0)
        norms = np.concatenate([np.full(length, _NONE_YET), old])[-length:]
        made = {NORMS: norms} | {slot: np.zeros(()) for slot in GUARD_SLOTS[1:] if not held}
        with backend.on_device(like):
            for slot, values in made.items():
                x = backend.from_numpy(values.astype("float32"), like)
                held[slot] = backend.as_state(x, like)
    records[keeper] = records[keeper]._replace(slots=records[keeper].slots | held)
