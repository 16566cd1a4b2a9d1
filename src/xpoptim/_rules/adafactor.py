"""Adafactor."""

import math
from typing import Annotated, Any, Literal

from xpoptim._core.fields import Scalar
from xpoptim._rules.shared import (
    Beta,
    DecayMode,
    Descent,
    Limit,
    NonNegative,
    Update,
    average,
    norm,
    squarable,
)
from xpoptim._util.typing import Array, Namespace, Shape, Slots


class Adafactor(Descent):
    """RMSprop in sublinear memory: a matrix keeps only the row and column means of g².

        β = 1 − t^(beta2_decay), and R, C are moving averages of those means at the rate β
        U = g / max(√(RC / mean(R)), ε₁)
        w ← w − min(η, 1/√t) · max(ε₂, rms(w)) · U / max(1, rms(U) / d)

    An array that is not factored keeps the moving average of g² itself.

    Args:
        beta2_decay: The exponent above.
        step_offset: Subtracted from t in β, to restart its rise in a run that is resumed. Until
            t has passed it, β is 0.
        eps1: ε₁. `None`, or 0, is the machine epsilon of the dtype that is computed in.
        eps2: ε₂.
        d: The bound on rms(U). `None` leaves it unbounded.
        eps_mode: With "add", ε₁ is added to g² instead of being a floor, and `None` adds nothing.
        relative_step: Whether η is capped at 1/√t.
        scale_by_param: Whether the step is scaled by max(ε₂, rms(w)).
        factored: Without it no array is factored.
        min_factored_size: Factor the two largest axes, if both are at least this long. `None`
            factors the last two axes of every array that has two.
        momentum: The rate of a moving average over the whole step.
        scale_decay: Let decoupled decay go by min(η, 1/√t) · max(ε₂, rms(w)) as the step does,
            and not by η alone.

    Shazeer and Stern, "Adafactor: adaptive learning rates with sublinear memory cost", 2018.

    >>> import numpy as np
    >>> slots = Adafactor().init(np.ones((300, 200)))["slots"][""]
    >>> {name: slot.shape for name, slot in slots.items()}
    {'row_var': (300, 1), 'col_var': (1, 200)}
    """

    lr: NonNegative = 1e-2
    beta2_decay: Annotated[Scalar, "(-inf, 0]"] = -0.8
    step_offset: Scalar | None = None
    eps1: NonNegative | None = None
    eps2: NonNegative = 1e-3
    d: Limit | None = 1.0
    decay_mode: DecayMode = "decoupled"
    eps_mode: Literal["floor", "add"] = "floor"
    relative_step: bool = True
    scale_by_param: bool = True
    factored: bool = True
    min_factored_size: int | None = None
    momentum: Beta | None = None
    scale_decay: bool = False

    late_slots = ("exp_avg",)
    _complex_modes = ("modulus",)

    def __post_init__(self) -> None:
        if not isinstance(size := self.min_factored_size, int | float | None):
            raise TypeError(f"Adafactor: min_factored_size must be a size or None, found {size!r}")

    @property
    def _decays_itself(self) -> bool:
        return self.scale_decay and super()._decay_mode == "decoupled"

    @property
    def _decay_mode(self) -> str | None:
        return None if self._decays_itself else super()._decay_mode

    def _factored_axes(self, shape: Shape) -> tuple[int, int] | None:
        """Return the axes that `row_var` and `col_var` average over."""
        if not self.factored or len(shape) < 2 or 0 in shape:
            return None
        if self.min_factored_size is None:
            return len(shape) - 1, len(shape) - 2
        *_, second, largest = sorted(range(len(shape)), key=shape.__getitem__)
        return (largest, second) if shape[second] >= self.min_factored_size else None

    def slots(self, xp: Namespace, param: Array) -> Slots:
        slots = {} if self.momentum is None else {"exp_avg": xp.zeros_like(param)}
        each = self._each(xp, param)
        if (axes := self._factored_axes(self._shape(param))) is None:
            return {"variance": xp.zeros_like(each)} | slots
        row, col = (xp.zeros_like(xp.sum(each, axis=axis, keepdims=True)) for axis in axes)
        return {"row_var": row, "col_var": col} | slots

    def descend(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        age = t if self.step_offset is None else xp.maximum(t - self.step_offset, 1.0)
        axes, limits = self._factored_axes(self._shape(param)), xp.finfo(param.dtype)
        grad = squarable(xp, grad, 1 if axes is None else max(param.shape))
        beta, square = 1 - age**self.beta2_decay, self._square(xp, grad)
        floor = float(limits.smallest_normal)
        if self.eps_mode == "floor":
            floor = float(limits.eps) if self.eps1 is None else xp.maximum(self.eps1, floor)
        elif self.eps1 is not None:
            square = square + self.eps1

        if axes is None:
            slots["variance"] = average(beta, slots["variance"], square)
            root = xp.sqrt(slots["variance"])
        else:
            for name, axis in zip(("row_var", "col_var"), axes, strict=True):
                slots[name] = average(beta, slots[name], xp.mean(square, axis=axis, keepdims=True))
            overall = xp.maximum(xp.mean(slots["row_var"], axis=axes[1], keepdims=True), floor)
            # Where a dead unit's row meets an unused input's column, the product R·C underflows.
            root = xp.sqrt(slots["row_var"]) / xp.sqrt(overall) * xp.sqrt(slots["col_var"])
        u = grad / xp.maximum(root, floor)

        rate = xp.minimum(self.lr, 1 / xp.sqrt(t)) if self.relative_step else self.lr
        if self.scale_by_param:
            rate = rate * xp.maximum(self.eps2, self._rms(xp, param))
        decay = rate * self.weight_decay * param if self._decays_itself else None
        if self.d is not None:
            rate = rate / xp.maximum(1.0, self._rms(xp, u) / self.d)
        change = -rate * u
        if self.momentum is not None:
            slots["exp_avg"] = average(self.momentum, slots["exp_avg"], rate * u)
            change = -slots["exp_avg"]
        return change if decay is None else change - decay, slots

    def _rms(self, xp: Namespace, x: Array) -> Array:
        return norm(xp, x) / math.sqrt(max(math.prod(self._shape(x)), 1))
