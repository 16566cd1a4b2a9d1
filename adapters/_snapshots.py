"""Checking one parameter's saved state, and copying it to where that parameter lives."""

from xpoptim._backends import FLOATS
from xpoptim._engine.checks import owner, spec_of
from xpoptim._messages import parameter
from xpoptim._typing import Array, Slots, State


def restored(
    state: State, name: str, param: Array, fresh: Slots, residual: Array
) -> tuple[Slots, Array]:
    """Return the slots and residual saved under `name`. The fresh ones are used up as templates."""
    what = parameter(name)
    if name not in state["slots"]:
        raise ValueError(f"the state has no slots for {what}")
    saved = state["slots"][name]
    if set(saved) != set(fresh):
        raise ValueError(
            f"the state has the slots {sorted(saved)} for {what}, expected {sorted(fresh)}. "
            "Is this the state of another rule?"
        )
    slots = {key: copied(saved[key], x, f"slot {key!r} of {what}") for key, x in fresh.items()}
    carried = state.get("residuals", {}).get(name)
    backend = owner(param, what)
    if carried is not None and FLOATS[backend.dtype_name(param)] == 2:
        template = backend.xp.zeros_like(param, dtype=backend.dtype("float32"))
        residual = copied(carried, template, f"the residual of {what}")
    return slots, residual


def copied(x: Array, template: Array, label: str) -> Array:
    """Return the values of `x` in an array of their own like `template`, which is used up."""
    source, backend = owner(x, label), owner(template, label)
    (found, shape), (dtype, expected) = spec_of(x), spec_of(template)
    if shape != expected:
        raise ValueError(
            f"{label} has shape {shape}, expected {expected}. Is this the state of another model?"
        )
    if (found in FLOATS) != (dtype in FLOATS):
        raise TypeError(f"{label} is {found}, expected {dtype}")
    if FLOATS.get(dtype) == 2 and found != dtype:  # loading is no reason to lose digits
        template = backend.astype(template, backend.dtype("float32"))
    with source.untracked():
        if source is not backend:
            if (host := source.host_view(x)) is None:
                raise TypeError(f"{label} is a {source.name} array, expected {backend.name}")
            x = backend.from_host(host, template)
        x = backend.astype(backend.beside(x, template), template.dtype)
        if not backend.is_mutable(template):
            return backend.copy(x)
        backend.write(template, x)  # which has the parameter's memory order
    return template
