"""Muon and NorMuon."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, Literal

from xpoptim._core.rule import bias_correction
from xpoptim._rules.matrices import Axes, Matrices, as_axes, finite, make_guess_error
from xpoptim._rules.newton_schulz import Quintic, iterate
from xpoptim._rules.shared import (
    Beta,
    DecayMode,
    Descent,
    NonNegative,
    Update,
    average,
    debiased_nesterov,
    nonzero,
    zeros,
)
from xpoptim._state.shapes import ShapeError
from xpoptim._util.typing import Array, DType, Namespace, Shape, Slots


class Muon(Descent):
    """Momentum, orthogonalised by a Newton-Schulz iteration.

        m ← μm + (1 − μ)g
        X = μm + (1 − μ)g, divided by max(‖X‖, ε)
        X ← aX + (bA + cA²)X with A = XXᵀ, `ns_steps` times
        w ← w − η (scale·X + λw)

    It takes (out, in) matrices. `for_model` finds those of a model, and gives the rest another
    rule. For any other array, say what its axes are with `Layout`.

    Args:
        momentum: μ.
        nesterov: Without it, X starts as m.
        ns_coefficients: (a, b, c), or one such triple for each iteration.
        ns_steps: The number of iterations.
        eps: ε.
        adjust_lr_fn: The scale for an R × C matrix. `None` and "original" give √max(1, R/C), for
            weights stored as (out, in). "transposed" gives √max(1, C/R), for (in, out).
            "match_rms_adamw" gives rms·√max(R, C), and "none" gives 1. "last_axes" is "original"
            with the lengths of the array's last two axes for R and C.
        rms: The root mean square that "match_rms_adamw" aims at.
        eps_mode: With "add", divide by ‖X‖ + ε.
        debias: Correct m for starting at zero.
        row_axes: The axes that together make the rows. `None` is all that are not `column_axes`.
        column_axes: Likewise. Axes in neither count separate matrices, so `row_axes=-2,
            column_axes=-1` suits a stack.
        any_rank: With neither given, take an array of three or more axes for one matrix, whose rows
            are its first axis. Under "transposed" the last one makes the columns.
        ns_dtype: What the iteration runs in. `None` is the parameter's dtype, and at least float32.
            "auto" is that too, but on a GPU it takes float16 for float32, many times faster.
        ns_norm: What ‖X‖ is: the "frobenius" or "spectral" norm, or "schatten" for √‖A‖. "aol"
            divides row i by √Σⱼ|Aᵢⱼ|. In those last two, ε is a floor under the root.
        scale_by_dual_norm: Multiply the result by its inner product with the X that it started as.
        momentum_encoding: How a new m is kept under `state_dtype="int8"`. The iteration raises
            every direction to one size, and with it the noise that "float" has in large elements.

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
    ns_coefficients: Quintic | tuple[Quintic, ...] = (3.4445, -4.775, 2.0315)
    ns_steps: int = 5
    eps: NonNegative = 1e-7
    adjust_lr_fn: Literal[
        None, "original", "transposed", "match_rms_adamw", "last_axes", "none"
    ] = None
    rms: NonNegative = 0.2
    eps_mode: Literal["floor", "add"] = "floor"
    debias: bool = False
    row_axes: int | Axes | None = None
    column_axes: int | Axes | None = None
    any_rank: bool = False
    ns_dtype: Literal["auto", None, "float32", "float16", "bfloat16"] = "auto"
    ns_norm: Literal["frobenius", "spectral", "schatten", "aol"] = "frobenius"
    scale_by_dual_norm: bool = False
    momentum_encoding: Literal["linear", "float"] = "linear"

    _former_defaults = (("momentum_encoding", "float"), ("any_rank", True), ("ns_dtype", None))

    @property
    def slot_encodings(self) -> dict[str, str]:  # type: ignore[override]
        return {"momentum_buffer": self.momentum_encoding}

    def __post_init__(self) -> None:
        name, given = type(self).__name__, self.ns_coefficients
        if not isinstance(self.ns_steps, int) or self.ns_steps < 0:
            raise ValueError(f"{name}: ns_steps must be a count, found {self.ns_steps!r}")
        items = tuple(given) if isinstance(given, Iterable) else ()
        each = tuple(map(_quintic, items))
        if not _quintic(items) and not (each and all(each) and len(each) == self.ns_steps):
            raise ValueError(
                f"{name}: ns_coefficients must be 3 finite numbers, or 3 for each of the "
                f"{self.ns_steps} ns_steps, found {given!r}"
            )
        self.__dict__["ns_coefficients"] = _quintic(items) or each
        for key in ("row_axes", "column_axes"):
            self.__dict__[key] = as_axes(f"{name}: {key}", self.__dict__[key])

    @property
    def _complex_modes(self) -> tuple[str, ...]:  # type: ignore[override]
        is_usual = self.ns_norm == "frobenius" and self.ns_dtype in ("auto", None)
        return ("modulus",) if is_usual else ()

    @property
    def _names_own_axes(self) -> bool:
        has_axes = self.row_axes is not None or self.column_axes is not None
        return has_axes or self.adjust_lr_fn == "transposed"

    def _needs_layout(self, shape: Shape) -> bool:
        if len(shape) < 2 or self._names_own_axes or self.any_rank:
            return False
        return len(shape) > 2 or self._heeds_outputs(*shape)

    def _heeds_outputs(self, rows: int, columns: int) -> bool:
        """Tell whether a matrix takes other steps than its transpose."""
        if rows == columns:
            return self.ns_norm == "aol"
        return self.adjust_lr_fn in (None, "original")

    def _matrices(self, shape: Shape) -> Matrices:
        name, rank = type(self).__name__, len(shape)
        if rank < 2:
            raise ShapeError(
                f"is no matrix, and {name} takes only those. Use xo.for_model(model, opt), which "
                "gives the other parameters AdamW, or give them a rule with xo.Groups"
            )
        rows, columns = self.__dict__["row_axes"], self.__dict__["column_axes"]
        if rows is None and columns is None:
            if rank > 2 and not self.any_rank:
                raise make_guess_error(self)
            rows, columns = (None, (-1,)) if self.adjust_lr_fn == "transposed" else ((0,), None)
        named = [axis + rank * (axis < 0) for axis in (*(rows or ()), *(columns or ()))]
        rest = tuple(axis for axis in range(rank) if axis not in named)
        if len(named) + len(rest) != rank:
            raise ShapeError(
                f"must have {name}'s row_axes and column_axes as different axes, "
                f"found {rows} and {columns}"
            )
        if rows is None:
            return Matrices((), rest, tuple(named))
        if columns is None:
            return Matrices((), tuple(named), rest)
        return Matrices(rest, tuple(named[: len(rows)]), tuple(named[len(rows) :]))

    def slots(self, xp: Namespace, param: Array) -> Slots:
        self._matrices(self._shape(param))
        if self.ns_dtype not in ("auto", None) and not hasattr(xp, str(self.ns_dtype)):
            raise ValueError(
                f"{type(self).__name__}: this array library has no {self.ns_dtype}, "
                "so ns_dtype must be None"
            )
        return zeros(xp, param, "momentum_buffer")

    def descend(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        m = slots["momentum_buffer"] = average(self.momentum, slots["momentum_buffer"], grad)
        if not self.debias:
            x = average(self.momentum, m, grad) if self.nesterov else m
        elif self.nesterov:
            x = debiased_nesterov(xp, self.momentum, t, m, grad)
        else:
            x = m / bias_correction(xp, self.momentum, t)
        if 0 in param.shape:
            return x, slots
        matrices = self._matrices(self._shape(param))
        step = (self._unitary if self._paired else self._orthogonalised)(xp, x, matrices)
        if self.scale_by_dual_norm:
            step = xp.sum(x * step) * step
        return self._scaled(xp, step, matrices, slots)

    def _scaled(self, xp: Namespace, step: Array, matrices: Matrices, slots: Slots) -> Update:
        rows, columns = matrices.size(step.shape)
        if self.adjust_lr_fn == "last_axes":
            rows, columns = self._shape(step)[-2:]
        if self.adjust_lr_fn == "match_rms_adamw":
            return -self.lr * self.rms * math.sqrt(max(rows, columns)) * step, slots
        ratio = {"none": 1, "transposed": columns / rows}.get(
            self.adjust_lr_fn or "", rows / columns
        )
        return -self.lr * math.sqrt(max(1, ratio)) * step, slots

    @property
    def _ns_eps(self) -> Array:
        return self.eps

    def _orthogonalised(self, xp: Namespace, start: Array, matrices: Matrices) -> Array:
        rows, columns = matrices.size(start.shape)
        # Only a norm that needs A is worth a transposed copy of a tall matrix.
        if rows > columns and self.ns_norm != "frobenius":
            matrices = matrices._replace(rows=matrices.columns, columns=matrices.rows)
        dtype = self._choose_dtype(xp, start)
        if self.ns_norm == "frobenius":
            size = self._guarded(xp, _norms(xp, start, matrices))
            x, gram = matrices.of(xp, xp.astype(start / nonzero(xp, size), dtype)), None
        else:
            x, gram = (xp.astype(y, dtype) for y in self._normalised_by_gram(xp, start, matrices))
        x = iterate(xp, x, gram, self._iterations)
        return xp.astype(matrices.back(xp, x, start.shape), start.dtype)

    def _choose_dtype(self, xp: Namespace, x: Array) -> DType:
        if self.ns_dtype == "auto" and xp.prefers_float16 and xp.dtype_name(x) == "float32":
            return xp.float16
        return x.dtype if self.ns_dtype in ("auto", None) else getattr(xp, str(self.ns_dtype))

    def _unitary(self, xp: Namespace, start: Array, matrices: Matrices) -> Array:
        """Iterate on P + iQ as on the real matrix [[P, −Q], [Q, P]], which multiplies alike."""
        rows, columns = matrices.size(shape := self._shape(start))
        whole = matrices._replace(columns=(*matrices.columns, len(shape)))
        unit = start / nonzero(xp, self._guarded(xp, _norms(xp, start, whole)))
        p, q = matrices.of(xp, unit[..., 0]), matrices.of(xp, unit[..., 1])
        x = xp.concat([xp.concat([p, -q], axis=-1), xp.concat([q, p], axis=-1)], axis=-2)
        x = iterate(xp, x, None, self._iterations)
        parts = x[..., :rows, :columns], x[..., rows:, :columns]
        return xp.stack([matrices.back(xp, part, shape) for part in parts], axis=-1)

    @property
    def _iterations(self) -> tuple[Quintic, ...]:
        given: Any = self.ns_coefficients
        return tuple(given if isinstance(given[0], tuple) else [given] * self.ns_steps)

    def _guarded(self, xp: Namespace, size: Array) -> Array:
        return xp.maximum(size, self._ns_eps) if self.eps_mode == "floor" else size + self._ns_eps

    def _normalised_by_gram(
        self, xp: Namespace, start: Array, matrices: Matrices
    ) -> tuple[Array, Array]:
        """Return X and A under a norm that needs A, which is formed where it cannot overflow."""
        x = matrices.of(xp, start)
        unit = nonzero(xp, xp.linalg.vector_norm(x, axis=(-2, -1), keepdims=True))
        x = x / unit
        gram = x @ x.mT
        if self.ns_norm == "spectral":
            largest = xp.linalg.eigh(finite(xp, gram))[0][..., None, -1:]
            size = self._guarded(xp, unit * xp.sqrt(nonzero(xp, largest)))
        else:
            if self.ns_norm == "aol":
                square = xp.sum(xp.abs(gram), axis=-1, keepdims=True)
            else:
                square = xp.linalg.vector_norm(gram, axis=(-2, -1), keepdims=True)
            size = xp.maximum(unit * xp.sqrt(nonzero(xp, square)), xp.sqrt(self._ns_eps))
        factor = unit / size
        return factor * x, factor * gram * factor.mT


class NorMuon(Muon):
    """Muon with each neuron's step divided by its running root mean square.

        O = Muon's orthogonalised momentum
        v ← β₂v + (1 − β₂)·mean(O²), with one mean for each output neuron
        Ô = O / (√v + ε)
        w ← w − η (scale·Ô·‖O‖/‖Ô‖ + λw)

    The neurons are the rows, or the columns under `adjust_lr_fn="transposed"`. It also takes the
    other arguments of `Muon`.

    Args:
        beta2: β₂.
        eps: ε.
        ns_eps: What `Muon` calls ε.
        update_scale: With "match_rms", Ô is scaled to the root mean square `rms` instead.

    Li et al., "NorMuon: making Muon more efficient and scalable", 2025.

    >>> import numpy as np
    >>> opt, w = NorMuon(1.0), np.zeros((2, 2))
    >>> np.diag(opt.step(w, np.diag([10.0, 0.5]), opt.init(w))[0]).round(2)
    array([-0.73, -0.73])
    """

    lr: NonNegative = 0.02
    weight_decay: NonNegative | None = 0.0
    beta2: Beta = 0.95
    eps: NonNegative = 1e-10
    ns_eps: NonNegative = 1e-7
    update_scale: Literal["preserve_norm", "match_rms"] = "preserve_norm"

    _complex_modes = ()

    @property
    def _ns_eps(self) -> Array:
        return self.ns_eps

    def _heeds_outputs(self, rows: int, columns: int) -> bool:
        return True

    def _inputs(self, matrices: Matrices) -> Axes:
        return matrices.rows if self.adjust_lr_fn == "transposed" else matrices.columns

    def slots(self, xp: Namespace, param: Array) -> Slots:
        inputs = self._inputs(self._matrices(param.shape))
        shape = tuple(1 if axis in inputs else n for axis, n in enumerate(param.shape))
        return super().slots(xp, param) | {"neuron_var": xp.zeros(shape, dtype=param.dtype)}

    def _scaled(self, xp: Namespace, step: Array, matrices: Matrices, slots: Slots) -> Update:
        square = xp.mean(step * step, axis=self._inputs(matrices), keepdims=True)
        v = slots["neuron_var"] = average(self.beta2, slots["neuron_var"], square)
        even = step / nonzero(xp, xp.sqrt(v) + self.eps)
        size = nonzero(xp, _norms(xp, even, matrices) + self.eps)
        if self.update_scale == "match_rms":
            wanted = self.rms * math.sqrt(math.prod(matrices.size(step.shape)))
            return -self.lr * wanted / size * even, slots
        return super()._scaled(xp, _norms(xp, step, matrices) / size * even, matrices, slots)


def _norms(xp: Namespace, x: Array, matrices: Matrices) -> Array:
    """The Frobenius norm of each matrix, in a shape that broadcasts against `x`."""
    if not matrices.batch:
        return xp.linalg.vector_norm(x)
    return xp.linalg.vector_norm(x, axis=matrices.rows + matrices.columns, keepdims=True)


def _quintic(given: Any) -> tuple[float, ...] | None:
    items = list(given) if isinstance(given, Iterable) else []
    found = [float(x) for x in items if isinstance(x, numbers.Real) and math.isfinite(x)]
    return tuple(found) if len(items) == len(found) == 3 else None
