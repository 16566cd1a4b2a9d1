"""The functions that compute each tensor's uniform values, in float64, with one thread for each."""

from collections.abc import Sequence

from xpoptim._ir.graph import REDUCTIONS, Graph, Node
from xpoptim._ir.passes import Pass, split
from xpoptim._targets.cuda.elements import open_tensor
from xpoptim._targets.cuda.syntax import TYPES, apply_op, declare, read_uniform

_ENTER = [
    "const Step& step = launch.step;",
    "step.tensors[launch.first_tensor + blockIdx.x] = launch.tensors[blockIdx.x];",
    *open_tensor("launch.first_tensor + blockIdx.x"),
]


def write_preparations(graph: Graph) -> dict[int, list[str]]:
    """Return the body of each pass's function, by its number, but for those with nothing to do.

    The first enters its tensor in the step's table. It alone has the step's inputs, so it computes
    all that waits for no reduction. A later one computes what is new for its pass.
    """
    nodes, passes, waits = graph.nodes, split(graph), list[bool]()
    for node in nodes:
        waits.append(node.op in REDUCTIONS or any(waits[arg] for arg in node.args))
    early = {index for work in passes for index in work.uniform if not waits[index]}
    ready = {index for index, node in enumerate(nodes) if node.op in ("constant", *REDUCTIONS)}
    bodies = {}
    for number, work in enumerate(passes):
        new = sorted(early.union(work.uniform) - ready)
        ready.update(new)
        body = _compute_uniforms(graph, new) + _write_0d_outputs(graph, work)
        if number == 0:
            bodies[number] = _ENTER + body
        elif body:
            bodies[number] = open_tensor("blockIdx.x") + body
    return bodies


def _compute_uniforms(graph: Graph, new: Sequence[int]) -> list[str]:
    operands = {arg for index in new for arg in graph.nodes[index].args}
    lines = []
    for index in sorted(operands.union(new)):
        node = graph.nodes[index]
        dtype = "bool" if node.dtype == "bool" else "float64"
        if index in new:
            lines += [declare(dtype, f"u{index}", _express(node)), f"row[{index}] = u{index};"]
        else:
            lines.append(declare(dtype, f"u{index}", read_uniform(graph, index)))
    return lines


def _write_0d_outputs(graph: Graph, work: Pass) -> list[str]:
    lines = []
    for column in work.outputs:
        position, index = graph.outputs[column]
        if not (array := graph.nodes[graph.arrays[position]]).axes:
            target = f"static_cast<{TYPES[array.dtype]}*>(tensor.targets[{column}])"
            lines.append(f"*{target} = {read_uniform(graph, index)};")
    return lines


def _express(node: Node) -> str:
    match node.op:
        case "scalar":
            scalar = f"launch.scalars[{node.value}]"
            return f"{scalar}.on_device ? *{scalar}.on_device : {scalar}.value"
        case "count":
            return "launch.counts ? launch.counts[tensor.count] : tensor.count"
        case "size":
            return "tensor.whole_size"
        case "own":
            return f"tensor.constants[{node.value}]"
        case "array":
            return f"*static_cast<const {TYPES[node.dtype]}*>(tensor.sources[{node.value}])"
        case "astype":
            return f"u{node.args[0]}"
    return apply_op(node.op, "float64", *(f"u{arg}" for arg in node.args))
