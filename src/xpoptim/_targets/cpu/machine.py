"""Compiling a graph for this CPU. This is the only module that imports llvmlite."""

import ctypes
import os
import threading
from functools import cache, lru_cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from xpoptim._ir.graph import Graph
from xpoptim._ir.passes import split
from xpoptim._targets.cpu.emit import Compiled, emit

_PREPARE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)
_SWEEP = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # calling one of these releases the GIL

# A fork waits for a compilation in another thread, whose locks the child could never release.
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


class Cpu(NamedTuple):
    """A target, in LLVM's terms."""

    triple: str
    name: str
    features: str

    @property
    def converts_float16(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64")) or "+f16c" in self.features.split(",")

    def machine(self) -> Any:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(cpu=self.name, features=self.features, opt=2, jit=True)


@cache
def this_cpu() -> Cpu:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name implies them
        features = ""
    return Cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def module_for(graph: Graph, cpu: Cpu) -> Any:
    """Return the verified LLVM module of `graph`."""
    text = emit(graph, split(graph), cpu.converts_float16)
    module = llvm.parse_assembly(text, context=llvm.create_context())
    module.triple = cpu.triple
    module.verify()
    return module


@lru_cache(maxsize=256)
def compile_graph(graph: Graph, cpu: Cpu) -> tuple[Compiled, ...]:
    with _compiling:
        engine = llvm.create_mcjit_compiler(module_for(graph, cpu), cpu.machine())
        engine.finalize_object()
        kernels = []
        for number, work in enumerate(split(graph)):
            prepare = engine.get_function_address(f"prepare{number}")
            sweep = engine.get_function_address(f"sweep{number}")
            kernels.append(Compiled(work, _PREPARE(prepare), _SWEEP(sweep), sweep, engine))
        return tuple(kernels)
