"""The narrow formats. Each is written once, for kernels and eager steps alike.

All of them cut low bits off a float32, taken as an integer. Between two neighbouring
results that integer is linear in the value, so adding random bits first rounds without bias. A
value that a format holds exactly never changes.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from xpoptim._ir.integers import Word
from xpoptim._util.typing import Namespace

Dither: TypeAlias = Callable[[int], Word | int]
"""Gives what to add to a number before so many of its low bits are cut off."""

_SIGN, _INFINITY, _QUIET_NAN = 1 << 31, 255 << 23, 511 << 22
_ODD = 0x915F77F5  # a multiplier whose powers are far from related (Steele and Vigna, 2021)
_GOLDEN = (math.sqrt(5) - 1) / 2


def nearest(bits: int) -> int:
    return 1 << bits - 1


def at_random(
    xp: Namespace, param: Any, t: Any, seed: Any = None, by_value: bool = False
) -> Dither:
    """Return other bits at each call. They depend on `t`, `seed` and the element's index.

    Args:
        by_value: They depend on the element's weight too, which tells parameters apart where no
            name does. A negative seed asks for the same.
    """
    key = _bits(xp, t) if seed is None else _mix_bits(_bits(xp, seed)) ^ _bits(xp, t)
    # All of the key is mixed, so one element's bits are unrelated from step to step.
    state = Word(xp, "index", param) + _mix_bits(key)
    if seed is not None:
        state = state + _bits(xp, param) * (_bits(xp, seed) >> 31)
    elif by_value:
        state = state + _bits(xp, param)
    state = state * _ODD
    state, calls = state ^ state >> 15, 0

    def dither(bits: int) -> Word:
        nonlocal calls
        calls += 1
        return state * pow(_ODD, calls, 2**32) >> 32 - bits

    return dither


def _mix_bits(x: Word) -> Word:
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):  # Wellons's constants
        x = (x ^ x >> shift) * factor
    return x ^ x >> 16


def _bits(xp: Namespace, x: Any) -> Word:
    return Word(xp, "bits", xp.astype(x, xp.dtype("float32")))


def _roundable(xp: Namespace, x: Any) -> Word:
    """Return the bits of `x`, with a NaN that stays one when it is rounded up."""
    return _bits(xp, xp.where(x == x, x, math.nan))


# Slots in 8 bits, as floats.
#
# A value's *level* is its exponent and three bits of mantissa, and its code is how far that is
# above the block's base. The scale is the base's upper seven bits, then whether the block has a
# sign. With one, codes reach over 16 powers of two, and what is smaller is rounded between 0 and
# the least code. Without, they reach over 32, and nothing becomes 0: such a slot may be divided by.
# Its least code is only an upper bound, so a step takes it for three fifths of the next one,
# and rounds between those two.

_CUT, _LEVELS = 20, 1 << 11
# Those three fifths, as levels below the least code and in 128ths. Any lower, and a first moment
# that was rounded up to its least code would make steps of over three times the rate.
_DROP, _FLOOR = 5, 77


def pack_blocks(
    xp: Namespace, x: Any, dither: Dither, largest: Any = None, old_codes: Any = None
) -> tuple[Any, Any]:
    """Return the codes and the scales of `x`.

    Args:
        largest: A NaN, or what is beyond this, gets the highest code, so that it does not take the
            range of its neighbours with it. Only a block of nothing else holds it as it is.
        old_codes: Given in a step, whose `dither` is random.
    """
    bits, offset = _roundable(xp, x), dither(_CUT)
    kept = (bits + offset >> _CUT).short()
    level, upper = kept & _LEVELS - 1, kept >> 4
    highest = _INFINITY >> _CUT if largest is None else (_bits(xp, largest) >> _CUT).short()
    is_special = level.rarely_exceeds((_INFINITY >> _CUT) - 1)
    is_left_out = is_special * (level - highest).at_least(0).at_most(1)
    rank = ((upper & 127) + 1) * (is_left_out ^ 1)
    tops = Word(xp, "block_max", rank.value, upper.value)
    signed = (tops >> 8) + 127 >> 8  # a block with -0.0 has none
    unsigned = signed ^ 1
    start = ((tops - 1 & 127) + (signed << 3) - 15).at_least(0)
    height = level - (start << 4)
    # Only what is left out lies above the top. XLA would store a second use of that mask.
    code = height.at_most(is_special * (signed << 7) ^ 255)
    if isinstance(offset, Word):
        # Half of the work is for values that are too small for their block.
        first_above = (start << 4) + unsigned + 1
        is_small = (first_above - level).at_most(level).rarely_exceeds(0)
        # By way of the element, since a kernel spreads a block's value only among integers.
        above_gap = (level - height + unsigned + 1).long() << _CUT
        offset = offset - (offset * _FLOOR >> 7) * unsigned.long()  # such a gap ends above 0
        crosses = _crosses_gap(xp, bits & ~_SIGN, above_gap, offset)
        # What was 0 starts above the gap: the first steps are the most exposed to noise.
        was_zero = (Word(xp, "widen", old_codes) & 255).at_most(1) ^ 1
        least = (crosses | was_zero & unsigned) + unsigned
        code = code.at_least(is_small * least)
    else:
        code = code.at_least(level.at_most(unsigned))
    return (code | upper & signed << 7).to("narrow"), (start << 1 | signed).to("scales")


def _crosses_gap(xp: Namespace, size: Word, above_gap: Word, offset: Word) -> Word:
    """Return 1 where `offset`, as a share of `above_gap`, takes `size` past that, and else 0.

    It is the offset that rounded the level, so whatever went up there goes up here too.
    """
    share = 2 - (offset << 23 - _CUT | 127 << 23).to("float")  # a mantissa between 1 and 2
    return (_bits(xp, above_gap.to("float") * share) - size >> 31).short()


def unpack_blocks(xp: Namespace, codes: Any, scales: Any, in_step: bool = False) -> Any:
    """Return the float32 values."""
    scale, code = Word(xp, "repeat", scales, codes), Word(xp, "widen", codes)
    sign, base = (scale & 1) << 7, (scale & 254) << 3
    height, signs = code & (sign ^ 255), code & sign << 4
    if not in_step:
        level = height + (base + signs) * height.at_most(1)
    else:
        drop = (scale & 254).at_most(1) * (scale & 1 ^ 1) * _DROP
        # A height of 0 gets no base, one of 1 the lowered base, and any other all of it.
        level = (height | signs) + (height.at_most(2) * (base - drop)).at_most(base)
    return (level.long() << _CUT).to("float")


# Slots in 8 bits, on a linear grid.
#
# A value is its code times its block's *unit*: the least with which 127 reaches its largest value.
# The code -128 is NaN. A unit is a float with two bits of mantissa, and its *rung* is those and its
# exponent. A byte cannot count all rungs, so the scale counts each one where gradients usually lie,
# and every 16th below and above that.

_LEAST_RUNG, _FIRST_FINE, _LAST_FINE, _RUNG_CUT = 17, 337, 544, 21
# Added to this, a number within 128 of 0 has its whole part in the mantissa, above its fraction.
_MIDDLE, _MIDDLE_BITS, _FRACTION = 384.0, 0x43C00000, 15


def pack_linear(
    xp: Namespace, x: Any, dither: Dither, old: tuple[Any, Any] | None = None
) -> tuple[Any, Any]:
    """Return the codes and the scales of `x`. What is not finite becomes NaN, and takes no range.

    Args:
        old: The codes and scales before a step. A block that it leaves alone keeps them, though a
            finer unit may reach its largest now that this is rounded.
    """
    bits = _bits(xp, x)
    size = bits & ~_SIGN
    is_finite = (size - _INFINITY >> 31).short()
    rung = (_bits(xp, size.to("float") / 127) + ((1 << _RUNG_CUT) - 1) >> _RUNG_CUT).short()
    previous = None if old is None else unpack_linear(xp, *old)
    change = bits if old is None else bits ^ _bits(xp, previous)
    has_changed = ((change | change * -1) >> 31).short()
    tops = Word(xp, "block_max", (_find_scale(rung) * is_finite).value, has_changed.value)
    scale = tops & 255
    if old is not None:
        before = Word(xp, "repeat", old[1], old[0]) & 255
        scale = before + (scale - before) * (tops >> 8)
    # With the element's sign, since a kernel spreads a block's value only among integers.
    unit = _find_unit(scale) | bits & _SIGN
    exact = _bits(xp, size.to("float") / unit.to("float") + _MIDDLE)
    nudge = dither(_FRACTION)
    if old is not None:
        # Random rounding has twice the variance. Only a move of under two units needs it, since
        # only that could be rounded away at every step.
        moved = _bits(xp, xp.astype(x, xp.dtype("float32")) - previous) & ~_SIGN
        is_slight = moved - ((unit & ~_SIGN) + (1 << 23)) >> 31
        nudge = is_slight * (nudge - nearest(_FRACTION)) + nearest(_FRACTION)
    level = (exact + nudge >> _FRACTION) - ((_MIDDLE_BITS >> _FRACTION) - 128)
    code = level.short().at_least(1).at_most(255) * is_finite - 128
    return code.to("narrow"), scale.to("scales")


def unpack_linear(xp: Namespace, codes: Any, scales: Any) -> Any:
    """Return the float32 values."""
    scale, code = Word(xp, "repeat", scales, codes) & 255, Word(xp, "widen", codes)
    is_nan = (code + 128).at_most(1) ^ 1
    unit = _find_unit(scale) | is_nan.long() * _QUIET_NAN
    count = ((code.long() << _FRACTION) + _MIDDLE_BITS).to("float") - _MIDDLE
    return count * unit.to("float")


def _find_scale(rung: Word) -> Word:
    """Return the least scale whose unit is at this rung or above, or else the largest."""
    below = rung.at_least(_LEAST_RUNG).at_most(_FIRST_FINE) - _LEAST_RUNG
    fine = rung.at_least(_FIRST_FINE).at_most(_LAST_FINE) - _FIRST_FINE
    above = rung.at_least(_LAST_FINE) - _LAST_FINE
    return ((below + above + 15 >> 4) + fine).at_most(255)


def _find_unit(scale: Word) -> Word:
    """Return the bits of a scale's unit."""
    fine = (scale - (_FIRST_FINE - _LEAST_RUNG >> 4)).at_least(0).at_most(_LAST_FINE - _FIRST_FINE)
    return ((scale - fine << 4) + fine + _LEAST_RUNG).long() << _RUNG_CUT


# Floats in 16 bits. A value's *position* is its pattern in that format, followed by the bits that
# are too low for it, and with its sign where a float32 has it.

_LOW_BITS = {"bfloat16": 16, "float16": 13}
_LEAST_NORMAL, _ONE_EXPONENT = 113 << 23, 1 << 23  # float16's, as a float32's bits


def _position(xp: Namespace, bits: Word, dtype: str) -> Word:
    if dtype == "bfloat16":
        return bits
    small = (bits & ~_SIGN).at_most(_LEAST_NORMAL)  # adding that gives it a subnormal's spacing
    return bits - small + (_bits(xp, small.to("float") + 2.0**-14) - _LEAST_NORMAL)


def _value(xp: Namespace, position: Word, dtype: str) -> Any:
    if dtype == "float16":
        small = (position & ~_SIGN).at_most(_ONE_EXPONENT)
        position = position - small + _bits(xp, (small + _LEAST_NORMAL).to("float") - 2.0**-14)
    return position.to("float")


def _cut(xp: Namespace, position: Word, dtype: str) -> Any:
    """Drop the low bits, and return an array of `dtype`."""
    if dtype == "bfloat16":
        return position.to("bfloat16")
    return xp.astype(_value(xp, position & -(1 << _LOW_BITS[dtype]), dtype), xp.dtype(dtype))


def round_at_random(xp: Namespace, x: Any, dtype: str, dither: Dither) -> Any:
    """Return `x` in a 16-bit dtype, at one of its two neighbours."""
    return _cut(xp, _position(xp, _roundable(xp, x), dtype) + dither(_LOW_BITS[dtype]), dtype)


def round_factor_at_random(xp: Namespace, x: Any, t: Any) -> Any:
    """Do the same in bfloat16 for a slot that is smaller than its parameter.

    The integer operations have the parameter's shape, so this is done in floats. The offset is
    the same for all elements, and fills [0, 1) evenly over the steps.
    """
    turns = (t - 4096 * xp.floor(t / 4096)) * _GOLDEN  # small enough to keep a fraction in float32
    size = xp.clip(xp.abs(x), 2.0**-100, 2.0**127)
    spacing = 2.0 ** (xp.floor(xp.log2(size)) - 7)
    digits = xp.floor(x / spacing)
    goes_up = x / spacing - digits > turns - xp.floor(turns)
    return xp.astype(xp.where(goes_up, digits + 1, digits) * spacing, xp.dtype("bfloat16"))


def split_residual(xp: Namespace, x: Any, dtype: str, dither: Dither) -> tuple[Any, Any]:
    """Return the nearest value in a 16-bit dtype, and the next 8 bits of `x`."""
    low = _LOW_BITS[dtype]
    position = _position(xp, _roundable(xp, x), dtype) + dither(low - 8)
    return _cut(xp, position + nearest(low), dtype), (position >> low - 8).to("narrow")


def residual_of(xp: Namespace, x: Any, weight: Any, dtype: str) -> Any:
    """Return the 8 bits that bring a `weight` that is given nearest to `x`."""
    cut = _LOW_BITS[dtype] - 8
    exact, own = (_position(xp, _bits(xp, xp.abs(y)), dtype) for y in (x, weight))
    return ((exact + nearest(cut) >> cut) - (own >> cut)).at_least(-128).at_most(127).to("narrow")


def join_residual(xp: Namespace, weight: Any, residual: Any, dtype: str) -> Any:
    """Undo `split_residual`. With any residual, the result would be split into the same weight."""
    extra = Word(xp, "widen", residual).long() << _LOW_BITS[dtype] - 8
    position = _position(xp, _bits(xp, weight), dtype)
    if dtype == "float16":  # below a zero there would be a number
        extra = extra.at_least((position & ~_SIGN) * -1)
    exact = _value(xp, position + extra, dtype)
    return xp.where(exact == exact, exact, weight)  # below a zero or above an infinity is NaN
