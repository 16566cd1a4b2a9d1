"""The machine, and proof that the kernel takes a step which equals torch's."""

from collections.abc import Iterator

import torch

import xpoptim as xo
from benchmarks.gpu import checks, device
from benchmarks.gpu.libraries import cupy_or_numpy, require_library
from benchmarks.gpu.rows import Figures, Row, Setting, require
from xpoptim.adapters import torch as optim
from xpoptim.conformance._backends import load

_RATE, _STEPS = 0.01, range(1, 4)


def _device(setting: Setting) -> Iterator[Figures]:
    yield {"found": device.describe(setting)}


def _driver(setting: Setting) -> Iterator[Figures]:
    """The NVRTC that gets loaded need not be the one that pip has installed."""
    from cuda.bindings import driver, nvrtc

    version = driver.cuDriverGetVersion()[1]
    major, minor = nvrtc.nvrtcVersion()[1:]
    yield {
        "found": f"driver for CUDA {version // 1000}.{version % 1000 // 10}, NVRTC {major}.{minor}"
    }


def _trained(optimizer: torch.optim.Optimizer, setting: Setting) -> list[torch.Tensor]:
    params: list[torch.Tensor] = optimizer.param_groups[0]["params"]
    for step in _STEPS:
        checks.set_gradients(params, checks.noise(step, setting))
        optimizer.step()
    return params


def _by_torch(setting: Setting) -> list[torch.Tensor]:
    return _trained(torch.optim.AdamW(checks.small_model(setting), _RATE), setting)


def _on_torch(setting: Setting) -> Iterator[Figures]:
    optimizer = optim.AdamW(checks.small_model(setting), _RATE)
    ours = _trained(optimizer, setting)
    yield from checks.compare_moves(ours, _by_torch(setting), checks.FLOAT32, setting)
    checks.require_kernels(xo.explain(optimizer), setting)
    # That is only xpoptim's word. Any fallback would have to ask torch for AdamW's square root.
    operators = {x.name for x in device.profiled(optimizer.step, setting, kernels=False)}
    roots = sorted(name for name in operators if "sqrt" in name)
    require(not roots, f"no kernel took the step: torch ran {', '.join(roots)}")


def _on_cupy(setting: Setting) -> Iterator[Figures]:
    library = load(require_library(cupy_or_numpy(setting), setting))
    params, *grads = (
        [library.put(x.cpu().numpy()) for x in checks.noise(seed, setting)] for seed in (0, *_STEPS)
    )
    opt = xo.like.torch.AdamW(_RATE)
    state = opt.init(params)
    for grad in grads:
        params, state = opt.step(params, grad, state, inplace=True)
    ours = [torch.from_numpy(library.get(x)).to(setting.device) for x in params]
    yield from checks.compare_moves(ours, _by_torch(setting), checks.FLOAT32, setting)
    checks.require_kernels(xo.explain(opt, params, state=state), setting)


def rows(setting: Setting) -> list[Row]:
    return [
        Row("device", _device),
        *([Row("CUDA", _driver)] if setting.on_gpu else []),
        Row("AdamW on torch", _on_torch),
        Row(f"AdamW on {cupy_or_numpy(setting)}", _on_cupy),
    ]
