"""The suites on what a long run adds to a step."""

import os
import subprocess
import sys
from functools import partial

import xpoptim as xo
from benchmarks.backward import behind_a_backward_pass
from benchmarks.contenders import in_torch
from benchmarks.timing import Result, Timing, race
from benchmarks.workloads import LARGE, ROUNDS
from xpoptim.adapters import torch as optim

_CLIPPED = xo.Clipped(xo.AdamW(), 1.0)


def _race(makers):
    return race({name: in_torch(make, LARGE) for name, make in makers.items()}, 2 * ROUNDS["large"])


def watching():
    """`Guarded` and `Monitored`, against the same step without."""
    for peer, opt, wrapper, bound in (
        ("Clipped", _CLIPPED, xo.Guarded, 1.05),
        ("AdamW", xo.AdamW(), xo.Monitored, 1.15),
    ):
        sides = {wrapper.__name__: wrapper(opt), peer: opt}
        timings = _race({name: partial(optim.wrap, x) for name, x in sides.items()})
        yield Result(
            f"large, {wrapper.__name__}({peer})", (wrapper.__name__,), peer, bound, timings
        )


_PEAK = """
import sys, torch
from benchmarks.timing import resident
from xpoptim.adapters import torch as optim

is_lean = sys.argv[1] == "lean"
dtype = torch.bfloat16 if is_lean else torch.float32
options = {"state_dtype": "int8", "in_backward": True} if is_lean else {}

def train(layers):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, dtype=dtype) for _ in range(layers)))
    optimizer = optim.AdamW(model.parameters(), **options)
    for _ in range(3):
        model(torch.randn(2, 1024, dtype=dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return sum(x.numel() for x in model.parameters())

train(1)  # which loads the compiler
before = resident()
size = train(64)
print((resident("VmHWM") - before) / size)
"""


def in_backward():
    """The step inside the backward pass: its time, and the peak of a whole run. Linux only."""
    for label, options in (("", {}), (" in 8 bits", {"state_dtype": "int8"})):
        sides = {"in_backward": options | {"in_backward": True}, "one step": options}
        makers = {name: partial(optim.AdamW, **x) for name, x in sides.items()}
        timings = _race({name: partial(behind_a_backward_pass, x) for name, x in makers.items()})
        work = f"large, AdamW{label} in the backward pass"
        yield Result(work, ("in_backward",), "one step", 1.2, timings)
    if sys.platform == "linux":
        returning = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # what is freed goes back
        peaks = {"one byte": Timing.exactly(1)}
        for name in ("lean", "float32"):
            printed = subprocess.check_output([sys.executable, "-c", _PEAK, name], env=returning)
            peaks[name] = Timing.exactly(float(printed))
        work = "64 layers, the peak for each parameter, extra memory"
        yield Result(work, ("lean",), "one byte", 4.6, peaks)
        yield Result(work, ("float32",), "one byte", None, peaks)
