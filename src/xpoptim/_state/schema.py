"""Which slots a rule keeps for a parameter, and whether a record has them."""

from collections.abc import Callable, Container
from typing import NamedTuple

from xpoptim._backends import Backend, require_array, spec_of
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir.formula import Formula, traced_slots
from xpoptim._ir.integers import scales_shape
from xpoptim._ir.stored import CODES, SCALES, SEED
from xpoptim._state.layout import Record
from xpoptim._util.dtypes import FLOATS
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array, Slots, Spec

GROW = "If the model or the rule has grown, use state = opt.init(params, state=state)."


def check_parameter(name: str, param: Array) -> Backend:
    backend = require_array(param, parameter(name))
    if (dtype := backend.dtype_name(param)) not in FLOATS:
        hint = " Pass its real and imaginary parts as a real array." if "complex" in dtype else ""
        raise TypeError(f"{parameter(name)} is {dtype}, expected {', '.join(FLOATS)}.{hint}")
    return backend


class Schema(NamedTuple):
    """The slots that the rule named `rule` keeps for a parameter like `param`."""

    rule: str
    param: Spec
    slots: dict[str, Spec]
    wide: frozenset[str] = frozenset()

    def as_in(self, names: Container[str]) -> "Schema":
        """Return the arrays that stand for these slots in a record that has `names`."""
        slots: dict[str, Spec] = {SEED: ("float32", ())} if SEED in names else {}
        for slot, (dtype, shape) in self.slots.items():
            if slot + CODES in names and shape and shape == self.param[1]:
                slots[slot + CODES] = "int8", shape
                slots[slot + SCALES] = "int8", scales_shape(shape)
            else:
                slots[slot] = dtype, shape
        return self._replace(slots=slots)


def schema(formula: Formula, name: str, param: Array) -> Schema:
    """Find the slots of a rule, if possible without allocating them."""
    backend = check_parameter(name, param)
    traced = traced_slots(formula, spec := backend.spec(param), backend)
    if not isinstance(traced, str):
        return Schema(formula.name, spec, traced.specs, formula.wide)
    slots = {slot: spec_of(x) for slot, x in new_slots(formula, param).items()}
    return Schema(formula.name, spec, slots, formula.wide)


def fit(
    wanted: Schema,
    name: str,
    record: Record | None,
    *,
    may_lack: Callable[[str], bool] = lambda slot: False,
    may_keep: Callable[[str], bool] = lambda slot: True,
    advice: str = "Is this the state of another optimizer?",
) -> Record:
    """Return `record`, or raise if it cannot serve the parameter `name`.

    Args:
        may_lack: Whether a slot of the rule may be absent.
        may_keep: Whether there may be a slot that the rule does not have.
        advice: What to say about a slot that is absent.
    """
    what = parameter(name)
    if record is None:
        raise ValueError(f"the state has no slots for {what}. {advice}")
    held, wanted = [], wanted.as_in(record.slots)
    for slot, spec in wanted.slots.items():
        if slot in record.slots:
            held.append((f"slot {slot!r} of {what}", record.slots[slot], spec))
        elif slot.endswith(SCALES) or not may_lack(slot):
            raise ValueError(
                f"the state has no slot {slot!r} for {what}, which {wanted.rule} needs; "
                f"found {list(record.slots)}. {advice}"
            )
    if record.residual is not None:
        label = f"the rounding residual of {what}"
        is_int8 = spec_of(record.residual, label)[0] == "int8" and FLOATS[wanted.param[0]] == 2
        held.append(
            (label, record.residual, ("int8", wanted.param[1]) if is_int8 else wanted.param)
        )
    for label, x, (dtype, shape) in held:
        found = spec_of(x, label)
        if (found[0] in FLOATS) != (dtype in FLOATS) or dtype == "int8" != found[0]:
            raise TypeError(f"{label} is {found[0]}, expected {dtype}")
        if found[1] != shape:
            raise ValueError(
                f"{label} has shape {found[1]}, expected {shape}. "
                "Is this the state of another model?"
            )
    for slot in record.slots:
        if slot not in wanted.slots and not may_keep(slot):
            raise ValueError(
                f"the state has a slot {slot!r} for {what}, which {wanted.rule} would lose. "
                "Is this the state of another optimizer?"
            )
    return record


def new_slots(formula: Formula, param: Array) -> Slots:
    """Run a rule's `slots`. The arrays that come back may alias each other or `param`."""
    backend = require_array(param, "a parameter")
    xp = EagerNamespace(backend, param, backend.working_dtype(param))
    with backend.untracked(), backend.on_device(param), backend.exact(param):
        param = param if formula.is_pure else backend.lent(param)
        rule = formula.fill(map(xp.number, formula.scalars))
        slots = rule.slots(xp, xp.hand_over(xp.astype(param, xp.working)))
        if not isinstance(slots, dict) or not all(isinstance(name, str) for name in slots):
            raise TypeError(f"{formula.name}.slots must return a dict of arrays by name")
        return {name: xp.array(slot) for name, slot in slots.items()}
