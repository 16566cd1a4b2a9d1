"""Between the arrays that a state stores for one parameter and the floats that its rule sees.

The names and dtypes of the arrays say all, unless a host's state has no room for a seed. A slot in
8 bits is two arrays. Their names tell its encoding, and neither is the slot's own, so that nothing
can take its codes for its values or for those of another encoding.
"""

import math
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from xpoptim._ir import codecs
from xpoptim._util.dtypes import FLOATS
from xpoptim._util.typing import Namespace, Slots


class Encoding(NamedTuple):
    """A way to keep a slot in 8 bits, by what it adds to the slot's name for each of two arrays.

    No argument of `update` has such a name.
    """

    codes: str
    scales: str

    def name_arrays(self, slot: str, codes: Any, scales: Any) -> dict[str, Any]:
        """Return the two by their names, in the order that a state has them in.

        The two encodings have opposite orders. So a host that loads arrays by position, as Keras
        does, finds wrong shapes where it would misread the codes.
        """
        return dict(sorted([(slot + self.codes, codes), (slot + self.scales, scales)]))

    def pack(self, xp: Namespace, x: Any) -> tuple[Any, Any]:
        """Return the codes that are nearest to `x`, and their scales."""
        pack = codecs.pack_linear if self is LINEAR else codecs.pack_blocks
        return pack(xp, x, codecs.nearest)

    def unpack(self, xp: Namespace, codes: Any, scales: Any, in_step: bool = False) -> Any:
        if self is LINEAR:
            return codecs.unpack_linear(xp, codes, scales)
        return codecs.unpack_blocks(xp, codes, scales, in_step)


FLOAT, LINEAR = Encoding("-int8", "-scales"), Encoding("-linear", "-grid")
ENCODINGS = {"float": FLOAT, "linear": LINEAR}
"""By the names that a rule's `slot_encodings` has for them."""

CODES, SCALES = zip(*ENCODINGS.values(), strict=True)
"""The endings of the two arrays' names, in any encoding."""

SEED = "rounding-seed"
"""A 0-d float. Where it is among the slots, whatever has 16 bits is rounded at random."""

GUARD_SLOTS = ("guard-norms", "guard-streak", "guard-skipped")
"""What `Guarded` keeps for the whole run, in float32. One parameter's record holds it for all, so
that every host stores it, and no rule or target sees it."""

_LARGEST = (2 - 2**-23) * 2.0**127  # in float32


def slot_of(name: str) -> str:
    """Return the rule's name for a stored array."""
    return name.rpartition("-")[0] if name.endswith(CODES + SCALES) else name


def find_encoding(slot: str, names: Container[str]) -> Encoding | None:
    """Return the encoding of a slot among the arrays `names`, or None if it has no codes there."""
    return next((x for x in ENCODINGS.values() if slot + x.codes in names), None)


def rule_slots(names: Iterable[str]) -> tuple[str, ...]:
    own = (name for name in names if name != SEED and name not in GUARD_SLOTS)
    return tuple(dict.fromkeys(map(slot_of, own)))


class EncodedArrays:
    """Takes the parameter, the arrays of the slots `names`, and any residual after them.

    Args:
        dithers: Round whatever has 16 bits at random, even if there is no seed.
    """

    def __init__(
        self,
        xp: Namespace,
        param: Any,
        t: Any,
        names: Sequence[str],
        arrays: Sequence[Any],
        dithers: bool = False,
    ) -> None:
        self._xp, self._param, self._t, self._dtype = xp, param, t, xp.dtype_name(param)
        self._held = dict(zip(names, arrays, strict=False))
        self._residual = arrays[-1] if len(arrays) > len(names) else None
        self._has_8_bits = self._residual is not None and xp.dtype_name(self._residual) == "int8"
        # A residual would be of no use beside slots that stall.
        self._is_random = dithers or self._residual is not None or SEED in self._held
        self._by_value = dithers and FLOATS[self._dtype] == 2

    @cached_property
    def _dither(self) -> codecs.Dither:
        seed = self._held.get(SEED)
        return codecs.at_random(self._xp, self._param, self._t, seed, self._by_value)

    def weight(self) -> Any:
        xp, weight = self._xp, self._xp.astype(self._param, self._xp.working)
        if self._residual is None:
            return weight
        if self._has_8_bits:
            return codecs.join_residual(xp, weight, self._residual, self._dtype)
        # A true residual rounds away. One that does not is from before the parameter was
        # overwritten by someone else, or is the NaN of an infinite element.
        exact = weight + xp.astype(self._residual, xp.working)
        rounded = xp.astype(xp.pin(xp.astype(exact, self._param.dtype)), xp.working)
        return xp.where(rounded == weight, exact, weight)

    def slots(self) -> Slots:
        xp, held, slots = self._xp, self._held, {}
        width = 8 if self._dtype == "float64" else 4
        for slot in rule_slots(held):
            encoding = find_encoding(slot, held)
            if encoding is None:
                x = held[slot]
            else:
                codes, scales = held[slot + encoding.codes], held[slot + encoding.scales]
                x = encoding.unpack(xp, codes, scales, in_step=True)
            is_narrow = FLOATS.get(xp.dtype_name(x), 8) < width
            slots[slot] = xp.hand_over(xp.astype(x, xp.working) if is_narrow else x)
        return slots

    def encode_arrays(
        self, weight: Any, change: Any, grad: Any, slots: Slots, delta: bool
    ) -> list[Any]:
        """Return each array anew, with the parameter's change in its place if `delta`."""
        xp, param, rest = self._xp, self._param, list[Any]()
        exact = (xp.zeros_like(weight) if delta else weight) + xp.astype(change, xp.working)
        if self._has_8_bits:
            new, *rest = codecs.split_residual(xp, exact, self._dtype, self._dither)
        elif self._residual is not None:
            new = xp.pin(xp.astype(exact, param.dtype))
            rest = [xp.astype(exact - xp.astype(new, xp.working), self._residual.dtype)]
        elif delta and self._is_dithered(param):  # a change that adding will not round again
            after = xp.astype(self._cast(weight + exact, param), xp.working)
            new = xp.astype(after - weight, param.dtype)
        else:
            new = self._cast(exact, param)
        arrays = dict(self._held)
        for slot in rule_slots(arrays):
            encoding = find_encoding(slot, arrays)
            if encoding is None:
                arrays[slot] = self._cast(slots[slot], arrays[slot])
            elif encoding is LINEAR:
                old = arrays[slot + LINEAR.codes], arrays[slot + LINEAR.scales]
                pair = codecs.pack_linear(xp, slots[slot], self._dither, old)
                arrays |= LINEAR.name_arrays(slot, *pair)
            else:
                # An infinity that came from the gradient is cut down. One that a rule's own square
                # has overflowed to stays, since it may be all that holds a huge step back.
                largest = xp.where(xp.isfinite(grad), math.inf, xp.full_like(grad, _LARGEST))
                old_codes = arrays[slot + FLOAT.codes]
                pair = codecs.pack_blocks(xp, slots[slot], self._dither, largest, old_codes)
                arrays |= FLOAT.name_arrays(slot, *pair)
        return [new, *arrays.values(), *rest]

    def _is_dithered(self, old: Any) -> bool:
        is_whole = tuple(old.shape) == tuple(self._param.shape)
        return self._is_random and FLOATS.get(self._xp.dtype_name(old)) == 2 and is_whole

    def _cast(self, x: Any, old: Any) -> Any:
        if self._is_dithered(old):
            return codecs.round_at_random(self._xp, x, self._xp.dtype_name(old), self._dither)
        if self._is_random and old.shape and self._xp.dtype_name(old) == "bfloat16":
            return codecs.round_factor_at_random(self._xp, x, self._t)
        return self._xp.astype(x, old.dtype)
