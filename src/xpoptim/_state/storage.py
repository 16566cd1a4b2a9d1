"""The policy of storage: which dtype each slot gets, and whether there is a residual or a seed.

It applies when state is made or loaded. A step reads the form from the arrays themselves.
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from xpoptim._backends import Backend, require_array, spec_of
from xpoptim._ir.integers import scales_shape
from xpoptim._state import conversion
from xpoptim._state.schema import Schema
from xpoptim._util.dtypes import FLOATS, has_16_bits, in_numpy, working
from xpoptim._util.typing import Array, DType, Spec

Compensate: TypeAlias = bool | Literal["int8", "stochastic"] | None

FEWEST_IN_8_BITS = 4096  # elements. A smaller slot would save next to nothing.


class Storage(NamedTuple):
    """The first two fields are the arguments of `Optimizer.init`.

    Attributes:
        compensate: None, in a `Binding`, rounds at random and adds no array to the state.
        narrow: Without a `state_dtype`, give bfloat16 parameters bfloat16 slots, as frameworks do.
            `compensate=True` asks for the digits of float32, and overrules it.
    """

    state_dtype: DType = None
    compensate: Compensate = True
    narrow: bool = False

    @property
    def _dithers(self) -> bool:
        """Whether 16-bit arrays of the parameter's shape are rounded with a stored seed."""
        return isinstance(self.compensate, str)

    @property
    def rounds_without_seed(self) -> bool:
        """Whether a step must be told to round at random, since no array of the state says so."""
        has_narrow_slots = self.state_dtype is not None and "bfloat16" in str(self.state_dtype)
        return self.compensate is None or (self.compensate is True and has_narrow_slots)

    @property
    def is_random(self) -> bool:
        """Whether an option asks for random rounding. `state_dtype` must be a name by now."""
        return self.state_dtype == "int8" or self._dithers

    def in_state(self, params: Iterable[Array]) -> "Storage":
        """Return what to make a state with, if the step will be told nothing but that state."""
        if not self.rounds_without_seed:
            return self
        # Beside a residual, slots are rounded at random as it is. All else needs a seed.
        if self.compensate and any(has_16_bits(spec_of(x)[0]) for x in params):
            return self
        return self._replace(compensate="stochastic")

    def resolve(self, like: Array) -> "Storage":
        """Check the options, and return them with `state_dtype` as a name, for such a parameter."""
        backend = require_array(like, "a parameter")
        chosen = self.chosen(backend, backend.dtype_name(like))
        refuse_float16(chosen)
        return self._replace(state_dtype=chosen)

    def chosen(self, backend: Backend, param: str) -> str | None:
        """Name the dtype of the slots for a parameter of the dtype `param`, if it is prescribed.

        This is also where the options are checked: only a backend can tell what a dtype is.
        """
        if self._dithers and self.compensate not in ("int8", "stochastic"):
            raise ValueError(
                f"compensate must be True, False, 'int8' or 'stochastic', found {self.compensate!r}"
            )
        if self.state_dtype is not None:
            return _name_state_dtype(self.state_dtype, backend)
        if self.narrow and param == "bfloat16" and self.compensate is not True:
            return param
        return None

    def dtype(self, param: Array, slot: Spec, wide: bool = False) -> str:
        """Name the dtype in which to store a slot of floats that is like `slot` as it comes.

        Args:
            wide: It is among the rule's `wide_slots`.
        """
        backend = require_array(param, "a parameter")
        param_dtype, param_shape = backend.spec(param)
        found, shape = slot
        chosen = self.chosen(backend, param_dtype)
        usual = working(param_dtype)
        has_param_shape = shape == param_shape

        wants_8_bits = (chosen or found) == "int8"
        if wants_8_bits:
            is_bulky = has_param_shape and math.prod(shape) >= FEWEST_IN_8_BITS
            if is_bulky and not wide:
                return "int8"
            # What cannot have 8 bits gets at least 32.
            return found if found in ("float32", "float64") else usual

        if found == "int8":
            found = usual
        dtype = chosen or found
        if wide and self.state_dtype is not None and FLOATS[dtype] < FLOATS[found]:
            return found
        # A 0-d slot costs no memory, and is often a running product that needs its digits.
        if param_shape and not shape:
            dtype = found
        # Only what has the parameter's shape can be rounded at random. The rest would stall.
        if self._dithers and has_16_bits(dtype) and not has_param_shape:
            return usual
        return dtype

    def loaded_dtype(self, param: Array, slot: Spec, wide: bool = False) -> str:
        """Name the dtype for a saved slot. It loses digits only if it is rounded at random."""
        saved, shape = slot
        usual = working(require_array(param, "a parameter").dtype_name(param))
        stays_packed = saved == "int8" and self.state_dtype is None
        if_new = self.dtype(param, (usual, shape), wide)
        if stays_packed:
            return self._replace(narrow=False).dtype(param, slot, wide)
        loses_digits = has_16_bits(if_new) and saved not in (if_new, "int8")
        if loses_digits and not self._dithers:
            return usual
        return if_new

    def count_bytes(self, param: Array, wanted: Schema) -> int:
        """Return the size of a new record."""
        specs = []
        for slot, (dtype, shape) in wanted.slots.items():
            is_float = dtype in FLOATS
            dtype = self.dtype(param, (dtype, shape), slot in wanted.wide) if is_float else dtype
            specs.append((dtype, shape))
            if is_float and dtype == "int8":
                specs.append((dtype, scales_shape(shape)))
        if self._dithers and any(has_16_bits(dtype) for dtype, _ in (wanted.param, *specs)):
            specs.append(("float32", ()))
        if residual := self._residual_dtype(wanted.param[0]):
            specs.append((residual, wanted.param[1]))
        return sum(np.dtype(in_numpy(x)).itemsize * math.prod(shape) for x, shape in specs)

    def _residual_dtype(self, param: str) -> str | None:
        if not has_16_bits(param) or self.compensate == "stochastic" or not self.compensate:
            return None
        return "int8" if self.compensate == "int8" else "float32"

    def needs_seed(self, arrays: Iterable[Array]) -> bool:
        """Tell whether one of these, a parameter and its slots, is to be rounded at random."""
        return self._dithers and any(has_16_bits(spec_of(x)[0]) for x in arrays)

    def residual(self, param: Array, old: Array = None) -> Array:
        """Return the residual for `param`, or None. One that is not asked for is kept."""
        backend = require_array(param, "a parameter")
        if not has_16_bits(backend.dtype_name(param)) or self.compensate == "stochastic":
            return None
        if (dtype := self._residual_dtype(backend.dtype_name(param))) is None:
            return old
        if old is None:
            return conversion.fill_like(param, 0, dtype)
        if (backend.dtype_name(old) == "int8") == (dtype == "int8"):
            return old
        return conversion.convert_residual(param, old, dtype)


USUAL = Storage()
NATIVE = Storage(None, None, narrow=True)
"""The default of the classes that stand in for a framework's own: its state, rounded at random."""


def refuse_float16(dtype: str | None) -> None:
    """Raise before a slot is made in float16. One that was stored so is still stepped."""
    if dtype == "float16":
        raise ValueError(
            "state_dtype must not be float16, in which the square of a small gradient is 0 and "
            "steps become far too large: use 'bfloat16', which takes the same memory, or 'int8'"
        )


def _name_state_dtype(dtype: DType, backend: Backend) -> str:
    """Return the name of a user's `state_dtype`, which is a name or one of the library's dtypes."""
    try:
        name = dtype if isinstance(dtype, str) else backend.name_of(dtype)
        if name in (*FLOATS, "int8") and backend.dtype(name) is not None:
            return name
    except (TypeError, AttributeError):  # it is no dtype, or one that this library lacks
        pass
    raise TypeError(
        f"state_dtype must be a floating dtype of {backend.name} or 'int8', found {dtype!r}"
    )
