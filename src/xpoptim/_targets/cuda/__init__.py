"""torch and CuPy on an NVIDIA GPU: generated CUDA C++, with many tensors in each launch."""

import importlib
import warnings
from functools import cache, partial
from typing import Any

from xpoptim._backends import Backend
from xpoptim._targets import job as jobs
from xpoptim._targets import refusals
from xpoptim._targets.cuda import probe
from xpoptim._targets.cuda.batch import Batch
from xpoptim._targets.job import Job, Leaf, Refusal, Route
from xpoptim._targets.kernel import Kernel, in_memory_order
from xpoptim._util.typing import Array

__all__ = ["Batch", "probe"]

_BINDINGS = "cuda-bindings>=12.9,<14"  # as in the extra for torch


def route(leaf: Leaf, job: Job) -> Route | Refusal:
    backend, param = leaf.backend, job.arrays[leaf.index]
    if refused := refusals.kernel_refusal(leaf, job, on_device=True):
        return refused
    if job.fuse == "foreach" and "foreach" in backend.targets([param]):
        return Refusal("XPOPTIM_FUSE is foreach")
    if reason := missing(backend, param):
        return Refusal(reason)
    if refused := refusals.layout_refusal(leaf, job):
        return refused
    lifted = in_memory_order(leaf, job)[0]
    if reason := probe.verdict(lifted, job.formula(leaf).name, backend, param):
        return Refusal(reason)
    batch = jobs.kernel_of(leaf, job, lifted.graph)
    return Route(_builder(backend.gpu(param)), "fused", summary(leaf), batch)


def summary(leaf: Leaf) -> str:
    return f"one CUDA kernel for many tensors, {jobs.passes_of(leaf)} over memory"


def missing(backend: Backend, like: Array) -> str | None:
    """Say why no kernel can run where `like` is, if none can."""
    gpu = backend.gpu(like)
    return gpu if isinstance(gpu, str) else _missing_on(gpu)


@cache
def _missing_on(gpu: int) -> str | None:
    """The cache makes the warning come once, however many optimizers and tensors ask."""
    reason: str | None
    try:
        reason = importlib.import_module(f"{__name__}.driver").too_old_or_new(gpu)
    except ImportError as error:
        reason = f'the CUDA kernel needs cuda-bindings ({error}). Run: pip install "{_BINDINGS}"'
    except (OSError, RuntimeError) as error:
        reason = f"the CUDA kernel cannot reach NVIDIA's driver ({error})"
    if reason:
        warnings.warn(f"xpoptim takes a slower path: {reason}", RuntimeWarning, stacklevel=2)
    return reason


@cache
def _builder(gpu: int) -> Any:
    return partial(Kernel, partial(Batch, gpu))  # equal routes need the very same function
