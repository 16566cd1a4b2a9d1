"""Telling a user which path each parameter takes."""

from xpoptim import _host
from xpoptim._messages import type_name
from xpoptim._model import Model
from xpoptim._optimizer import Optimizer
from xpoptim._rule import Rule, is_made_of_rules
from xpoptim._rules.wrappers import Around
from xpoptim._typing import State, Tree


def explain(
    opt: Optimizer,
    params: Tree,
    grads: Tree = None,
    state: State | None = None,
    *,
    inplace: bool = True,
) -> str:
    """Return text that says which path each parameter takes in a step, and why. No step is taken.

    Args:
        grads: By default, gradients are taken to be laid out like their parameters.
        state: By default, a new state is made for the purpose.
        inplace: Whether to explain an in-place step or a pure one.

    >>> import numpy as np, xpoptim as xo
    >>> print(xo.explain(xo.Adam(), {"w": np.ones((4, 3)), "b": np.ones(6)[::2]}))
    w  Adam  fused: one compiled CPU kernel, 1 pass over memory
    b  Adam  eager: parameter 'b' is a strided view
    """
    if not isinstance(opt, Optimizer):
        raise TypeError(f"explain needs an optimizer first, found {type_name(opt)}")
    if not is_made_of_rules(opt):
        return f"{type(opt).__name__} takes the whole model through a step of its own"
    model = Model.of(params)
    grads = model.params if grads is None else model.gradients(grads)
    state = opt.init(params) if state is None else state
    routes = _host.routes(opt, model.by_name(), grads, state, "inplace" if inplace else "pure")
    rows = []
    for name, rule in zip(model.names, opt._assign(model.names, model.params), strict=True):
        route = routes.get(name)
        idle = "frozen" if rule is None else "skipped: its gradient is None"
        path = idle if route is None else ": ".join(route)
        rows.append((name or "(array)", "-" if rule is None else _name_of(rule), path))
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    return "\n".join(f"{name:{widths[0]}}  {rule:{widths[1]}}  {path}" for name, rule, path in rows)


def _name_of(rule: Rule) -> str:
    return type(rule).__name__ + (f"({_name_of(rule.inner)})" if isinstance(rule, Around) else "")
