"""The ways to update validated parameters.

A target is a module here with a function `route(leaf, job)`, which returns a `Route`, or else says
why it refuses: "" if the leaf is simply none of its business. A backend lists its targets. The
first that does not refuse wins, and what all refuse runs eagerly. No target knows an optimizer.
"""

import importlib

from xpoptim._targets.eager import eagerly
from xpoptim._targets.job import Job, Leaf, Route


def choose(leaf: Leaf, job: Job) -> Route | None:
    """Return the route of a leaf, or None if its sparse gradient should be made dense first."""
    refused, sparse = "", job.sparse.get(leaf.index)
    for name in leaf.backend.targets(leaf.take(job)):
        target = importlib.import_module(f"{__name__}.{name}")
        if sparse is None or getattr(target, "SEES_SPARSE", False):
            if isinstance(found := target.route(leaf, job), Route):
                is_plain = found.path == "staged" and leaf.traced.is_plain
                is_fallback = (found.path == "foreach" or is_plain) and refused
                return (
                    found._replace(reason=f"{found.reason}, since {refused}")
                    if is_fallback
                    else found
                )
            refused = found or refused
    if sparse is None:
        return eagerly(refused or f"there is no kernel for {leaf.backend.name} arrays")
    masked = eagerly("a lazy step, masked to the rows that the gradient lists")
    return masked if sparse.lazy else None
