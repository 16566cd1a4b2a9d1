"""The suites on 8-bit state, and on memory that a step does not show."""

import subprocess
import sys
from functools import partial
from tempfile import TemporaryDirectory

import torch

from benchmarks.contenders import arrays, in_torch
from benchmarks.timing import Contender, Result, Timing, race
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
        yield Result(f"large, AdamW, {name}", (name,), "torch fused", 1.5, timings)
    timings = race(fused | {"bitsandbytes": in_torch(AdamW8bit, LARGE)}, 3)
    yield Result("large, AdamW8bit", ("bitsandbytes",), "torch fused", None, timings)


def in_backward():
    """The steps of the recipe for the backward pass, against one step after it."""

    def contender(is_hooked, **options):
        params = list(map(torch.nn.Parameter, arrays("torch", LARGE)))
        groups = [[x] for x in params[::-1] if is_hooked(x)] + [
            [x for x in params if not is_hooked(x)]
        ]
        optimizers = [(optim.AdamW(group, **options), group) for group in groups if group]

        def feed():
            for param, grad in zip(params, grads := arrays("torch", LARGE), strict=True):
                param.grad = grad
            return grads  # so that neither side pays for freeing them

        def run(_):  # what the hooks do, in their order, without the backward pass around them
            for optimizer, group in optimizers:
                optimizer.step()
                for param in group:
                    param.grad = None

        return Contender(run, feed)

    hooks = {"matrices": lambda x: x.ndim > 1, "all": lambda x: True, "one step": lambda x: False}
    for label, options in (("", {}), (" in 8 bits", {"state_dtype": "int8"})):
        timings = race({k: contender(x, **options) for k, x in hooks.items()}, ROUNDS["large"])
        work = f"large, AdamW{label} in the backward pass"
        yield Result(work, ("matrices", "all"), "one step", 1.3, timings)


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
