"""Skipping the steps whose gradients would wreck a run."""

import math
import numbers
from collections.abc import Sequence
from typing import ClassVar

from xpoptim._compose.clipping import measure_norm
from xpoptim._compose.wrapper import Wrapper
from xpoptim._core.guard import Guard
from xpoptim._core.rule import Rule
from xpoptim._util.typing import Array


class Guarded(Wrapper):
    """Skips a step whose gradient norm is not finite, or spikes.

    A skipped step changes no weight, slot or count, so schedules and wrappers wait too. The norm is
    that of all gradients as they are given, and a `Clipped` beside this uses the same.

    Args:
        inner: The optimizer.
        spike: A norm spikes if it is this many standard deviations over the mean of the last
            `window` steps that were taken, once there are that many. With None, none does.
        patience: After this many skips in a row, steps are taken, so that a diverged run shows.

    >>> import numpy as np, xpoptim as xo
    >>> opt, w = xo.Guarded(xo.SGD(1.0)), np.zeros(1)
    >>> state = opt.init(w)
    >>> for grad in (1.0, np.nan, 2.0):
    ...     w, state = opt.step(w, np.array([grad]), state)
    >>> w, xo.stats(opt, state)
    (array([-3.]), {'skipped': 1})
    """

    spike: float | None = 6.0
    window: int = 128
    patience: int = 100

    _clips_together: ClassVar[bool] = True

    def _check(self) -> None:
        super()._check()
        spike = self.spike
        if spike is not None:
            is_number = isinstance(spike, numbers.Real) and not isinstance(spike, bool)
            if not (is_number and 0 < spike < math.inf):
                raise ValueError(f"Guarded: spike must be positive, or None, found {spike!r}")
            vars(self)["spike"] = float(spike)
        for key, least in (("window", 2), ("patience", 1)):
            if type(value := vars(self)[key]) is not int or value < least:
                raise ValueError(f"Guarded: {key} must be an integer from {least}, found {value!r}")
        if self.inner._guard is not None:
            raise ValueError("Guarded has another inside it, and a step has only one verdict")

    @property
    def _guard(self) -> Guard:
        return Guard(self.spike, self.window, self.patience, measure_norm)

    def _assign(
        self, names: Sequence[str], params: Sequence[Array], clipping: bool = False
    ) -> list[Rule | None]:
        rules: list[Rule | None] = self.inner._assign(names, params, clipping)
        return rules
