"""The CUDA C++ of a graph. It includes no header, so NVRTC alone compiles it.

Each pass has these functions, whose one argument is a `Launch`. That goes by value, so no table is
copied to the device, and a CUDA graph captures it.

- `prepare<n>`, a thread per tensor, computes the uniform values in float64.
- `sweep<n>` gives a block to each `CHUNK` elements. If it reduces, each block leaves its totals.
- `fold<n>`, a thread per tensor, adds those up in order. With atomics, the order would vary.
"""

import struct
from enum import IntEnum
from functools import lru_cache

from xpoptim._dtypes import FLOATS
from xpoptim._ir.graph import REDUCTIONS, Graph, Node
from xpoptim._ir.passes import Pass, split

THREADS = 256
CHUNK = 1 << 14
WORDS = 512  # of 8 bytes in a `Launch`: the most that every driver allows


class Word(IntEnum):
    """The words at the start of a `Launch`. Each scalar then has two, and each tensor `width`."""

    TENSOR_COUNT = 0
    UNIFORMS = 1
    PARTIALS = 2
    COUNTS = 3


def header(graph: Graph) -> int:
    return len(Word) + 2 * graph.inputs["t"]


def width(graph: Graph) -> int:
    return len(graph.arrays) + len(graph.outputs) + 3


def capacity(graph: Graph) -> int:
    """Return how many tensors one launch holds."""
    return min((WORDS - header(graph)) // width(graph), THREADS)


_TYPES = {"float16": "Bits", "bfloat16": "Bits", "float32": "float", "float64": "double"}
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

_PRELUDE = """
typedef unsigned short Bits;
struct Scalar { double value; const double* on_device; };
struct Tensor {
    const void* sources[SOURCES];
    void* targets[TARGETS];
    long long size, whole_size;
    int first_block, count;  // the count itself, or its place among those on the device
};
struct Launch {
    long long tensor_count;
    double *uniforms, *partials;  // [tensor][node] and [block][reduction]
    const int* counts;
#if SCALARS
    Scalar scalars[SCALARS];
#endif
    Tensor tensors[CAPACITY];
};
#define KERNEL(name) extern "C" __global__ void name(const __grid_constant__ Launch launch)
#define INLINE __device__ __forceinline__

template <class To, class From> INLINE To bits_as(From x) {
    To y;
    memcpy(&y, &x, sizeof y);
    return y;
}
INLINE float from_bfloat16(Bits x) { return bits_as<float>(unsigned(x) << 16); }
INLINE Bits to_bfloat16(float x) {
    const unsigned bits = bits_as<unsigned>(x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
struct alignas(16) Wide { unsigned x, y, z, w; };
#ifdef __CUDACC_RTC__
INLINE void put(Wide* to, Wide v) {  // left to itself, the compiler splits some of these stores
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :: "l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}
INLINE float from_float16(Bits x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
    return y;
}
INLINE Bits to_float16(float x) {
    Bits y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
    return y;
}
#else  // on the host, for tests
INLINE void put(Wide* to, Wide v) { *to = v; }
INLINE float from_float16(Bits x) { return bits_as<_Float16>(x); }
INLINE Bits to_float16(float x) { return bits_as<Bits>(_Float16(x)); }
#endif

// A thread takes LANES elements at a time: `n` of them at a tensor's end.
template <class T> struct alignas(16) Pack { T at[LANES]; };
template <class T> INLINE Pack<T> load(const void* base, long long i, int n, bool whole) {
    const T* from = static_cast<const T*>(base) + i;
    if (whole) return *reinterpret_cast<const Pack<T>*>(from);
    Pack<T> pack;
    #pragma unroll
    for (int k = 0; k < LANES; k++) pack.at[k] = k < n ? from[k] : T(0);
    return pack;
}
template <class T> INLINE void store(void* base, long long i, int n, bool whole, Pack<T> pack) {
    T* to = static_cast<T*>(base) + i;
    if (whole) {
        struct Parts { Wide at[sizeof pack / 16]; };
        const Parts parts = bits_as<Parts>(pack);
        #pragma unroll
        for (int k = 0; k < sizeof pack / 16; k++)
            put(reinterpret_cast<Wide*>(to) + k, parts.at[k]);
        return;
    }
    #pragma unroll
    for (int k = 0; k < LANES; k++) if (k < n) to[k] = pack.at[k];
}
INLINE int owner_of_block(const Launch& launch) {
    int low = 0, high = launch.tensor_count - 1;
    while (low < high) {
        const int middle = (low + high + 1) / 2;
        if (launch.tensors[middle].first_block <= int(blockIdx.x)) low = middle;
        else high = middle - 1;
    }
    return low;
}
"""
_TENSOR = [
    "const Tensor& tensor = launch.tensors[number];",
    "double* row = launch.uniforms + number * NODES;",
]
_PER_TENSOR = ["const int number = threadIdx.x;", "if (number >= launch.tensor_count) return;"]


@lru_cache(maxsize=256)
def emit(graph: Graph) -> tuple[str, tuple[str, ...]]:
    """Return the text, and the names of its functions."""
    arrays = [graph.nodes[index] for index in graph.arrays]
    sizes = {
        "SOURCES": len(arrays),
        "TARGETS": len(graph.outputs),
        "SCALARS": graph.inputs["t"],
        "NODES": len(graph.nodes),
        "CAPACITY": capacity(graph),
        "LANES": 16 // min(FLOATS[node.dtype] for node in arrays if node.axes),
        "THREADS": THREADS,
        "CHUNK": CHUNK,
    }
    functions = {}
    for number, work in enumerate(split(graph)):
        functions[f"prepare{number}"] = _prepare(graph, work)
        if work.varying:
            functions[f"sweep{number}"] = _sweep(graph, work)
        if work.reductions:
            functions[f"fold{number}"] = _fold(graph, work)
    lines = [*(f"#define {name} {size}" for name, size in sizes.items()), _PRELUDE]
    for name, body in functions.items():
        lines += _block(f"KERNEL({name})", body)
    return "\n".join(lines), tuple(functions)


def _block(head: str, body: list[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in body), "}"]


def _let(dtype: str, name: str, expression: str) -> str:
    kind = _TYPES.get(dtype, dtype)
    return f"const {kind} {name} = static_cast<{kind}>({expression});"


def _applied(op: str, dtype: str, *args: str) -> str:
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
    for column, (_, index) in enumerate(() if work.reductions else graph.outputs):
        if not (node := graph.nodes[index]).axes:
            target = f"static_cast<{_TYPES[node.dtype]}*>(tensor.targets[{column}])"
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
        case "constant":
            return _exactly(node.value)
        case "array":
            return f"*static_cast<const {_TYPES[node.dtype]}*>(tensor.sources[{node.value}])"
        case "astype":
            return f"u{node.args[0]}"
    if node.op in REDUCTIONS:
        return f"row[{index}]"
    return _applied(node.op, "float64", *(f"u{arg}" for arg in node.args))


def _sweep(graph: Graph, work: Pass) -> list[str]:
    nodes, outputs = graph.nodes, () if work.reductions else graph.outputs
    loads = {f"sources[{nodes[i].value}]": i for i in work.varying if nodes[i].op == "array"}
    stores = {f"targets[{column}]": i for column, (_, i) in enumerate(outputs) if nodes[i].axes}
    users = [nodes[index] for index in work.varying]
    operands = {(a, graph.operand_dtype(n, a)) for n in users for a in n.args if not nodes[a].axes}
    addresses = " | ".join(f"bits_as<unsigned long long>(tensor.{x})" for x in (*loads, *stores))

    lane = [_let(nodes[i].dtype, f"v{i}", _varying(graph, i)) for i in work.varying]
    lane += [f"y{column}.at[k] = v{index};" for column, index in enumerate(stores.values())]
    for index in work.reductions:
        term = f"double(v{nodes[index].args[0]})"
        term = f"({term} * {term})" if nodes[index].value else term
        lane.append(f"if (k < n) total{index} = {_folded(nodes[index], f'total{index}', term)};")
    # Every load is above every store, so a target may be its own source.
    loop = [
        "const int n = stop - i < LANES ? stop - i : LANES;",
        "const bool whole = aligned && n == LANES;",
        *(
            f"const auto x{i} = load<{_TYPES[nodes[i].dtype]}>(tensor.{x}, i, n, whole);"
            for x, i in loads.items()
        ),
        *(f"Pack<{_TYPES[nodes[i].dtype]}> y{column};" for column, i in enumerate(stores.values())),
        "#pragma unroll",
        *_block("for (int k = 0; k < LANES; k++)", lane),
        *(f"store(tensor.{x}, i, n, whole, y{column});" for column, x in enumerate(stores)),
    ]
    return [
        "const int number = owner_of_block(launch);",
        *_TENSOR,
        *(_let(dtype, f"u{i}_{dtype}", f"row[{i}]") for i, dtype in sorted(operands)),
        *(f"double total{i} = {_exactly(REDUCTIONS[nodes[i].op][1])};" for i in work.reductions),
        f"const bool aligned = ({addresses or 0}) % 16 == 0;",
        "const long long start = (long long)(blockIdx.x - tensor.first_block) * CHUNK;",
        "const long long stop = start + CHUNK < tensor.size ? start + CHUNK : tensor.size;",
        *_block(
            "for (long long i = start + threadIdx.x * LANES; i < stop; i += THREADS * LANES)", loop
        ),
        *_across_the_block(graph, work),
    ]


def _varying(graph: Graph, index: int) -> str:
    nodes, node = graph.nodes, graph.nodes[index]
    if node.op == "array":
        return f"x{index}.at[k]"
    args = [f"v{a}" if nodes[a].axes else f"u{a}_{graph.operand_dtype(node, a)}" for a in node.args]
    if node.op != "astype":
        return _applied(node.op, node.dtype, *args)
    if FLOATS.get(source := nodes[node.args[0]].dtype) == 2:
        return f"from_{source}({args[0]})"
    return f"to_{node.dtype}({args[0]})" if FLOATS[node.dtype] == 2 else args[0]


def _folded(reduction: Node, total: str, term: str) -> str:
    return _applied(REDUCTIONS[reduction.op][0], "float64", total, term)


def _across_the_block(graph: Graph, work: Pass) -> list[str]:
    """Fold the threads' totals as a tree, and leave the block's."""
    if not work.reductions:
        return []
    cells = {f"shared[{column}]": i for column, i in enumerate(work.reductions)}
    folds = [
        f"{x}[me] = {_folded(graph.nodes[i], f'{x}[me]', f'{x}[me + half]')};"
        for x, i in cells.items()
    ]
    partials = f"launch.partials + (long long)blockIdx.x * {len(cells)}"
    return [
        f"__shared__ double shared[{len(cells)}][THREADS];",
        "const int me = threadIdx.x;",
        *(f"{x}[me] = total{i};" for x, i in cells.items()),
        *_block(
            "for (int half = THREADS / 2; half; half /= 2)",
            ["__syncthreads();", *_block("if (me < half)", folds)],
        ),
        *_block("if (me == 0)", [f"({partials})[{k}] = {x}[0];" for k, x in enumerate(cells)]),
    ]


def _fold(graph: Graph, work: Pass) -> list[str]:
    count = len(work.reductions)
    lines = [*_PER_TENSOR, *_TENSOR]
    lines.append(
        f"const double* first = launch.partials + (long long)tensor.first_block * {count};"
    )
    for column, index in enumerate(work.reductions):
        total, term = f"total{index}", f"first[block * {count} + {column}]"
        lines += [
            f"double {total} = first[{column}];",
            "for (long long block = 1; block * CHUNK < tensor.size; block++)",
            f"    {total} = {_folded(graph.nodes[index], total, term)};",
            f"row[{index}] = {total};",
        ]
    return lines
