"""The weights to evaluate, for one parameter: what `eval_params` and every host go through."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from xpoptim._backends import require_array
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._core.complex import from_pairs, viewed
from xpoptim._core.template import Template
from xpoptim._ir.formula import advance
from xpoptim._state.layout import Record
from xpoptim._state.records import recode_slots
from xpoptim._state.schema import fit, schema
from xpoptim._state.storage import USUAL
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array, Namespace, Spec

_RESULT = "the weights of eval_param"


def _as_floats(param: Array, slot: Spec, wide: bool) -> str:
    return "float32" if slot[0] == "int8" else slot[0]


def evaluated(rule: Any, name: str, param: Array, record: Record | None, step: Array) -> Array:
    """Return a new array with what a rule's `eval_param` gives after `step` steps."""
    rule, real = viewed(rule, name, param)
    weights = _evaluated(rule._template, name, real, record, step)
    return weights if real is param else from_pairs(weights)


def _evaluated(
    template: Template, name: str, param: Array, record: Record | None, step: Array
) -> Array:
    # Schedules stand where the last update left them, since that is what made the weights.
    counter = require_array(step, "state['step']").xp
    last = counter.asarray(step - counter.astype(counter.asarray(step > 0), step.dtype))
    formula, backend = template.at(last), require_array(param, parameter(name))
    record = fit(wanted := schema(formula, name, param), name, record)
    slots = recode_slots(wanted, param, record.slots, _as_floats, lambda x, dtype: x)

    # As one more slot of an update that changes nothing, it gets a step's casts and checks.
    def fill(scalars: Iterator[Any]) -> Any:
        rule = formula.fill(scalars)

        def update(xp: Namespace, param: Array, grad: Array, t: Array, /, **slots: Any) -> Any:
            own = {slot: slots[slot] for slot in wanted.slots}
            return xp.number(0.0), slots | {_RESULT: rule.eval_param(xp, param, t, **own)}

        return SimpleNamespace(update=update)

    arrays = [param, param, param, *(slots[slot] for slot in wanted.slots)]
    arrays += [] if record.residual is None else [USUAL.residual(param, record.residual)]
    with np.errstate(all="ignore"), backend.on_device(param), backend.exact(param):
        xp = EagerNamespace(backend, param, backend.working_dtype(param))
        *scalars, t = map(xp.number, (*formula.scalars, record.updates))
        given, names = list(map(xp.hand_over, arrays)), (_RESULT, *wanted.slots)
        given[2] = xp.hand_over(xp.astype(given[2], xp.working))  # so it is not rounded at random
        new = advance(formula._replace(fill=fill), xp, scalars, t, names, given, False)
        return backend.copy(xp.array(xp.astype(new[1], param.dtype)))
