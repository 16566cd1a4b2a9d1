"""The run's time, by which `EMA`, `Lookahead` and `Accumulate` go whatever the gradients are.

That time is `state["step"]`. Whatever a wrapper needs of it is worked out in integers, and reaches
its update as a scalar. A parameter's own count is only for the rule inside.

Under `Accumulate`, a count is rounded up to a whole number of windows as each one closes. So within
a window, it is a multiple of the window's length exactly if the parameter has had no gradient yet.
"""

from collections.abc import Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from xpoptim._backends import describe, require_array
from xpoptim._ir.feed import Feed, feeding
from xpoptim._ir.formula import Formula
from xpoptim._state.layout import STAMP, Record
from xpoptim._targets.job import IDLE, Job
from xpoptim._util.typing import Array, Namespace


class Timing(NamedTuple):
    """When the wrappers around one rule act, in calls of `step`.

    Attributes:
        windows: The calls that make one step inside each `Accumulate`, the outermost first.
        watch: Every so many calls, a wrapper looks at the weights. It is 0 if none does.
    """

    windows: tuple[int, ...] = ()
    watch: int = 0

    def within(self, every: int) -> "Timing":
        """Return the timing of an `Accumulate` around this."""
        return Timing((every, *(every * calls for calls in self.windows)), every * self.watch)


UNTIMED = Timing()


class Hand(NamedTuple):
    """A wrapper's scalar that shows the time. It stands in a template where a field would.

    With `every`, it is 1 at the calls that come `phase` after the start of a cycle, and else 0.
    Without, it is the number of the call, from 1.
    """

    every: int = 0
    phase: int = 0

    def at(self, value: object, step: Array, calls: int = 1) -> Any:
        """Return the scalar after `step` calls, of which `calls` make one for the wrapper."""
        earlier = read_count(step)
        if calls > 1:
            earlier = earlier // calls
        if not self.every:  # the last count has no successor in int32
            return self.show(_as_scalar(earlier, step))
        return _as_scalar(self.show(earlier), step)

    def show(self, earlier: Any) -> Any:
        """Return what it shows once the wrapper has had so many calls."""
        return earlier % self.every == self.phase if self.every else earlier + 1


def read_count(counter: Array) -> Any:
    """Return a counter as an int, or as it is if it is traced or on a device."""
    if type(counter) is int:
        return counter
    view = require_array(counter, "a counter").numpy_view(counter)
    return counter if view is None else int(view)


def _as_scalar(x: Any, like: Array) -> Any:
    if isinstance(x, int | np.generic):
        return float(x)
    backend = require_array(like, "a counter")
    return backend.astype(x, backend.widest_float(like))


def include_idle(
    job: Job, choices: Sequence[int], timings: Sequence[Timing], records: Sequence[Record | None]
) -> None:
    """Give the job those parameters without a gradient whose wrappers have work at this call.

    Args:
        choices: Each parameter's formula, whether or not it has a gradient.
        timings: Those of the formulas.
        records: Each parameter's, with the position of its count.
    """
    step, counts = read_count(job.counters[0]), job.counters[1]
    view = require_array(counts, "the counts").numpy_view(counts) if type(step) is int else None
    chosen, variants, blanks = list(job.choices), dict[Hashable, int](), dict[Hashable, Array]()
    for index, (choice, record) in enumerate(zip(choices, records, strict=True)):
        param = job.arrays[index]
        if chosen[index] != IDLE or choice == IDLE or record is None or param is None:
            continue
        if (timing := timings[choice]) == UNTIMED:
            continue
        if view is None:
            count = counts[record.updates]
        elif not _has_work(timing, step, count := int(view[record.updates])):
            continue
        flags = [_as_scalar(count % calls != 0, counts) for calls in timing.windows]
        key = (choice, index if view is None and flags else tuple(flags))
        if key not in variants:
            variants[key] = len(job.formulas)
            closes = [Hand(calls, calls - 1).at(None, step) for calls in timing.windows[-1:]]
            job.formulas.append(_without_gradient(job.formulas[choice], [*flags, *closes]))
        chosen[index] = variants[key]

        # A target wants an array here, though the formula never reads it. Like parameters share it.
        if (kind := describe([param])) not in blanks:
            backend = require_array(param, "a parameter")
            with backend.on_device(param):
                blanks[kind] = backend.xp.zeros_like(backend.argument(param))
        job.arrays[len(choices) + index] = blanks[kind]
    job.choices = tuple(chosen)


def _has_work(timing: Timing, step: int, count: int) -> bool:
    if count == 0:  # wrappers start from the weights that a parameter's first gradient finds
        return False
    if timing.watch and (step + 1) % timing.watch == 0:
        return True
    return any((step + 1) % calls == 0 and count % calls for calls in timing.windows)


def _without_gradient(formula: Formula, flags: Sequence[Any]) -> Formula:
    """Return the formula for a call in which a parameter has no gradient.

    Args:
        flags: For each window, whether it has had one. Then whether the innermost closes now.
    """
    inner, size = formula.fill, len(flags)  # a plan may keep `fill`, which must hold no array

    def fill(scalars: Iterator[Any]) -> Any:
        own = [next(scalars) for _ in range(size)]
        rule = inner(scalars)

        def update(xp: Namespace, param: Array, grad: Array, t: Array, /, **old: Any) -> Any:
            with feeding(Feed(has_gradient=False, windows=tuple(x != 0 for x in own[:-1]))):
                change, new = rule.update(xp, param, xp.zeros_like(param), t, **old)
            if STAMP in old:  # its copy of the shared slots is newer only if its rule has stepped
                stepped = own[-2] * own[-1] if own else 0.0
                new = new | {STAMP: old[STAMP] + stepped * (new[STAMP] - old[STAMP])}
            return change, new

        return SimpleNamespace(slots=rule.slots, update=update)

    key = ("idle", tuple(map(type, flags)), formula.key)
    return formula._replace(
        key=key, scalars=(*flags, *formula.scalars), fill=fill, is_counted=False
    )


def close_windows(job: Job, lengths: Sequence[Any], old: Array) -> None:
    """Round up the counts of the parameters whose windows the job, now committed, has closed.

    Args:
        lengths: For each depth of `Accumulate`, the window of every count: an int, or a vector.
        old: The vector of counts before the step.
    """
    step, counts = job.counters
    backend = require_array(counts, "the counts")
    view = backend.numpy_view(counts) if type(step := read_count(step)) is int else None
    xp, new = (backend.xp, counts) if view is None else (np, view)
    with backend.on_device(counts):
        for calls in lengths:
            if view is None and type(calls) is not int:
                if backend.is_capturing(counts):
                    continue  # every replay has the same gradients, so no count falls behind
                calls = backend.astype(backend.from_numpy(calls, counts), counts.dtype)
            new = xp.where(step % calls == 0, new + (calls - new % calls) % calls, new)
        if view is not None:
            if np.array_equal(new, view):
                return
            new = backend.from_numpy(new.astype(view.dtype), counts)
        if counts is old:  # the step has overwritten it
            backend.write(counts, new)
        else:
            job.counters = [job.counters[0], new]


def window_lengths(windows: Sequence[tuple[int, ...]]) -> list[Any]:
    """Turn the windows of each count into what `close_windows` takes."""
    if len(set(windows)) == 1:
        return list(windows[0])
    depth = max(map(len, windows), default=0)
    padded = [own + (1,) * (depth - len(own)) for own in windows]
    return list(np.array(padded, np.int32).T.copy())
