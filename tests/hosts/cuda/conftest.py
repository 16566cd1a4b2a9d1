import importlib
import sys
from functools import cache
from pathlib import Path

import array_api_compat
import ml_dtypes  # noqa: F401  (it teaches NumPy the name "bfloat16")
import pytest

sys.path.insert(0, str(Path(__file__).parent))

import stand_in
from host_driver import GPU, IS_SANITIZED

from xpoptim._backends import BACKENDS
from xpoptim._backends.torch import TORCH
from xpoptim._engine import norms, plan
from xpoptim._targets import cuda
from xpoptim._targets.cuda import driver, probe

sys.modules["cupy"] = stand_in.cupy
sys.modules["array_api_compat.cupy"] = array_api_compat.cupy = stand_in.compat
BACKENDS[stand_in.ndarray] = importlib.import_module("xpoptim._backends.cupy").BACKEND


@cache
def compile_once(text, architecture, real=driver.compiled):
    """Have NVRTC accept a text. The stand-in runs the text, and the binary only names it."""
    if IS_SANITIZED:  # the same tests have compiled it without the sanitizer
        return text.encode()
    return real(text, architecture)


@pytest.fixture
def gpu(monkeypatch):
    """The real compiler and launcher, on the stand-in for the driver, as if in a new process."""

    def compiled(text, architecture):
        binary = compile_once(text, architecture)
        GPU.texts[binary] = text
        return binary

    monkeypatch.setattr(driver, "driver", GPU)
    monkeypatch.setattr(driver, "compiled", compiled)
    for cached in (driver.loaded, driver._opened, cuda._missing_on, probe._cell):
        cached.cache_clear()
    plan.forget()
    norms._CACHE.clear()
    GPU.__init__()
    return GPU


@pytest.fixture
def torch_on_gpu(gpu, monkeypatch):
    """Take CPU tensors for CUDA ones, but for counters and rates that `on_host` holds."""

    def numpy_view(x, real=TORCH.numpy_view):
        is_counter = not x.is_floating_point() and not x.untyped_storage().resizable()
        return real(x) if is_counter or any(x is y for y in gpu.on_host) else None

    gpu.on_host = []
    monkeypatch.setattr(TORCH, "numpy_view", numpy_view)
    targets = ("rows", "branches", "cuda", "foreach", "staged")
    monkeypatch.setattr(TORCH, "targets", lambda arrays: targets)
    monkeypatch.setattr(TORCH, "gpu", lambda x: 0)
    monkeypatch.setattr(TORCH, "stream", lambda number: gpu.stream)
    monkeypatch.setattr(TORCH, "is_capturing", gpu.is_capturing)
    return gpu
