"""One compiled kernel for many parameters in CPU memory: LLVM IR, compiled with llvmlite."""

import importlib
from functools import cache, partial

from xpoptim._targets import job as jobs
from xpoptim._targets import refusals
from xpoptim._targets.cpu.batch import Batch
from xpoptim._targets.job import Job, Leaf, Refusal, Route
from xpoptim._targets.kernel import Kernel, in_memory_order

__all__ = ["Batch"]


def route(leaf: Leaf, job: Job) -> Route | Refusal:
    if refused := refusal(leaf, job) or refusals.layout_refusal(leaf, job):
        return refused
    batch = jobs.kernel_of(leaf, job, in_memory_order(leaf, job)[0].graph)
    return Route(_build, "fused", summary(leaf), batch, mixes_formulas=True)


def refusal(leaf: Leaf, job: Job) -> Refusal | None:
    """Refuse a leaf that the kernel cannot take, whatever its layout."""
    if job.fuse == "foreach" and "foreach" in leaf.backend.targets(leaf.take(job)):
        return refusals.graph_refusal(leaf, job) or Refusal("XPOPTIM_FUSE is foreach")
    if refused := refusals.kernel_refusal(leaf, job):
        return refused
    if reason := missing_compiler():
        return Refusal(reason)
    return None


def summary(leaf: Leaf) -> str:
    return f"one compiled CPU kernel, {jobs.passes_of(leaf)} over memory"


@cache
def missing_compiler() -> str | None:
    try:
        importlib.import_module("llvmlite.binding")
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be loaded ({error})"
    return None


_build = partial(Kernel, Batch)
