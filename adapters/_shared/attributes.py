"""Refusing an assignment that looks like a setting, but that no step would read."""

import difflib
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import xpoptim as xo
from xpoptim._util.messages import suggest
from xpoptim.host import walk

_USUAL = (
    *("lr", "learning_rate", "lr_scheduler", "wd", "weight_decay", "momentum", "betas"),
    *("epsilon", "rescale_grad", "clip_gradient", "grad_clip"),
)


class Watchful:
    """Raises if an attribute is set that is, or nearly is, a hyperparameter, and has no effect.

    A user's subclass may read whatever it sets, and so is left alone.
    """

    _opt: xo.Optimizer  # whose fields count as hyperparameters, once it is there
    _cure = ""

    def _settable(self) -> Sequence[str]:
        """List the attributes that a step does read."""
        return ()

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = type(self).__module__.startswith("xpoptim.") and "_opt" in vars(self)
        is_plain = not name.startswith("_") and not hasattr(type(self), name)
        if is_ours and is_plain and name not in (live := self._settable()):
            own = (field.name for member in walk(self._opt) for field in fields(member))
            if difflib.get_close_matches(name, {*_USUAL, *live, *own}, n=1, cutoff=0.85):
                cure = suggest(name, live) or self._cure.format(", ".join(live))
                raise TypeError(f"setting {name!r} would have no effect.{cure}")
        super().__setattr__(name, value)
