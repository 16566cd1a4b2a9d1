"""Python's time in a step for the CUDA kernel, up to the launch, against that for the CPU kernel.

It needs no GPU. GPT-2's 148 tensors are as small as can be, and the driver does nothing.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from benchmarks.foreach import core, model, show
from benchmarks.timing import race
from benchmarks.workloads import gpt
from xpoptim._backends.torch import TORCH
from xpoptim._targets import cuda


@contextmanager
def idle_driver(argument_bytes=32764):
    """Take CPU tensors for CUDA ones. Yield the texts that are loaded, and the launches."""
    seen = SimpleNamespace(texts=set(), launches=[])

    def numpy_view(x, real=TORCH.numpy_view):
        return None if x.is_floating_point() else real(x)  # the counts stay on the CPU

    driver = SimpleNamespace(
        too_old_or_new=lambda gpu: None,
        argument_bytes=lambda: argument_bytes,
        loaded=lambda text, names, gpu: seen.texts.add(text) or {x: x for x in names},
        launch=lambda gpu, stream, calls: seen.launches.extend(calls),
    )
    on_gpu = {"targets": lambda x: ("cuda",), "gpu": lambda x: 0, "stream": lambda x: 0}
    with (
        mock.patch.dict(sys.modules, {"xpoptim._targets.cuda.driver": driver}),
        mock.patch.object(cuda, "driver", driver, create=True),
        mock.patch.object(cuda.probe, "verdict", return_value=None),
        mock.patch.multiple(TORCH, numpy_view=numpy_view, **on_gpu),
    ):
        yield seen


def stepped(width):
    params = model(gpt(width, layers=12, vocabulary=2, context=2))
    contender = core(params, [param.grad for param in params])
    contender.run(None)  # which chooses the target
    return contender


def main():
    on_cpu = stepped(2)
    with idle_driver():
        show(race({"the CPU kernel": on_cpu, "the CUDA kernel": stepped(1)}, 2001))


if __name__ == "__main__":
    main()
