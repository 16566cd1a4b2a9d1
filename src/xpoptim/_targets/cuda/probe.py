"""Trying a kernel on made-up tensors before it gets a user's, since only a GPU can prove it."""

import math
import warnings
from functools import lru_cache
from typing import Any

import numpy as np

from xpoptim._backends import NUMPY, Backend
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir.constants import Lifted
from xpoptim._ir.graph import Node
from xpoptim._ir.grid import list_spanned_axes, merge_axes
from xpoptim._ir.integers import BLOCK, SCALES_DTYPE, scales_shape
from xpoptim._ir.shapes import ALL_AXES, shape_of
from xpoptim._targets.cuda import emit
from xpoptim._targets.cuda.batch import Batch
from xpoptim._util.typing import Array, Shape

_GUARD = 32  # elements around each tensor, which must keep their values
_COUNT = 3
_SCALE = 94  # of a block without a sign, whose codes from -16 to -1 are 0.125 to 0.5


def verdict(lifted: Lifted, name: str, backend: Backend, like: Array) -> str | None:
    """Compare a kernel with NumPy, once. If it fails, warn, and return why."""
    cell = _cell(lifted.graph, backend, backend.gpu(like))
    if cell:
        return cell[0]
    if backend.is_capturing(like):
        raise ValueError(
            f"a CUDA graph cannot capture the first step of {name}, which tries its kernel: "
            "take one step before the capture"
        )
    try:
        with backend.on_device(like), np.errstate(all="ignore"):
            problem = None if _agrees(lifted, backend, like) else "disagrees with NumPy on a probe"
    except Exception as error:  # whatever the driver or the compiler raises, the rest may work
        problem = f"failed on a probe ({error!r})"
    cell.append(problem and f"its CUDA kernel {problem}")
    if problem:
        warnings.warn(f"{name} takes a slower path: {cell[0]}", RuntimeWarning, stacklevel=2)
    return cell[0]


@lru_cache(maxsize=256)
def _cell(*key: object) -> list[str | None]:
    return []


def _shapes(rank: int) -> list[Shape]:
    """Return shapes that are small, and of several blocks or layers along each axis."""
    if rank == 1:
        return [(2 * emit.CHUNK + 7,), (1000,), (0,), (1,), (67,)]
    lengths = [emit.CHUNK // 2 + 7, 3, *[1] * (rank - 2)]
    long = [(*lengths[k:], *lengths[:k]) for k in range(rank)]
    return [*long, (*[2] * (rank - 1), 67)]


def _make_up_values(rng: np.random.Generator, node: Node, size: int) -> Array:
    """Return values for an array. A slot's are positive, since it may be under a root."""
    if node.dtype == SCALES_DTYPE:
        return np.full(size, _SCALE, np.int8)
    if node.dtype == "int8":
        return rng.integers(-16, 0, size, np.int8)
    return rng.uniform(-1 if node.value < 2 else 0.25, 1, size).astype(NUMPY.dtype(node.dtype))


def _shape_of(node: Node, shape: Shape) -> Shape:
    return scales_shape(shape) if node.dtype == SCALES_DTYPE else shape_of(node.axes, shape)


def _agrees(lifted: Lifted, backend: Backend, like: Array) -> bool:
    """Step tensors that lie in one buffer per array: aligned or not, empty, and of several blocks.

    The scalars are made up too: the real ones may hide a term, as a warm-up's lr of 0 does.
    """
    graph = merge_axes(lifted.graph, [], [])[0]
    rng, nodes = np.random.default_rng(0), [graph.nodes[index] for index in graph.arrays]
    shapes = _shapes(len(list_spanned_axes(graph, ALL_AXES)))
    if graph.has_blocks:
        whole = [(*x[:-1], x[-1] + -x[-1] % BLOCK) for x in shapes]
        shapes = whole if graph.broadcasts else [whole[-1], *shapes]
    sizes = np.array([math.prod(shape) for shape in shapes])
    starts = np.cumsum(sizes + _GUARD) - sizes
    scalars = tuple(rng.uniform(0.3, 0.7, graph.inputs["t"]).tolist())
    expected = [_make_up_values(rng, node, starts[-1] + sizes[-1] + _GUARD) for node in nodes]
    buffers = [backend.from_numpy(x, like) for x in expected]
    bases, itemsizes = np.array(backend.addresses(buffers)), [x.itemsize for x in expected]
    located = (bases + starts[:, None] * itemsizes).astype(np.int64)
    places = np.arange(located.size).reshape(located.shape)
    written = [array for array, _ in graph.outputs]
    gpu: Any = backend.gpu(like)
    batch = Batch(
        gpu, graph, sizes, places, places[:, written], backend, None, shapes, lifted.constants
    )
    batch.start(scalars, _COUNT, located.tobytes(), tuple(buffers))()

    xp = EagerNamespace(NUMPY, None, "float64" if nodes[0].dtype == "float64" else "float32")
    found = [backend.fetch(x) for x in buffers]
    for start, size, shape in zip(starts.tolist(), sizes.tolist(), shapes, strict=True):
        owns = [_shape_of(node, shape) for node in nodes]
        cuts = [slice(start, start + math.prod(own)) for own in owns]
        arrays = [
            x[cut].reshape(own).copy() for x, cut, own in zip(expected, cuts, owns, strict=True)
        ]
        given = graph.given(
            map(xp.number, scalars), arrays, t=xp.number(_COUNT), size=xp.number(size)
        )
        given.update(zip(graph.own, map(xp.number, lifted.constants), strict=True))
        if size:
            results = graph.evaluate(xp, given, [node for _, node in graph.outputs])
        else:  # NumPy has no maximum of nothing
            results = [found[array][cuts[array]] for array in written]
        for array, result in zip(written, results, strict=True):
            expected[array][cuts[array]] = np.ravel(xp.array(result))

    # Half the digits: a device's pow and exp round differently, but a wrong kernel is far off.
    floats = [x for x in expected if x.dtype != np.int8]
    tolerance = max(float(np.spacing(x.dtype.type(1))) for x in floats) ** 0.5

    def is_close(x: Array, y: Array) -> bool:
        if x.dtype == np.int8:  # the last bit of a float now and then decides a code
            return bool(np.mean(x != y) < 0.02)
        return np.allclose(x.astype(float), y.astype(float), tolerance, tolerance, equal_nan=True)

    return all(map(is_close, found, expected))
