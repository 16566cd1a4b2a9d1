"""SOAP."""

import math
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeAlias

from xpoptim._core.language import cond
from xpoptim._core.rule import bias_correction
from xpoptim._rules.kronecker import (
    Run,
    check_sizes,
    cut_axis,
    gram,
    identities,
    may_be_stack,
    normalised,
    transformed,
)
from xpoptim._rules.matrices import make_guess_error, permuted, reshaped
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

_FACTORS = tuple(
    f"{kind}_{axis}{end}"
    for kind in ("statistics", "basis")
    for axis in range(64)
    for end in ("", "_rest")
)


class _Side(NamedTuple):
    """Blocks along one axis, each with a basis that spans all of the other axes."""

    axis: int
    run: Run

    def name(self, kind: str) -> str:
        return f"{kind}_{self.axis}_rest" if self.run.span.start else f"{kind}_{self.axis}"

    def take(self, xp: Namespace, x: Array) -> Array:
        """Return the blocks of `x`, along a new first axis."""
        axis, (span, blocks, size) = self
        if blocks * size < x.shape[axis]:
            x = x[(*(slice(None),) * axis, span, ...)]
        if blocks == 1:
            return xp.expand_dims(x, axis=0)
        x = xp.reshape(x, (*x.shape[:axis], blocks, size, *x.shape[axis + 1 :]))
        return permuted(xp, x, (axis, *range(axis), *range(axis + 1, x.ndim)))

    def join(self, xp: Namespace, blocks: Array) -> Array:
        """Undo that."""
        axis, (count, *shape) = self.axis, blocks.shape
        shape[axis] *= count
        if count > 1:
            blocks = permuted(xp, blocks, (*range(1, axis + 1), 0, *range(axis + 1, blocks.ndim)))
        return reshaped(xp, blocks, shape)


_BySide: TypeAlias = list[tuple[_Side, Array]]


class SOAP(Descent):
    """Adam in the eigenbases of Shampoo's statistics.

        G′ = QₗᵀGQᵣ, and Adam on G′ gives the step N′
        w ← w − η (QₗN′Qᵣᵀ + λw)
        L ← βL + (1 − β)GGᵀ and R ← βR + (1 − β)GᵀG
        Qₗ ← QR(LQₗ) and Qᵣ ← QR(RQᵣ), every `precondition_frequency` steps

    The first gradient only finds the bases, and moves no weight. An array has a basis for each
    axis. For an axis of length n in blocks of b, the basis and its statistics take 2nb elements.

    Args:
        beta1, beta2, eps: Adam's. ε is added before debiasing.
        shampoo_beta: β.
        precondition_frequency: The number of steps between refreshes of the bases.
        max_precondition_dim: A longer axis gets no basis, as an embedding's vocabulary should not.
        blocks: Where that would leave a matrix with no basis, and so with Adam's steps, cut its
            axes into blocks of at most that length.
        bounded: After a refresh, raise each second moment to the square of its first. The first
            has been rotated and the second only reordered, so a step could be of any size.
        any_rank: Take an array of three axes for one tensor. It might be a stack of matrices, so it
            otherwise needs a `Layout`.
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
    blocks: bool = True
    bounded: bool = True
    any_rank: bool = False
    precondition_1d: bool = False
    debias: bool = True

    wide_slots: ClassVar[tuple[str, ...]] = _FACTORS
    late_slots = _FACTORS  # a new basis is the identity, in which Adam's moments stay right
    _complex_modes = ()
    _former_defaults = (("blocks", False), ("bounded", False), ("any_rank", True))

    def __post_init__(self) -> None:
        check_sizes(self, "precondition_frequency", "max_precondition_dim")

    def _needs_layout(self, shape: Shape) -> bool:
        return may_be_stack(shape) and not self.any_rank

    def _sides(self, shape: Shape) -> list[_Side]:
        if 0 in shape or (len(shape) == 1 and not self.precondition_1d):
            return []
        limit, lengths = self.max_precondition_dim, {i: n for i, n in enumerate(shape) if n > 1}
        chosen = {axis: n for axis, n in lengths.items() if n <= limit}
        if self.blocks and not chosen and len(lengths) > 1:
            chosen = lengths
        return [
            _Side(axis, run)
            for axis, n in chosen.items()
            for run in cut_axis(n, math.ceil(n / math.ceil(n / limit)))  # as even as can be
        ]

    def slots(self, xp: Namespace, param: Array) -> Slots:
        if self._needs_layout(param.shape):
            raise make_guess_error(self)
        slots = zeros(xp, param, "exp_avg", "exp_avg_sq")
        for side in self._sides(param.shape):
            basis = identities(xp, side.run.blocks, side.run.size, param)
            slots |= {side.name("statistics"): xp.zeros_like(basis), side.name("basis"): basis}
        return slots

    def update(
        self, xp: Namespace, param: Array, grad: Array, t: Array, *args: Any, **slots: Any
    ) -> Update:
        change, slots = super().update(xp, param, grad, t, *args, **slots)
        return xp.where(t > 1, change, 0.0), slots

    def descend(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        sides = self._sides(param.shape)
        bases = [(side, slots[side.name("basis")]) for side in sides]
        grad = squarable(xp, grad, math.prod(param.shape) if sides else 1)

        turned, counts = _turned(xp, grad, bases), xp.where(t > 1, 1.0, 0.0)
        if sides:  # turning leaves rounding in a dead unit, which Adam would make a whole step of
            noise = _rounding(xp, grad) * xp.max(xp.abs(grad))
            turned = xp.where(xp.abs(turned) > noise, turned, 0.0 * turned)
        m = self.beta1 * slots["exp_avg"] + counts * (1 - self.beta1) * turned
        v = self.beta2 * slots["exp_avg_sq"] + counts * (1 - self.beta2) * (turned * turned)
        age = xp.maximum(t - 1, 1.0)
        correction = xp.sqrt(bias_correction(xp, self.beta2, age))
        correction = correction / bias_correction(xp, self.beta1, age)
        rate = self.lr * correction if self.debias else self.lr
        size = xp.where(v == 0, 0.0, xp.sqrt(nonzero(xp, v)))  # with a finite derivative at 0
        change = -rate * _turned(xp, m / nonzero(xp, size + self.eps), bases, back=True)
        if not sides:
            return change, {"exp_avg": m, "exp_avg_sq": v}

        squares = []
        for side in sides:
            name, new = side.name("statistics"), gram(xp, side.take(xp, grad), side.axis)
            slots[name] = average(self.shampoo_beta, slots[name], new)
            squares.append(slots[name])

        def refresh() -> tuple[Array, ...]:
            new_m, new_v, *new = _refreshed(xp, m, v, bases, squares)
            if self.bounded:
                new_v = xp.maximum(new_v, xp.square(correction * new_m))
            return new_m, new_v, *new

        kept = (m, v, *(basis for _, basis in bases))
        due = (t > 1) & ((t - 1) % self.precondition_frequency == 0)
        new_m, new_v, *later = cond(xp, due, refresh, lambda: kept)
        found = cond(
            xp, t == 1, lambda: tuple(map(partial(_eigenvectors, xp), squares)), lambda: (*later,)
        )
        slots |= {side.name("basis"): basis for side, basis in zip(sides, found, strict=True)}
        return change, slots | {"exp_avg": new_m, "exp_avg_sq": new_v}


def _along_sides(xp: Namespace, x: Array, given: _BySide, change: Any) -> Array:
    """Replace the blocks of each side by `change(blocks, axis, what is given for that side)`."""
    for axis in dict.fromkeys(side.axis for side, _ in given):
        own = [(side, value) for side, value in given if side.axis == axis]
        parts = [side.join(xp, change(side.take(xp, x), axis, value)) for side, value in own]
        x = xp.concat(parts, axis=axis) if len(parts) > 1 else parts[0]
    return x


def _turned(xp: Namespace, x: Array, bases: _BySide, back: bool = False) -> Array:
    def turn(blocks: Array, axis: int, basis: Array) -> Array:
        return transformed(xp, blocks, {axis: basis.mT if back else basis})

    return _along_sides(xp, x, bases, turn)


def _reordered(xp: Namespace, blocks: Array, axis: int, order: Array) -> Array:
    """Sort each block along `axis`, by its own row of `order`."""
    if blocks.shape[0] == 1:  # for which more libraries have a function
        return xp.take(blocks, xp.reshape(order, (-1,)), axis=axis + 1)
    shape = [blocks.shape[0], *(1,) * (blocks.ndim - 1)]
    shape[axis + 1] = blocks.shape[axis + 1]
    return xp.take_along_axis(blocks, xp.reshape(order, tuple(shape)), axis=axis + 1)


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
    xp: Namespace, m: Array, v: Array, bases: _BySide, squares: list[Array]
) -> tuple[Array, ...]:
    """Take a step of orthogonal iteration on each basis, and carry Adam's averages along."""
    new, orders = [], []
    for (side, basis), square in zip(bases, squares, strict=True):
        image = normalised(xp, square)[0] @ basis
        values = xp.sum(basis * image, axis=-2, keepdims=True)
        null = _is_null(xp, values)  # the images of these are noise, so they stay as they are
        order = xp.argsort(xp.where(null, 0.0, -values)[:, 0, :], axis=-1, stable=True)
        vectors = xp.linalg.qr(_reordered(xp, xp.where(null, basis, image), 1, order))[0]
        new.append((side, _snapped(xp, vectors, square)))
        orders.append((side, order))
    v = _along_sides(xp, v, orders, partial(_reordered, xp))
    # Turning m leaves rounding in every element, which a v of 0 would blow up to any size.
    rounding = _rounding(xp, m) * xp.max(xp.abs(m))
    m = _turned(xp, _turned(xp, m, bases, back=True), new)
    return m, xp.maximum(v, rounding * rounding), *(basis for _, basis in new)
