"""The ways to update validated parameters.

A target is a module here with a function `route(leaf, job)`, which returns a `Route` or a
`Refusal`. A backend lists its targets. The first that does not refuse wins, and what all refuse
runs eagerly. No target knows an optimizer.
"""

import importlib

from xpoptim._targets.eager import eagerly
from xpoptim._targets.job import Job, Leaf, Refusal, Route


def choose(leaf: Leaf, job: Job) -> Route | None:
    """Return the route of a leaf, or None if its sparse gradient should be made dense first."""
    sparse = job.sparse.get(leaf.index)
    refused = None  # the last refusal that is worth telling
    for name in leaf.backend.targets(leaf.take(job)):
        target = importlib.import_module(f"{__name__}.{name}")
        if sparse is not None and not getattr(target, "SEES_SPARSE", False):
            continue
        answer: Route | Refusal = target.route(leaf, job)
        if isinstance(answer, Route):
            if refused is not None and _is_fallback(answer, leaf):
                return answer._replace(reason=f"{answer.reason}, since {refused.reason}")
            return answer
        if not answer.is_routine:
            refused = answer

    if sparse is not None:
        if sparse.lazy:
            return eagerly("a lazy step, masked to the rows that the gradient lists")
        return None
    if refused is not None:
        return eagerly(refused.reason)
    return eagerly(f"there is no kernel for {leaf.backend.name} arrays")


def _is_fallback(route: Route, leaf: Leaf) -> bool:
    """Tell whether one kernel would have been quicker, had it not refused."""
    return route.path == "foreach" or (route.path == "staged" and leaf.traced.is_plain)
