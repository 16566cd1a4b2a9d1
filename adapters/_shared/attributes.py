"""An optimizer's settings as attributes: keeping those that are set, and refusing idle ones."""

import difflib
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any

import xpoptim as xo
from xpoptim._util.messages import suggest
from xpoptim.host import Group, walk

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


class Tunable(Watchful):
    """Changes its hyperparameters in a group. A pickle holds only the optimizer that results."""

    @cached_property
    def _group(self) -> Group:
        return Group(self._opt)

    def __getstate__(self) -> dict[str, Any]:
        others = {key: x for key, x in vars(self).items() if key != "_group"}
        return others | {"_opt": self._group.opt}
