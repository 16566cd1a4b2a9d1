"""What the rules have in common: gradient conditioning, weight decay and a few formulas."""

import math
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from xpoptim._core.fields import Scalar
from xpoptim._core.rule import Rule, bias_correction
from xpoptim._util.typing import Array, Namespace, Shape, Slots

NonNegative: TypeAlias = Annotated[Scalar, "[0, inf)"]
Limit: TypeAlias = Annotated[Scalar, "[0, inf]"]
Beta: TypeAlias = Annotated[Scalar, "[0, 1)"]
Fraction: TypeAlias = Annotated[Scalar, "[0, 1]"]
DecayMode: TypeAlias = Literal["l2", "decoupled", "unscaled", "shrink", "cautious"]

EITHER = ("pairs", "modulus")

Update: TypeAlias = tuple[Array, Slots]


class Descent(Rule):
    """A rule that prepares the gradient and decays the weight around its own step S(w, g).

    Args:
        lr: The learning rate η.
        maximize: Negate the gradient.
        grad_scale: Then multiply it by this.
        clip_norm: Then scale it so that its own 2-norm is at most this.
        clip_value: Then clip each element to this magnitude.
        weight_decay: The decay rate λ.
        decay_mode: "l2" is w − S(w, g + λw). "decoupled" is w − S(w, g) − ηλw, and "unscaled" the
            same without η. "shrink" is w′ − S(w′, g) with w′ = w − ηλw. "cautious" is "decoupled",
            but for the elements that S takes away from zero, which do not decay.
        complex_mode: "pairs" takes the two parts of a complex number for two numbers.
            "modulus" takes |g|² for g², and g / |g| for its sign.
    """

    lr: NonNegative = 1e-3
    _: KW_ONLY
    weight_decay: NonNegative | None = 0.0
    decay_mode: DecayMode = "l2"
    maximize: bool = False
    grad_scale: Scalar | None = None
    clip_norm: Limit | None = None
    clip_value: Limit | None = None
    complex_mode: Literal["pairs", "modulus"] = "pairs"

    _paired: ClassVar[bool] = False  # whether the last axis holds a number whose modulus counts

    def descend(
        self, xp: Namespace, param: Array, grad: Array, t: Array, *args: Any, **slots: Any
    ) -> Update:
        """Return −S(w, g) and the new slots."""
        raise NotImplementedError

    @property
    def _decay_mode(self) -> str | None:
        return None if self.weight_decay is None else self.decay_mode

    def _shape(self, x: Array) -> Shape:
        return tuple(x.shape[:-1] if self._paired else x.shape)

    def _each(self, xp: Namespace, x: Array) -> Array:
        """An array with one element for each number in `x`, which is their sum."""
        return xp.sum(x, axis=-1, keepdims=True) if self._paired else x

    def _square(self, xp: Namespace, x: Array) -> Array:
        return self._each(xp, x * x)

    def _abs(self, xp: Namespace, x: Array) -> Array:
        return xp.linalg.vector_norm(x, axis=-1, keepdims=True) if self._paired else xp.abs(x)

    def _sign(self, xp: Namespace, x: Array) -> Array:
        return x / nonzero(xp, self._abs(xp, x)) if self._paired else xp.sign(x)

    def _cautiously(self, xp: Namespace, decay: Array, change: Array, param: Array) -> Array:
        """Return `decay` where it does not work against `change` (Chen et al., 2025)."""
        return xp.where(self._each(xp, change * param) > 0, 0.0, decay)

    def update(
        self, xp: Namespace, param: Array, grad: Array, t: Array, *args: Any, **slots: Any
    ) -> Update:
        if self.maximize:
            grad = -grad
        if self.grad_scale is not None:
            grad = self.grad_scale * grad
        if self.clip_norm is not None:
            grad = grad * clip_factor(xp, norm(xp, grad), self.clip_norm)
        if self.clip_value is not None:
            grad = xp.clip(grad, -self.clip_value, self.clip_value)

        mode = self._decay_mode
        if mode == "l2":
            grad = grad + self.weight_decay * param
        if mode not in ("decoupled", "unscaled", "shrink", "cautious"):
            return self.descend(xp, param, grad, t, *args, **slots)
        rate = self.weight_decay if mode == "unscaled" else self.lr * self.weight_decay
        decay = rate * param
        start = param - decay if mode == "shrink" else param
        change, slots = self.descend(xp, start, grad, t, *args, **slots)
        if mode == "cautious":
            decay = self._cautiously(xp, decay, change, param)
        return change - decay, slots


def zeros(xp: Namespace, param: Array, *names: str) -> Slots:
    return {name: xp.zeros_like(param) for name in names}


def average(beta: Scalar, old: Array, new: Array) -> Array:
    """One step of an exponential moving average."""
    return beta * old + (1 - beta) * new


def root(xp: Namespace, square: Array, eps: Scalar, eps_root: Scalar | None) -> Array:
    """√(square + ε_root) + ε."""
    return xp.sqrt(square if eps_root is None else square + eps_root) + eps


def heavy_ball(
    direction: Array,
    buffer: Array,
    lr: Scalar,
    momentum: Scalar,
    *,
    nesterov: bool,
    lr_in_momentum: bool,
    admitted: Scalar | None = None,
) -> Update:
    """Step along `direction` with momentum, of which the buffer takes the share `admitted`."""
    if lr_in_momentum:
        direction = lr * direction
    buffer = momentum * buffer + (direction if admitted is None else admitted * direction)
    velocity = direction + momentum * buffer if nesterov else buffer
    return -velocity if lr_in_momentum else -lr * velocity, {"momentum_buffer": buffer}


def debiased_nesterov(xp: Namespace, beta: Scalar, t: Array, mean: Array, grad: Array) -> Array:
    """The moving average one step ahead, with each of its two parts corrected for its own bias."""
    ahead = beta / bias_correction(xp, beta, t + 1)
    return ahead * mean + (1 - beta) / bias_correction(xp, beta, t) * grad


def norm(xp: Namespace, x: Array) -> Array:
    """The 2-norm. Unlike √Σx², it neither overflows nor underflows, and has a derivative at 0."""
    return xp.linalg.vector_norm(x)


def clip_factor(xp: Namespace, size: Array, limit: Scalar) -> Array:
    """What brings a norm down to `limit`. A NaN norm gives NaN, and so reaches every element."""
    return xp.where(size <= limit, 1.0, limit / xp.where(size <= limit, 1.0, size))


def squarable(xp: Namespace, grad: Array, terms: int = 1) -> Array:
    """Clip a finite gradient to where `terms` of its squares still have a finite sum.

    No slot could hold more, and an infinite one would stop its element for good. A gradient that
    is not finite still spreads, as NaN. XLA compiles the difference sooner than a product with 0.
    """
    limit = math.sqrt(float(xp.finfo(grad.dtype).max) / (4 * terms))
    return xp.clip(grad, -limit, limit) + (grad - grad)


def accumulate(xp: Namespace, total: Array, square: Array) -> Array:
    """Add the square of a `squarable` gradient to a sum, which stops before it can overflow."""
    return xp.where(total < float(xp.finfo(total.dtype).max) / 2, total + square, total)


def nonzero(xp: Namespace, x: Array) -> Array:
    """A divisor for a branch that `where` drops at x = 0, whose derivative must still be finite."""
    return xp.where(x == 0, 1.0, x)
