"""The time and the memory of a step, beside torch's. Both have a scheduler."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

import xpoptim as xo
from benchmarks.backward import behind_a_backward_pass
from benchmarks.foreach import model
from benchmarks.gpu import checks, device
from benchmarks.gpu.device import Step
from benchmarks.gpu.rows import Figures, Row, Setting, SkippedError, require
from benchmarks.timing import Contender, race
from benchmarks.workloads import MODES, gpt
from xpoptim.adapters import torch as optim

_Make: TypeAlias = Callable[[list[Tensor]], torch.optim.Optimizer]
_Shapes: TypeAlias = list[tuple[int, ...]]
_STEPS, _PROFILED_STEPS = 15, 3


def _fused(params: list[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, fused=True)


def _fused_after_clipping(params: list[Tensor]) -> torch.optim.Optimizer:
    def clip(*_: object) -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)

    optimizer = _fused(params)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def _torch_muon(params: list[Tensor]) -> torch.optim.Optimizer:
    checks.require_muon()
    return torch.optim.Muon(params)


class Race(NamedTuple):
    """One of our optimizers, and the best that torch has for it, whose weights are float32.

    Attributes:
        tier: Every model's races of one tier come before those of the next.
        period: The number of steps after which its work repeats. They are timed together.
        takes_matrices: Whether both get only the hidden matrices.
        only_model: The one model to run it on, if not all.
    """

    ours: _Make
    tier: int
    peer_name: str = "fused AdamW"
    peer: _Make = _fused
    dtype: str = "float32"
    period: int = 1
    takes_matrices: bool = False
    only_model: str | None = None


def _stored(mode: str) -> Race:
    dtype, options = MODES[mode]
    return Race(partial(optim.AdamW, **options), 0, dtype=dtype)


def _against_muon(ours: _Make, tier: int) -> Race:
    return Race(ours, tier, "Muon", _torch_muon, takes_matrices=True)


def _against_ours(ours: _Make, without: _Make) -> Race:
    return Race(ours, 2, "(ours without)", without, only_model="GPT-2")


# Longer axes would take a minute in decompositions.
_SOAP = xo.SOAP(max_precondition_dim=2048)
_CLIPPED = xo.Clipped(xo.AdamW(), 1.0)

RACES = {
    "AdamW": Race(optim.AdamW, 0),
    "AdamW bfloat16": _stored("bfloat16, stochastic"),
    "AdamW 8-bit": _stored("int8"),
    "Clipped": Race(partial(optim.wrap, _CLIPPED), 1, "clip + fused", _fused_after_clipping),
    "Muon": _against_muon(optim.Muon, 1),
    "xo.Muon": _against_muon(partial(optim.wrap, xo.Muon()), 1),
    "LAMB": Race(optim.LAMB, 1),
    "Prodigy": Race(optim.Prodigy, 1),
    "Adafactor": Race(optim.Adafactor, 1, "foreach", partial(torch.optim.Adafactor, foreach=True)),
    "Guarded": _against_ours(
        partial(optim.wrap, xo.Guarded(_CLIPPED)), partial(optim.wrap, _CLIPPED)
    ),
    "Monitored": _against_ours(partial(optim.wrap, xo.Monitored(xo.AdamW())), optim.AdamW),
    "in_backward": _against_ours(
        partial(behind_a_backward_pass, partial(optim.AdamW, in_backward=True)),
        partial(behind_a_backward_pass, optim.AdamW),
    ),
    "xo.Muon 8-bit": _against_muon(partial(optim.wrap, xo.Muon(), state_dtype="int8"), 2),
    "xo.Muon float32": _against_muon(partial(optim.wrap, xo.Muon(ns_dtype="float32")), 2),
    "SOAP": Race(partial(optim.wrap, _SOAP), 2, period=_SOAP.precondition_frequency),
}


def _models(setting: Setting) -> dict[str, tuple[_Shapes, _Shapes]]:
    """Return the shapes of each model's embeddings, and those of its other tensors."""
    gpt2, large = gpt(width=768, layers=12), gpt(width=2048, layers=setting.layers)
    lora = [(8, 4096), (4096, 8)] * 300
    size = f"{sum(map(math.prod, large)) / 1e9:.2g}B"
    if setting.is_small:
        gpt2, large = (gpt(32, layers, vocabulary=128, context=32) for layers in (1, 2))
        lora = [(32, 128), (128, 32)] * 3
    return {"GPT-2": (gpt2[:2], gpt2[2:]), size: (large[:2], large[2:]), "LoRA": ([], lora)}


def _scheduled(optimizer: torch.optim.Optimizer) -> Step:
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)

    def step() -> None:
        optimizer.step()
        scheduler.step()

    return step


def _repeat(step: Step, count: int) -> None:
    for _ in range(count):
        step()


def _clocked(step: Step, period: int, host: list[float], setting: Setting) -> Contender:
    """Wait for the device after each step, and add the time before those waits to `host`."""

    def run(_: object) -> None:
        host.append(0.0)
        for _ in range(period):
            began = time.perf_counter()
            step()
            host[-1] += time.perf_counter() - began
            device.wait(setting)

    return Contender(run, partial(device.wait, setting))


def _timed(ours: Step, theirs: Step, period: int, setting: Setting) -> Iterator[Figures]:
    steps = {"ours": ours, "theirs": theirs}
    # The first steps make the state, and compile each branch of a rule.
    peaks = [device.peak_bytes(partial(_repeat, x, period + 1), setting) for x in steps.values()]
    hosts: dict[str, list[float]] = {name: [] for name in steps}
    rounds = 2 if setting.is_small else max(2, _STEPS // period)
    walls = race({x: _clocked(steps[x], period, hosts[x], setting) for x in steps}, rounds)
    milliseconds = 1e3 / period
    yield {
        "ratio": walls["ours"].over(walls["theirs"]),
        "wall ms": tuple(milliseconds * x.median for x in walls.values()),
        "host ms": tuple(milliseconds * statistics.median(x[-rounds:]) for x in hosts.values()),
    }
    if None not in peaks:
        yield {"peak MB": tuple(x / 1e6 for x in peaks)}


def _profiled(ours: Step, theirs: Step, period: int, setting: Setting) -> Iterator[Figures]:
    count, found = max(period, _PROFILED_STEPS), []
    for step in (ours, theirs):
        _repeat(step, period + 1)
        found.append(device.profiled(partial(_repeat, step, count), setting, kernels=True))
    if setting.on_gpu:
        if not found[1]:  # not even torch's own
            raise SkippedError("the profiler sees no kernels on this machine")
        microseconds = (sum(x.time_range.elapsed_us() for x in events) for events in found)
        yield {"kernels ms": tuple(x / 1e3 / count for x in microseconds)}
        is_seen = any(x.name.startswith("sweep") for x in found[0])
        require(is_seen, "the profiler saw none of xpoptim's kernels")


_Measure: TypeAlias = Callable[[Step, Step, int, Setting], Iterator[Figures]]


def _run(measure: _Measure, pair: Race, shapes: _Shapes, setting: Setting) -> Iterator[Figures]:
    try:
        peer = pair.peer(model(shapes, setting.device))
        ours = pair.ours(model(shapes, setting.device, pair.dtype))
        explained = xo.explain(ours)  # it makes a state, so it goes before ours takes the room
        yield from measure(_scheduled(ours), _scheduled(peer), pair.period, setting)
    except torch.OutOfMemoryError as error:
        raise SkippedError("the GPU has too little memory: try fewer --layers") from error
    yield {"torch's": pair.peer_name}
    checks.require_kernels(explained, setting)


def _rows(measure: _Measure, setting: Setting) -> list[Row]:
    rows = []
    for tier in sorted({pair.tier for pair in RACES.values()}):
        for size, (embeddings, others) in _models(setting).items():
            for name, pair in RACES.items():
                if pair.tier == tier and pair.only_model in (None, size):
                    matrices = [shape for shape in others if len(shape) == 2]
                    shapes = matrices if pair.takes_matrices else embeddings + others
                    rows.append(Row(f"{size} {name}", partial(_run, measure, pair, shapes)))
    return rows


def timed_rows(setting: Setting) -> list[Row]:
    return _rows(_timed, setting)


def profiled_rows(setting: Setting) -> list[Row]:
    """Each adds its kernels' time to the line of the row that was timed."""
    return [Row(f"{x.name}, profiled", x.run, line=x.name) for x in _rows(_profiled, setting)]
