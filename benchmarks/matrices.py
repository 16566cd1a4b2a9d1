"""Muon and SOAP: their time against their references, and their scratch memory."""

import math
import tracemalloc
from functools import partial

import numpy as np
import torch

import xpoptim as xo
from benchmarks.contenders import WAYS, in_torch
from benchmarks.timing import Result, Timing, sample, summary
from benchmarks.workloads import LARGE, gpt
from xpoptim.adapters import torch as optim

ADAPTER = WAYS[2:]


def hidden(shapes):
    return [shape for shape in shapes[2:] if len(shape) == 2]  # the embeddings come first


class PlainMuon(torch.optim.Optimizer):
    """Muon as its paper has it, in float32, one matrix at a time, with torch's `addmm`."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            if not state:
                state["momentum"] = torch.zeros_like(param)
            x = param.grad.lerp(state["momentum"].lerp_(param.grad, 0.05), 0.95)
            is_tall = len(x) > len(x.T)
            x = (x.T if is_tall else x) / x.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.T
                factor = gram.addmm(gram, gram, beta=-4.775, alpha=2.0315)
                x = x.addmm(factor, x, beta=3.4445)
            scale = math.sqrt(max(1, len(param) / len(param.T)))
            param.mul_(1 - 1e-4).add_(x.T if is_tall else x, alpha=-1e-3 * scale)


def muon():
    """Muon against a plain float32 loop, and the drop-in class against torch's."""
    shapes = hidden(gpt(width=768, layers=4))
    contenders = {
        "adapters.torch": in_torch(partial(optim.wrap, xo.Muon()), shapes),
        "plain loop": in_torch(PlainMuon, shapes),
    }
    timings = summary(sample(contenders, 7, warmup=1))
    yield Result("4 blocks of GPT-2, Muon in float32", ADAPTER, "plain loop", 0.7, timings)

    shapes = hidden(gpt(layers=1))  # torch's takes seconds on a CPU without bfloat16
    classes = {"adapters.torch": optim.Muon, "torch": torch.optim.Muon}
    timings = summary(sample({x: in_torch(classes[x], shapes) for x in classes}, 3, warmup=1))
    yield Result("a block of large, the drop-in Muon", ADAPTER, "torch", 0.1, timings)


def find_scratch(opt, layers):
    """Return the most bytes that an in-place step allocates, with a refresh and without."""
    rng = np.random.default_rng(0)
    grad = rng.standard_normal((128, 2048), "float32")
    params = [np.zeros_like(grad) for _ in range(layers)]
    state = opt.init(params)
    for step in range(5):
        if step == 3:  # each branch has been compiled by now
            tracemalloc.start()
        opt.step(params, [grad] * layers, state, inplace=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def scratch():
    """The scratch memory of Muon and SOAP on 96 matrices, over that on 24."""
    soap = xo.SOAP(precondition_frequency=2, max_precondition_dim=128)
    for opt in (xo.Muon(), soap):
        peaks = {f"{n} matrices": Timing.exactly(find_scratch(opt, n)) for n in (96, 24)}
        work = f"bytes of scratch, {type(opt).__name__}"
        yield Result(work, ("96 matrices",), "24 matrices", 1.05, peaks)


def soap(shapes=LARGE):
    """SOAP against `pytorch_optimizer`'s, over whole periods between refreshes of the bases."""
    from pytorch_optimizer import SOAP

    opt = xo.SOAP()
    period = opt.precondition_frequency
    reference = partial(
        SOAP,
        betas=(opt.beta1, opt.beta2),
        precondition_frequency=period,
        max_precondition_dim=opt.max_precondition_dim,
    )
    contenders = {
        "adapters.torch": in_torch(partial(optim.wrap, opt), shapes),
        "pytorch_optimizer": in_torch(reference, shapes),
    }
    periods = {
        name: [sum(times[:period]), sum(times[period:])]
        for name, times in sample(contenders, 2 * period).items()
    }
    work = f"large, SOAP, {period} steps with one refresh"
    yield Result(work, ADAPTER, "pytorch_optimizer", 1.0, summary(periods))
