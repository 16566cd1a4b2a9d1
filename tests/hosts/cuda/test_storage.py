"""8-bit state and stochastic rounding in the CUDA kernel, on the stand-in for the driver."""

import numpy as np
import pytest
import torch
from stand_in import cupy
from test_runner import plant
from test_torch import capture

import xpoptim as xo
from benchmarks.gpu import storage
from benchmarks.workloads import MODES
from xpoptim._targets.cuda import emit
from xpoptim.adapters import torch as optim
from xpoptim.conformance._backends import load

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("gpu")]


@pytest.mark.parametrize("opt", storage.RULES[1:], ids=repr)
def test_sums_axes_and_library_calls_match_the_cpu_kernel(opt):
    storage.check(load("cupy"), opt, ["int8, stochastic"])


@pytest.mark.parametrize(
    ("dtype", "options"), [*MODES.values(), ("float16", MODES["int8, residual"][1])], ids=str
)
def test_adamw_is_bit_equal_to_the_cpu_kernel(dtype, options, monkeypatch):
    shapes = [(2 * emit.CHUNK + 7,), (4099, 1), (70, 67), (3, 41, 7, 5), (0,), (5,), ()]
    monkeypatch.setattr(storage, "SHAPES", {str(shape): shape for shape in shapes})
    found, paths = storage.trained(xo.AdamW(0.01), load("cupy"), dtype, options)
    assert paths.count("one CUDA kernel") == len(shapes)
    np.testing.assert_equal(
        found, storage.trained(xo.AdamW(0.01), load("numpy"), dtype, options)[0]
    )


def test_the_probe_finds_a_wrong_scale(monkeypatch):
    plant(monkeypatch, "[block] = ", "[block] = 2 + ")
    param = cupy.ones(4096, "float32")
    with pytest.warns(RuntimeWarning, match="disagrees with NumPy"):
        path = xo.explain(xo.Adam(), param, state=xo.Adam().init(param, state_dtype="int8"))
    assert "eager" in path


def test_the_probe_finds_sharers_that_keep_their_own_maxima(monkeypatch):
    plant(monkeypatch, "distance < SHARERS", "distance < 1")
    param = cupy.ones(4096, "float32")
    with pytest.warns(RuntimeWarning, match="disagrees with NumPy"):
        xo.explain(xo.Lion(), param, state=xo.Lion().init(param, state_dtype="int8"))


@pytest.mark.usefixtures("torch_on_gpu")
@pytest.mark.parametrize("compensate", ["stochastic", "int8"])
def test_replays_draw_new_bits_and_an_overflow_changes_nothing(compensate, gpu):
    def run():
        w = torch.linspace(-1, 1, 4099).bfloat16()
        w.grad, options = torch.cos(9 * w), {"state_dtype": "int8", "compensate": compensate}
        optimizer = optim.SGD([w], 0.01, momentum=0.9, **options)
        optimizer.param_groups[0]["capturable"], optimizer.found_inf = True, torch.zeros(())
        optimizer.step()
        return w, optimizer

    (w, optimizer), (expected, plain) = run(), run()
    with capture(gpu) as replay:
        optimizer.step()
    for overflow in (0, 1, 0):
        optimizer.found_inf.fill_(overflow)
        replay()
    plain.step()
    plain.step()
    torch.testing.assert_close(
        [w, optimizer.state[w]], [expected, plain.state[expected]], rtol=0, atol=0
    )
