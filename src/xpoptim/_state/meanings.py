"""What a record tells of the meaning of its slots.

Rules take their slots' names from their references, so one name can mean different things. A state
does not say which rule made it, but a slot that only that rule has gives it away.
"""

from collections.abc import Container, Iterable

from xpoptim._ir.encoding import LINEAR, find_encoding, rule_slots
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
    """Look for the signs that need more than names: a built-in rule's kind, and shapes.

    Values are no sign, since a wrong guess would cost a run its own moments.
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
    return square == () != mean  # NovoGrad keeps one square for a whole array


def refuse_negative(slot: str, x: Array, label: str) -> None:
    """Raise if a built-in rule's slot of magnitudes is about to be loaded with another's momentum.

    It is for a host whose saved state does not name the slot. It waits for the device.
    """
    if slot in _NEVER_NEGATIVE and bool((x < 0).any()):
        raise ValueError(
            f"{label} has negative values, which {slot!r} never has. Is this the state of another "
            "optimizer?"
        )
