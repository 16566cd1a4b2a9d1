"""The storage with which a run goes on from a state that a user hands to a host."""

import math
from collections.abc import Collection
from types import EllipsisType

from xpoptim._backends import spec_of
from xpoptim._ir.encoding import SEED
from xpoptim._state.layout import Record, unpack
from xpoptim._state.storage import FEWEST_IN_8_BITS, NATIVE, USUAL, Compensate, Storage
from xpoptim._util.typing import DType, State


def choose_storage(
    state: State | None, state_dtype: DType, compensate: Compensate | EllipsisType
) -> Storage:
    """Return the options of a `wrap`. One that was left out is as `state` shows it to have been."""
    shown = USUAL
    if isinstance(state, dict) and {"slots", "counts"} <= state.keys():
        shown = _read_storage(unpack(state)[1].values())
    if state_dtype is not None:
        shown = shown._replace(state_dtype=state_dtype)
    return shown if compensate is ... else shown._replace(compensate=compensate)


def _read_storage(records: Collection[Record]) -> Storage:
    specs = [list(map(spec_of, record.slots.values())) for record in records]
    dtypes = {dtype for own in specs for dtype, _ in own}
    narrow = next((dtype for dtype in ("int8", "bfloat16") if dtype in dtypes), None)

    residuals = {spec_of(x.residual)[0] for x in records if x.residual is not None}
    compensate = USUAL.compensate if narrow is None else NATIVE.compensate
    if residuals:
        compensate = "int8" if "int8" in residuals else True
    elif any(SEED in record.slots for record in records):
        compensate = "stochastic"

    # A parameter that could have had narrow slots, and has none, must not get them now.
    fewest = FEWEST_IN_8_BITS if narrow == "int8" else 2
    wide = (own for own in specs if all(dtype != narrow for dtype, _ in own))
    if any(math.prod(shape) >= fewest for own in wide for _, shape in own):
        return NATIVE if narrow and compensate is None else Storage(None, compensate)
    return Storage(narrow, compensate)
