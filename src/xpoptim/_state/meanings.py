"""What a record tells of the meaning of its slots.

Rules take their slots' names from their references, so one name can mean different things. A state
does not say which rule made it, but a slot that only that rule has gives it away.
"""

import math
from collections.abc import Container, Iterable

from xpoptim._backends import backend_of, require_array
from xpoptim._ir.encoding import LINEAR, find_encoding, rule_slots
from xpoptim._state.conversion import decode_slot
from xpoptim._util.typing import Array, Slots

_MOMENTS = ("exp_avg", "exp_avg_sq")
_NEVER_NEGATIVE = {
    *("exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "acc_delta", "sum", "accumulator"),
    *("variance", "row_var", "col_var"),
}

_SIGNS = {
    "d_numerator": (_MOMENTS, "is scaled by Prodigy's d"),
    **{f"basis_{axis}": (_MOMENTS, "is in SOAP's rotated basis") for axis in range(64)},
    "exp_avg_diff": (("exp_avg_sq",), "averages the squares of Adan's extrapolated gradients"),
    "exp_avg_res_row": (("exp_avg",), "averages CAME's steps"),
    "row_var": (("exp_avg",), "averages Adafactor's steps"),
    "variance": (("exp_avg",), "averages Adafactor's steps"),
    "sum_0": (("exp_avg",), "averages SM3's steps"),
    "square_avg": (("momentum_buffer",), "sums RMSprop's steps"),
    "root_0": (("momentum_buffer",), "holds Shampoo's steps"),
}
"""For each slot that gives a rule away: those that mean something else there, and what."""


def find_misread(held: Iterable[str], wanted: Container[str]) -> tuple[str, str] | None:
    """Return a slot that a rule would take for something else, with what it is, if there is one.

    Args:
        held: The names of a record's arrays.
        wanted: The rule's slots.
    """
    names = rule_slots(held)
    for sign in names:
        if sign in _SIGNS and sign not in wanted:
            slots, meaning = _SIGNS[sign]
            for slot in slots:
                if slot in names and slot in wanted:
                    return slot, meaning
    return None


def would_misread(rule: object, held: Slots, wanted: Container[str]) -> bool:
    """Look for the signs that need more than names: a built-in rule's kind, shapes and values.

    This may wait for the device, and so is for a change of rule and not for a step.
    """
    kinds, names = {kind.__name__ for kind in type(rule).__mro__}, set(rule_slots(held))
    if "neuron_var" in names or find_encoding("momentum_buffer", held) is LINEAR:
        return "momentum_buffer" in wanted and kinds.isdisjoint({"Muon", "NorMuon"})
    if "exp_avg" not in wanted or not names.issuperset(_MOMENTS) or find_misread(held, _MOMENTS):
        return False
    # ADOPT and NovoGrad average gradients that they have scaled, and the rest plain ones.
    if kinds & {"ADOPT", "NovoGrad"}:
        return bool(names & {"mu_product", "exp_avg_slow", "max_exp_avg_sq"})
    mean, square = (getattr(held.get(slot), "shape", None) for slot in _MOMENTS)
    is_novograds = square == () != mean  # which keeps one square for a whole array
    return is_novograds or _outgrows_squares(rule, held)


def _outgrows_squares(rule: object, held: Slots) -> bool:
    """Tell whether `exp_avg` is too large to average the gradients whose squares are beside it.

    With β₁ ≤ β₂, two such averages have m² ≤ v / (1 − β₂), by the Cauchy-Schwarz inequality.
    """
    beta1, beta2 = (getattr(rule, key, 0.0) for key in ("beta1", "beta2"))
    if not (isinstance(beta1, int | float) and isinstance(beta2, int | float) and beta1 <= beta2):
        return False
    mean, root = _read_mean(held, "exp_avg", 1), _read_mean(held, "exp_avg_sq", 0.5)
    # The earlier run may have had the usual β₂, slots are rounded, and tiny squares underflow.
    return mean > root * math.sqrt(2 / (1 - max(beta2, 0.999))) + 1e-12


def _read_mean(held: Slots, slot: str, power: float) -> float:
    """Return the mean of a power of a slot's magnitudes, or NaN if there is none to go by."""
    encoding = find_encoding(slot, held)
    arrays = [held.get(slot + ending) for ending in encoding or ("",)]
    if not all((backend := backend_of(x)) and backend.fetch_refusal(x) is None for x in arrays):
        return math.nan
    x = arrays[0] if encoding is None else decode_slot(arrays[0], arrays[1], arrays[0], encoding)
    backend = require_array(x, "a slot")
    dtype, shape = backend.spec(x)
    if dtype == "float16" or 0 in shape:  # ordinary squares underflow in float16
        return math.nan
    with backend.untracked(), backend.on_device(x):
        wide = backend.astype(x, backend.dtype(backend.working_dtype(x)))
        return float(backend.fetch(backend.xp.mean(backend.xp.abs(wide) ** power)))


def refuse_negative(slot: str, x: Array, label: str) -> None:
    """Raise if a built-in rule's slot of magnitudes is about to be loaded with another's momentum.

    It is for a host whose saved state does not name the slot. It waits for the device.
    """
    if slot in _NEVER_NEGATIVE and bool((x < 0).any()):
        raise ValueError(
            f"{label} has negative values, which {slot!r} never has. Is this the state of another "
            "optimizer?"
        )
