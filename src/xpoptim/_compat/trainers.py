"""Finding the trainer that has made the present call. None of them tells its optimizer."""

import sys
import threading
from types import FrameType
from typing import Any

TRANSFORMERS = "transformers.trainer"
LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def running_trainer(*modules: str) -> Any:
    """Return the `Trainer` of one of these modules whose method is on the stack, if any."""
    return _find_trainer(sys._getframe(1), modules) if sys.modules.keys() & modules else None


def waiting_trainer(*modules: str) -> Any:
    """Look on the main thread's stack too. A GPU's backward pass runs in a thread of its own."""
    main = threading.main_thread().ident or 0
    # In a variable, this very frame would keep itself and all its callers alive.
    return running_trainer(*modules) or _find_trainer(sys._current_frames().get(main), modules)


def _find_trainer(frame: FrameType | None, modules: tuple[str, ...]) -> Any:
    while frame is not None:
        if (module := frame.f_globals.get("__name__")) in modules:
            owner = frame.f_locals.get("self")
            if isinstance(owner, sys.modules[module].Trainer):
                return owner
        frame = frame.f_back
    return None


def is_trainers_wrapper(optimizer: Any) -> bool:
    """Tell whether it is what Accelerate, Lightning or Fabric puts around its `optimizer`."""
    names = ("AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer")
    return any(kind.__name__ in names for kind in type(optimizer).__mro__)
