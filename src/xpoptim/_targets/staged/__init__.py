"""A rule that calls the array library: parameters of one shape go through those calls as a stack.

What comes before the calls is one kernel, which writes the stacks. What comes after is another,
which writes the parameters. Elementwise work between two calls is a kernel too.
Where there are no kernels, all of it is done on stacks.
"""

from xpoptim._targets import job as jobs
from xpoptim._targets import refusals
from xpoptim._targets.job import Job, Leaf, Refusal, Route
from xpoptim._targets.staged.runner import Staged, find_maker

_NO_KERNEL = Refusal("it needs a kernel, and there is none", is_routine=True)


def route(leaf: Leaf, job: Job) -> Route | Refusal:
    # The CUDA kernel reads counts that are on the device, as they are for a CUDA graph.
    may_be_cuda = "cuda" in leaf.backend.targets(leaf.take(job))
    refused = refusal(leaf, job, reads_counts=may_be_cuda)
    if refused and not refused.is_routine:
        return refused
    # Only a kernel can work on bits. Here it gets row-major copies, whatever the layout.
    graph = leaf.traced
    if refused and not (graph.has_integers and graph.is_plain):
        return refused
    make = find_maker(leaf, job, job.arrays[leaf.index], "axes")
    if make is None and not job.counts_on_cpu:
        return refusals.graph_refusal(leaf, job) or _NO_KERNEL
    if graph.has_integers and (make is None or refusals.block_refusal(leaf, job)):
        return refusals.block_refusal(leaf, job) or _NO_KERNEL
    if graph.is_plain and not graph.has_integers and make is not None:
        return Refusal("the kernel has refused its layout", is_routine=True)
    shapes = tuple(tuple(x.shape) for x in leaf.take(job))
    how = "a kernel on row-major copies" if graph.is_plain and make else summary(make)
    return Route(Staged, "staged", how, (jobs.kernel_of(leaf, job), shapes))


def refusal(leaf: Leaf, job: Job, reads_counts: bool = False) -> Refusal | None:
    has_counts = reads_counts or job.counts_on_cpu
    on_device = "cpu" not in leaf.backend.targets(leaf.take(job)) and has_counts
    if refused := refusals.graph_refusal(leaf, job, on_device):
        return refused
    is_simple = leaf.traced.is_plain and not refusals.broadcast_refusal(leaf, job)
    if is_simple or "cond" in leaf.traced.ops:
        return Refusal("it needs no stacks, or it branches", is_routine=True)
    return None


def summary(make: object) -> str:
    return "library calls on stacks of equal shapes" + ", between kernels" * (make is not None)
