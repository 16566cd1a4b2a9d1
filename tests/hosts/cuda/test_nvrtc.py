"""Every kernel, inside CuPy's own wrapper and headers, goes through NVIDIA's compiler."""

import cupy
import ml_dtypes  # noqa: F401  (it teaches NumPy the name "bfloat16")
import numpy as np
import pytest
from cupy._core import _carray, _kernel, _scalar, core
from cupy.cuda import compiler
from devices.lowerings import OPERATIONS, RULES

from xpoptim._ir.formula import traced
from xpoptim._ir.graph import Graph
from xpoptim._ir.passes import split
from xpoptim._targets.cuda import emit as cuda

ARRAY, INDEXER, SCALAR = 1, 2, 3  # CuPy's kinds of argument


def sources(opt, dtype):
    param = np.ones(6, dtype)
    state = opt.init(param)
    arrays = [param, param, *state["slots"][""].values(), *state.get("residuals", {}).values()]
    specs = tuple((x.dtype.name, x.shape) for x in arrays)
    graph = traced(opt._template.at(0), tuple(state["slots"][""]), specs)
    assert isinstance(graph, Graph), graph
    return [cuda.emit(graph, work) for work in split(graph)]


def wrapped(source, name):
    """Return the code that CuPy would compile on the kernel's first launch."""
    kernel = cupy.ElementwiseKernel(source.in_params, source.out_params, source.operation, name)
    arguments = [
        _kernel._ArgInfo(ARRAY, cupy.ndarray, param.dtype, 1, True, True)
        if param.raw or param.name[0] in "xy"
        else _kernel._ArgInfo(SCALAR, _scalar.CScalar, param.dtype, 0, True, True)
        for param in kernel.params[:-1]
    ]
    arguments.append(_kernel._ArgInfo(INDEXER, _carray.Indexer, None, 1, True, True))
    types = _kernel._TypeMap(())
    return _kernel._get_elementwise_kernel_code(
        tuple(arguments), types, kernel.params, kernel.operation, name, ""
    )


def compiled(texts):
    options = core.assemble_cupy_compiler_options(cuda.OPTIONS)
    code = "\n".join(["#include <cupy/carray.cuh>", *texts])
    program = compiler._NVRTCProgram(code, method="cubin")  # the public calls ask for a device
    return program.compile((*options, "--device-as-default-execution-space", "-arch=sm_80"))[0]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("cases", [RULES, OPERATIONS], ids=["rules", "operations"])
def test_kernels_compile(cases, dtype):
    kernels = {
        f"{name.replace('-', '_')}_pass{number}": source
        for name, opt in cases.items()
        for number, source in enumerate(sources(opt, dtype))
    }
    binary = compiled(wrapped(source, name) for name, source in kernels.items())
    assert [name for name in kernels if name.encode() not in binary] == []


def test_a_fault_in_the_text_is_caught():
    (source,) = sources(RULES["AdamW"], "float32")
    source = source._replace(operation=source.operation.replace("sqrtf", "no_such_function"))
    with pytest.raises(compiler.CompileException, match="no_such_function"):
        compiled([wrapped(source, "step")])
