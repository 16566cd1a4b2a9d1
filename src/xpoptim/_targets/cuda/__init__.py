"""CuPy: one fused launch for each tensor and pass."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import cupy
import numpy as np

from xpoptim._backends import NUMPY
from xpoptim._backends.cupy import CUPY
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir.graph import REDUCTIONS, Graph
from xpoptim._ir.passes import Pass
from xpoptim._ir.trace import UntraceableError
from xpoptim._targets import job as jobs
from xpoptim._targets.cuda import emit
from xpoptim._targets.device import Columns, DeviceRunner, Uniforms
from xpoptim._targets.job import Job, Leaf, Route
from xpoptim._typing import Array

_PER_LANE = 32  # elements that a thread folds, until a tensor has the most lanes
_MOST_LANES = 1 << 17
_ROW = 256  # partial results are folded in rows of this many, and then the rows by tensor


def route(leaf: Leaf, job: Job) -> Route | str:
    if reason := jobs.graph_refusal(leaf, job) or jobs.layout_refusal(leaf, job):
        return reason
    summary = f"one CUDA launch per tensor and pass, {jobs.passes_of(leaf)} over memory"
    return Route(probed, "fused", summary, jobs.kernel_of(leaf, job))


def probed(leaves: Sequence[Leaf], job: Job) -> "Launches":
    """Return the runner, if its kernels give the right numbers on this device."""
    verdict = _verdict(leaves[0].traced, job.arrays[leaves[0].index].device.id)
    if not verdict:
        verdict.append(_probe(leaves[0], job))
    if verdict[0] is not None:
        raise UntraceableError(verdict[0])
    return Launches(leaves, job)


@lru_cache(maxsize=256)
def _verdict(graph: Graph, device: int) -> list[str | None]:
    """Return the cell that keeps the result of a probe."""
    return []


@lru_cache(maxsize=256)
def _kernel(graph: Graph, work: Pass) -> tuple[emit.Source, Any]:
    source = emit.emit(graph, work)
    text = (source.in_params, source.out_params, source.operation)
    return source, cupy.ElementwiseKernel(*text, "xpoptim_step", options=emit.OPTIONS)


class Launches(DeviceRunner):
    """Each leaf's arrays share a dense layout, so a kernel sees them all as flat vectors."""

    def __init__(self, leaves: Sequence[Leaf], job: Job) -> None:
        super().__init__(leaves, job)
        self._kernels = {work: _kernel(self.graph, work) for work in self.passes}
        self._axes = [_slowest_first(job.arrays[leaf.index]) for leaf in leaves]
        lanes = np.minimum(-(-self.sizes // _PER_LANE), _MOST_LANES)
        rows = -(-lanes // _ROW)
        starts, self._rows = rows.cumsum() - rows, int(rows.sum())
        self._spans = np.stack([self.sizes, lanes, starts * _ROW], axis=1).tolist()
        # The rows of each tensor, padded with one more row that keeps the reduction's identity.
        offsets = np.arange(max(rows.max(), 1))
        self._rows_of = np.where(offsets < rows[:, None], starts[:, None] + offsets, self._rows)

    def _flat(self, column: list[Array]) -> list[Array]:
        pairs = zip(column, self._axes, strict=True)
        return [(x.transpose(axes) if axes and x.ndim else x).ravel() for x, axes in pairs]

    def _inputs(self, source: emit.Source, flat: Columns, uniforms: Uniforms) -> list[list[Any]]:
        """Return the leading arguments of each tensor's launch."""
        vectors = [uniforms.vector(node, "float64") for node in source.vectors]
        scalars = [
            [uniforms.number(node, dtype, cohort) for node, dtype in source.scalars]
            for cohort in range(uniforms.cohort_count)
        ]
        return [
            [*(flat[array][i] for array in source.arrays), *scalars[cohort], *vectors, i]
            for i, cohort in enumerate(uniforms.cohorts.tolist())
        ]

    def _reduce(self, work: Pass, sources: Columns, uniforms: Uniforms) -> list[Array]:
        source, kernel = self._kernels[work]
        ops = [self.graph.nodes[node].op for node in work.reductions]
        partials = [cupy.full((self._rows + 1) * _ROW, REDUCTIONS[op][1], "float64") for op in ops]
        flat = {array: self._flat(sources[array]) for array in source.arrays}
        launches = zip(self._inputs(source, flat, uniforms), self._spans, strict=True)
        for inputs, (count, lanes, first) in launches:
            if count:
                kernel(*inputs, count, lanes, first, *partials, size=lanes)
        rows_of = cupy.asarray(self._rows_of)
        folds = (getattr(cupy, op) for op in ops)
        return [
            fold(fold(x.reshape(-1, _ROW), axis=1)[rows_of], axis=1)
            for fold, x in zip(folds, partials, strict=True)
        ]

    def _write(self, work: Pass, sources: Columns, targets: Columns, uniforms: Uniforms) -> None:
        source, kernel = self._kernels[work]
        flat = {array: self._flat(sources[array]) for array in source.arrays}
        outputs = [
            flat[array] if column is sources[array] and array in flat else self._flat(column)
            for array, column in targets.items()
        ]
        for i, inputs in enumerate(self._inputs(source, flat, uniforms)):
            if self.sizes[i]:
                kernel(*inputs, *(column[i] for column in outputs))
                continue
            for array, node in self.graph.outputs:  # no thread would run to write its 0-d slots
                if not self.graph.nodes[node].axes:
                    targets[array][i][...] = uniforms.vector(node, "float64")[i]


def _slowest_first(x: Array) -> list[int] | None:
    """Return the axes in the order that makes `x` C-contiguous, or None if it is so already."""
    return None if x.flags.c_contiguous else sorted(range(x.ndim), key=lambda a: -x.strides[a])


_PROBE_SIZES = (1000, 7)
_PROBE_COUNT = 3


def _probe(leaf: Leaf, job: Job) -> str | None:
    """Compare the kernels of a leaf's graph with NumPy. If they fail, warn, and return why."""
    graph = leaf.traced
    try:
        with CUPY.on_device(job.arrays[leaf.index]):
            found, expected = _trial(graph, leaf, job)
        dtypes = {NUMPY.dtype(node.dtype) for node in graph.nodes if node.op == "array"}
        # Half the digits: a device's pow and exp round differently, but a wrong kernel is far off.
        tolerance = max(float(np.spacing(dtype.type(1))) for dtype in dtypes) ** 0.5
        if np.allclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True):
            return None
        problem = "its CUDA kernel disagrees with the eager path on a probe"
    except Exception as error:  # whatever the driver or the compiler raises, eager may still work
        problem = f"its CUDA kernel failed on a probe ({error!r})"
    warnings.warn(f"{job.formula(leaf).name} runs eagerly: {problem}", RuntimeWarning, stacklevel=2)
    return problem


def _trial(graph: Graph, leaf: Leaf, job: Job) -> tuple[Array, Array]:
    """Step made-up tensors with the kernels and with NumPy, and return all that each wrote.

    The scalars are made up too: the real ones may hide a term, as a warm-up's lr of 0 does.
    """
    rng = np.random.default_rng(0)
    specs = [node for node in graph.nodes if node.op == "array"]
    scalars = rng.uniform(0.3, 0.7, len(job.formula(leaf).scalars)).tolist()
    arrays: list[Array] = []
    leaves, expected = [], []
    for size in _PROBE_SIZES:
        host = []
        for node in specs:
            lowest = -1.0 if node.value < 2 else 0.25  # a slot may be under a root
            values = rng.uniform(lowest, 1.0, size if node.axes else ())
            host.append(values.astype(NUMPY.dtype(node.dtype)))
        xp = EagerNamespace(NUMPY, host[0], NUMPY.working_dtype(host[0]))
        with np.errstate(all="ignore"):
            named = {"t": xp.number(_PROBE_COUNT), "size": xp.number(size)}
            given = graph.given(map(xp.number, scalars), host, **named)
            outputs = graph.evaluate(xp, given, [node for _, node in graph.outputs])
        expected += [np.ravel(xp.array(x)).astype(float) for x in outputs]
        positions = tuple(range(len(arrays), len(arrays) + len(host)))
        leaves.append(replace(leaf, index=positions[0], size=size, count=0, arrays=positions))
        arrays += map(cupy.asarray, host)
    formulas, counts = [job.formula(leaf)._replace(scalars=(*scalars,))], np.array([_PROBE_COUNT])
    job = replace(job, arrays=arrays, formulas=formulas, choices=(0,) * len(arrays), counts=counts)
    job.mode = "inplace"
    Launches(leaves, job).prepare(job)()
    found = [arrays[p].ravel().astype("float64") for one in leaves for p in one.written]
    return cupy.asnumpy(cupy.concatenate(found)), np.concatenate(expected)
