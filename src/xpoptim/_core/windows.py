"""Going on under another `every` of `Accumulate`, with as many real steps as before.

The counters are in calls. So a state records in `state["windows"]` how many of those made one step,
and they are converted when that changes. A state from before there was such a key is taken to have
the optimizer's own.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xpoptim._backends import require_array
from xpoptim._core.clock import read_count
from xpoptim._state.layout import LARGEST
from xpoptim._util.typing import Array, Namespace, State

WINDOWS = "windows"
"""The key of an int32 vector: each different number of calls in a step under `Accumulate`."""

ACCUMULATED = "accumulated_grad"
"""The slot of `Accumulate`."""


def record_windows(state: State, lengths: Sequence[int]) -> State:
    """Return `state` with a note of `lengths`, the calls in a step of each rule."""
    return _noted(state, windows) if (windows := _distinct(lengths)) else state


def _noted(state: State, windows: list[int]) -> State:
    counts = state["counts"]
    backend = require_array(counts, "state['counts']")
    return {**state, WINDOWS: backend.from_numpy(np.array(windows, np.int32), counts)}


def convert_counters(state: State, lengths: Sequence[int]) -> State:
    """Return `state` itself, or one whose counters are as if the run had always had `lengths`."""
    if WINDOWS not in state or not lengths:
        return state
    noted, new = state[WINDOWS], _distinct(lengths) or [1]
    holder = require_array(noted, "state['windows']")
    if (view := holder.numpy_view(noted)) is not None and view.tolist() == new:
        return state
    step = read_count(state["step"])
    is_uniform = len(set(lengths)) == 1 and tuple(noted.shape) == (1,)
    if type(step) is not int:  # traced or on a device, where nothing can be refused
        return _convert_blindly(state, lengths[0]) if is_uniform else state

    old = holder.fetch(noted).tolist()
    if old == new:
        return state
    if is_uniform:
        state = _convert_on_cpu(state, step, old[0], lengths[0])
    elif not (
        set(old) - {1} <= set(new) or set(new) - {1} <= set(old)
    ):  # as when a group comes or is frozen
        raise ValueError(
            f"the state has had {old} calls for a step, but Accumulate now has every={new}. "
            "One count of calls serves all groups: keep every, or have one Accumulate around all."
        )
    return _noted(state, new)


def note_plain_run(state: State) -> State:
    """Return `state` with a window of one call, if it is from a run without `Accumulate`."""
    slots = state["slots"].values()
    if WINDOWS in state or not slots or any(ACCUMULATED in own for own in slots):
        return state
    return {**state, WINDOWS: np.ones(1, np.int32)}


def write_back(state: State, new: State) -> State:
    """Finish an in-place step that has started from converted counters, and return the state.

    The old counters are overwritten where they can be, since a graph may have captured them.
    """
    new = dict(new)
    for key in ("step", "counts", WINDOWS):
        backend = require_array(old := state[key], f"state[{key!r}]")
        if new[key] is not old and backend.is_mutable(old) and old.shape == new[key].shape:
            backend.write(old, new[key])
            new[key] = old
    return new


def _distinct(lengths: Sequence[int]) -> list[int]:
    return sorted(set(lengths) - {1})


def _convert_on_cpu(state: State, step: int, old: int, new: int) -> State:
    if step % old:
        raise ValueError(
            f"the state has {step % old} of the {old} gradients of a step, but Accumulate now has "
            f"every={new}: make {old - step % old} more calls with every={old} first"
        )
    backend = require_array(counts := state["counts"], "state['counts']")
    values = _converted(np, np.array(step), backend.fetch(counts), old, new)
    dtype = backend.dtype_name(counts)
    counters = {key: backend.from_numpy(np.array(x, dtype), counts) for key, x in values.items()}
    return {**state, **counters}


def _convert_blindly(state: State, new: int) -> State:
    step, noted = state["step"], state[WINDOWS]
    backend = require_array(step, "state['step']")
    with backend.on_device(step):
        old = backend.astype(backend.beside(backend.argument(noted), step)[0], step.dtype)
        values = _converted(backend.xp, step, state["counts"], old, new)
        counters = {key: backend.xp.where(old == new, state[key], x) for key, x in values.items()}
        return {**state, **counters, WINDOWS: backend.argument(noted) * 0 + new}


def _converted(xp: Namespace, step: Array, counts: Array, old: Any, new: int) -> State:
    """Keep the whole windows, and the share of the open one that has passed."""
    passed, most = step % old * new // old, LARGEST // new - 1

    def convert(count: Array, rest: Array) -> Array:
        whole = count // old
        return xp.where(whole < most, whole, most) * new + rest

    pending = xp.where(counts % old < passed, counts % old, passed)
    return {"step": convert(step, passed), "counts": convert(counts, pending)}
