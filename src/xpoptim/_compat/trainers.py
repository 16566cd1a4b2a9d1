"""Finding the trainer that has made the present call. None of them tells its optimizer."""

import sys
from types import FrameType
from typing import Any

TRANSFORMERS = "transformers.trainer"
LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def running_trainer(*modules: str) -> Any:
    """Return the `Trainer` of one of these modules whose method is on the stack, if any."""
    frame: FrameType | None = sys._getframe(1) if sys.modules.keys() & modules else None
    while frame is not None:
        if (module := frame.f_globals.get("__name__")) in modules:
            owner = frame.f_locals.get("self")
            if isinstance(owner, sys.modules[module].Trainer):
                return owner
        frame = frame.f_back
    return None
