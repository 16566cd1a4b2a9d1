"""The CUDA C++ of a graph. It includes no header, so NVRTC alone compiles it.

Each pass has these functions, whose one argument is a `Launch`. That goes by value, so no table is
copied to the device, and a CUDA graph captures it.

- `prepare<n>`, a thread per tensor, computes the uniform values in float64.
- `sweep<n>` gives a block to each `CHUNK` elements. If it reduces, each block leaves its totals.
- `fold<n>`, a thread per tensor, adds those up in order. With atomics, the order would vary.
- `across<n>_<mask>` takes the reductions that leave some axes. It cuts the terms of each into
  layers, and leaves a partial result per layer, which are added up in order where they are used.

Every function with many blocks has the same ones. Those that a small pass does not need, return.
"""

import re
import struct
from functools import lru_cache

from xpoptim._ir import integers
from xpoptim._ir.graph import REDUCTIONS, Graph, Node
from xpoptim._ir.grid import list_spanned_axes
from xpoptim._ir.integers import BLOCK, SCALES_DTYPE
from xpoptim._ir.passes import Pass, gather, split
from xpoptim._ir.shapes import ALL_AXES
from xpoptim._targets.cuda.prelude import PRELUDE
from xpoptim._targets.cuda.structs import STRUCTS, count_capacity
from xpoptim._util.dtypes import FLOATS

THREADS = 256
CHUNK = 1 << 14
_DEPTH, _TEAM = 256, 32  # the most terms for a thread, and threads for a partial result


def buffers(graph: Graph) -> list[tuple[int, int]]:
    """List what passes leave in the workspace: a node, and the axes of the pass that does so."""
    left = ((i, work.axes) for work in split(graph) for i in (*work.reductions, *work.kept))
    return [(index, axes) for index, axes in left if graph.nodes[index].axes]


def layer_depth(axes: int, result: int) -> int:
    """Count the terms in a layer. Threads share them if they are neighbours in memory."""
    return _DEPTH if result & axes & -axes else _DEPTH * _TEAM


def define_macros(graph: Graph) -> dict[str, int]:
    """Return the sizes that the text has in capitals."""
    arrays = [graph.nodes[index] for index in graph.arrays]
    macros = {
        "SOURCES": len(arrays),
        "TARGETS": len(graph.outputs),
        "SCALARS": graph.inputs["t"],
        "CONSTANTS": len(graph.own),
        "NODES": len(graph.nodes),
        "RANK": len(list_spanned_axes(graph, ALL_AXES)),
        "BUFFERS": len(buffers(graph)),
        "INDEXED": int(graph.index is not None),
        "LANES": 16 // min(FLOATS.get(node.dtype, 1) for node in arrays if node.axes),
        "THREADS": THREADS,
        "CHUNK": CHUNK,
    }
    return macros | {"CAPACITY": count_capacity(macros)}


_TYPES = {"float16": "Bits", "bfloat16": "Bits", "float32": "float", "float64": "double"}
_TYPES |= {"int32": "unsigned", "int16": "unsigned", "int8": "Byte", SCALES_DTYPE: "Byte"}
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

_TENSOR = [
    "const Tensor& tensor = launch.tensors[number];",
    "double* row = launch.uniforms + number * NODES;",
]
_PER_TENSOR = ["const int number = threadIdx.x;", "if (number >= launch.tensor_count) return;"]


@lru_cache(maxsize=256)
def emit(graph: Graph) -> tuple[str, tuple[str, ...]]:
    """Return the text, and the names of its functions in the order in which they run."""
    functions = {}
    for number, work in enumerate(split(graph)):
        functions[f"prepare{number}"] = _prepare(graph, work)
        along = {graph.nodes[index].axes for index in work.reductions} - {0}
        for mask in sorted(along):
            own = [index for index in work.reductions if graph.nodes[index].axes == mask]
            functions[f"across{number}_{mask}"] = _across(graph, gather(graph, work.axes, own))
        whole = [index for index in work.reductions if not graph.nodes[index].axes]
        rest = gather(graph, work.axes, [*whole, *work.kept], work.outputs)
        if rest.varying:
            functions[f"sweep{number}"] = _sweep(graph, rest)
        if whole:
            functions[f"fold{number}"] = _fold(graph, rest)
    lines = [f"#define {name} {size}" for name, size in define_macros(graph).items()]
    lines += [STRUCTS, PRELUDE]
    for name, body in functions.items():
        lines += _block(f"KERNEL({name})", body)
    return "\n".join(lines), tuple(functions)


def parse_name(function: str) -> tuple[int, bool]:
    """Return the number of a function's pass, and whether it has a block for each chunk."""
    kind, number = re.findall(r"[a-z]+|\d+", function)[:2]
    return int(number), kind in ("sweep", "across")


def _block(head: str, body: list[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in body), "}"]


def _let(dtype: str, name: str, expression: str) -> str:
    kind = _TYPES.get(dtype, dtype)
    return f"const {kind} {name} = static_cast<{kind}>({expression});"


def _apply_op(op: str, dtype: str, *args: str) -> str:
    suffix = "f" if dtype == "float32" else ""
    if op in _EXPRESSIONS:
        return _EXPRESSIONS[op].format(*args, f=suffix)
    return f"{op}{suffix}({', '.join(args)})"


def _exactly(number: float) -> str:
    return f"bits_as<double>(0x{struct.pack('>d', number).hex()}ull)"


def _prepare(graph: Graph, work: Pass) -> list[str]:
    lines = [*_PER_TENSOR, *_TENSOR]
    for index in work.uniform:
        node = graph.nodes[index]
        dtype = "bool" if node.dtype == "bool" else "float64"
        lines += [_let(dtype, f"u{index}", _uniform(index, node)), f"row[{index}] = u{index};"]
    for column in work.outputs:
        position, index = graph.outputs[column]
        if not (array := graph.nodes[graph.arrays[position]]).axes:
            target = f"static_cast<{_TYPES[array.dtype]}*>(tensor.targets[{column}])"
            lines.append(f"*{target} = u{index};")
    return lines


def _uniform(index: int, node: Node) -> str:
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
        case "constant":
            return _exactly(node.value)
        case "array":
            return f"*static_cast<const {_TYPES[node.dtype]}*>(tensor.sources[{node.value}])"
        case "astype":
            return f"u{node.args[0]}"
    if node.op in REDUCTIONS:
        return f"row[{index}]"
    return _apply_op(node.op, "float64", *(f"u{arg}" for arg in node.args))


def _sweep(graph: Graph, work: Pass) -> list[str]:
    nodes, outputs = graph.nodes, {column: graph.outputs[column][1] for column in work.outputs}
    loads = {f"sources[{nodes[i].value}]": i for i in work.varying if nodes[i].op == "array"}
    stores = {f"targets[{column}]": i for column, i in outputs.items() if nodes[i].axes}
    packs = [x for x, i in (loads | stores).items() if nodes[i].dtype != SCALES_DTYPE]
    addresses = " | ".join(f"bits_as<unsigned long long>(tensor.{x})" for x in packs)

    # Every load is above every store, so a target may be its own source.
    above, below, results = [], [], []
    for x, i in loads.items():
        whole = f"load<{_TYPES[nodes[i].dtype]}>(tensor.{x}, i, n, whole)"
        scale = f"static_cast<const Byte*>(tensor.{x})[block]"
        above.append(f"const auto x{i} = {whole if x in packs else scale};")
    for column, (x, i) in enumerate(stores.items()):
        above.append(f"Pack<{_TYPES[nodes[i].dtype]}> y{column};")
        results.append(f"y{column}.at[k] = v{i};")
        scale = f"static_cast<Byte*>(tensor.{x})[block] = y{column}.at[0];"
        below.append(f"store(tensor.{x}, i, n, whole, y{column});" if x in packs else scale)
    results += [f"if (k < n) {_buffer(graph, i, work.axes)}[i + k] = v{i};" for i in work.kept]
    results += [f"if (k < n) {_accumulate_term(graph, index)}" for index in work.reductions]
    loop = [*above, *_block_maxima(graph, work), *_lanes(graph, work, results), *below]
    by_blocks = graph.has_blocks and work.axes == ALL_AXES
    return [
        *_open_function(graph, work),
        *_totals(graph, work),
        f"const long long size = {_size(graph, work.axes)};",
        f"const bool aligned = ({addresses or 0}) % 16 == 0;",
        "const long long chunk = blockIdx.x - tensor.first_block;",
        *(_for_blocks if by_blocks else _for_chunk)(loop),
        *_block_totals(graph, work),
    ]


# A thread's loop over packs, each of `n` elements from `i` on.


def _for_chunk(body: list[str]) -> list[str]:
    pack = [
        "const int n = stop - i < LANES ? stop - i : LANES;",
        "const bool whole = aligned && n == LANES;",
    ]
    head = "for (long long i = chunk * CHUNK + threadIdx.x * LANES; i < stop; i += THREADS * LANES)"
    stop = "const long long stop = (chunk + 1) * CHUNK < size ? (chunk + 1) * CHUNK : size;"
    return [stop, *_block(head, pack + body)]


def _for_blocks(body: list[str]) -> list[str]:
    """Each block of 8 bits is a pack. The last one of a line may be short."""
    pack = [
        "const long long line = n0 % LANES ? block / per_line : 0;",
        "const long long column = (block - line * per_line) * LANES, i = line * n0 + column;",
        "const int n = n0 % LANES && n0 - column < LANES ? n0 - column : LANES;",
        "const bool whole = aligned && n == LANES && i % LANES == 0;",
    ]
    head = "for (long long block = chunk * THREADS + threadIdx.x; block < blocks; block += step)"
    return [
        "const long long per_line = (n0 + LANES - 1) / LANES;",
        "const long long blocks = n0 % LANES ? size / n0 * per_line : size / LANES;",
        "const long long step = (size + CHUNK - 1) / CHUNK * THREADS;",
        *_block(head, pack + body),
    ]


def _lanes(graph: Graph, work: Pass, results: list[str]) -> list[str]:
    """Compute each element of the pack in hand, and then do as `results` say."""
    is_indexed = work.repeated or any(graph.nodes[i].op in REDUCTIONS for i in work.varying)
    axes = list_spanned_axes(graph, work.axes) if is_indexed else []
    lane = [*_element(graph, work, packed=True), *results]
    if axes:  # past the end, the position wraps round, so it can still be read from
        carries = " ".join(f"if (++c{axis} == n{axis}) {{ c{axis} = 0;" for axis in axes)
        lane.append(carries + " }" * len(axes))
    loop = _block("for (int k = 0; k < LANES; k++)", lane)
    return _block("", [*_position(axes, "i"), "#pragma unroll", *loop])


def _block_maxima(graph: Graph, work: Pass) -> list[str]:
    """Find them in a loop of their own. The compiler keeps what the next one computes again."""
    nodes, varying = graph.nodes, set(work.varying)
    tops = [arg for i in work.varying if nodes[i].op == "int.block_max" for arg in nodes[i].args]
    if not tops:
        return []
    needed = graph.needed_for(tops, lambda i: i not in varying or nodes[i].op in REDUCTIONS)
    part = work._replace(varying=tuple(filter(varying.__contains__, needed)))
    results = [f"if (k < n && v{i} > top{i}) top{i} = v{i};" for i in tops]
    return [*(f"unsigned top{i} = 0;" for i in tops), *_lanes(graph, part, results)]


def _across(graph: Graph, work: Pass) -> list[str]:
    """Give each partial result to a team of threads."""
    mask = graph.nodes[work.reductions[0]].axes
    crossed, depth = work.axes & ~mask, layer_depth(work.axes, mask)
    term = [
        *_position(list_spanned_axes(graph, crossed), "term"),
        *_element(graph, work, packed=False),
        *(_accumulate_term(graph, index) for index in work.reductions),
    ]
    partial = [
        *_position(list_spanned_axes(graph, mask), "(item % results)"),
        f"const long long start = item / results * {depth};",
        f"const long long stop = start + {depth} < terms ? start + {depth} : terms;",
        *_block("for (long long term = start + me % team; term < stop; term += team)", term),
    ]
    stores = [f"{_buffer(graph, i, work.axes)}[item] = total{i};" for i in work.reductions]
    body = [
        "const long long item = first + me / team;",
        *_totals(graph, work),
        *_block("if (item < items)", partial),
        *_tree(graph, work, "team"),
        *_block("if (item < items && me % team == 0)", stores),
    ]
    return [
        *_open_function(graph, work),
        f"const long long results = {_size(graph, mask)}, terms = {_size(graph, crossed)};",
        f"const long long items = results * ((terms + {depth - 1}) / {depth});",
        "const int me = threadIdx.x;",
        "int team = 1;",
        f"while (team < {depth // _DEPTH} && 16 * team <= terms) team *= 2;",
        "const long long step = (tensor.size + CHUNK - 1) / CHUNK * (THREADS / team);",
        "long long first = (long long)(blockIdx.x - tensor.first_block) * (THREADS / team);",
        *_block("for (; first < items; first += step)", body),
    ]


def _open_function(graph: Graph, work: Pass) -> list[str]:
    nodes, users = graph.nodes, [graph.nodes[index] for index in work.varying]
    operands = {(a, graph.operand_dtype(n, a)) for n in users for a in n.args if not nodes[a].axes}
    return [
        "const int number = owner_of_block(launch);",
        *_TENSOR,
        *_lengths(graph),
        *(_let(dtype, f"u{i}_{dtype}", f"row[{i}]") for i, dtype in sorted(operands)),
    ]


# Finding an element. Axis k has the length `n<k>`, and the position along it is `c<k>`.


def _lengths(graph: Graph) -> list[str]:
    axes = list_spanned_axes(graph, ALL_AXES) if graph.needs_shapes else []
    return [f"const long long n{axis} = tensor.grid[{axis}];" for axis in axes]


def _size(graph: Graph, mask: int) -> str:
    return (
        "tensor.size"
        if mask == ALL_AXES
        else " * ".join(f"n{k}" for k in list_spanned_axes(graph, mask))
    )


def _position(axes: list[int], flat: str) -> list[str]:
    lines = []
    for axis in axes:
        lines.append(f"long long c{axis} = {flat}{f' % n{axis}' * (axis != axes[-1])};")
        flat += f" / n{axis}"
    return lines


def _offset(graph: Graph, mask: int) -> str:
    *faster, slowest = list_spanned_axes(graph, mask)
    return "".join(f"c{k} + n{k} * (" for k in faster) + f"c{slowest}" + ")" * len(faster)


def _block_offset(graph: Graph) -> str:
    return f"c0 / {BLOCK} + (n0 + {BLOCK - 1}) / {BLOCK} * ({_offset(graph, ALL_AXES - 1)})"


def _buffer(graph: Graph, index: int, axes: int) -> str:
    return f"(launch.uniforms + tensor.grid[RANK + {buffers(graph).index((index, axes))}])"


def _element(graph: Graph, work: Pass, packed: bool) -> list[str]:
    """Compute the nodes at one position. If `packed`, the pass's own arrays are loaded already."""
    lines = []
    for index in (*work.repeated, *work.varying):
        node = graph.nodes[index]
        at = _offset(graph, node.axes) if node.dtype != SCALES_DTYPE else _block_offset(graph)
        if node.op == "array":
            read = f"static_cast<const {_TYPES[node.dtype]}*>(tensor.sources[{node.value}])[{at}]"
            value = f"x{index}.at[k]" if packed and node.axes == work.axes else read
            value = f"x{index}" if packed and node.dtype == SCALES_DTYPE else value
            value = f"read_anew({value})" if packed and node.dtype == "int8" else value
        elif index == graph.index:
            value = "tensor.first_index + i + k"
        elif node.op == "int.block_max":
            value = "top{} | top{} << 8".format(*node.args)
        elif node.axes != work.axes:
            value = f"{_buffer(graph, index, node.axes)}[{at}]"
        elif node.op in REDUCTIONS:
            value, source = f"total{index}", graph.nodes[node.args[0]].axes
            depth, terms = layer_depth(source, node.axes), _size(graph, source & ~node.axes)
            term = f"{_buffer(graph, index, source)}[layer * {_size(graph, node.axes)} + {at}]"
            lines += [
                f"double {value} = {_exactly(REDUCTIONS[node.op][1])};",
                f"for (long long layer = 0; layer * {depth} < {terms}; layer++)",
                f"    {value} = {_fold_term(node, value, term)};",
            ]
        else:
            value = _express_node(graph, node)
        lines.append(_let(node.dtype, f"v{index}", value))
    return lines


def _express_node(graph: Graph, node: Node) -> str:
    nodes = graph.nodes
    args = [f"v{a}" if nodes[a].axes else f"u{a}_{graph.operand_dtype(node, a)}" for a in node.args]
    if node.op.startswith(integers.PREFIX):
        args += [] if node.value is None else [f"{node.value % 2**32}u"]
        return _ON_INTEGERS.get(node.op.removeprefix(integers.PREFIX), "{0}").format(*args)
    if node.op != "astype":
        return _apply_op(node.op, node.dtype, *args)
    if FLOATS.get(source := nodes[node.args[0]].dtype) == 2:
        return f"from_{source}({args[0]})"
    return f"to_{node.dtype}({args[0]})" if FLOATS[node.dtype] == 2 else args[0]


def _fold_term(reduction: Node, total: str, term: str) -> str:
    return _apply_op(REDUCTIONS[reduction.op][0], "float64", total, term)


def _totals(graph: Graph, work: Pass) -> list[str]:
    identities = ((i, REDUCTIONS[graph.nodes[i].op][1]) for i in work.reductions)
    return [f"double total{i} = {_exactly(identity)};" for i, identity in identities]


def _accumulate_term(graph: Graph, index: int) -> str:
    node = graph.nodes[index]
    term = f"double(v{node.args[0]})"
    term = f"({term} * {term})" if node.value else term
    return f"total{index} = {_fold_term(node, f'total{index}', term)};"


def _tree(graph: Graph, work: Pass, team: str) -> list[str]:
    """Fold the totals of each `team` of neighbouring threads into those of its first."""
    cells = {f"shared[{column}]": i for column, i in enumerate(work.reductions)}
    folds = [
        f"{x}[me] = total{i} = {_fold_term(graph.nodes[i], f'total{i}', f'{x}[me + half]')};"
        for x, i in cells.items()
    ]
    return [
        f"__shared__ double shared[{len(cells)}][THREADS];",
        *(f"{x}[me] = total{i};" for x, i in cells.items()),
        *_block(
            f"for (int half = {team} / 2; half; half /= 2)",
            ["__syncthreads();", *_block(f"if (me % {team} < half)", folds)],
        ),
        "__syncthreads();",
    ]


def _block_totals(graph: Graph, work: Pass) -> list[str]:
    if not work.reductions:
        return []
    partials = f"(launch.partials + (long long)blockIdx.x * {len(work.reductions)})"
    stores = [f"{partials}[{column}] = total{i};" for column, i in enumerate(work.reductions)]
    lines = ["const int me = threadIdx.x;", *_tree(graph, work, "THREADS")]
    return lines + _block("if (me == 0)", stores)


def _fold(graph: Graph, work: Pass) -> list[str]:
    count, size = len(work.reductions), _size(graph, work.axes)
    lines = [*_PER_TENSOR, *_TENSOR, *_lengths(graph)]
    lines.append(
        f"const double* first = launch.partials + (long long)tensor.first_block * {count};"
    )
    for column, index in enumerate(work.reductions):
        total, term = f"total{index}", f"first[block * {count} + {column}]"
        lines += [
            f"double {total} = first[{column}];",
            f"for (long long block = 1; block * CHUNK < {size}; block++)",
            f"    {total} = {_fold_term(graph.nodes[index], total, term)};",
            f"row[{index}] = {total};",
        ]
    return lines
