"""Telling a user which path each parameter takes."""

from typing import Any

from xpoptim import _host
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import Rule, is_made_of_rules
from xpoptim._rules.wrappers import Around
from xpoptim._util.messages import type_name
from xpoptim._util.typing import State, Tree


def explain(
    opt: Any,
    params: Tree = None,
    grads: Tree = None,
    state: State | None = None,
    *,
    inplace: bool = True,
) -> str:
    """Return text that says which path each parameter takes in a step, and why. No step is taken.

    Args:
        opt: An optimizer, or what an adapter has made of one.
        params: The parameters as `opt` takes them. Those of torch, Keras and MindSpore's
            optimizers need not be given.
        grads: By default, gradients are taken to be laid out like their parameters.
        state: By default, a new state is made for the purpose.
        inplace: Whether to explain an in-place step or a pure one. An adapter has its own way.

    >>> import numpy as np, xpoptim as xo
    >>> print(xo.explain(xo.Adam(), {"w": np.ones((4, 3)), "b": np.ones(6)[::2]}))
    w  Adam  fused: one compiled CPU kernel, 1 pass over memory
    b  Adam  eager: parameter 'b' is a strided view
    """
    hosted = _hosted(opt, params, inplace)
    if not is_made_of_rules(hosted.opt):
        return f"{type(hosted.opt).__name__} takes the whole model through a step of its own"
    rows = []
    for name, (rule, route) in _host.routes(hosted, grads, state).items():
        idle = "frozen" if rule is None else "skipped: its gradient is None"
        path = idle if route is None else ": ".join(route)
        rows.append((name or "(array)", "-" if rule is None else _name_of(rule), path))
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    return "\n".join(f"{name:{widths[0]}}  {rule:{widths[1]}}  {path}" for name, rule, path in rows)


def _hosted(opt: Any, params: Tree, inplace: bool) -> _host.Hosted:
    owner = getattr(getattr(opt, "update", None), "__self__", opt)  # optax's is a pair of methods
    if isinstance(opt, Optimizer):
        hosted = _host.Hosted(opt, params, mode="inplace" if inplace else "pure")
    elif hasattr(owner, "_hosted"):
        hosted = owner._hosted(params)
    else:
        raise TypeError(
            f"explain needs an optimizer of xpoptim or of an adapter, found {type_name(opt)}"
        )
    if params is None and not hosted.params:
        raise TypeError(f"explain needs the parameters for this {type(opt).__name__}")
    return hosted


def _name_of(rule: Rule) -> str:
    return type(rule).__name__ + (f"({_name_of(rule.inner)})" if isinstance(rule, Around) else "")
