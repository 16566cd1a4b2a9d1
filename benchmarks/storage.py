"""The suites on 8-bit state, and on memory that a step does not show."""

import subprocess
import sys
from functools import partial
from tempfile import TemporaryDirectory

import torch

from benchmarks.contenders import in_torch
from benchmarks.timing import Result, Timing, race
from benchmarks.workloads import LARGE, MODES, ROUNDS
from xpoptim.adapters import torch as optim


def eight_bits():
    """AdamW with each narrow storage, against torch's fused float32 AdamW and bitsandbytes."""
    from bitsandbytes.optim import AdamW8bit

    ours = {
        name: in_torch(partial(optim.AdamW, **options), LARGE, dtype)
        for name, (dtype, options) in MODES.items()
    }
    fused = {"torch fused": in_torch(partial(torch.optim.AdamW, fused=True), LARGE)}
    timings = race(ours | fused, ROUNDS["large"])
    for name in ours:
        yield Result(f"large, AdamW, {name}", (name,), "torch fused", 1.3, timings)
    kernels = [(width, width, 3, 3) for width in (64, 128, 256, 512) for _ in range(8)]
    contenders = {
        "int8": in_torch(partial(optim.AdamW, state_dtype="int8"), kernels),
        "torch fused": in_torch(partial(torch.optim.AdamW, fused=True), kernels),
    }
    work, timings = "convolutions, AdamW, int8", race(contenders, ROUNDS["large"])
    yield Result(work, ("int8",), "torch fused", 1.3, timings)
    timings = race(fused | {"bitsandbytes": in_torch(AdamW8bit, LARGE)}, 3)
    yield Result("large, AdamW8bit", ("bitsandbytes",), "torch fused", None, timings)


_RESUME = """
import sys, torch
from benchmarks.timing import resident
from benchmarks.workloads import LARGE
from xpoptim.adapters import torch as optim

def stepped(shapes, path=None):
    params = [torch.ones(shape) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer, before = kind(params), resident()
    if path:
        saved = torch.load(path)
        optimizer.load_state_dict(saved)
        del saved
    optimizer.step()
    return optimizer, resident("VmHWM") - before

kind = {"torch": torch.optim, "ours": optim}[sys.argv[1]].AdamW
kind = lambda params, kind=kind: kind(params, fused=True)
if sys.argv[3] == "save":
    torch.save(stepped(LARGE)[0].state_dict(), sys.argv[2])
else:
    stepped([(2,)])
    print(stepped(LARGE, sys.argv[2])[1])
"""


def resuming():
    """The peak of memory from `torch.load` through one step, in a new process. Linux only."""

    def run(who, action):
        command = [sys.executable, "-c", _RESUME, who, f"{folder}/state.pt", action]
        return subprocess.run(command, check=True, capture_output=True).stdout

    if sys.platform == "linux":
        with TemporaryDirectory() as folder:
            run("torch", "save")
            sides = {"adapters.torch": "ours", "torch fused": "torch"}
            peaks = {name: Timing.exactly(int(run(who, "load"))) for name, who in sides.items()}
        work = "large, resuming AdamW, extra memory"
        yield Result(work, ("adapters.torch",), "torch fused", None, peaks)
