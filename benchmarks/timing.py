"""Timing contenders against each other."""

import gc
import math
import random
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Contender(NamedTuple):
    """`run` is timed. Its argument comes from `feed`, which is not."""

    run: Callable[[object], object]
    feed: Callable[[], object] = lambda: None


class Timing(NamedTuple):
    """A median, the quartiles around it, and the time of each round."""

    median: float
    low: float
    high: float
    samples: tuple[float, ...] = ()

    @classmethod
    def of(cls, samples):
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, low, high, tuple(samples))

    @classmethod
    def exactly(cls, value):
        return cls(value, value, value)

    def over(self, peer):
        """Return the median ratio within a round, on which a machine's drift has least effect."""
        if self.samples and peer.samples:
            return statistics.median(a / b for a, b in zip(self.samples, peer.samples, strict=True))
        return self.median / peer.median


class Result(NamedTuple):
    """Among the `timings` of one race, each subject over the `peer` should be within `bound`."""

    work: str
    subjects: tuple[str, ...]
    peer: str
    bound: float | None
    timings: dict[str, Timing]

    def ratio(self, subject):
        return self.timings[subject].over(self.timings[self.peer])


def resident(key="VmRSS"):
    """Return the bytes of memory that this process holds. Linux only."""
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def once(contender):
    data = contender.feed()
    began = time.perf_counter()
    result = contender.run(data)
    elapsed = time.perf_counter() - began
    del result  # freed off the clock, for every contender alike
    return elapsed


def extra_memory(work, contenders, shapes):
    """Yield how far resident memory peaks during a later step of each. Linux only."""
    if sys.platform != "linux":
        return
    sizes = {"the parameters' bytes": Timing.exactly(4 * sum(map(math.prod, shapes)))}
    for name, contender in contenders.items():
        once(contender)
        data = contender.feed()
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = resident("VmRSS")
        contender.run(data)
        sizes[name] = Timing.exactly(max(0, resident("VmHWM") - before))
    yield Result(f"{work}, extra memory", tuple(contenders), "the parameters' bytes", 0.05, sizes)


def sample(contenders, rounds, warmup=2):
    """Time each contender once per round, in a shuffled order, so that drift hits all alike."""
    gc.collect()
    order, shuffle = list(contenders), random.Random(0).shuffle
    samples = {name: [] for name in order}
    for _ in range(warmup + rounds):
        shuffle(order)
        for name in order:
            samples[name].append(once(contenders[name]))
    return {name: times[warmup:] for name, times in samples.items()}


def summary(samples):
    return {name: Timing.of(times) for name, times in samples.items()}


def race(contenders, rounds):
    return summary(sample(contenders, rounds))
