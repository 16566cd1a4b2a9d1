"""The CPU kernel on the local parts of DTensors. Importing this loads LLVM."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from xpoptim._backends.dtensor import Shards
from xpoptim._compiler.passes import Pass
from xpoptim._engine.call import Call, Leaf
from xpoptim._engine.runners.cpu import Kernel


class KernelOnShards(Kernel):
    def __init__(self, leaves: Sequence[Leaf], call: Call, shards: Shards) -> None:
        super().__init__(leaves, call)
        self._shards = shards
        self._uniforms[:, self._t + 1] = shards.sizes

    def _reduced(self, work: Pass, uniforms: npt.NDArray[np.float64]) -> None:
        columns = [torch.from_numpy(uniforms[:, node]) for node in work.reductions]
        ops = [self._nodes[node].op for node in work.reductions]
        torch._foreach_copy_(columns, self._shards.combined(columns, ops))
