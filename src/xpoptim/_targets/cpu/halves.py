"""Conversions between float32 and the 16-bit formats, which kernels hold as i16.

Where the CPU lacks an instruction, LLVM would call a run-time library that the process may not
have. So bfloat16 is always converted with integer operations, and float16 is unless `native`.
Narrowing rounds to nearest, ties to even.
"""

from xpoptim._targets.cpu.writer import Value, Writer

_INFINITY = 0x7F800000
_REBIAS = (127 - 15) << 23


def widen(w: Writer, x: Value, dtype: str, native: bool) -> Value:
    if dtype == "float16" and native:
        return w.convert("fpext", w.convert("bitcast", x, "half"), "float")
    bits = w.convert("zext", x, "i32")
    if dtype == "bfloat16":
        return w.convert("bitcast", w.binary("shl", bits, 16), "float")
    magnitude = w.binary("and", bits, 0x7FFF)
    shifted = w.binary("shl", magnitude, 13)
    special = w.compare("uge", magnitude, 0x7C00)
    normal = w.select(
        special, w.binary("or", shifted, _INFINITY), w.binary("add", shifted, _REBIAS)
    )
    subnormal = w.binary("fmul", w.convert("sitofp", magnitude, "float"), 2.0**-24)
    tiny = w.compare("ult", magnitude, 0x0400)
    unsigned = w.select(tiny, w.convert("bitcast", subnormal, "i32"), normal)
    sign = w.binary("shl", w.binary("and", bits, 0x8000), 16)
    return w.convert("bitcast", w.binary("or", unsigned, sign), "float")


def narrow(w: Writer, x: Value, dtype: str, native: bool) -> Value:
    if dtype == "float16" and native:
        return w.convert("bitcast", w.convert("fptrunc", x, "half"), "i16")
    bits = w.convert("bitcast", x, "i32")
    is_nan = w.compare("uno", x, x)
    if dtype == "bfloat16":
        result = w.select(is_nan, bits.constant(0x7FC0), _shift_rounding(w, bits, 16))
        return w.convert("trunc", result, "i16")
    magnitude = w.binary("and", bits, 0x7FFFFFFF)
    normal = _shift_rounding(w, w.binary("sub", magnitude, _REBIAS), 13)
    # Beside 0.5, float32's spacing is that of float16's subnormals, so the adder does the rounding.
    aligned = w.binary("fadd", w.convert("bitcast", magnitude, "float"), 0.5)
    subnormal = w.binary("sub", w.convert("bitcast", aligned, "i32"), 0x3F000000)
    result = w.select(w.compare("ult", magnitude, 113 << 23), subnormal, normal)
    result = w.select(w.compare("uge", magnitude, 143 << 23), bits.constant(0x7C00), result)
    result = w.select(is_nan, bits.constant(0x7E00), result)
    sign = w.binary("and", w.binary("lshr", bits, 16), 0x8000)
    return w.convert("trunc", w.binary("or", result, sign), "i16")


def _shift_rounding(w: Writer, bits: Value, places: int) -> Value:
    odd = w.binary("and", w.binary("lshr", bits, places), 1)
    biased = w.binary("add", w.binary("add", bits, (1 << (places - 1)) - 1), odd)
    return w.binary("lshr", biased, places)
