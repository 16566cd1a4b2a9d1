"""One compiled kernel for many parameters in host memory: LLVM IR, compiled with llvmlite."""

import importlib
from array import array
from collections.abc import Sequence
from functools import cache

import numpy as np

from xpoptim._lists import picker
from xpoptim._targets import job as jobs
from xpoptim._targets.cpu.batch import Batch
from xpoptim._targets.job import Commit, Job, Leaf, Route, Runner


def route(leaf: Leaf, job: Job) -> Route | str:
    if reason := refusal(leaf, job) or jobs.layout_refusal(leaf, job):
        return reason
    return Route(Kernel, "fused", summary(leaf), jobs.kernel_of(leaf, job))


def refusal(leaf: Leaf, job: Job) -> str | None:
    """Say why the kernel cannot take a leaf, whatever its layout."""
    if job.fuse == "foreach" and "foreach" in leaf.backend.targets(leaf.take(job)):
        return jobs.graph_refusal(leaf, job) or "XPOPTIM_FUSE is foreach"
    return jobs.graph_refusal(leaf, job) or missing_compiler()


def summary(leaf: Leaf) -> str:
    return f"one compiled CPU kernel, {jobs.passes_of(leaf)} over memory"


@cache
def missing_compiler() -> str | None:
    try:
        importlib.import_module("llvmlite.binding")
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be loaded ({error})"
    return None


class Kernel(Batch, Runner):
    """The leaves share a backend, a formula and a graph. Each one's arrays share a dense layout."""

    def __init__(self, leaves: Sequence[Leaf], job: Job) -> None:
        table = jobs.joined([leaf.row for leaf in leaves], 2 + len(leaves[0].arrays))
        written = table.take([2, *range(4, table.shape[1])], axis=1)
        targets = job.places[written]
        if not job.inplace:  # the new arrays' addresses follow the job's own
            targets = job.places.max() + 1 + np.arange(written.size).reshape(written.shape)
        super().__init__(
            leaves[0].traced, table[:, 1], job.places[table[:, 2:]], targets, leaves[0].backend
        )
        self._formula, self._counts = job.choices[leaves[0].index], table[:, 0].copy()
        self._written: list[int] = written.ravel().tolist()
        self._pick_written = picker(self._written)

    def prepare(self, job: Job) -> Commit:
        backend, inplace = self._backend, job.mode == "inplace"
        written, located = self._pick_written(job.arrays), job.addresses
        if not inplace:
            written = tuple(map(backend.empty_like, written))
            located += array("Q", backend.addresses(written)).tobytes()
        scalars, t = job.formulas[self._formula].scalars, job.counts[self._counts]
        write = self.start(scalars, t, located, (job.arrays, written))

        def commit() -> None:
            if inplace:
                backend.mark_written(written)
            else:
                job.results.update(zip(self._written, written, strict=True))
            write()

        return commit
