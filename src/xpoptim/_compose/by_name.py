"""One optimizer that gives each parameter a rule that has already been chosen for it."""

import glob
from collections.abc import Mapping
from typing import Any

from xpoptim._compose.clipping import Clipped
from xpoptim._compose.groups import AS_GIVEN, Groups
from xpoptim._compose.guarded import Guarded
from xpoptim._compose.monitored import Monitored
from xpoptim._compose.wrapper import Wrapper
from xpoptim._core.optimizer import Optimizer


def assign_by_name(
    source: Any, rules: Mapping[str, Optimizer | None], first: Optimizer | None = None
) -> Optimizer | None:
    """Return an optimizer with these rules, in the `Clipped` and `Guarded` of `source`.

    There is none if `source` clips anywhere but around the whole model.

    Args:
        first: For what `for_model` has made, the optimizer whose rate the others follow.
    """
    around = []  # what spans the model, and so is in no parameter's rule
    while isinstance(source, Wrapper):
        if isinstance(source, Clipped | Guarded):
            around.append(source)
        elif source._guard is None and not isinstance(source, Monitored):
            break
        source = source.inner
    if any(isinstance(member, Clipped) for member in source._walk()):
        return None
    opt = next(iter(rules.values()))
    if opt is None or any(rule != opt for rule in rules.values()):
        # With no default, a name that changes on the way raises, and gets no wrong rule.
        members = {glob.escape(name): rule for name, rule in rules.items()}
        opt = Groups({AS_GIVEN: first} | members, require_match=False) if first else Groups(members)
    for wrapper in reversed(around):
        opt = wrapper._with({"inner": opt})
    return opt
