"""One learning rate for a framework to drive, which all those inside an optimizer follow."""

import numbers
from typing import Any

from xpoptim._compose.ratios import scale
from xpoptim._core.optimizer import Optimizer
from xpoptim.host._group import Group
from xpoptim.host._nests import is_for_model, walk
from xpoptim.host._settings import map_rates


def find_reference_rate(opt: Optimizer) -> float | None:
    """Return the learning rate for a framework to drive, or None if the rest cannot follow it."""
    group, rates = Group(opt), [vars(x)["lr"] for x in walk(opt) if "lr" in vars(x)]
    if group.has_selector or not rates or not all(isinstance(x, numbers.Real) for x in rates):
        return None
    rate = group.settings["lr"].value
    # At 0, what `for_model` has made no longer shows its ratios.
    return float(rate) if rate or not (any(rates) or is_for_model(opt)) else None


def rescale_rates(opt: Optimizer, reference: float, lr: Any) -> Optimizer:
    """Return an optimizer with each learning rate in it multiplied by `lr / reference`."""
    if reference is None:
        raise TypeError(
            "reference must be a number, found None: the rates of this optimizer cannot follow "
            "one of the framework's, so step with it as it is"
        )
    return map_rates(opt, lambda own: lr if own == reference else scale(lr, own / reference))
