"""Caffe2's Lars operator gives a rate, not a step. This makes a trajectory of it, like the rest."""

from typing import Any

from xpoptim._core.optimizer import Optimizer
from xpoptim._util.typing import State, Tree


class LocalRateDescent(Optimizer):
    """w ← w − r(g + λw) on a dict of arrays, where r is `adapters.caffe2.lars` and λ its `wd`."""

    wd: float
    trust: float
    lr_max: float
    offset: float | None = None
    lr_min: float | None = None

    def init(self, params: Tree, **options: Any) -> State:
        return {}

    def step(
        self, params: Tree, grads: Tree, state: State, *, inplace: bool = False
    ) -> tuple[Tree, State]:
        from xpoptim.adapters.caffe2 import lars

        # What a case leaves out is left out here, so that the adapter's defaults are checked.
        given = {key: value for key, value in self._values().items() if value is not None}
        return {
            name: w - lars(w, grads[name], **given) * (grads[name] + self.wd * w)
            for name, w in params.items()
        }, state
