"""Muon."""

import math
import numbers
from collections.abc import Iterable
from typing import Literal

from xpoptim._rule import bias_correction
from xpoptim._rules.shared import (
    Beta,
    DecayMode,
    Descent,
    NonNegative,
    Update,
    average,
    debiased_nesterov,
    nonzero,
    norm,
    zeros,
)
from xpoptim._typing import Array, Namespace, Slots


class Muon(Descent):
    """Momentum, orthogonalised by a Newton-Schulz iteration. It takes only matrices.

        m ← μm + (1 − μ)g
        X = μm + (1 − μ)g, divided by max(‖X‖, ε)
        X ← aX + (bA + cA²)X with A = XXᵀ, `ns_steps` times
        w ← w − η (scale·X + λw)

    Give the other parameters another rule, with `Groups`. The iteration runs in at least float32.

    Args:
        momentum: μ.
        nesterov: Without it, X starts as m.
        ns_coefficients: (a, b, c).
        ns_steps: The number of iterations.
        eps: ε.
        adjust_lr_fn: The scale for an R × C matrix. `None` and "original" give √max(1, R/C), for
            weights stored as (out, in). "transposed" gives √max(1, C/R), for (in, out).
            "match_rms_adamw" gives rms·√max(R, C), and "none" gives 1.
        rms: The root mean square that "match_rms_adamw" aims at.
        eps_mode: With "add", divide by ‖X‖ + ε.
        debias: Correct m for starting at zero.

    Jordan et al., "Muon: an optimizer for hidden layers in neural networks", 2024.

    >>> import numpy as np
    >>> opt, w = Muon(1.0, weight_decay=0), np.zeros((2, 2))
    >>> np.diag(opt.step(w, np.diag([10.0, 0.5]), opt.init(w))[0]).round(1)
    array([-0.7, -0.8])
    """

    weight_decay: NonNegative | None = 0.1
    decay_mode: DecayMode = "decoupled"
    momentum: Beta = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    ns_steps: int = 5
    eps: NonNegative = 1e-7
    adjust_lr_fn: Literal[None, "original", "transposed", "match_rms_adamw", "none"] = None
    rms: NonNegative = 0.2
    eps_mode: Literal["floor", "add"] = "floor"
    debias: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.ns_steps, int) or self.ns_steps < 0:
            raise ValueError(f"Muon: ns_steps must be a count, found {self.ns_steps!r}")
        given = self.ns_coefficients
        items: list[object] = list(given) if isinstance(given, Iterable) else []
        finite = [float(x) for x in items if isinstance(x, numbers.Real) and math.isfinite(x)]
        if not len(items) == len(finite) == 3:
            raise ValueError(f"Muon: ns_coefficients must be 3 finite numbers, found {given!r}")
        self.__dict__["ns_coefficients"] = tuple(finite)

    def slots(self, xp: Namespace, param: Array) -> Slots:
        if param.ndim != 2:
            raise ValueError(
                f"Muon takes only 2-d parameters, found shape {tuple(param.shape)}: "
                "give the others another rule with Groups"
            )
        return zeros(xp, param, "momentum_buffer")

    def descend(
        self, xp: Namespace, param: Array, grad: Array, t: Array, momentum_buffer: Array
    ) -> Update:
        m = average(self.momentum, momentum_buffer, grad)
        if not self.debias:
            x = average(self.momentum, m, grad) if self.nesterov else m
        elif self.nesterov:
            x = debiased_nesterov(xp, self.momentum, t, m, grad)
        else:
            x = m / bias_correction(xp, self.momentum, t)
        rate = self.lr * self._scale(*param.shape)
        return -rate * self._orthogonalised(xp, x), {"momentum_buffer": m}

    def _orthogonalised(self, xp: Namespace, x: Array) -> Array:
        if x.shape[0] > x.shape[1]:  # A is the smaller square for a wide matrix
            return self._orthogonalised(xp, x.T).T
        size = norm(xp, x)
        size = xp.maximum(size, self.eps) if self.eps_mode == "floor" else size + self.eps
        x = x / nonzero(xp, size)
        a, b, c = self.ns_coefficients
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        return x

    def _scale(self, rows: int, columns: int) -> Array:
        if self.adjust_lr_fn == "match_rms_adamw":
            return self.rms * math.sqrt(max(rows, columns))
        if self.adjust_lr_fn == "none" or 0 in (rows, columns):
            return 1.0
        return math.sqrt(
            max(1, columns / rows if self.adjust_lr_fn == "transposed" else rows / columns)
        )
