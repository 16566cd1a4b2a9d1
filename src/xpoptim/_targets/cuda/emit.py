"""The lowering for CuPy: each pass becomes the text of one `cupy.ElementwiseKernel`.

A kernel works on one tensor, flattened. Its arguments are, in order: the arrays that it reads, its
uniform operands, the index `tensor`, and then

- for a pass that writes: the arrays that it writes. Thread `i` has element `i`.
- for a pass that reduces: `count`, `lanes`, `first` and a buffer for each reduction. Thread `i`
  folds every `lanes`-th of `count` elements into place `first + i` of each buffer. CuPy's own
  `ReductionKernel` would give a whole tensor to one block, and atomics would sum in any order.
"""

from typing import NamedTuple

from xpoptim._ir.graph import REDUCTIONS, Graph, Node
from xpoptim._ir.passes import Pass, Stage, stages

OPTIONS = ("--fmad=false",)
"""Without contraction the rounding is eager's. Memory bounds these kernels, not arithmetic."""

_TYPES = {"float32": "float", "float64": "double"}
_EXPRESSIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "logical_and": "{0} && {1}",
    "logical_or": "{0} || {1}",
    "logical_xor": "{0} != {1}",
    "logical_not": "!{0}",
    "where": "{0} ? {1} : {2}",
    "abs": "fabs{f}({0})",
    "round": "rint{f}({0})",
    "pow": "{1} == 0.5{f} ? sqrt{f}({0}) : pow{f}({0}, {1})",
    # NaN wins from either side, which it does not in fmax.
    "maximum": "{0} != {0} || {0} > {1} ? {0} : {1}",
    "minimum": "{0} != {0} || {0} < {1} ? {0} : {1}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    # The divisor's sign, unlike fmod.
    "remainder": "fmod{f}({0}, {1}) + "
    "(fmod{f}({0}, {1}) != 0 && (fmod{f}({0}, {1}) < 0) != ({1} < 0) ? {1} : 0)",
}


class Source(NamedTuple):
    """A kernel's text, and what to call it with.

    Attributes:
        arrays: The positions of the arrays that it reads.
        scalars: The node and the dtype of each operand that comes from the host, by value.
        vectors: The nodes that it reads from the device, in float64 vectors indexed by `tensor`.
    """

    in_params: str
    out_params: str
    operation: str
    arrays: tuple[int, ...]
    scalars: tuple[tuple[int, str], ...]
    vectors: tuple[int, ...]


def emit(graph: Graph, work: Pass) -> Source:
    """Return the kernel for one pass."""
    nodes, stage = graph.nodes, stages(graph)
    outputs = () if work.reductions else graph.outputs
    uniforms = {(index, "float64") for _, index in outputs if not nodes[index].axes}
    for node in (nodes[index] for index in work.varying):
        uniforms |= {(a, graph.operand_dtype(node, a)) for a in node.args if not nodes[a].axes}
    scalars = sorted(pair for pair in uniforms if stage[pair[0]] <= Stage.COUNT)
    loaded = sorted(uniforms.difference(scalars))
    vectors = sorted({index for index, _ in loaded})
    arrays = [nodes[index] for index in work.varying if nodes[index].op == "array"]

    raw, at = ("raw ", "[j]") if work.reductions else ("", "")
    inputs = [f"{raw}{node.dtype} x{node.value}" for node in arrays]
    inputs += [f"{dtype} u{index}_{dtype}" for index, dtype in scalars]
    inputs += [*(f"raw float64 vector{index}" for index in vectors), "int64 tensor"]
    lines = [_let(dtype, f"u{i}_{dtype}", f"vector{i}[tensor]") for i, dtype in loaded]
    body = [_let(nodes[i].dtype, f"v{i}", _expression(graph, nodes[i], at)) for i in work.varying]
    if work.reductions:
        inputs += ["int64 count", "int64 lanes", "int64 first"]
        results = [f"raw float64 partials{index}" for index in work.reductions]
        lines += _reducing(graph, work, body)
    else:
        # Every load is above every store, so a target may be its own source.
        results = []
        lines += body
        for array, index in outputs:
            if nodes[index].axes:
                results.append(f"{nodes[index].dtype} y{array}")
                lines.append(f"y{array} = v{index};")
            else:
                results.append(f"raw {nodes[index].dtype} y{array}")
                lines.append(f"if (i == 0) y{array}[0] = u{index}_float64;")
    return Source(
        ", ".join(inputs),
        ", ".join(results),
        "\n".join(lines),
        tuple(node.value for node in arrays),
        tuple(scalars),
        tuple(vectors),
    )


def _let(dtype: str, name: str, expression: str) -> str:
    kind = _TYPES.get(dtype, dtype)
    return f"const {kind} {name} = static_cast<{kind}>({expression});"


def _expression(graph: Graph, node: Node, at: str) -> str:
    if node.op == "array":
        return f"x{node.value}{at}"
    args = [
        f"v{arg}" if graph.nodes[arg].axes else f"u{arg}_{graph.operand_dtype(node, arg)}"
        for arg in node.args
    ]
    if node.op == "astype":
        return args[0]
    suffix = "f" if node.dtype == "float32" else ""
    if node.op in _EXPRESSIONS:
        return _EXPRESSIONS[node.op].format(*args, f=suffix)
    return f"{node.op}{suffix}({', '.join(args)})"


def _reducing(graph: Graph, work: Pass, body: list[str]) -> list[str]:
    folds = []
    for index in work.reductions:
        node, total = graph.nodes[index], f"total{index}"
        term = f"v{node.args[0]}"
        term = f"static_cast<double>({term}) * {term}" if node.value else term
        folds.append(f"{total} = {_EXPRESSIONS[REDUCTIONS[node.op][0]].format(total, term)};")
    return [
        *(f"double total{index} = partials{index}[first + i];" for index in work.reductions),
        "for (long long j = i; j < count; j += lanes) {",
        *(f"    {line}" for line in (*body, *folds)),
        "}",
        *(f"partials{index}[first + i] = total{index};" for index in work.reductions),
    ]
