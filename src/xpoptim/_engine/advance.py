"""One parameter's update, with its precision handling: the same code traced and run eagerly."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from xpoptim._backends import FLOATS, Backend
from xpoptim._compiler.graph import Graph
from xpoptim._compiler.trace import ImpureRuleError, Tracer, UntraceableError
from xpoptim._engine.form import Form
from xpoptim._engine.namespace import EagerNamespace
from xpoptim._messages import type_name
from xpoptim._typing import Array, Namespace, Shape, Slots

if TYPE_CHECKING:
    from xpoptim._rule import Rule

Spec = tuple[str, Shape]
"""An array's dtype and shape."""


def advance(
    rule: "Rule",
    xp: Namespace,
    t: Any,
    slot_names: Sequence[str],
    arrays: Sequence[Any],
    additive: bool,
) -> list[Any]:
    """Return the new parameter, slots and residual.

    Args:
        arrays: The parameter, its gradient, its slots, and its residual if it has one.
        additive: Return the change in place of the new parameter.
    """
    param, grad, *stored = arrays
    residual = stored.pop() if len(stored) > len(slot_names) else None
    weight = xp.astype(param, xp.working)
    if residual is not None:
        # A true residual rounds away. One that does not is from before the parameter was
        # overwritten by someone else, or is the NaN of an infinite element.
        exact = weight + xp.astype(residual, xp.working)
        rounded = xp.astype(xp.pin(xp.astype(exact, param.dtype)), xp.working)
        weight = xp.where(rounded == weight, exact, weight)

    def widened(slot: Any) -> Any:
        narrower = FLOATS.get(xp.dtype_name(slot), 8) < FLOATS[xp.dtype_name(weight)]
        return xp.hand_over(xp.astype(slot, xp.working) if narrower else slot)

    slots = dict(zip(slot_names, map(widened, stored), strict=True))
    grad = xp.hand_over(xp.astype(grad, xp.working))
    change, slots = _checked(rule, rule.update(xp, xp.hand_over(weight), grad, t, **slots), slots)
    if tuple(getattr(change, "shape", ())) not in (tuple(param.shape), ()):
        raise ValueError(_misfit(rule, "a change", change, param))

    exact = (xp.zeros_like(weight) if additive else weight) + xp.astype(change, xp.working)
    results = [xp.astype(exact, param.dtype)]
    for name, old in zip(slot_names, stored, strict=True):
        if tuple(getattr(slots[name], "shape", ())) != tuple(old.shape):
            raise ValueError(_misfit(rule, f"slot {name!r}", slots[name], old))
        results.append(xp.astype(slots[name], old.dtype))
    if residual is not None:
        results[0] = xp.pin(results[0])
        results.append(xp.astype(exact - xp.astype(results[0], xp.working), residual.dtype))
    return results


def _checked(rule: "Rule", result: Any, given: Slots) -> tuple[Any, Slots]:
    owner = f"{type(rule).__name__}.update"
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise TypeError(f"{owner} must return (change, dict of slots), found {type_name(result)}")
    if result[1].keys() != given.keys():
        raise ValueError(f"{owner} returned the slots {list(result[1])}, expected {list(given)}")
    return result


def _misfit(rule: "Rule", what: str, found: Any, expected: Any) -> str:
    shapes = f"{tuple(getattr(found, 'shape', ()))}, expected {tuple(expected.shape)}"
    return f"{type(rule).__name__}.update returned {what} of shape {shapes}"


def new_slots(form: Form, scalars: Sequence[Any], backend: Backend, param: Array) -> Slots:
    """Run a rule's `slots`. The arrays that come back may alias each other or `param`."""
    xp = EagerNamespace(backend, param, backend.working_dtype(param))
    rule = form.bind(map(xp.number, scalars))
    slots = rule.slots(xp, xp.hand_over(xp.astype(param, xp.working)))
    if not isinstance(slots, dict) or not all(isinstance(name, str) for name in slots):
        raise TypeError(f"{form.kind.__name__}.slots must return a dict of arrays by name")
    return {name: xp.array(slot) for name, slot in slots.items()}


@lru_cache(maxsize=4096)
def traced_slots(form: Form, shape: Shape, working: str) -> dict[str, Spec] | None:
    """Find the slots of a rule without allocating them, or return None."""
    xp = Tracer(shape, working, form.size)
    try:
        slots = form.bind(iter(xp.scalars)).slots(xp, xp.array(0, working, shape))
        return {name: (slot.dtype, slot.shape) for name, slot in slots.items()}
    except Exception:  # running it for real either works or raises the error that helps
        return None


@lru_cache(maxsize=4096)
def traced(
    form: Form, slot_names: tuple[str, ...], specs: tuple[Spec, ...], additive: bool = False
) -> Graph | str:
    """Return the graph of `advance` for arrays like `specs`, or the reason why there is none."""
    dtype, shape = specs[0]
    xp = Tracer(shape, "float64" if dtype == "float64" else "float32", form.size)
    try:
        arrays = [xp.array(position, *spec) for position, spec in enumerate(specs)]
        results = advance(form.bind(iter(xp.scalars)), xp, xp.t, slot_names, arrays, additive)
        return xp.graph(zip([arrays[0], *arrays[2:]], results, strict=True))
    except ImpureRuleError as error:
        raise ImpureRuleError(f"{form.kind.__name__}.{error}") from None
    except UntraceableError as error:
        return f"{form.kind.__name__} {error}"
    except Exception as error:
        return f"tracing {form.kind.__name__} raised {error!r}"
