"""Time the foreach lowering, forced on CPU tensors, against torch's `foreach=True` AdamW."""

import os

import torch

import xpoptim as xo
from benchmarks.timing import Contender, race
from benchmarks.workloads import ROUNDS, WORKLOADS
from xpoptim.adapters.torch import AdamW

TARGET = 1.3


def model(shapes, device="cpu", dtype="float32"):
    params = [torch.randn(shape, device=device, dtype=getattr(torch, dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def stepping(optimizer):
    return Contender(lambda _: optimizer.step())


def core(params, grads):
    opt = xo.AdamW()
    state = opt.init(params)
    return Contender(lambda _: opt.step(params, grads, state, inplace=True))


def show(timings):
    """Print each timing, and its ratio to the first."""
    peer = next(iter(timings.values()))
    for name, timing in timings.items():
        spread = f"{1e3 * timing.low:.2f} to {1e3 * timing.high:.2f}"
        print(f"{name:28}{1e3 * timing.median:9.2f} ms  ({spread})  {timing.over(peer):.2f}×")


def main():
    os.environ["XPOPTIM_FUSE"] = "foreach"
    params = model(WORKLOADS["many"])
    contenders = {
        "torch AdamW(foreach=True)": stepping(torch.optim.AdamW(params, foreach=True)),
        "xo.AdamW": core(params, [param.grad for param in params]),
        "adapters.torch.AdamW": stepping(AdamW(params)),
    }
    print(f"{len(params):,} float32 tensors of {params[0].numel():,}; the target is {TARGET}×")
    show(race(contenders, ROUNDS["many"]))


if __name__ == "__main__":
    main()
