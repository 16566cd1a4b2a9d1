"""How CUDA C++ spells a graph's dtypes and operations.

The value of node `i` is `u<i>` if it is uniform, and `v<i>` if it varies.
"""

import struct

from xpoptim._ir import integers
from xpoptim._ir.graph import REDUCTIONS, Graph, Node
from xpoptim._ir.integers import SCALES_DTYPE
from xpoptim._util.dtypes import FLOATS

TYPES = {"float16": "Bits", "bfloat16": "Bits", "float32": "float", "float64": "double"}
TYPES |= {"int32": "unsigned", "int16": "unsigned", "int8": "Byte", SCALES_DTYPE: "Byte"}
_ON_INTEGERS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "maximum": "int({0}) > int({1}) ? {0} : {1}",
    "minimum": "int({0}) < int({1}) ? {0} : {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_left_shift": "{0} << {1}",
    "bitwise_right_shift": "{0} >> {1}",
    "rarely": "int({0}) > int({1})",
    "bits": "bits_as<unsigned>({0})",
    "float": "bits_as<float>({0})",
    "bfloat16": "{0} >> 16",
}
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


def indent_block(head: str, body: list[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in body), "}"]


def declare(dtype: str, name: str, expression: str) -> str:
    kind = TYPES.get(dtype, dtype)
    return f"const {kind} {name} = static_cast<{kind}>({expression});"


def apply_op(op: str, dtype: str, *args: str) -> str:
    suffix = "f" if dtype == "float32" else ""
    if op in _EXPRESSIONS:
        return _EXPRESSIONS[op].format(*args, f=suffix)
    return f"{op}{suffix}({', '.join(args)})"


def spell_exactly(number: float) -> str:
    return f"bits_as<double>(0x{struct.pack('>d', number).hex()}ull)"


def read_uniform(graph: Graph, index: int) -> str:
    """Return a uniform value that an earlier function has left in its tensor's row."""
    node = graph.nodes[index]
    return spell_exactly(node.value) if node.op == "constant" else f"row[{index}]"


def express_node(graph: Graph, node: Node) -> str:
    nodes = graph.nodes
    args = [f"v{a}" if nodes[a].axes else f"u{a}_{graph.operand_dtype(node, a)}" for a in node.args]
    if node.op.startswith(integers.PREFIX):
        args += [] if node.value is None else [f"{node.value % 2**32}u"]
        return _ON_INTEGERS.get(node.op.removeprefix(integers.PREFIX), "{0}").format(*args)
    if node.op != "astype":
        return apply_op(node.op, node.dtype, *args)
    if FLOATS.get(source := nodes[node.args[0]].dtype) == 2:
        return f"from_{source}({args[0]})"
    return f"to_{node.dtype}({args[0]})" if FLOATS[node.dtype] == 2 else args[0]


def fold_term(reduction: Node, total: str, term: str) -> str:
    return apply_op(REDUCTIONS[reduction.op][0], "float64", total, term)
