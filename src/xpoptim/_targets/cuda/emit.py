"""The CUDA C++ of a graph. It includes no header, so NVRTC alone compiles it.

A pass has those of these functions that it needs:

- `prepare<n>`, a thread for each tensor, computes the uniform values.
- `across<n>_<mask>` takes the reductions that leave some axes. It cuts the terms of each into
  layers, and leaves a partial result per layer, which are added up in order where they are used.
- `sweep<n>` gives a block to each `CHUNK` elements. If it reduces, each block leaves its totals.
- `fold<n>`, a block for each tensor, adds those up.

`prepare0` takes a `Launch`, with as many tensors as an argument holds, and enters them in a table
on the device. An argument goes by value, so nothing waits for a copy, and a CUDA graph captures it.
Every other function takes a `Step`, which points to that table, and is launched once for them all.
"""

from functools import lru_cache
from typing import NamedTuple

from xpoptim._ir.graph import Graph
from xpoptim._ir.grid import list_spanned_axes
from xpoptim._ir.integers import BLOCK
from xpoptim._ir.passes import gather, split
from xpoptim._ir.shapes import ALL_AXES
from xpoptim._targets.cuda.elements import buffers
from xpoptim._targets.cuda.prelude import PRELUDE
from xpoptim._targets.cuda.reductions import write_across, write_fold
from xpoptim._targets.cuda.structs import STRUCTS, count_capacity
from xpoptim._targets.cuda.sweep import bound_registers, write_sweep
from xpoptim._targets.cuda.syntax import indent_block
from xpoptim._targets.cuda.uniforms import write_preparations
from xpoptim._util.dtypes import FLOATS

THREADS = 256
CHUNK = 1 << 14


class Function(NamedTuple):
    """How to launch one.

    Attributes:
        number: That of its pass.
        by_chunks: Whether it has a block for each chunk, or else for each tensor.
    """

    name: str
    number: int
    threads: int = THREADS
    by_chunks: bool = True


def define_macros(graph: Graph, argument_bytes: int) -> dict[str, int]:
    """Return the sizes that the text has in capitals."""
    macros = {
        "SOURCES": len(graph.arrays),
        "TARGETS": len(graph.outputs),
        "SCALARS": graph.inputs["t"],
        "CONSTANTS": len(graph.own),
        "NODES": len(graph.nodes),
        "RANK": len(list_spanned_axes(graph, ALL_AXES)),
        "BUFFERS": len(buffers(graph)),
        "INDEXED": int(graph.index is not None),
        "LANES": _count_lanes(graph),
        "BLOCK": BLOCK,
        "THREADS": THREADS,
        "CHUNK": CHUNK,
    }
    return macros | {"CAPACITY": count_capacity(macros, argument_bytes)}


def _count_lanes(graph: Graph) -> int:
    """Fill 128 bits of the narrowest floats, unless the registers would not hold so many."""
    if graph.has_blocks:
        return 4  # all of them are held while the sharers of a block find its scale
    arrays = (graph.nodes[index] for index in graph.arrays)
    return 16 // min(FLOATS.get(node.dtype, 2) for node in arrays if node.axes)


@lru_cache(maxsize=256)
def emit(graph: Graph, argument_bytes: int) -> tuple[str, tuple[Function, ...]]:
    """Return the text, and its functions in the order in which they run."""
    bodies: dict[Function, list[str]] = {}
    attributes: dict[Function, str] = {}
    preparations = write_preparations(graph)
    for number, work in enumerate(split(graph)):
        if number in preparations:
            bodies[Function(f"prepare{number}", number, 1, by_chunks=False)] = preparations[number]
        for mask in sorted({graph.nodes[index].axes for index in work.reductions} - {0}):
            own = [index for index in work.reductions if graph.nodes[index].axes == mask]
            along = gather(graph, work.axes, own)
            bodies[Function(f"across{number}_{mask}", number)] = write_across(graph, along)
        whole = [index for index in work.reductions if not graph.nodes[index].axes]
        rest = gather(graph, work.axes, [*whole, *work.kept], work.outputs)
        if rest.varying:
            bodies[sweep := Function(f"sweep{number}", number)] = write_sweep(graph, rest)
            attributes[sweep] = bound_registers(graph, rest)
        if whole:
            bodies[Function(f"fold{number}", number, by_chunks=False)] = write_fold(graph, rest)
    macros = define_macros(graph, argument_bytes)
    lines = [*(f"#define {name} {size}" for name, size in macros.items()), STRUCTS, PRELUDE]
    for function, body in bodies.items():
        argument = "Launch launch" if function.name == "prepare0" else "Step step"
        head = f"KERNEL({function.name}, {argument}, {attributes.get(function, '')})"
        lines += indent_block(head, body)
    return "\n".join(lines), tuple(bodies)
