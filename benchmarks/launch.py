"""Python's time in a step for the CUDA kernel, up to the launch, against that for the CPU kernel.

It needs no GPU. GPT-2's 148 tensors are as small as can be, and the driver does nothing.
"""

import sys
from types import SimpleNamespace
from unittest import mock

from benchmarks.foreach import core, model, show
from benchmarks.timing import race
from benchmarks.workloads import gpt
from xpoptim._backends.torch import TORCH
from xpoptim._targets.cuda import probe


def stepped(width):
    params = model(gpt(width, layers=12, vocabulary=2, context=2))
    contender = core(params, [param.grad for param in params])
    contender.run(None)  # which chooses the target
    return contender


def main():
    driver = SimpleNamespace(
        too_old_or_new=lambda gpu: None,
        argument_bytes=lambda: 32764,
        loaded=lambda text, names, gpu: dict.fromkeys(names),
        launch=lambda *arguments: None,
    )
    on_cpu = stepped(2)
    with (
        mock.patch.dict(sys.modules, {"xpoptim._targets.cuda.driver": driver}),
        mock.patch.object(probe, "verdict", return_value=None),
        mock.patch.multiple(
            TORCH, targets=lambda x: ("cuda",), gpu=lambda x: 0, stream=lambda x: 0
        ),
    ):
        show(race({"the CPU kernel": on_cpu, "the CUDA kernel": stepped(1)}, 2001))


if __name__ == "__main__":
    main()
