"""Whether a compiled cell's steps really take its path."""

import os
from collections.abc import Mapping

from xpoptim import Optimizer
from xpoptim._core.rule import is_made_of_rules
from xpoptim.conformance._checks import host_read
from xpoptim.conformance._trials import Trial, Verdict, blaming, failure, not_run
from xpoptim.host import Binding, Member, arrays


def left_eager(trial: Trial, subject: Optimizer) -> Mapping[str, str]:
    """Return the parameters that miss the cell's path, and why, of those that `subject` stands for.

    Raises:
        Verdict: A failure if one of them should have taken it, and "not run" if none can.
    """
    opt, cell = trial.opt, trial.cell
    if cell.path == "eager" or cell.library.compiles:
        return {}
    params, grads = cell.put(trial.problem.start), cell.put(trial.problem.grads[0])
    if not is_made_of_rules(opt):
        return dict.fromkeys(params, "it has a step of its own, whose path cannot be seen")
    with blaming(None, f"preparing the {cell.path} path raised "):
        found = (
            Binding(opt, params).find_routes([*params.values()], [*map(grads.get, params)]).items()
        )
    rules = {name: rule for name, (rule, _) in found if rule is not None}
    routes = {name: route for name, (_, route) in found if route is not None}
    eager = {name: reason for name, (path, reason) in routes.items() if path == "eager"}
    for name, reason in eager.items():
        traces = Member(name, params[name], rules[name]).why_untraceable() is None
        # jax.jit takes more than the kernels' tracer does: whatever reads no value.
        if traces or (cell.path == "jit" and _reads_no_value(trial)):
            raise failure(f"should be on the {cell.path} path, but is eager: {reason}", None, name)
    # On a GPU, torch falls back to its foreach calls, which would hide a broken kernel.
    asked = os.environ.get("XPOPTIM_FUSE") == "foreach"
    foreach = {name: why for name, (path, why) in routes.items() if path == "foreach" and not asked}
    for name, reason in foreach.items():
        if arrays.has_gpu_kernel(params[name]):
            raise failure(f"should be on the fused path, but is on {reason}", None, name)
    # A recording of Muon has AdamW for the biases, and neither's cell is about the other.
    kinds = set(map(type, subject._walk()))
    own = [name for name in routes if kinds.intersection(map(type, rules[name]._walk()))]
    own = own or list(routes)
    if own and eager.keys() >= set(own):
        raise not_run(f"no {cell.path} path: {eager[own[0]]}")
    return {name: reason for name, reason in (eager | foreach).items() if name in own}


def _reads_no_value(trial: Trial) -> bool:
    try:
        host_read(trial)
    except Verdict:
        return False
    return True
