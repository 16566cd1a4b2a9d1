"""Every kernel goes through NVIDIA's compiler."""

import re
import subprocess

import numpy as np
import pytest
from cuda.bindings import nvrtc
from devices.lowerings import ALONG_AXES, OPERATIONS, RULES, Margins

import xpoptim as xo
from benchmarks.workloads import MODES
from xpoptim._ir.constants import lift_unless_elementwise
from xpoptim._ir.formula import trace_formula
from xpoptim._ir.graph import Graph
from xpoptim._targets.cuda import driver, emit, structs

DTYPES = ["float64", "float32", "float16", "bfloat16"]


def graph_of(opt, dtype, shape=6, **options):
    param = np.ones(shape, dtype)
    state = opt.init(param, **options)
    arrays = [param, param, *state["slots"][""].values(), *state.get("residuals", {}).values()]
    specs = tuple((x.dtype.name, x.shape) for x in arrays)
    graph = trace_formula(opt._template.at(0), tuple(state["slots"][""]), specs)
    assert isinstance(graph, Graph), graph
    return lift_unless_elementwise(graph).graph


def source(opt, dtype, shape=6, **options):
    return emit.emit(graph_of(opt, dtype, shape, **options), 32764)


@pytest.mark.parametrize(
    ("opt", "options", "optional"),
    [
        (xo.AdamW(), {}, set()),
        (xo.Adafactor(), {}, {"grid", "constants"}),
        (xo.AdamW(), {"state_dtype": "int8"}, {"grid", "first_index"}),
    ],
)
def test_the_dtypes_mirror_the_structs(opt, options, optional):
    graph = graph_of(opt, "float32", (64, 128), **options)
    macros = emit.define_macros(graph, 4096)
    launch = structs.launch_dtype(macros)
    tensor, scalar = launch["tensors"].base, launch["scalars"].base
    assert {"grid", "first_index", "constants"}.intersection(tensor.names) == optional
    mirrors = {"Launch": launch, "Step": launch["step"], "Tensor": tensor, "Scalar": scalar}
    claims = ["sizeof(Launch) <= 4096", "sizeof(Launch) + sizeof(Tensor) > 4096"]
    for struct, dtype in mirrors.items():
        claims.append(f"sizeof({struct}) == {dtype.itemsize}")
        for name, (field, offset) in dtype.fields.items():
            claims.append(f"__builtin_offsetof({struct}, {name}) == {offset}")
            claims.append(f"sizeof({struct}::{name}) == {field.itemsize}")
    defines = [f"-D{name}={size}" for name, size in macros.items()]
    text = structs.STRUCTS + "".join(f"static_assert({claim});\n" for claim in claims)
    command = ["g++", "-fsyntax-only", *defines, "-x", "c++", "-"]
    subprocess.run(command, input=text, text=True, check=True)


@pytest.mark.parametrize(("dtype", "architecture"), [("float16", 80), ("bfloat16", 90)])
def test_every_rule_compiles(dtype, architecture):
    """`test_runner.py` compiles them in float32 and float64, for architecture 80."""
    for opt in RULES.values():
        text, functions = source(opt, dtype)
        binary = driver.compiled(text, architecture)
        assert binary.startswith(b"\x7fELF")
        assert [x for x in functions if x.name.encode() not in binary] == []


@pytest.mark.parametrize(("dtype", "architecture"), [("float32", 80), ("bfloat16", 90)])
def test_reductions_along_axes_compile(dtype, architecture):
    """`test_runner.py` compiles them in float64."""
    for opt in [*ALONG_AXES.values(), Margins()]:
        assert b"across" in driver.compiled(source(opt, dtype, (3, 4))[0], architecture)


def test_every_operation_compiles_in_float32():
    """`test_runner.py` compiles them in float64."""
    for opt in OPERATIONS.values():
        assert b"sweep0" in driver.compiled(source(opt, "float32")[0], 80)


@pytest.mark.parametrize(("dtype", "storage"), [*((x, {}) for x in DTYPES), *MODES.values()])
def test_adamw_moves_whole_packs_within_64_registers_and_no_local_memory(dtype, storage):
    """A pack has 128 bits of floats. In 8 bits it has four elements, and so 32 bits of codes."""
    text = source(xo.AdamW(), dtype, 4096, **storage)[0]
    program = nvrtc.nvrtcCreateProgram(text.encode(), b"a.cu", 0, [], [])[1]
    options = [
        *map(str.encode, driver._OPTIONS),
        b"--gpu-architecture=sm_90",
        b"--ptxas-options=-v",
    ]
    assert nvrtc.nvrtcCompileProgram(program, len(options), options)[0] == 0
    ptx, log = (
        bytes(nvrtc.nvrtcGetPTXSize(program)[1]),
        bytes(nvrtc.nvrtcGetProgramLogSize(program)[1]),
    )
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcGetProgramLog(program, log)
    sweep = next(x for x in ptx.decode().split(".entry ") if x.startswith("sweep0"))
    for access, arrays in (("ld", 4), ("st", 3)):
        widths = re.findall(rf"{access}\.global\.(v[24]\.)?u32", sweep)
        if storage.get("state_dtype") == "int8":
            assert widths.count("v4." if dtype == "float32" else "v2.") == arrays - 2
            assert widths.count("") >= 2
        else:
            assert widths.count("v4.") >= arrays
    assert ".local" not in sweep
    usage = r"for sweep0\s.*?(\d+) bytes stack frame, (\d+) bytes spill.*?Used (\d+) registers"
    stack, spills, registers = map(int, re.search(usage, log.decode(), re.S).groups())
    assert (stack, spills) == (0, 0)
    assert registers <= 64 or dtype == "float64"


def test_a_fault_in_the_text_is_caught():
    text = source(xo.AdamW(), "float32")[0].replace("sqrtf", "no_such_function")
    with pytest.raises(RuntimeError, match="no_such_function"):
        driver.compiled(text, 80)
