"""How new state is stored, and changing the form of what is stored already.

A step needs none of this: `_ir.stored` reads the form from the arrays.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from xpoptim._backends import Backend, require_array, spec_of
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir import codecs
from xpoptim._ir.integers import BLOCK, scales_shape
from xpoptim._ir.stored import CODES, SCALES, SEED, Stored
from xpoptim._util.dtypes import FLOATS, working
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array, DType, Shape, Slots, Spec

Compensate: TypeAlias = bool | Literal["int8", "stochastic"]

FEWEST = 4096
"""The elements of the smallest slot that is stored in 8 bits."""

_SLAB = 1 << 18  # elements that are converted at a time


@stored("Storage")
class Storage(NamedTuple):
    """The first two fields are the arguments of `Optimizer.init`.

    Attributes:
        narrow: Without a `state_dtype`, give bfloat16 parameters bfloat16 slots, as frameworks do.
    """

    state_dtype: DType = None
    compensate: Compensate = True
    narrow: bool = False

    def chosen(self, backend: Backend, param: str) -> str | None:
        """Name the dtype of the slots for a parameter of the dtype `param`, if it is prescribed."""
        if self._dithers and self.compensate not in ("int8", "stochastic"):
            raise ValueError(
                f"compensate must be True, False, 'int8' or 'stochastic', found {self.compensate!r}"
            )
        if (dtype := self.state_dtype) is None:
            return param if self.narrow and param == "bfloat16" else None
        try:
            name = dtype if isinstance(dtype, str) else backend.name_of(dtype)
            if name in (*FLOATS, "int8") and backend.dtype(name) is not None:
                return name
        except (TypeError, AttributeError):
            pass
        raise TypeError(
            f"state_dtype must be a floating dtype of {backend.name} or 'int8', found {dtype!r}"
        )

    @property
    def _dithers(self) -> bool:
        """Whether 16-bit arrays of the parameter's shape are rounded at random."""
        return isinstance(self.compensate, str)

    @property
    def is_random(self) -> bool:
        """Whether anything may be rounded at random. `state_dtype` must be a name by now."""
        return self.state_dtype == "int8" or self._dithers

    def dtype(self, param: Array, slot: Spec, wide: bool = False) -> str:
        """Name the dtype in which to store a slot of floats that is like `slot` as it comes.

        Args:
            wide: It is among the rule's `wide_slots`.
        """
        backend = require_array(param, "a parameter")
        (own, shape), found = backend.spec(param), slot[0]
        chosen, usual, is_whole = self.chosen(backend, own), working(own), slot[1] == shape
        if chosen == "int8" or (chosen is None and found == "int8"):
            is_bulky = is_whole and math.prod(shape) >= FEWEST
            if is_bulky and not (wide or backend.splits_blocks(param)):
                return "int8"
            return found if FLOATS.get(found, 0) > 2 else usual
        found = usual if found == "int8" else found
        if wide and self.state_dtype is not None and FLOATS.get(chosen or "", 0) < FLOATS[found]:
            return found
        # A 0-d slot costs no memory, and is often a running product that needs its digits.
        stored = (chosen if slot[1] or not shape else None) or found
        would_stall = self._dithers and FLOATS[stored] == 2 and not is_whole
        return usual if would_stall else stored

    def loaded_dtype(self, param: Array, slot: Spec, wide: bool = False) -> str:
        """Name the dtype for a saved slot. It loses digits only if it is rounded at random."""
        usual = working(require_array(param, "a parameter").dtype_name(param))
        stored = self.dtype(param, (usual, slot[1]), wide)
        loses = FLOATS.get(stored) == 2 and slot[0] not in (stored, "int8")
        return usual if loses and not self._dithers else stored

    def seed(self, name: str, param: Array, slots: Slots, old: Array = None) -> Slots:
        """Return the slot that has 16-bit arrays rounded at random, if any should be."""
        backend = require_array(param, "a parameter")
        dtypes = (spec_of(x)[0] for x in (param, *slots.values()))
        if not (self._dithers and 2 in map(FLOATS.get, dtypes)):
            return {}
        if old is not None:
            return {SEED: old}
        number = zlib.crc32(ascii(name).encode()) >> 8  # as a float32, which every host can keep
        seed = EagerNamespace(backend, param, "float32").array(float(number))
        return {SEED: backend.as_state(seed, param)}

    def residual(self, param: Array, old: Array = None) -> Array:
        """Return the residual for `param`, or None. One that is not asked for is kept."""
        backend = require_array(param, "a parameter")
        dtype = backend.dtype_name(param)
        if FLOATS[dtype] != 2 or self.compensate == "stochastic":
            return None
        wanted = "int8" if self.compensate == "int8" else "float32"
        if old is None:
            return filled(param, 0, wanted) if self.compensate else None
        if not self.compensate or (backend.dtype_name(old) == "int8") == (wanted == "int8"):
            return old

        def converted(xp: Any, weight: Array, residual: Array) -> list[Array]:
            exact = Stored(xp, weight, None, (), [residual]).weight()
            weight = xp.astype(weight, xp.working)
            return [
                codecs.residual_of(xp, exact, weight, dtype) if wanted == "int8" else exact - weight
            ]

        return _mapped(converted, [param, old], [param.shape], param)[0]


USUAL = Storage()


def filled(param: Array, value: float, dtype: str) -> Array:
    backend = require_array(param, "a parameter")
    xp = EagerNamespace(backend, param, "float32")
    return backend.as_state(xp.array(xp.full_like(param, value, dtype=xp.dtype(dtype))), param)


def packed_fill(slot: str, param: Array, value: float) -> Slots:
    """Return a slot in 8 bits that has one value throughout, without making its floats."""
    block = packed(slot, np.full(BLOCK, value, np.float32), np.zeros(BLOCK))
    code, scale = (int(x[0]) for x in block.values())
    codes = filled(param, code, "int8")

    def scales(xp: Any, x: Array) -> list[Array]:
        return [xp.full_like(xp.integer("scales", x), scale)]

    made = _mapped(scales, [codes], [scales_shape(param.shape)], param)
    return {slot + CODES: codes, slot + SCALES: made[0]}


def packed(slot: str, x: Array, param: Array) -> Slots:
    """Return the two arrays of a slot in 8 bits, with each value at its nearest code."""
    shapes = [x.shape, scales_shape(x.shape)]
    made = _mapped(lambda xp, x: codecs.packed(xp, x, codecs.nearest), [x], shapes, param)
    return dict(zip((slot + CODES, slot + SCALES), made, strict=True))


def unpacked(codes: Array, scales: Array, param: Array) -> Array:
    """Return the float32 values of a slot in 8 bits."""
    return _mapped(lambda *args: [codecs.unpacked(*args)], [codes, scales], [codes.shape], param)[0]


def _mapped(
    function: Callable[..., Sequence[Array]],
    arrays: Sequence[Array],
    shapes: Sequence[Shape],
    param: Array,
) -> list[Array]:
    """Return state of `shapes` for `param`. Slabs of rows keep the temporaries small."""
    backend = require_array(arrays[0], "a slot")

    def whole(*parts: Array) -> list[Array]:
        xp = EagerNamespace(backend, parts[0], "float32")
        results = map(xp.array, function(xp, *map(xp.hand_over, parts)))
        return [backend.result(x, parts) for x in results]

    def by_slabs(*parts: Array) -> list[Array]:
        first = parts[0]
        if backend.layout(first) is None or (size := math.prod(first.shape)) <= _SLAB:
            return whole(*parts)
        rows = max(1, _SLAB * len(first) // size)

        def cut(x: Array, start: int) -> Array:  # a vector's scales are fewer than its rows
            share = 1 if len(x) == len(first) else BLOCK
            return x[start // share : (start + rows) // share]

        made: list[Array] = []
        for start in range(0, len(first), rows):
            slabs = whole(*(cut(x, start) for x in parts))
            for shape, slab in zip(() if made else shapes, slabs, strict=False):
                own = first.shape if shape == arrays[0].shape else scales_shape(first.shape)
                made.append(backend.xp.empty(own, dtype=slab.dtype, **backend.at(first)))
            for target, slab in zip(made, slabs, strict=True):
                backend.write(cut(target, start), slab)
        return made

    with np.errstate(all="ignore"), backend.untracked(), backend.on_device(arrays[0]):
        return [backend.as_state(x, param) for x in backend.by_parts(by_slabs, arrays, shapes)]
