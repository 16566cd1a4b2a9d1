"""Adafactor, Schedule-Free and Prodigy, each against its reference.

requirements/bench.txt has the references that are not torch's own.
"""

from functools import partial

import xpoptim as xo
from benchmarks.contenders import WAYS, each_way, in_torch, torch_modes
from benchmarks.timing import Result, extra_memory, race
from benchmarks.workloads import LARGE, ROUNDS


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
    small = [(1536, 384)] * 17  # the peer's temporaries then stay in the cache
    contenders = each_way(xo.Prodigy(), small) | {"prodigyopt": in_torch(Prodigy, small)}
    yield Result("10M parameters, Prodigy", WAYS, "prodigyopt", 0.4, race(contenders, 41))
