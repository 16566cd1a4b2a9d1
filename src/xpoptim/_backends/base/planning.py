"""What a plan asks: whether arrays are as they were, and which targets may take them."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from xpoptim._backends.base.devices import DeviceMethods
from xpoptim._util.typing import Array

Guard = Callable[..., bool]
"""Takes arrays as its arguments. It may answer no when the answer is yes, never the reverse."""


class PlanningMethods(DeviceMethods):
    takes_numpy = False
    """Whether NumPy arrays may stand in for its own in the state."""

    wraps_numpy = False
    """Whether its arrays are NumPy's in disguise, so that the two mix anywhere."""

    def describe(self, x: Array) -> Hashable:
        """Return all of an array that a plan may depend on, its address apart."""
        return x.__class__, tuple(x.shape), self.dtype_name(x), str(self.device(x))

    def guard(self, arrays: Sequence[Array]) -> Guard | None:
        """Return a test for arrays described like these, if any is quicker than `describe`."""
        return None

    def modes(self) -> Hashable:
        """Return those of the library's present settings that a plan may depend on."""
        return None

    def refusal(self, x: Array) -> str | None:
        """Say what `x` is, if it is a kind of array that no step can take."""
        known = all(isinstance(n, int | np.integer) for n in x.shape)
        return None if known else "an array of unknown shape"

    def targets(self, arrays: Sequence[Array]) -> Sequence[str]:
        """Name the modules of `_targets` that may take one parameter's arrays, the best first."""
        return ()

    def obstacle(self, arrays: Sequence[Array], inplace: bool) -> str | None:
        """Say why no kernel can take one parameter's arrays, if none can."""
        return None
