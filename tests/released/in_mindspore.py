"""Runs on MindSpore's parameters, which need the environment of `tests/hosts/mindspore`."""

import mindspore as ms
import numpy as np
from released.files import Writer

import xpoptim as xo
from xpoptim.adapters import mindspore as optim


def groups():
    w = ms.Parameter(ms.Tensor(np.array([[1, -2], [0.5, 3]], "float32")), name="w")
    b = ms.Parameter(ms.Tensor(np.array([0.25, -1], "float32")), name="b")
    return [{"params": [w], "lr": 0.2}, {"params": [b]}]


def drive(optimizer):
    for _ in range(3):
        optimizer(tuple(ms.Tensor(np.sin(x.asnumpy())) for x in optimizer.parameters))
    return {x.name: x.asnumpy() for x in optimizer.parameters}


def pickled(make):
    optimizer = make()
    optimizer.param_groups[1]["lr"] = 0.3
    drive(optimizer)
    yield drive((yield optimizer))


def checkpointed(make):
    optimizer = make()
    optimizer.param_groups[1]["lr"] = 0.3
    drive(optimizer)
    path = yield Writer(lambda path: ms.save_checkpoint(optimizer, str(path)))
    resumed = make()
    assert ms.load_param_into_net(resumed, ms.load_checkpoint(str(path))) == ([], [])
    yield drive(resumed)


def wrapped():
    return optim.wrap(xo.Lookahead(xo.AdamW(0.1), every=2), groups())


RUNS = {
    "nadam.pickle": lambda: pickled(lambda: optim.NAdam(groups())),
    "wrap.pickle": lambda: pickled(wrapped),
    "wrap.ckpt": lambda: checkpointed(wrapped),
}
