"""The memory-bandwidth floor: a loop that streams a step's bytes and computes next to nothing.

It shares no code with the library's kernels.
"""

import ctypes
import math
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np

from benchmarks.timing import Contender

LANES = 16


def _source(read, written):
    """Write a loop that reads one array, and reads and rewrites each of the others."""
    kinds = [f"<{LANES} x i{8 * size}>" for size in (read, *written)]
    lines = []
    for k, kind in enumerate(kinds):
        lines += [
            f"%at{k} = getelementptr {kind}, ptr %array{k}, i64 %i",
            f"%old{k} = load {kind}, ptr %at{k}, align 1",
        ]
    for k, kind in enumerate(kinds[1:], 1):
        cast = "bitcast" if kind == kinds[0] else "zext"
        lines += [
            f"%cast{k} = {cast} {kinds[0]} %old0 to {kind}",
            f"%new{k} = xor {kind} %old{k}, %cast{k}",
            f"store {kind} %new{k}, ptr %at{k}, align 1",
        ]
    arrays = ", ".join(f"ptr %array{k}" for k in range(len(kinds)))
    body = "\n".join(lines)
    return f"""
define void @stream(i64 %start, i64 %stop, {arrays}) {{
entry:
  br label %loop
loop:
  %i = phi i64 [%start, %entry], [%next, %loop]
  {body}
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %stop
  br i1 %more, label %loop, label %done
done:
  ret void
}}"""


def floor(shapes, read, written, threads):
    """Return the contender for a gradient of `read` bytes per element and arrays of `written`."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(llvm.get_host_cpu_name(), features)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_source(read, written)), machine)
    engine.finalize_object()
    types = [ctypes.c_int64] * 2 + [ctypes.c_void_p] * (1 + len(written))
    stream = ctypes.CFUNCTYPE(None, *types)(engine.get_function_address("stream"))

    vectors = sum(map(math.prod, shapes)) // LANES
    arrays = [np.ones(vectors * LANES, f"u{size}") for size in written]
    cuts = np.linspace(0, vectors, threads + 1).astype(int).tolist()
    pool = ThreadPoolExecutor(threads)

    def run(grad, engine=engine):
        addresses = [x.ctypes.data for x in (grad, *arrays)]
        list(pool.map(lambda k: stream(cuts[k], cuts[k + 1], *addresses), range(threads)))

    return Contender(run, lambda: np.ones(vectors * LANES, f"u{read}"))
