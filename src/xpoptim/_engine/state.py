"""The layout of the state, and making it.

- `step`: the number of calls, a 0-d int32.
- `slots`: each parameter's arrays, by its name and theirs.
- `counts`: one int32 vector of each parameter's number of updates, in the order of the sorted
  names in `slots`. Sorting makes it survive whatever reorders dicts, as JAX does.
- `residuals`: what rounding took from each compensated 16-bit parameter. Absent if there is none.
"""

from collections.abc import Mapping, Sequence
from itertools import chain, compress
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import numpy as np

from xpoptim._backends import FLOATS, NUMPY, Backend, backend_of
from xpoptim._engine.advance import new_slots, traced_slots
from xpoptim._engine.call import Held
from xpoptim._engine.checks import GROW_STATE, check_parameter, owner, spec_of
from xpoptim._engine.form import Form
from xpoptim._engine.model import Model
from xpoptim._messages import parameter, type_name
from xpoptim._typing import Array, DType, Slots, State, Tree

if TYPE_CHECKING:
    from xpoptim._rule import PerArray


def check_layout(state: Any) -> None:
    if type(state) is not dict and not isinstance(state, Mapping):
        raise TypeError(f"state must be the dict that init returned, found {type_name(state)}")
    for key in ("step", "slots", "counts"):
        if key not in state:
            raise ValueError(f"state has no {key!r}: expected the dict that init returned")


def held_in(state: State, with_residuals: bool, names: tuple[str, ...]) -> Held:
    try:
        slots = list(map(state["slots"].__getitem__, names))
        arrays = list(chain.from_iterable(map(methodcaller("values"), slots)))
    except KeyError as error:
        what = parameter(error.args[0])
        raise ValueError(f"the state has no slots for {what}. {GROW_STATE}") from None
    except (AttributeError, TypeError):
        raise TypeError("state['slots'] must be a dict of dicts of arrays") from None
    compensated = (False,) * len(names)
    if with_residuals and (residuals := state.get("residuals")):
        compensated = tuple(map(residuals.__contains__, names))
        arrays += map(residuals.get, compress(names, compensated))
    return Held(tuple(map(tuple, slots)), compensated, tuple(state["slots"]), arrays)


def assemble(
    step: int,
    counts: Mapping[str, int],
    slots: dict[str, Slots],
    residuals: dict[str, Array],
    params: Sequence[Array],
) -> State:
    """Build a state from counts on the host, with counters that suit `params`."""
    backends = {owner(param, "a parameter") for param in params}
    backend, like = (backends.pop(), params[0]) if len(backends) == 1 else (NUMPY, None)
    vector = np.array([counts.get(name, 0) for name in sorted(slots)], np.int32)
    state = {
        "step": backend.counter(np.array(step, np.int32), like),
        "slots": slots,
        "counts": backend.counter(vector, like),
    }
    return state | {"residuals": residuals} if residuals else state


def counts_by_name(state: State) -> dict[str, Array]:
    """Return each parameter's number of updates, as an int if it is on the host, else 0-d."""
    vector, names = state["counts"], sorted(state["slots"])
    host = owner(vector, "state['counts']").host_view(vector)
    if tuple(vector.shape) != (len(names),):
        raise ValueError(
            f"the state has slots for {len(names)} parameters but counts {vector.shape}"
        )
    values = [vector[i] for i in range(len(names))] if host is None else host.tolist()
    return dict(zip(names, values, strict=True))


def init(
    opt: "PerArray",
    params: Tree,
    *,
    state: State | None = None,
    state_dtype: DType = None,
    compensate: bool = True,
    whole: bool = False,
) -> State:
    """Implement `Optimizer.init`. Without `whole`, `params` may be any part of a model."""
    model = Model.of(params)
    if whole:
        opt._check_model(model.names, model.params)
    old = assemble(0, {}, {}, {}, model.params) if state is None else state
    check_layout(old)
    old_counts = counts_by_name(old)
    counts, slots, residuals, scalars = {}, {}, {}, {}
    rules = opt._assign(model.names, model.params)
    for name, param, rule in zip(model.names, model.params, rules, strict=True):
        held = old["slots"].get(name)
        residual = old.get("residuals", {}).get(name)
        if residual is not None and compensate and residual.shape == param.shape:
            residuals[name] = residual
        if rule is None:
            if held is not None:  # frozen for now: it may thaw and go on
                slots[name], counts[name] = dict(held), old_counts[name]
            continue
        backend = check_parameter(name, param)
        form, setting = rule._split
        if setting not in scalars:
            scalars[setting] = setting.at(old["step"])
        with backend.untracked(), backend.on_device(param):
            fresh = new_slots(form, scalars[setting], backend, param)
            kept = _fitting(held or {}, fresh)
            if held is not None and (kept or not held or not fresh):
                counts[name] = old_counts[name]
            slots[name] = {
                key: _stored(name, param, x, state_dtype)
                for key, x in (_separate(form, backend, param, fresh) | kept).items()
            }
            if FLOATS[backend.dtype_name(param)] > 2:
                residuals.pop(name, None)
            elif compensate and name not in residuals:
                residuals[name] = backend.xp.zeros_like(param, dtype=backend.dtype("float32"))
    new = assemble(0, {}, slots, residuals, model.params)
    return new if state is None else new | _carried_counters(state, counts, new)


def _fitting(held: Slots, fresh: Slots) -> Slots:
    """Return the old slots that the rule still has. One of a wrong shape discredits them all."""
    common = {key: held[key] for key in fresh if key in held}
    fits = all(tuple(x.shape) == tuple(fresh[key].shape) for key, x in common.items())
    return common if fits else {}


def _separate(form: Form, backend: Backend, param: Array, slots: Slots) -> Slots:
    """Return new slots that share no memory with each other, the parameter or anything else."""
    if traced_slots(form, spec_of(param)[1], backend.working_dtype(param)) is None:
        return {key: owner(x, f"slot {key!r}").copy(x) for key, x in slots.items()}
    # The rule used only known functions, which return a new array or else their argument.
    separate: Slots = {}
    for key, x in slots.items():
        separate[key] = backend.result(x, [param, *separate.values()])
    return separate


def _stored(name: str, param: Array, slot: Array, state_dtype: DType) -> Array:
    backend = owner(slot, f"a slot of {parameter(name)}")
    dtype, shape = spec_of(slot)
    # A 0-d slot costs no memory, and is often a running product that needs its digits.
    if state_dtype is not None and dtype in FLOATS and (shape or not param.shape):
        return backend.astype(slot, _float_dtype(backend, state_dtype))
    return slot


def _float_dtype(backend: Backend, dtype: DType) -> DType:
    try:
        name = dtype if isinstance(dtype, str) else backend.name_of(dtype)
        if name in FLOATS:
            return backend.dtype(name)
    except (TypeError, AttributeError):
        pass
    raise TypeError(f"state_dtype must be a floating dtype of {backend.name}, found {dtype!r}")


def _carried_counters(old: State, counts: dict[str, Array], new: State) -> State:
    backend, names = backend_of(new["counts"]), sorted(new["slots"])
    assert backend is not None
    step = owner(old["step"], "state['step']").host_view(old["step"])
    if step is not None and all(type(count) is int for count in counts.values()):
        vector = np.array([counts.get(name, 0) for name in names], np.int32)
        like = new["counts"]
        return {
            "step": backend.counter(step.astype(np.int32), like),
            "counts": backend.counter(vector, like),
        }
    zero = backend.xp.zeros_like(old["step"])
    stacked = (
        backend.xp.stack([zero + counts.get(name, 0) for name in names]) if names else new["counts"]
    )
    return {"step": backend.copy(old["step"]), "counts": stacked}
