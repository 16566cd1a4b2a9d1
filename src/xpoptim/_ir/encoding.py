"""Between the arrays that a state stores for one parameter and the floats that its rule sees.

The names and dtypes of the arrays say all, unless a host's state has no room for a seed. A slot in
8 bits is two arrays, and neither has the slot's own name, so that nothing can take its codes for
its values.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from xpoptim._ir import codecs
from xpoptim._util.dtypes import FLOATS
from xpoptim._util.typing import Namespace, Slots

CODES, SCALES = "-int8", "-scales"
"""What is added to the name of a slot in 8 bits. No argument of `update` has such a name."""

SEED = "rounding-seed"
"""A 0-d float. Where it is among the slots, whatever has 16 bits is rounded at random."""

_LARGEST = (2 - 2**-23) * 2.0**127  # in float32


def slot_of(name: str) -> str:
    """Return the rule's name for a stored array."""
    return name.removesuffix(CODES).removesuffix(SCALES)


def rule_slots(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(slot_of(name) for name in names if name != SEED))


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
            is_packed = slot + CODES in held
            x = (
                codecs.unpack_blocks(xp, held[slot + CODES], held[slot + SCALES], in_step=True)
                if is_packed
                else held[slot]
            )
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
            if slot + CODES in arrays:
                # An infinity that came from the gradient is cut down. One that a rule's own square
                # has overflowed to stays, since it may be all that holds a huge step back.
                largest = xp.where(xp.isfinite(grad), math.inf, xp.full_like(grad, _LARGEST))
                pair = codecs.pack_blocks(
                    xp, slots[slot], self._dither, largest, arrays[slot + CODES]
                )
                arrays[slot + CODES], arrays[slot + SCALES] = pair
            else:
                arrays[slot] = self._cast(slots[slot], arrays[slot])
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
