"""Refusing an assignment that looks like a setting, but that no step would read."""

import difflib
from collections.abc import Iterable
from typing import Any

from xpoptim import Optimizer
from xpoptim._util.messages import suggest

_USUAL = (
    *("lr", "learning_rate", "lr_scheduler", "wd", "weight_decay", "momentum", "betas"),
    *("epsilon", "rescale_grad", "clip_gradient", "grad_clip"),
)


def refuse_idle(
    holder: Any, name: str, opt: Optimizer | None, live: Iterable[str], cure: str = ""
) -> None:
    """Raise if `name` is, or nearly is, a hyperparameter, and is none of the `live` attributes.

    A user's subclass may read whatever it sets, and so is left alone.
    """
    if name.startswith("_") or name in (live := list(live)) or opt is None:
        return
    if not type(holder).__module__.startswith("xpoptim.") or hasattr(type(holder), name):
        return
    settings = {*_USUAL, *live, *(key for member in opt._walk() for key in member._fields)}
    if difflib.get_close_matches(name, settings, n=1, cutoff=0.85):
        raise TypeError(f"setting {name!r} would have no effect.{suggest(name, live) or cure}")
