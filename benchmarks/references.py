"""Adafactor, Schedule-Free, Prodigy, Muon and SOAP, each against its reference.

requirements/bench.txt has the references that are not torch's own.
"""

from functools import partial
from unittest import mock

import torch

import xpoptim as xo
from benchmarks.contenders import WAYS, each_way, in_torch, torch_modes
from benchmarks.timing import Result, extra_memory, race, sample, summary
from benchmarks.workloads import LARGE, ROUNDS
from xpoptim.adapters import torch as optim

ADAPTER = WAYS[2:]


def adafactor(shapes=LARGE):
    """Adafactor against torch's faster mode, and the extra memory of both."""
    peers = torch_modes("Adafactor", shapes, "default", "foreach")
    contenders = each_way(xo.like.torch.Adafactor(), shapes) | peers
    timings = race(contenders, ROUNDS["large"])
    yield Result("large, Adafactor", WAYS, min(peers, key=timings.get), 1 / 2.5, timings)
    for result in extra_memory("large, Adafactor", contenders, shapes):
        yield result._replace(subjects=WAYS)
        yield result._replace(subjects=tuple(peers), bound=None)


def schedule_free(shapes=LARGE):
    """Schedule-Free AdamW against the faster mode of `schedulefree`."""
    from schedulefree import AdamWScheduleFree

    def reference(params, foreach):
        opt = AdamWScheduleFree(params, foreach=foreach)
        opt.train()
        return opt

    peers = {
        f"schedulefree {mode}": in_torch(partial(reference, foreach=mode == "foreach"), shapes)
        for mode in ("foreach", "loop")
    }
    timings = race(each_way(xo.ScheduleFreeAdamW(), shapes) | peers, ROUNDS["large"])
    yield Result("large, ScheduleFreeAdamW", WAYS, min(peers, key=timings.get), 1 / 4, timings)


def prodigy(shapes=LARGE):
    """Prodigy against `prodigyopt`."""
    from prodigyopt import Prodigy

    contenders = each_way(xo.Prodigy(), shapes) | {"prodigyopt": in_torch(Prodigy, shapes)}
    yield Result("large, Prodigy", WAYS, "prodigyopt", 1 / 2.5, race(contenders, ROUNDS["large"]))


def muon(shapes=LARGE):
    """Muon on the hidden matrices against torch's, both iterating in bfloat16, then in float32."""
    hidden = [shape for shape in shapes[2:] if len(shape) == 2]  # the embeddings come first
    for dtype in ("bfloat16", "float32"):
        opt = xo.like.torch.Muon().replace(ns_dtype=None if dtype == "float32" else dtype)
        contenders = {
            "adapters.torch": in_torch(partial(optim.wrap, opt), hidden),
            "torch": in_torch(torch.optim.Muon, hidden),
        }
        if dtype == "float32":  # torch has no option for this, so its one cast is taken out
            uncast = mock.patch.object(torch.Tensor, "bfloat16", lambda x: x)
            contenders["torch"] = contenders["torch"]._replace(run=uncast(contenders["torch"].run))
        timings = summary(sample(contenders, 15, warmup=1))
        yield Result(f"large's hidden matrices, Muon in {dtype}", ADAPTER, "torch", 1.0, timings)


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
