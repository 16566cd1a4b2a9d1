"""Finding the kernel generator for a device, for targets that choose the arrays themselves."""

from collections.abc import Callable, Iterable
from functools import partial

from xpoptim._ir.constants import Lifted
from xpoptim._targets import cpu, cuda
from xpoptim._targets.job import Job, Leaf
from xpoptim._targets.kernel import Batch
from xpoptim._util.typing import Array


def batch_maker(
    leaf: Leaf, job: Job, like: Array, graphs: Iterable[Lifted]
) -> Callable[..., Batch] | None:
    """Return what compiles all of `graphs` for arrays beside `like`, if anything can."""
    backend, name = leaf.backend, job.formula(leaf).name
    targets = backend.targets([like])
    if job.fuse == "foreach" and "foreach" in targets:
        return None
    if "cpu" in targets:
        return None if cpu.missing_compiler() else cpu.Batch
    if cuda.missing(backend, like) or any(
        cuda.probe.verdict(x, name, backend, like) for x in graphs
    ):
        return None
    return partial(cuda.Batch, backend.gpu(like))  # type: ignore[arg-type]
