"""The narrow formats. Each is written once, for kernels and eager steps alike.

All of them cut low bits off a float32's magnitude, taken as an integer. Between two neighbouring
results that integer is linear in the value, so adding random bits first rounds without bias. A
value that a format holds exactly never changes.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from xpoptim._ir.integers import Word
from xpoptim._typing import Namespace

Dither: TypeAlias = Callable[[int], Word | int]
"""Gives what to add to a number before so many of its low bits are cut off."""

_SIGN, _INFINITY, _NAN = 0x80000000, 0x7F800000, 0x7FC00000
_ODD = 0x915F77F5  # a multiplier whose powers are far from related (Steele and Vigna, 2021)


def nearest(bits: int) -> int:
    return 1 << bits - 1


def at_random(xp: Namespace, param: Any, t: Any, seed: Any = None) -> Dither:
    """Return other bits at each call. They depend on these arguments and the element's index."""
    key = _bits(xp, t) if seed is None else _mixed(_bits(xp, seed)) ^ _bits(xp, t)
    # All of the key is mixed, so one element's bits are unrelated from step to step.
    state = (Word(xp, "index", param) + _mixed(key)) * _ODD
    state, calls = state ^ state >> 15, 0

    def dither(bits: int) -> Word:
        nonlocal calls
        calls += 1
        return state * pow(_ODD, calls, 2**32) >> 32 - bits

    return dither


def _mixed(x: Word) -> Word:
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):  # Wellons's constants
        x = (x ^ x >> shift) * factor
    return x ^ x >> 16


def _bits(xp: Namespace, x: Any) -> Word:
    return Word(xp, "bits", xp.astype(x, xp.dtype("float32")))


def _magnitude(bits: Word) -> Word:
    return (bits & ~_SIGN).at_most(_NAN)  # with room to round up in, so that NaN stays NaN


# Slots in 8 bits.
#
# A value's *level* is its exponent and three bits of mantissa, and its code is how far that is
# above the block's base. The scale is the base's upper seven bits, then whether the block has a
# sign. With one, codes reach over 16 powers of two, and what is smaller becomes 0. Without, they
# reach over 32, and what is smaller becomes the least code: such a slot may be divided by.

_CUT = 20


def packed(xp: Namespace, x: Any, dither: Dither) -> tuple[Any, Any]:
    """Return the codes and the scales of `x`."""
    magnitude = _magnitude(bits := _bits(xp, x))
    level = magnitude + dither(_CUT) >> _CUT
    signed = (bits >> 31).at_most(magnitude).block_max()
    sign = signed << 7
    base = (level.block_max() + sign - (255 - 15)).at_least(0) & ~15
    code = (level - base).at_least(magnitude.at_most(signed ^ 1))
    return (code | bits >> 24 & sign).to("narrow"), (base >> 3 | signed).to("scales")


def unpacked(xp: Namespace, codes: Any, scales: Any) -> Any:
    """Return the float32 values."""
    scale, code = Word(xp, "repeat", scales, codes), Word(xp, "widen", codes)
    sign = (scale & 1) << 7
    height = code & (sign ^ 255)
    level = height + ((scale & 254) << 3).at_most(height << 11)  # a code of 0 is 0
    return (level << _CUT | (code & sign) << 24).to("float")


# Floats in 16 bits. A magnitude's *position* is its pattern in that format, with the bits that are
# too low for it still attached.

_LOW_BITS = {"bfloat16": 16, "float16": 13}
_LEAST_NORMAL, _ONE_EXPONENT = 113 << 23, 1 << 23  # float16's, as a float32's bits


def _position(xp: Namespace, magnitude: Word, dtype: str) -> Word:
    if dtype == "bfloat16":
        return magnitude
    small = magnitude.at_most(_LEAST_NORMAL)  # adding the least normal gives a subnormal's spacing
    return magnitude - small + (_bits(xp, small.to("float") + 2.0**-14) - _LEAST_NORMAL)


def _signed_value(xp: Namespace, position: Word, like: Word, dtype: str) -> Any:
    if dtype == "float16":
        small = position.at_most(_ONE_EXPONENT)
        position = position - small + _bits(xp, (small + _LEAST_NORMAL).to("float") - 2.0**-14)
    return (position | like & _SIGN).to("float")


def rounded(xp: Namespace, x: Any, dtype: str, dither: Dither) -> Any:
    """Return the float32 `x` at one of its two neighbours in a 16-bit dtype, but not cast yet."""
    bits, low = _bits(xp, x), _LOW_BITS[dtype]
    position = _position(xp, _magnitude(bits), dtype) + dither(low)
    return _signed_value(xp, position & -(1 << low), bits, dtype)


def _finely(xp: Namespace, bits: Word, dtype: str, dither: Dither) -> Word:
    """Return a position with just eight of its low bits."""
    cut = _LOW_BITS[dtype] - 8
    return _position(xp, _magnitude(bits), dtype) + dither(cut) >> cut


def split(xp: Namespace, x: Any, dtype: str, dither: Dither) -> tuple[Any, Any]:
    """Return the nearest value in a 16-bit dtype, not cast yet, and the next 8 bits of `x`."""
    fine = _finely(xp, bits := _bits(xp, x), dtype, dither)
    position = fine + 128 >> 8 << _LOW_BITS[dtype]
    return _signed_value(xp, position, bits, dtype), fine.to("narrow")


def residual_of(xp: Namespace, x: Any, weight: Any, dtype: str) -> Any:
    """Return the 8 bits that bring a `weight` that is given nearest to `x`."""
    fine, own = (_finely(xp, _bits(xp, y), dtype, nearest) for y in (x, weight))
    return (fine - own).at_least(-128).at_most(127).to("narrow")


def joined(xp: Namespace, weight: Any, residual: Any, dtype: str) -> Any:
    """Undo `split`. Whatever the residual is, the result would be split into the same weight."""
    magnitude = _magnitude(bits := _bits(xp, weight))
    extra = Word(xp, "widen", residual) * (magnitude - _INFINITY >> 31) << _LOW_BITS[dtype] - 8
    return _signed_value(xp, (_position(xp, magnitude, dtype) + extra).at_least(0), bits, dtype)
