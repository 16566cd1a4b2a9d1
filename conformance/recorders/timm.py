"""Records timm's Cautious AdamW."""

from __future__ import annotations

import sys
from importlib import metadata
from types import ModuleType
from typing import TYPE_CHECKING, Iterator

from ._runs import SPREAD, TRAINING, Run, Spelling, in_training
from ._write import write
from .torch import stepped

if TYPE_CHECKING:
    from ._runs import Arrays

TUNED = {"betas": (0.8, 0.9), "eps": 1e-3, "amsgrad": True}
RUNS = [*Spelling("lr").runs("AdamWLegacy", TUNED, required={"caution": True})]
RUNS += in_training(RUNS, TRAINING, SPREAD)


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    # The packages above the module import torchvision, which must be built for this very torch.
    for name in {"timm", "timm.optim"} - sys.modules.keys():
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [
            str(metadata.distribution("timm").locate_file(name.replace(".", "/")))
        ]
    from timm.optim.adamw import AdamWLegacy

    return stepped(run, dtype, AdamWLegacy)


if __name__ == "__main__":
    write(
        "timm",
        RUNS,
        trajectory,
        framework="timm",
        distribution="timm",
        dtype="float64",
        dialect="references",
    )
