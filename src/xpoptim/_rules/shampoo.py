"""Shampoo."""

import math
from functools import partial
from itertools import count, product
from typing import Annotated, Any, ClassVar, Literal

from xpoptim._core.fields import Scalar
from xpoptim._core.language import cond
from xpoptim._rules.inner_decay import InnerDecay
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
    Fraction,
    NonNegative,
    Update,
    accumulate,
    average,
    heavy_ball,
    nonzero,
    norm,
    squarable,
    zeros,
)
from xpoptim._util.typing import Array, Namespace, Shape, Slots

_MOST_FACTORS = 256
_FACTORS = [f"{kind}_{i}" for kind in ("statistics", "root") for i in range(_MOST_FACTORS)]


class Shampoo(InnerDecay):
    """Momentum on a gradient that is whitened along each axis, block by block.

        L ← β₂L + (1 − β₂)GGᵀ and R ← β₂R + (1 − β₂)GᵀG, from εI
        S = L^(−1/4) G R^(−1/4), scaled to the norm of the graft's step
        m ← β₁m + S + λw
        w ← w − η (β₁m + S + λw)

    An array with k axes has a factor for each, to the power −1/2k. Vectors take the graft's step.
    A matrix's statistics and roots take 4 elements for each of its own, or fewer, once both of its
    axes are as long as a block.

    Args:
        beta1: β₁.
        beta2: β₂. At 1, the statistics are plain sums.
        decay_mode: With "shrink", ηλw comes off the weight, and stays out of the momentum.
        nesterov: Without it, the step is m.
        start_step: Before this step, the graft's own steps are taken.
        precondition_frequency: The number of steps between refreshes of the roots.
        block_size: Each axis is cut into pieces of at most this length.
        refresh_at_start: Take the roots at `start_step` too. Without it, they are the identity
            until the first multiple of `precondition_frequency`.
        max_precondition_dim: An array with a longer axis takes the graft's step.
        any_rank: Take an array of three axes for one tensor. It might be a stack of matrices, so it
            otherwise needs a `Layout`.
        merge_dims: Join neighbouring axes while they fit in a block. A small matrix is then a
            vector.
        graft: Whose step gives the norm. With "none", S is not scaled, and G is the graft's step.
        graft_eps: What "adagrad" and "rmsprop" add to their root.
        matrix_eps: ε. Before a root is taken, ε times the largest eigenvalue is added to each.

    Gupta et al., "Shampoo: preconditioned stochastic tensor optimization", 2018, and Anil et al.,
    "Scalable second order optimization for deep learning", 2020.

    >>> import numpy as np
    >>> opt = Shampoo(1.0, beta1=0, start_step=1, precondition_frequency=1, merge_dims=False)
    >>> w = np.zeros((2, 2))
    >>> np.diag(opt.step(w, np.diag([7.0, 1.0]), opt.init(w))[0]).round(1)
    array([-5., -5.])
    """

    beta1: Beta = 0.9
    beta2: Fraction = 0.999
    nesterov: bool = True
    start_step: int = 25
    precondition_frequency: int = 20
    refresh_at_start: bool = True
    block_size: int = 512
    max_precondition_dim: int | None = None
    any_rank: bool = False
    merge_dims: bool = True
    graft: Literal["sgd", "adagrad", "rmsprop", "sign", "none"] = "sgd"
    graft_eps: NonNegative = 1e-10
    matrix_eps: Annotated[Scalar, "(0, inf)"] = 1e-6

    wide_slots: ClassVar[tuple[str, ...]] = ("graft_sum", *_FACTORS)
    late_slots = ("graft_momentum", *_FACTORS)
    _complex_modes = ()
    _former_defaults = (("refresh_at_start", False), ("any_rank", True))

    def __post_init__(self) -> None:
        check_sizes(self, "start_step", "precondition_frequency", "block_size")
        if self.max_precondition_dim is not None:
            check_sizes(self, "max_precondition_dim")

    def _needs_layout(self, shape: Shape) -> bool:
        return may_be_stack(shape) and not self.any_rank

    def _runs(self, shape: Shape) -> list[list[Run]]:
        """Return how each axis is cut, after merging. An array with no factors has no axes."""
        if 0 in shape or max(shape, default=0) > (self.max_precondition_dim or math.inf):
            return []
        sizes: list[int] = []
        for size in shape:
            if (
                self.merge_dims
                and sizes
                and (sizes[-1] * size <= self.block_size or 1 in (size, sizes[-1]))
            ):
                sizes[-1] *= size
            else:
                sizes.append(size)
        return [cut_axis(size, self.block_size) for size in sizes] if len(sizes) > 1 else []

    def slots(self, xp: Namespace, param: Array) -> Slots:
        if self._needs_layout(param.shape):
            raise make_guess_error(self)
        slots = zeros(xp, param, "momentum_buffer")
        if self.graft in ("adagrad", "rmsprop"):
            slots |= zeros(xp, param, "graft_sum")
        runs, numbers = self._runs(param.shape), count()
        if runs and self.start_step > 1:
            slots |= zeros(xp, param, "graft_momentum")
        if len(runs) * math.prod(map(len, runs)) > _MOST_FACTORS:
            raise ValueError(
                f"Shampoo: block_size={self.block_size} cuts too many axes of the shape "
                f"{tuple(param.shape)} unevenly: choose a larger one"
            )
        for region in product(*runs):
            for run, i in zip(region, numbers, strict=False):
                root = identities(xp, math.prod(r.blocks for r in region), run.size, param)
                slots |= {f"statistics_{i}": self.matrix_eps * root, f"root_{i}": root}
        return slots

    def descend(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        def pushed(direction: Array, name: str) -> Array:
            change, new = heavy_ball(
                self._decayed(xp, direction, param),
                slots[name],
                self.lr,
                self.beta1,
                nesterov=self.nesterov,
                lr_in_momentum=False,
            )
            slots[name] = new["momentum_buffer"]
            return change

        graft = self._graft(xp, grad, slots)
        if not (runs := self._runs(param.shape)):
            return pushed(graft, "momentum_buffer"), slots
        step = self._whitened(xp, grad, t, runs, slots)
        if self.graft != "none":
            step = norm(xp, graft) * (step / nonzero(xp, norm(xp, step)))
        change = pushed(step, "momentum_buffer")
        if self.start_step > 1:
            change = xp.where(t < self.start_step, pushed(graft, "graft_momentum"), change)
        return change, slots

    def _graft(self, xp: Namespace, grad: Array, slots: Slots) -> Array:
        if self.graft not in ("adagrad", "rmsprop"):
            return xp.sign(grad) if self.graft == "sign" else grad
        grad, old = squarable(xp, grad), slots["graft_sum"]
        slots["graft_sum"] = (
            accumulate(xp, old, grad * grad)
            if self.graft == "adagrad"
            else average(self.beta2, old, grad * grad)
        )
        return grad / nonzero(xp, xp.sqrt(slots["graft_sum"]) + self.graft_eps)

    def _whitened(
        self, xp: Namespace, grad: Array, t: Array, runs: list[list[Run]], slots: Slots
    ) -> Array:
        x = reshaped(xp, grad, [axis[-1].span.stop for axis in runs])
        share = xp.where(self.beta2 == 1, 1.0, 1 - self.beta2)
        due, pieces, numbers = t % self.precondition_frequency == 0, [], count()
        if self.refresh_at_start:
            due = (due & (t > self.start_step)) | (t == self.start_step)
        for region in product(*runs):
            blocks, roots = _blocks(xp, x, region), {}
            bounded = squarable(xp, blocks, math.prod(blocks.shape[1:]))
            for axis, i in zip(range(len(region)), numbers, strict=False):
                square = self.beta2 * slots[f"statistics_{i}"] + share * gram(xp, bounded, axis)
                fresh = partial(self._inverse_root, xp, square, 2 * len(region))
                roots[axis] = cond(xp, due, fresh, partial(slots.__getitem__, f"root_{i}"))
                slots[f"statistics_{i}"], slots[f"root_{i}"] = square, roots[axis]
            pieces.append(_joined(xp, transformed(xp, blocks, roots), region))
        for axis in reversed(range(len(runs))):
            if len(runs[axis]) == 2:
                pairs = zip(pieces[::2], pieces[1::2], strict=True)
                pieces = [xp.concat(pair, axis=axis) for pair in pairs]
        return reshaped(xp, pieces[0], grad.shape)

    def _inverse_root(self, xp: Namespace, square: Array, order: int) -> Array:
        square, scale = normalised(xp, square)
        values, vectors = xp.linalg.eigh(square)
        values = xp.maximum(values, 0.0)[:, None, :]
        ridge = self.matrix_eps * xp.maximum(values[..., -1:], 1.0)
        return (vectors * (values + ridge) ** (-1 / order)) @ vectors.mT * scale ** (-1 / order)


def _blocks(xp: Namespace, x: Array, region: tuple[Run, ...]) -> Array:
    """Stack the equal blocks that one run of each axis makes."""
    if any(run.blocks * run.size < length for run, length in zip(region, x.shape, strict=True)):
        x = x[tuple(run.span for run in region)]
    x = xp.reshape(x, tuple(n for run in region for n in (run.blocks, run.size)))
    x = permuted(xp, x, (*range(0, x.ndim, 2), *range(1, x.ndim, 2)))
    return xp.reshape(x, (math.prod(x.shape[: len(region)]), *x.shape[len(region) :]))


def _joined(xp: Namespace, blocks: Array, region: tuple[Run, ...]) -> Array:
    x, rank = xp.reshape(blocks, (*(run.blocks for run in region), *blocks.shape[1:])), len(region)
    x = permuted(xp, x, tuple(axis for i in range(rank) for axis in (i, rank + i)))
    return xp.reshape(x, tuple(run.blocks * run.size for run in region))
