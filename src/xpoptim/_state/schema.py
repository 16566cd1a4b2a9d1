"""Which slots a rule keeps for a parameter, and whether a record has them."""

from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from xpoptim._backends import Backend, require_array, spec_of
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir.encoding import (
    ENCODINGS,
    FLOAT,
    GUARD_SLOTS,
    SCALES,
    SEED,
    Encoding,
    find_encoding,
)
from xpoptim._ir.formula import Formula, trace_formula, traced_slots
from xpoptim._ir.graph import Graph
from xpoptim._ir.integers import scales_shape
from xpoptim._state.layout import Record
from xpoptim._state.meanings import find_misread
from xpoptim._state.shapes import name_shape_errors
from xpoptim._util.dtypes import FLOATS, has_16_bits
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array, Shape, Slots, Spec

GROW = "If the model or the rule has grown, use state = opt.init(params, state=state)."


def check_parameter(name: str, param: Array) -> Backend:
    backend = require_array(param, parameter(name))
    dtype = backend.dtype_name(param)
    if dtype not in FLOATS:
        hint = " Pass its real and imaginary parts as a real array." if "complex" in dtype else ""
        raise TypeError(f"{parameter(name)} is {dtype}, expected {', '.join(FLOATS)}.{hint}")
    return backend


class Schema(NamedTuple):
    """The slots that the rule named `rule` keeps for a parameter like `param`."""

    rule: str
    param: Spec
    slots: dict[str, Spec]
    wide: frozenset[str] = frozenset()
    encodings: tuple[tuple[str, str], ...] = ()

    def as_in(self, names: Container[str]) -> "Schema":
        """Return the arrays that stand for these slots in a record that has `names`."""
        slots: dict[str, Spec] = {}
        if SEED in names:
            slots[SEED] = "float32", ()
        for slot, (dtype, shape) in self.slots.items():
            can_have_blocks = shape and shape == self.param[1]
            if can_have_blocks and (encoding := find_encoding(slot, names)):
                slots |= encoding.name_arrays(slot, ("int8", shape), ("int8", scales_shape(shape)))
            else:
                slots[slot] = dtype, shape
        return self._replace(slots=slots)


def schema(formula: Formula, name: str, param: Array) -> Schema:
    """Find the slots of a rule, if possible without allocating them."""
    backend = check_parameter(name, param)
    spec = backend.spec(param)
    traced = traced_slots(formula, spec, backend)
    if isinstance(traced, str):  # the reason why it cannot be traced
        with name_shape_errors(name, param):
            slots = {slot: spec_of(x) for slot, x in new_slots(formula, param).items()}
    else:
        slots = traced.specs
    return Schema(formula.name, spec, slots, formula.wide, formula.encodings)


def trace_rule(formula: Formula, name: str, param: Array) -> Graph | str:
    """Return the graph of an update with new float slots, or the reason why there is none."""
    wanted = schema(formula, name, param)
    specs = (wanted.param, wanted.param, *wanted.slots.values())
    return trace_formula(formula, tuple(wanted.slots), specs, dtypes=check_parameter(name, param))


def choose_encoding(named: Iterable[tuple[str, str]], slot: str, shape: Shape) -> Encoding:
    """Return the encoding for a slot that is newly put in 8 bits, given those that a rule names."""
    # Where each element has a scale, no shape would tell the encodings apart in a list of arrays.
    if scales_shape(shape) == shape:
        return FLOAT
    return ENCODINGS[dict(named).get(slot, "float")]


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
    for slot in wanted.slots:
        _refuse_duplicate(slot, record.slots, what)
    misread = find_misread(record.slots, wanted.slots)
    wanted = wanted.as_in(record.slots)

    expected = []  # a label, an array, and the spec that it should have
    for slot, spec in wanted.slots.items():
        if slot in record.slots:
            expected.append((f"slot {slot!r} of {what}", record.slots[slot], spec))
        elif slot.endswith(SCALES) or not may_lack(slot):  # codes mean nothing without scales
            raise ValueError(
                f"the state has no slot {slot!r} for {what}, which {wanted.rule} needs; "
                f"found {list(record.slots)}. {advice}"
            )
    if record.residual is not None:
        label = f"the rounding residual of {what}"
        dtype, shape = wanted.param
        if spec_of(record.residual, label)[0] == "int8" and has_16_bits(dtype):
            dtype = "int8"
        expected.append((label, record.residual, (dtype, shape)))
    for label, x, spec in expected:
        _check_array(x, label, spec)

    for slot in record.slots:
        if slot not in wanted.slots and slot not in GUARD_SLOTS and not may_keep(slot):
            raise ValueError(
                f"the state has a slot {slot!r} for {what}, which {wanted.rule} would lose. "
                "Is this the state of another optimizer?"
            )
    if misread is not None:
        raise ValueError(
            f"slot {misread[0]!r} of {what} {misread[1]}, so {wanted.rule} would misread it. This "
            "is the state of another optimizer: start a new one, as with opt.init(params)."
        )
    return record


def _refuse_duplicate(slot: str, names: Container[str], what: str) -> None:
    found = [x for x in ENCODINGS.values() if slot + x.codes in names]
    if len(found) + (slot in names) < 2:
        return
    forms, kept = "in two encodings", f"{slot + found[-1].codes!r}"
    if slot in names:
        forms, kept = "in 8 bits and as floats", "the floats"
    raise ValueError(
        f"the state has slot {slot!r} of {what} twice, {forms}. To go on with {kept}, "
        f"delete {slot + found[0].codes!r} and {slot + found[0].scales!r}"
    )


def _check_array(x: Array, label: str, expected: Spec) -> None:
    """Raise unless `x` can serve. Any float can stand for another, since a step converts it."""
    dtype, shape = expected
    found_dtype, found_shape = spec_of(x, label)
    is_other_kind = (found_dtype in FLOATS) != (dtype in FLOATS)
    lacks_codes = dtype == "int8" and found_dtype != "int8"
    if is_other_kind or lacks_codes:
        raise TypeError(f"{label} is {found_dtype}, expected {dtype}")
    if found_shape != shape:
        raise ValueError(
            f"{label} has shape {found_shape}, expected {shape}. "
            "Is this the state of another model?"
        )


def new_slots(formula: Formula, param: Array) -> Slots:
    """Run a rule's `slots`. The arrays that come back may alias each other or `param`."""
    backend = require_array(param, "a parameter")
    xp = EagerNamespace(backend, param, backend.working_dtype(param))
    with backend.untracked(), backend.on_device(param), backend.exact(param):
        if not formula.is_pure:
            param = backend.lent(param)
        rule = formula.fill(map(xp.number, formula.scalars))
        slots = rule.slots(xp, xp.hand_over(xp.astype(param, xp.working)))
        if not isinstance(slots, dict) or not all(isinstance(name, str) for name in slots):
            raise TypeError(f"{formula.name}.slots must return a dict of arrays by name")
        return {name: xp.array(slot) for name, slot in slots.items()}
