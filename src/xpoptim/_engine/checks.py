"""Validation of all that stays the same while a plan fits: types, shapes, dtypes and devices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from xpoptim._backends import FLOATS, NUMPY, Backend, backend_of
from xpoptim._engine.advance import Spec, new_slots, traced, traced_slots
from xpoptim._engine.call import Call, Leaf
from xpoptim._engine.form import Form
from xpoptim._messages import parameter, type_name
from xpoptim._typing import Array

GROW_STATE = "If the model or the rule has grown, use state = opt.init(params, state=state)."


def owner(x: Any, label: str) -> Backend:
    """Return the backend of `x`, which must be an array that a step can take."""
    backend = backend_of(x)
    if backend is None:
        raise TypeError(f"{label} must be an array, found {type_name(x)}")
    if (found := backend.refusal(x)) is not None:
        raise TypeError(f"{label} is {found}")
    return backend


def check_parameter(name: str, param: Array) -> Backend:
    backend = owner(param, parameter(name))
    if (dtype := backend.dtype_name(param)) not in FLOATS:
        hint = " Pass its real and imaginary parts as a real array." if "complex" in dtype else ""
        raise TypeError(f"{parameter(name)} is {dtype}, expected {', '.join(FLOATS)}.{hint}")
    return backend


def spec_of(x: Array) -> Spec:
    return owner(x, "an array").dtype_name(x), tuple(map(int, x.shape))


def leaves_of(call: Call) -> Iterator[Leaf]:
    """Validate each parameter with its gradient and its state."""
    outline, total = call.outline, len(call.outline.names)
    count_of = {name: position for position, name in enumerate(sorted(outline.counted))}
    next_slot = 2 * total
    next_residual = next_slot + sum(map(len, outline.slot_names))
    wanted: dict[tuple[int, Spec], dict[str, Spec]] = {}
    for index, (name, rule) in enumerate(zip(outline.names, outline.rules, strict=True)):
        param, form = call.arrays[index], outline.forms[rule]
        backend = check_parameter(name, param)
        if (key := (rule, spec_of(param))) not in wanted:
            wanted[key] = _slots_wanted(form, call.scalars[rule], backend, param)
        held = {slot: next_slot + i for i, slot in enumerate(outline.slot_names[index])}
        next_slot += len(held)
        if missing := [slot for slot in wanted[key] if slot not in held]:
            raise ValueError(
                f"the state has no slot {missing[0]!r} for {parameter(name)}, which "
                f"{form.kind.__name__} needs; found {list(held)}. {GROW_STATE}"
            )
        positions = [index, total + index, *(held[slot] for slot in wanted[key])]
        expected = [key[1], key[1], *wanted[key].values()]
        if outline.compensated[index]:
            positions.append(next_residual)
            expected.append(key[1])
            next_residual += 1
        if index in call.sparse:
            expected[1] = (key[1][0], (0, *key[1][1][1:]))
        operands = [*(call.arrays[position] for position in positions), *call.scalars[rule]]
        backend = _library(backend, operands)
        leaf = Leaf(name, index, rule, count_of[name], backend, (*wanted[key],), (*positions,), "")
        specs = _check_arrays(leaf, call, expected)
        _check_scalars(leaf, call)
        yield replace(leaf, graph=traced(form, leaf.slot_names, specs, outline.additive))


def _slots_wanted(
    form: Form, scalars: Sequence[Any], backend: Backend, param: Array
) -> dict[str, Spec]:
    slots = traced_slots(form, spec_of(param)[1], backend.working_dtype(param))
    if slots is None:
        with backend.on_device(param):
            slots = {n: spec_of(x) for n, x in new_slots(form, scalars, backend, param).items()}
    return slots


def _library(backend: Backend, operands: Sequence[Any]) -> Backend:
    """Choose the backend to compute with: autograd's boxes may turn up among NumPy's arrays."""
    others = filter(None, map(backend_of, operands))
    return next((b for b in others if b.wraps_numpy), backend) if backend is NUMPY else backend


def _check_arrays(leaf: Leaf, call: Call, expected: Sequence[Spec]) -> tuple[Spec, ...]:
    """Check a leaf's arrays, and return their specs with a sparse gradient taken as dense."""
    param, specs = call.arrays[leaf.index], []
    for position, (dtype, shape) in zip(leaf.arrays, expected, strict=True):
        x, label, is_grad = call.arrays[position], leaf.label(position), position == leaf.arrays[1]
        backend = owner(x, label)
        restored = leaf.backend.wraps_numpy or (leaf.backend.takes_numpy and not is_grad)
        if backend is not leaf.backend and not (backend is NUMPY and restored):
            raise TypeError(f"{label} is a {backend.name} array, expected {leaf.backend.name}")
        if backend is leaf.backend and not backend.same_place(x, param):
            raise ValueError(f"{label} is on {x.device}, expected {param.device}")
        specs.append(spec_of(x))
        found = specs[-1][0]
        if not (backend.is_real(x) if is_grad else (found in FLOATS) == (dtype in FLOATS)):
            raise TypeError(f"{label} is {found}, expected {dtype}")
        if specs[-1][1] != shape:
            hint = "" if is_grad else ". Is this the state of another model?"
            raise ValueError(f"{label} has shape {specs[-1][1]}, expected {shape}{hint}")
    if leaf.index in call.sparse:
        specs[1] = (leaf.backend.working_dtype(param), specs[0][1])
    return tuple(specs)


def _check_scalars(leaf: Leaf, call: Call) -> None:
    for value in call.scalars[leaf.rule]:
        if (backend := backend_of(value)) not in (None, leaf.backend):
            assert backend is not None
            raise TypeError(
                f"a hyperparameter is a {backend.name} array that is traced or on a device, "
                f"but {parameter(leaf.name)} is a {leaf.backend.name} array"
            )


def check_writable(x: Array, label: str) -> None:
    """Raise unless an in-place step can overwrite `x`, or replaces arrays of its kind."""
    backend = owner(x, label)
    layout = backend.layout(x)
    if layout is not None and layout.repeats():
        raise ValueError(f"cannot update in place: elements of {label} share memory")
    if (problem := backend.write_refusal(x)) is not None:
        raise ValueError(f"cannot update in place: {label} {problem}")
