"""The loop over a chunk. A thread takes a pack at a time: `n` elements from `i` on, up to LANES.

A pack is `whole` if it is full and aligned, and then each array takes one access. All its loads are
above all its stores, so a target may be its own source.
"""

from xpoptim._ir.graph import REDUCTIONS, Graph
from xpoptim._ir.grid import list_spanned_axes
from xpoptim._ir.integers import SCALES_DTYPE
from xpoptim._ir.passes import Pass
from xpoptim._ir.shapes import ALL_AXES
from xpoptim._targets.cuda.elements import (
    compute_element,
    declare_position,
    express_size,
    locate_buffer,
    open_chunk,
)
from xpoptim._targets.cuda.reductions import accumulate_term, declare_totals, store_partials
from xpoptim._targets.cuda.syntax import TYPES, indent_block

_Arrays = dict[str, int]
"""Nodes, by the field of the tensor that points to where each is loaded from or stored to."""


def write_sweep(graph: Graph, work: Pass) -> list[str]:
    nodes = graph.nodes
    loads = {f"sources[{nodes[i].value}]": i for i in work.varying if nodes[i].op == "array"}
    outputs = {f"targets[{column}]": graph.outputs[column][1] for column in work.outputs}
    stores = {field: i for field, i in outputs.items() if nodes[i].axes}
    packed = [field for field, i in (loads | stores).items() if nodes[i].dtype != SCALES_DTYPE]
    addresses = " | ".join(f"bits_as<unsigned long long>(tensor.{field})" for field in packed)
    body = [*_load_packs(graph, loads), *_compute_packs(graph, work, stores)]
    by_blocks = graph.has_blocks and work.axes == ALL_AXES
    return [
        *open_chunk(graph, work),
        f"const long long size = {express_size(graph, work.axes)}, start = chunk * CHUNK;",
        "if (chunk && start >= size) return;  // a pass over some axes has fewer chunks",
        "const long long stop = start + CHUNK < size ? start + CHUNK : size;",
        f"const bool aligned = ({addresses or 0}) % 16 == 0;",
        *["const unsigned first_index = tensor.first_index;"] * (graph.index is not None),
        *declare_totals(graph, work),
        *(_for_blocks if by_blocks else _for_packs)(body),
        *store_partials(graph, work),
    ]


def bound_registers(graph: Graph, work: Pass) -> str:
    """Return the attribute that holds a sweep to 64 registers, if it needs one and will fit.

    Left alone, the compiler fills 80 and more with work that it moves above an exchange.
    """
    nodes = [graph.nodes[index] for index in work.varying]
    encoded = sum(node.op == "int.block_max" for node in nodes)
    is_light = not work.repeated and all(node.dtype != "float64" for node in nodes)
    return "__launch_bounds__(THREADS, 4)" if is_light and 0 < encoded <= 2 else ""


def _for_packs(body: list[str]) -> list[str]:
    pack = [
        "const int n = stop - i < LANES ? stop - i : LANES;",
        "const bool whole = aligned && n == LANES;",
    ]
    head = "for (long long i = start + threadIdx.x * LANES; i < stop; i += THREADS * LANES)"
    return indent_block(head, pack + body)


def _for_blocks(body: list[str]) -> list[str]:
    """The sharers of a block of 8 bits exchange values, so all threads take every turn."""
    pack = [
        "const Share share = take_share(blocks, turn + threadIdx.x / SHARERS);",
        "const long long block = share.block, i = share.first;",
        "const int n = share.count;",
        "const bool whole = aligned && n == LANES && i % LANES == 0;",
    ]
    head = "for (unsigned turn = 0; turn < blocks.count; turn += THREADS / SHARERS)"
    return ["const Blocks blocks = find_blocks(start, stop, n0);", *indent_block(head, pack + body)]


def _load_packs(graph: Graph, loads: _Arrays) -> list[str]:
    """Put all loads in one branch, and unpack after it, so that none waits for the one before."""
    before, whole, partial, after = [], [], [], list[str]()
    for field, i in loads.items():
        kind = TYPES[graph.nodes[i].dtype]
        if graph.nodes[i].dtype == SCALES_DTYPE:
            scale = f"static_cast<const Byte*>(tensor.{field})[block]"
            after.insert(0, f"const Byte x{i} = n ? {scale} : 0;")
            continue
        before.append(f"Words<{kind}> w{i};")
        whole.append(f"w{i} = load<{kind}>(tensor.{field}, i);")
        partial.append(f"w{i} = load_some<{kind}>(tensor.{field}, i, n);")
        after.append(f"const auto x{i} = bits_as<Pack<{kind}>>(w{i});")
    return [*before, *indent_block("if (whole)", whole), *indent_block("else", partial), *after]


def _compute_packs(graph: Graph, work: Pass, stores: _Arrays) -> list[str]:
    """Finish what needs no maximum of a block first, which frees its registers for the rest.

    The second loop repeats the first, and the compiler keeps the values that it needs of that.
    """
    nodes, tops, late = graph.nodes, set[int](), set[int]()
    for index in work.varying:
        if nodes[index].op == "int.block_max":
            tops.update(nodes[index].args)
            late.add(index)
        elif not late.isdisjoint(nodes[index].args):
            late.add(index)

    # What becomes of each value.
    uses = [(i, f"y{i}.at[k] = v{i};") for i in sorted(set(stores.values()))]
    lines = [f"Pack<{TYPES[nodes[i].dtype]}> y{i};" for i, _ in uses]
    for i in work.kept:
        uses.append((i, f"if (k < n) {locate_buffer(graph, i, work.axes)}[i + k] = v{i};"))
    for i in work.reductions:
        uses.append((nodes[i].args[0], f"if (k < n) {accumulate_term(graph, i)}"))
    for i in sorted(tops):
        lines.append(f"unsigned top{i} = 0;")
        uses.append((i, f"if (k < n && v{i} > top{i}) top{i} = v{i};"))

    early = work._replace(varying=tuple(i for i in work.varying if i not in late))
    lines += _for_lanes(graph, early, [use for i, use in uses if i not in late])
    lines += _store_packs(graph, {field: i for field, i in stores.items() if i not in late})
    if late:
        lines += [f"top{i} = largest_among_sharers(top{i});" for i in sorted(tops)]
        lines += _for_lanes(graph, work, [use for i, use in uses if i in late])
        lines += _store_packs(graph, {field: i for field, i in stores.items() if i in late})
    return lines


def _for_lanes(graph: Graph, work: Pass, results: list[str]) -> list[str]:
    """Compute each element of the pack in hand, and then do as `results` say."""
    is_indexed = work.repeated or any(graph.nodes[i].op in REDUCTIONS for i in work.varying)
    axes = list_spanned_axes(graph, work.axes) if is_indexed else []
    lane = [*compute_element(graph, work, packed=True), *results]
    if axes:  # past the end, the position wraps round, so it can still be read from
        carries = " ".join(f"if (++c{axis} == n{axis}) {{ c{axis} = 0;" for axis in axes)
        lane.append(carries + " }" * len(axes))
    loop = indent_block("for (int k = 0; k < LANES; k++)", lane)
    return indent_block("", [*declare_position(axes, "i"), "#pragma unroll", *loop])


def _store_packs(graph: Graph, stores: _Arrays) -> list[str]:
    whole, partial, scales = [], [], []
    for field, i in stores.items():
        if graph.nodes[i].dtype == SCALES_DTYPE:
            scales.append(f"static_cast<Byte*>(tensor.{field})[block] = y{i}.at[0];")
        else:
            whole.append(f"store(tensor.{field}, i, y{i});")
            partial.append(f"store_some(tensor.{field}, i, n, y{i});")
    lines = [*indent_block("if (whole)", whole), *indent_block("else", partial)] if whole else []
    if scales:
        lines.append("__syncwarp();  // all sharers have read the old scale")
        lines += indent_block("if (n && threadIdx.x % SHARERS == 0)", scales)
    return lines
