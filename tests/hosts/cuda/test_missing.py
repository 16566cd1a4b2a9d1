"""A GPU whose machine lacks something: the kernel is found anyway, or one warning has the cure."""

import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from cuda.bindings import nvrtc
from cuda.pathfinder import DynamicLibNotFoundError

import xpoptim as xo
from xpoptim._targets.cuda import driver
from xpoptim.adapters import torch as optim

pytestmark = pytest.mark.usefixtures("torch_on_gpu")
PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]


def the_warning():
    """Step in each way that asks for a kernel, and return the only warning."""
    w = torch.ones(4, 4)
    w.grad = torch.ones(4, 4)
    optimizers = optim.SGD([w], 0.5, fused=True), optim.wrap(xo.Clipped(xo.SGD(1.0), 1.0), [w])
    with pytest.warns(RuntimeWarning, match="slower path") as caught:  # noqa: PT031
        for optimizer in (*optimizers, optim.Muon([w], 0.0)):
            optimizer.step()
    torch.testing.assert_close(w, torch.full((4, 4), 1 - 0.5 - 0.25))
    assert not optimizers[0]._step_supports_amp_scaling
    (message,) = (str(x.message) for x in caught)
    assert message.partition(": ")[2] in xo.explain(optimizers[0]).partition("foreach: ")[2]
    return message


def test_without_the_bindings_the_cure_is_what_the_extra_installs(monkeypatch):
    monkeypatch.setitem(sys.modules, "xpoptim._targets.cuda.driver", None)
    requirement = re.search(r'pip install "(cuda-bindings.*)"', the_warning())[1]
    for platform in ("linux", "win32"):
        line = f"{requirement}; sys_platform == '{platform}'"
        assert any(x.startswith(line) for x in PROJECT["optional-dependencies"]["torch"])


@pytest.mark.parametrize(
    ("version", "architecture", "package"),
    [
        (13000, 90, '"nvidia-cuda-nvrtc==13.*"'),
        (12080, 90, "nvidia-cuda-nvrtc-cu12"),
        (13000, 70, "nvidia-cuda-nvrtc-cu12"),
    ],
)
def test_without_nvrtc_the_cure_suits_the_machine(version, architecture, package, gpu, monkeypatch):
    def absent():
        raise DynamicLibNotFoundError("no libnvrtc")

    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", absent)
    gpu.version, gpu.architecture = version, architecture
    assert the_warning().endswith(f"pip install {package}")


@pytest.mark.parametrize(
    ("architecture", "words"), [(60, "needs sm_70 or later"), (70, "nvidia-cuda-nvrtc-cu12")]
)
def test_an_old_gpu_is_named(architecture, words, gpu):
    gpu.architecture = architecture
    assert words in the_warning()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("architecture", [99, 990])
def test_a_gpu_that_nvrtc_does_not_know_gets_the_ptx_before_it(architecture, gpu):
    gpu.architecture, w = architecture, torch.ones(5)
    w.grad = torch.ones(5)
    optim.SGD([w], 0.25).step()
    assert (w.tolist(), bool(gpu.events["launches"])) == ([0.75] * 5, True)
    (ptx,) = gpu.texts
    before = 90 if architecture == 99 else max(driver.nvrtc.nvrtcGetSupportedArchs()[1])
    assert f".target sm_{before}\n".encode() in ptx
    assert ptx.endswith(b"\0")  # which is how the driver finds its end
    # The driver would be free to contract a product that names no rounding.
    assert set(re.findall(rb"\b(?:mul|fma)[.\w]*\.f32", ptx)) == {b"mul.rn.f32"}
