"""Where one of our optimizers goes on a problem."""

from contextlib import suppress
from typing import Any

import numpy as np

import xpoptim as xo
from xpoptim._rules.shared import clip_factor
from xpoptim.conformance._backends import REFERENCE, Values
from xpoptim.conformance._foreign.experiments import stack
from xpoptim.conformance._trials import Problem, follow


def follow_fully(opt: xo.Optimizer, problem: Problem) -> dict[str, Values]:
    """Return the path of each parameter that `opt` takes, as a user's own run would go."""
    names = []
    for name, start in problem.start.items():
        with suppress(ValueError):  # as Muon refuses a vector
            opt.init({name: start})
            names.append(name)
    grads = [{name: step[name] for name in names} for step in problem.grads]
    return stack(follow(opt, REFERENCE, Problem({k: problem.start[k] for k in names}, grads)))


def follow_quickly(opt: Any, problem: Problem) -> dict[str, Values] | None:
    """Do the same in a tenth of the time, by calling `update` on bare NumPy.

    This only steers the search: a verdict comes from `follow_fully`.

    Returns:
        None for a rule that needs the engine, as for a sum over the model.
    """
    grads: Any = problem.grads
    if isinstance(opt, xo.Clipped):
        norms = [np.sqrt(sum(np.vdot(g, g) for g in step.values())) for step in grads]
        factors = clip_factor(np, np.array(norms), opt.max_norm)
        grads = [{k: f * g for k, g in x.items()} for f, x in zip(factors, grads, strict=True)]
        opt = opt.inner
    steps = range(len(grads) if opt._template.constant is None else 1)
    rules = [x.fill(map(np.float64, x.scalars)) for x in map(opt._template.at, steps)]
    paths = {}
    try:
        for name, param in problem.start.items():
            try:
                slots, path = rules[0].slots(np, param), []
            except ValueError:  # it refuses this shape
                continue
            for step, given in enumerate(grads):
                update = rules[step % len(rules)].update
                change, slots = update(np, param, given[name], np.float64(step + 1), **slots)
                path.append(param := param + change)
            paths[name] = np.stack(path)
    except (AttributeError, TypeError, ValueError):
        return None
    return paths or None
