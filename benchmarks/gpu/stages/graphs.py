"""Steps that never wait for the host: replays of a CUDA graph, and steps under `GradScaler`."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch

import xpoptim as xo
from benchmarks.gpu import checks, device
from benchmarks.gpu.rows import Figures, Row, Setting
from xpoptim.adapters import torch as optim

CLASSES = {"AdamW": checks.FLOAT32, "Muon": checks.BFLOAT16, "NAdam": checks.FLOAT32}
"""Those that are compared with torch's class of the same name, and how closely."""

_RATES = (0.1, 0.05, 0.02, 0.2)


def _peer(name: str, params: list[torch.Tensor]) -> torch.optim.Optimizer:
    if name == "Muon":
        checks.require_muon()
    optimizer: torch.optim.Optimizer = getattr(torch.optim, name)(params, _RATES[0])
    return optimizer


def _replayed(name: str, setting: Setting) -> Iterator[Figures]:
    """A replay must advance the count, and read the new rate and the new gradients."""
    ours, theirs = checks.small_model(setting), checks.small_model(setting)
    peer, lr = _peer(name, theirs), torch.tensor(_RATES[0], device=setting.device)
    optimizer = getattr(optim, name)([{"params": ours, "capturable": True}], lr)
    step = optimizer.step
    for number, rate in enumerate(_RATES, 1):
        lr.fill_(rate)
        peer.param_groups[0]["lr"] = rate
        for params in (ours, theirs):
            checks.set_gradients(params, checks.noise(number, setting))
        if number == 2:  # the first has made the state and probed the kernel
            step = device.captured(optimizer.step, setting)
        step()
        peer.step()
    yield from checks.compare_moves(ours, theirs, CLASSES[name], setting)
    checks.require_kernels(xo.explain(optimizer), setting)


def _scaled(name: str, setting: Setting) -> Iterator[Figures]:
    """A step that overflows must change nothing and not be counted, and none may wait."""
    ours, theirs = checks.small_model(setting), checks.small_model(setting)
    peer, scaler = _peer(name, theirs), torch.amp.GradScaler(setting.device)
    optimizer = getattr(optim, name)([{"params": ours, "fused": True}], _RATES[0])
    for number, overflows in enumerate([False, True, False, False], 1):
        grads = checks.noise(number, setting)
        if overflows:
            grads[1][0, 0] = torch.inf
        else:
            checks.set_gradients(theirs, grads)
            peer.step()
        checks.set_gradients(ours, scaler.scale(grads))
        with device.never_waiting(setting) if number > 1 else nullcontext():  # the probe waits
            scaler.step(optimizer)
        scaler.update()
    yield from checks.compare_moves(ours, theirs, CLASSES[name], setting)
    checks.require_kernels(xo.explain(optimizer), setting)


def rows(setting: Setting) -> list[Row]:
    ways = {"in a CUDA graph": _replayed, "under GradScaler": _scaled}
    return [
        Row(f"{name} {way}", partial(run, name)) for name in CLASSES for way, run in ways.items()
    ]
