"""Finding a tensor, an element in it, and the value of each node there.

Axis `k` has the length `n<k>`, and the position along it is `c<k>`.
"""

from itertools import pairwise

from xpoptim._ir.graph import REDUCTIONS, Graph
from xpoptim._ir.grid import list_spanned_axes
from xpoptim._ir.integers import BLOCK, SCALES_DTYPE
from xpoptim._ir.passes import Pass, split
from xpoptim._ir.shapes import ALL_AXES
from xpoptim._targets.cuda.syntax import (
    TYPES,
    declare,
    express_node,
    fold_term,
    read_uniform,
    spell_exactly,
)

DEPTH, TEAM = 256, 32  # the most terms for a thread, and threads for a partial result


def buffers(graph: Graph) -> list[tuple[int, int]]:
    """List what passes leave in the workspace: a node, and the axes of the pass that does so."""
    left = ((i, work.axes) for work in split(graph) for i in (*work.reductions, *work.kept))
    return [(index, axes) for index, axes in left if graph.nodes[index].axes]


def layer_depth(axes: int, result: int) -> int:
    """Count the terms in a layer. Threads share them if they are neighbours in memory."""
    return DEPTH if result & axes & -axes else DEPTH * TEAM


def open_tensor(number: str) -> list[str]:
    return [
        f"const int number = {number};",
        "const Tensor& tensor = step.tensors[number];",
        "double* row = step.uniforms + (long long)number * NODES;",
    ]


def open_chunk(graph: Graph, work: Pass) -> list[str]:
    """Begin a function that has a block for each chunk, with the uniform values that it uses."""
    nodes, users = graph.nodes, [graph.nodes[index] for index in work.varying]
    operands = {(a, graph.operand_dtype(n, a)) for n in users for a in n.args if not nodes[a].axes}
    return [
        *open_tensor("owner_of_block(step)"),
        "const long long chunk = blockIdx.x - tensor.first_block;",
        *declare_lengths(graph),
        *(declare(dtype, f"u{i}_{dtype}", read_uniform(graph, i)) for i, dtype in sorted(operands)),
    ]


def declare_lengths(graph: Graph) -> list[str]:
    axes = list_spanned_axes(graph, ALL_AXES) if graph.needs_shapes else []
    return [f"const long long n{axis} = tensor.grid[{axis}];" for axis in axes]


def express_size(graph: Graph, mask: int) -> str:
    return (
        "tensor.size"
        if mask == ALL_AXES
        else " * ".join(f"n{k}" for k in list_spanned_axes(graph, mask))
    )


def declare_position(axes: list[int], flat: str) -> list[str]:
    """Dividing is slow, and most tensors have no need of it for their slowest axes."""
    lines = [f"long long c{axis} = {flat if axis == axes[0] else 0};" for axis in axes]
    for k, slower in pairwise(axes):
        lines.append(f"if (c{k} >= n{k}) {{ c{slower} = c{k} / n{k}; c{k} -= c{slower} * n{k}; }}")
    return lines


def _offset(graph: Graph, mask: int) -> str:
    *faster, slowest = list_spanned_axes(graph, mask)
    return "".join(f"c{k} + n{k} * (" for k in faster) + f"c{slowest}" + ")" * len(faster)


def _block_offset(graph: Graph) -> str:
    return f"c0 / {BLOCK} + (n0 + {BLOCK - 1}) / {BLOCK} * ({_offset(graph, ALL_AXES - 1)})"


def locate_buffer(graph: Graph, index: int, axes: int) -> str:
    return f"(step.uniforms + tensor.grid[RANK + {buffers(graph).index((index, axes))}])"


def compute_element(graph: Graph, work: Pass, packed: bool) -> list[str]:
    """Compute the nodes at one position. If `packed`, the pass's own arrays are loaded already."""
    lines = []
    for index in (*work.repeated, *work.varying):
        node = graph.nodes[index]
        at = _offset(graph, node.axes) if node.dtype != SCALES_DTYPE else _block_offset(graph)
        if node.op == "array":
            read = f"static_cast<const {TYPES[node.dtype]}*>(tensor.sources[{node.value}])[{at}]"
            value = f"x{index}.at[k]" if packed and node.axes == work.axes else read
            value = f"x{index}" if packed and node.dtype == SCALES_DTYPE else value
        elif index == graph.index:
            value = "first_index + i + k"
        elif node.op == "int.block_max":
            value = "top{} | top{} << 8".format(*node.args)
        elif node.axes != work.axes:
            value = f"{locate_buffer(graph, index, node.axes)}[{at}]"
        elif node.op in REDUCTIONS:
            value, source = f"total{index}", graph.nodes[node.args[0]].axes
            depth, terms = layer_depth(source, node.axes), express_size(graph, source & ~node.axes)
            results = express_size(graph, node.axes)
            term = f"{locate_buffer(graph, index, source)}[layer * {results} + {at}]"
            lines += [
                f"double {value} = {spell_exactly(REDUCTIONS[node.op][1])};",
                f"for (long long layer = 0; layer * {depth} < {terms}; layer++)",
                f"    {value} = {fold_term(node, value, term)};",
            ]
        else:
            value = express_node(graph, node)
        lines.append(declare(node.dtype, f"v{index}", value))
    return lines
