"""SOAP."""

import math
from functools import partial
from typing import Any, ClassVar

from xpoptim._core.language import cond
from xpoptim._core.rule import bias_correction
from xpoptim._rules.kronecker import check_sizes, gram, identities, normalised, transformed
from xpoptim._rules.shared import (
    Beta,
    DecayMode,
    Descent,
    NonNegative,
    Update,
    average,
    nonzero,
    squarable,
    zeros,
)
from xpoptim._util.typing import Array, Namespace, Shape, Slots


class SOAP(Descent):
    """Adam in the eigenbases of Shampoo's statistics.

        G′ = QₗᵀGQᵣ, and Adam on G′ gives the step N′
        w ← w − η (QₗN′Qᵣᵀ + λw)
        L ← βL + (1 − β)GGᵀ and R ← βR + (1 − β)GᵀG
        Qₗ ← QR(LQₗ) and Qᵣ ← QR(RQᵣ), every `precondition_frequency` steps

    The first gradient only finds the bases, and moves no weight. An array of any rank has a basis
    for each axis. For an axis of length n, the basis and its statistics take 2n² elements.

    Args:
        beta1, beta2, eps: Adam's. ε is added before debiasing.
        shampoo_beta: β.
        precondition_frequency: The number of steps between refreshes of the bases.
        max_precondition_dim: A longer axis gets no basis. With no basis at all, this is Adam.
        precondition_1d: Whether a vector gets a basis.
        debias: Correct Adam's averages for starting at zero.

    Vyas et al., "SOAP: improving and stabilizing Shampoo using Adam", 2024.

    >>> import numpy as np
    >>> slots = SOAP().init(np.ones((50_000, 8), "float32"))["slots"][""]
    >>> {name: slot.shape for name, slot in slots.items() if "exp_avg" not in name}
    {'statistics_1': (1, 8, 8), 'basis_1': (1, 8, 8)}
    """

    lr: NonNegative = 3e-3
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    shampoo_beta: Beta = 0.95
    eps: NonNegative = 1e-8
    weight_decay: NonNegative | None = 0.01
    decay_mode: DecayMode = "decoupled"
    precondition_frequency: int = 10
    max_precondition_dim: int = 2048
    precondition_1d: bool = False
    debias: bool = True

    _complex_modes = ()

    wide_slots: ClassVar[tuple[str, ...]] = tuple(
        f"{kind}_{axis}" for kind in ("statistics", "basis") for axis in range(64)
    )

    def __post_init__(self) -> None:
        check_sizes(self, "precondition_frequency", "max_precondition_dim")

    def _axes(self, shape: Shape) -> list[int]:
        if 0 in shape or (len(shape) == 1 and not self.precondition_1d):
            return []
        return [axis for axis, size in enumerate(shape) if 1 < size <= self.max_precondition_dim]

    def slots(self, xp: Namespace, param: Array) -> Slots:
        slots = zeros(xp, param, "exp_avg", "exp_avg_sq")
        for axis in self._axes(param.shape):
            basis = identities(xp, 1, param.shape[axis], param)
            slots |= {f"statistics_{axis}": xp.zeros_like(basis), f"basis_{axis}": basis}
        return slots

    def update(
        self, xp: Namespace, param: Array, grad: Array, t: Array, *args: Any, **slots: Any
    ) -> Update:
        change, slots = super().update(xp, param, grad, t, *args, **slots)
        return xp.where(t > 1, change, 0.0), slots

    def descend(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        axes = self._axes(param.shape)
        bases = {axis: slots[f"basis_{axis}"] for axis in axes}
        grad = squarable(xp, grad, math.prod(param.shape) if axes else 1)

        turned, counts = _turned(xp, grad, bases), xp.where(t > 1, 1.0, 0.0)
        if axes:  # turning leaves rounding in a dead unit, which Adam would make a whole step of
            noise = _rounding(xp, grad) * xp.max(xp.abs(grad))
            turned = xp.where(xp.abs(turned) > noise, turned, 0.0 * turned)
        m = self.beta1 * slots["exp_avg"] + counts * (1 - self.beta1) * turned
        v = self.beta2 * slots["exp_avg_sq"] + counts * (1 - self.beta2) * (turned * turned)
        rate, age = self.lr, xp.maximum(t - 1, 1.0)
        if self.debias:
            rate = rate * xp.sqrt(bias_correction(xp, self.beta2, age))
            rate = rate / bias_correction(xp, self.beta1, age)
        change = -rate * _turned(xp, m / nonzero(xp, xp.sqrt(v) + self.eps), bases, back=True)
        if not axes:
            return change, {"exp_avg": m, "exp_avg_sq": v}

        squares, block = {}, xp.expand_dims(grad, axis=0)
        for axis in axes:
            name = f"statistics_{axis}"
            new = gram(xp, block, axis)
            squares[axis] = slots[name] = average(self.shampoo_beta, slots[name], new)
        kept = (m, v, *bases.values())
        due = (t > 1) & ((t - 1) % self.precondition_frequency == 0)
        m, v, *later = cond(xp, due, partial(_refreshed, xp, m, v, bases, squares), lambda: kept)
        found = cond(
            xp,
            t == 1,
            lambda: tuple(_eigenvectors(xp, square) for square in squares.values()),
            lambda: tuple(later),
        )
        slots |= {f"basis_{axis}": basis for axis, basis in zip(axes, found, strict=True)}
        return change, slots | {"exp_avg": m, "exp_avg_sq": v}


def _turned(xp: Namespace, x: Array, bases: dict[int, Array], back: bool = False) -> Array:
    if not bases:
        return x
    factors = {axis: basis.mT if back else basis for axis, basis in bases.items()}
    return xp.squeeze(transformed(xp, xp.expand_dims(x, axis=0), factors), axis=0)


def _rounding(xp: Namespace, x: Array) -> float:
    return 16 * float(xp.finfo(x.dtype).eps)


def _is_null(xp: Namespace, values: Array) -> Array:
    """Tell which eigenvalues are only rounding."""
    largest = xp.max(values, axis=-1, keepdims=True)
    return values <= _rounding(xp, values) * largest


def _eigenvectors(xp: Namespace, square: Array) -> Array:
    """Return them in falling order of their eigenvalues.

    Rounding would choose those of the null space, and Adam's steps depend on that choice. So they
    are taken from a fixed diagonal matrix, which makes them the same in every library.
    """
    square, size = normalised(xp, square)[0], square.shape[-1]
    # A dead unit's vector is known exactly. eigh would blur it with those of small eigenvalues.
    dead = xp.where(square == 0, xp.eye(size, dtype=square.dtype), 0.0)
    values, vectors = xp.linalg.eigh(square + dead)
    null = xp.where(_is_null(xp, values)[:, None, :], vectors, 0.0)
    projector = null @ null.mT + dead
    ramp = xp.linspace(1, 2, size, dtype=square.dtype)
    vectors = xp.linalg.eigh(square - (projector * ramp) @ projector)[1]
    return _snapped(xp, xp.flip(vectors, axis=-1), square)


def _snapped(xp: Namespace, basis: Array, square: Array) -> Array:
    """Clear the rounding that ties a dead unit to the rest: Adam would make whole steps of it."""
    dead = xp.all(square == 0, axis=-1, keepdims=True)
    own = dead & (xp.abs(basis) > 1 - _rounding(xp, basis))
    crossing = xp.any(own, axis=-1, keepdims=True) | xp.any(own, axis=-2, keepdims=True)
    return xp.where(crossing, xp.round(basis), basis)


def _refreshed(
    xp: Namespace, m: Array, v: Array, bases: dict[int, Array], squares: dict[int, Array]
) -> tuple[Array, ...]:
    """Take a step of orthogonal iteration on each basis, and carry Adam's averages along."""
    new = {}
    for axis, basis in bases.items():
        image = normalised(xp, squares[axis])[0] @ basis
        values = xp.sum(basis * image, axis=-2, keepdims=True)
        null = _is_null(xp, values)  # the images of these are noise, so they stay as they are
        order = xp.argsort(xp.where(null, 0.0, -values)[0, 0, :], stable=True)
        vectors = xp.linalg.qr(xp.take(xp.where(null, basis, image), order, axis=2))[0]
        new[axis] = _snapped(xp, vectors, squares[axis])
        v = xp.take(v, order, axis=axis)
    # Turning m leaves rounding in every element, which a v of 0 would blow up to any size.
    rounding = _rounding(xp, m) * xp.max(xp.abs(m))
    m = _turned(xp, _turned(xp, m, bases, back=True), new)
    return m, xp.maximum(v, rounding * rounding), *new.values()
