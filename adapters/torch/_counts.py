"""The core's two counters, and torch's "step" in each entry, kept equal to them.

Every "step" is a window on one vector of floats, so that one copy updates them all.
"""

from itertools import repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

from xpoptim._util.typing import State

COUNTERS = ("step", "counts")


class CpuCounts:
    """Counts in NumPy's memory, which the tensors share."""

    def __init__(self, state: State, shown: Any) -> None:
        self._counts, self._shown = state["counts"], shown
        self.counters = [torch.from_numpy(state[key]) for key in COUNTERS]

    def window(self, position: int) -> Tensor:
        return torch.from_numpy(self._shown[position, ...])

    def remember(self, steps: list[Tensor]) -> None:
        self._addresses = list(map(Tensor.data_ptr, steps))

    def show(self) -> None:
        self._shown[:] = self._counts
        self._bytes = self._shown.tobytes()

    def is_current(self, steps: list[Tensor]) -> bool:
        """Tell whether nobody has moved or written a "step" since `show`."""
        in_place = list(map(Tensor.data_ptr, steps)) == self._addresses
        return in_place and self._shown.tobytes() == self._bytes


class DeviceCounts:
    """The same without reading a value, so that a CUDA graph can capture all of it."""

    def __init__(self, state: State, shown: Any, device: torch.device) -> None:
        with torch.inference_mode(False):  # later steps may be outside it
            self._shown = torch.tensor(shown, device=device)
            self.counters = [torch.tensor(state[key], device=device) for key in COUNTERS]

    def window(self, position: int) -> Tensor:
        return self._shown[position]

    def remember(self, steps: list[Tensor]) -> None:
        self._storage = self._shown.untyped_storage()

    def show(self) -> None:
        self._shown.copy_(self.counters[1])

    def is_current(self, steps: list[Tensor]) -> bool:
        self.counters[1].copy_(self._shown)  # so that a replay, too, sees a "step" that was reset
        return all(map(is_, map(Tensor.untyped_storage, steps), repeat(self._storage)))
