"""torch and CuPy on an NVIDIA GPU: generated CUDA C++, with many tensors in each launch."""

import importlib
from functools import cache, partial
from typing import Any

from xpoptim._backends import Backend
from xpoptim._targets import job as jobs
from xpoptim._targets.cuda import probe
from xpoptim._targets.cuda.batch import Batch
from xpoptim._targets.job import Job, Leaf, Route
from xpoptim._targets.kernel import Kernel
from xpoptim._typing import Array

__all__ = ["Batch", "probe"]


def route(leaf: Leaf, job: Job) -> Route | str:
    if reason := refusal(leaf, job) or jobs.layout_refusal(leaf, job):
        return reason
    build = _builder(leaf.backend.gpu(job.arrays[leaf.index]))
    return Route(build, "fused", summary(leaf), jobs.kernel_of(leaf, job))


def refusal(leaf: Leaf, job: Job) -> str | None:
    """Say why the kernel cannot take a leaf, whatever its layout."""
    backend, param = leaf.backend, job.arrays[leaf.index]
    if reason := jobs.kernel_refusal(leaf, job, on_device=True):
        return reason
    if job.fuse == "foreach" and "foreach" in backend.targets([param]):
        return "XPOPTIM_FUSE is foreach"
    return missing(backend, param) or probe.verdict(
        leaf.traced, job.formula(leaf).name, backend, param
    )


def summary(leaf: Leaf) -> str:
    return f"one CUDA kernel for many tensors, {jobs.passes_of(leaf)} over memory"


def missing(backend: Backend, like: Array) -> str | None:
    """Say why no kernel can run where `like` is, if none can."""
    gpu = backend.gpu(like)
    return gpu if isinstance(gpu, str) else _missing_on(gpu)


@cache
def _missing_on(gpu: int) -> str | None:
    try:
        reason: str | None = importlib.import_module(f"{__name__}.driver").too_old_or_new(gpu)
    except (ImportError, OSError, RuntimeError) as error:
        return f"the CUDA kernel needs cuda-bindings, NVRTC and a driver ({error})"
    return reason


@cache
def _builder(gpu: int) -> Any:
    return partial(Kernel, partial(Batch, gpu))  # equal routes need the very same function
