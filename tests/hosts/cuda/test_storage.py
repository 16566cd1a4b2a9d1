"""8-bit state and stochastic rounding in the CUDA kernel, on the stand-in for the driver."""

import numpy as np
import pytest
from stand_in import cupy
from test_runner import plant

import xpoptim as xo
from benchmarks import gpu_storage
from benchmarks.workloads import MODES
from xpoptim._targets.cuda import emit

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("gpu")]


@pytest.mark.parametrize("opt", gpu_storage.RULES[1:], ids=repr)
def test_sums_axes_and_library_calls_match_the_cpu_kernel(opt):
    gpu_storage.check(cupy.zeros(1), [opt], ["int8, stochastic"])


@pytest.mark.parametrize(
    ("dtype", "options"), [*MODES.values(), ("float16", MODES["int8, residual"][1])], ids=str
)
def test_adamw_is_bit_equal_to_the_cpu_kernel(dtype, options, monkeypatch):
    shapes = [(2 * emit.CHUNK + 7,), (4099, 1), (70, 67), (3, 41, 7, 5), (0,), (5,), ()]
    monkeypatch.setattr(gpu_storage, "SHAPES", {str(shape): shape for shape in shapes})
    found, paths = gpu_storage.trained(xo.AdamW(0.01), cupy.array, dtype, options)
    assert paths.count("one CUDA kernel") == len(shapes)
    np.testing.assert_equal(found, gpu_storage.trained(xo.AdamW(0.01), np.array, dtype, options)[0])


def test_the_probe_finds_a_wrong_scale(monkeypatch):
    plant(monkeypatch, "[block] = ", "[block] = 2 + ")
    param = cupy.ones(4096, "float32")
    with pytest.warns(RuntimeWarning, match="disagrees with NumPy"):
        path = xo.explain(xo.Adam(), param, state=xo.Adam().init(param, state_dtype="int8"))
    assert "eager" in path
