"""Reductions, in float64. Their order depends on the shapes alone: with atomics it would vary.

Every thread of a block reaches each barrier, since no loop around one depends on the thread.
"""

from xpoptim._ir.graph import REDUCTIONS, Graph
from xpoptim._ir.grid import list_spanned_axes
from xpoptim._ir.passes import Pass
from xpoptim._targets.cuda.elements import (
    DEPTH,
    compute_element,
    declare_lengths,
    declare_position,
    express_size,
    layer_depth,
    locate_buffer,
    open_chunk,
    open_tensor,
)
from xpoptim._targets.cuda.syntax import fold_term, indent_block, spell_exactly


def declare_totals(graph: Graph, work: Pass) -> list[str]:
    identities = ((i, REDUCTIONS[graph.nodes[i].op][1]) for i in work.reductions)
    return [f"double total{i} = {spell_exactly(identity)};" for i, identity in identities]


def accumulate_term(graph: Graph, index: int) -> str:
    node = graph.nodes[index]
    term = f"double(v{node.args[0]})"
    term = f"({term} * {term})" if node.value else term
    return f"total{index} = {fold_term(node, f'total{index}', term)};"


def _tree(graph: Graph, work: Pass, team: str) -> list[str]:
    """Fold the totals of each `team` of neighbouring threads into those of its first."""
    cells = {f"shared[{column}]": i for column, i in enumerate(work.reductions)}
    folds = [
        f"{x}[me] = total{i} = {fold_term(graph.nodes[i], f'total{i}', f'{x}[me + half]')};"
        for x, i in cells.items()
    ]
    return [
        f"__shared__ double shared[{len(cells)}][THREADS];",
        *(f"{x}[me] = total{i};" for x, i in cells.items()),
        *indent_block(
            f"for (int half = {team} / 2; half; half /= 2)",
            ["__syncthreads();", *indent_block(f"if (me % {team} < half)", folds)],
        ),
        "__syncthreads();",
    ]


def store_partials(graph: Graph, work: Pass) -> list[str]:
    if not work.reductions:
        return []
    partials = f"(step.partials + (long long)blockIdx.x * {len(work.reductions)})"
    stores = [f"{partials}[{column}] = total{i};" for column, i in enumerate(work.reductions)]
    lines = ["const int me = threadIdx.x;", *_tree(graph, work, "THREADS")]
    return lines + indent_block("if (me == 0)", stores)


def write_fold(graph: Graph, work: Pass) -> list[str]:
    """Give a block the totals that the chunks of one tensor have left."""
    count, folds, stores = len(work.reductions), [], []
    for column, index in enumerate(work.reductions):
        total, term = f"total{index}", f"partials[chunk * {count} + {column}]"
        folds.append(f"{total} = {fold_term(graph.nodes[index], total, term)};")
        stores.append(f"row[{index}] = {total};")
    return [
        *open_tensor("blockIdx.x"),
        *declare_lengths(graph),
        "const int me = threadIdx.x;",
        f"const long long size = {express_size(graph, work.axes)};",
        f"const double* partials = step.partials + (long long)tensor.first_block * {count};",
        *declare_totals(graph, work),
        *indent_block("for (long long chunk = me; chunk * CHUNK < size; chunk += THREADS)", folds),
        *_tree(graph, work, "THREADS"),
        *indent_block("if (me == 0)", stores),
    ]


def write_across(graph: Graph, work: Pass) -> list[str]:
    """Give each partial result to a team of threads."""
    mask = graph.nodes[work.reductions[0]].axes
    crossed, depth = work.axes & ~mask, layer_depth(work.axes, mask)
    partial = [
        *declare_position(list_spanned_axes(graph, mask), "item % results"),
        f"const long long start = item / results * {depth};",
        f"const int count = terms - start < {depth} ? terms - start : {depth};",
        *_for_terms(graph, work, list_spanned_axes(graph, crossed)),
    ]
    stores = [f"{locate_buffer(graph, i, work.axes)}[item] = total{i};" for i in work.reductions]
    body = [
        "const long long item = first + me / team;",
        *declare_totals(graph, work),
        *indent_block("if (item < items)", partial),
        *_tree(graph, work, "team"),
        *indent_block("if (item < items && me % team == 0)", stores),
    ]
    return [
        *open_chunk(graph, work),
        f"const long long results = {express_size(graph, mask)};",
        f"const long long terms = {express_size(graph, crossed)};",
        f"const long long items = results * ((terms + {depth - 1}) / {depth});",
        "const int me = threadIdx.x;",
        "int team = 1;",
        f"while (team < {depth // DEPTH} && 16 * team <= terms) team *= 2;",
        "const long long stride = (tensor.size + CHUNK - 1) / CHUNK * (THREADS / team);",
        "long long first = chunk * (THREADS / team);",
        *indent_block("for (; first < items; first += stride)", body),
    ]


def _for_terms(graph: Graph, work: Pass, axes: list[int]) -> list[str]:
    """Terms along one axis, as a matrix has, get a loop without a branch, whose loads overlap."""
    head = "for (int k = me % team; k < count; k += team)"
    term = compute_element(graph, work, packed=False)
    term += [accumulate_term(graph, index) for index in work.reductions]
    on_line = [
        f"const long long c{axis} = {'start + k' if axis == axes[0] else 0};" for axis in axes
    ]
    quick = ["#pragma unroll 4", *indent_block(head, on_line + term)]
    if len(axes) == 1:
        return quick
    general = indent_block(head, declare_position(axes, "start + k") + term)
    return [*indent_block(f"if (terms == n{axes[0]})", quick), *indent_block("else", general)]
