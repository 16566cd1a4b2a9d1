"""The axes that a kernel loops over. Here they are numbered as in a mask: 0 is the fastest."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from xpoptim._ir.graph import Graph, Node
from xpoptim._ir.integers import BLOCK, lines
from xpoptim._util.typing import Shape


@lru_cache(maxsize=256)
def renumber_axes(graph: Graph, axes: tuple[int, ...]) -> Graph:
    """Return the graph whose axis `k` is this one's `axes[k]`."""

    def move_axes(node: Node) -> Node:
        return node._replace(axes=sum((node.axes >> old & 1) << k for k, old in enumerate(axes)))

    return replace(graph, nodes=tuple(move_axes(x) if x.axes > 0 else x for x in graph.nodes))


def list_spanned_axes(graph: Graph, mask: int) -> list[int]:
    """List the axes in a mask. All those beyond the last that the graph names count as one."""
    rank = max(graph.has_blocks, *(node.axes for node in graph.nodes)).bit_length() + 1
    return [axis for axis in range(rank) if mask >> axis & 1]


def merge_axes(
    graph: Graph, sizes: npt.ArrayLike, shapes: Sequence[Shape] | None
) -> tuple[Graph, npt.NDArray[np.int64]]:
    """Make one axis of neighbours that no mask tells apart, as row-major arrays allow.

    Returns:
        The graph over those axes, and a table of their lengths with a row for each tensor.
    """
    if not graph.needs_shapes:
        return graph, np.array(sizes, np.int64)[:, None]
    assert shapes is not None
    if not graph.broadcasts:
        return graph, np.array(list(map(_in_lines, shapes)), np.int64).reshape(-1, 2)
    masks = {node.axes for node in graph.nodes if node.axes > 0}
    later = range(1, max(masks).bit_length() + 1)
    firsts = (0, *(k for k in later if any((x >> k ^ x >> k - 1) & 1 for x in masks)))
    cuts = [slice(*ends) for ends in pairwise([*firsts, None])]
    lengths = [[math.prod(shape[::-1][cut]) for cut in cuts] for shape in shapes]
    return renumber_axes(graph, firsts), np.array(lengths, np.int64).reshape(-1, len(firsts))


def _in_lines(shape: Shape) -> tuple[int, int]:
    """Return the length of a line of blocks, and their number. Lines of whole blocks make one."""
    *leading, length = lines(shape)
    return (length, math.prod(leading)) if length % BLOCK else (math.prod(shape), 1)
