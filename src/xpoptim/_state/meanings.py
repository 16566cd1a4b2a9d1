"""What the names in a record tell of the meaning of its slots.

Rules take their slots' names from their references, so one name can mean different things. A state
does not say which rule made it, but a slot that only that rule has gives it away.
"""

from collections.abc import Container, Iterable

from xpoptim._ir.encoding import rule_slots

_MOMENTS = ("exp_avg", "exp_avg_sq")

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
