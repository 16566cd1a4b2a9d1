"""Every rule and wrapper, found by looking, so that a new one is under each law at once."""

import numpy as np
import pytest

import xpoptim as xo

_KINDS = [getattr(xo, name) for name in sorted({*xo.__all__} - {"Rule", "Descent"})]
RULES = {x.__name__: x() for x in _KINDS if isinstance(x, type) and issubclass(x, xo.Rule)}
RULES["Prodigy"] = xo.Prodigy(d0=0.01)  # so that a few steps show
WRAPPED = {
    "EMA": xo.EMA(xo.AdamW(0.1), 0.9),
    "Lookahead": xo.Lookahead(xo.SGD(0.1), 2),
    "Accumulate": xo.Accumulate(xo.ScheduleFreeSGD(0.1), 2),
    "Cautious": xo.Cautious(xo.AdamW(0.1)),
    "Layout": xo.Layout(xo.EMA(xo.Cautious(xo.AdamW(0.1)), 0.9), stack=0),
    "Guarded": xo.Guarded(xo.EMA(xo.AdamW(0.1), 0.9)),
    "Monitored": xo.Monitored(xo.ScheduleFreeAdamW(0.1)),
    "Clipped": xo.Clipped(xo.EMA(xo.Lookahead(xo.ScheduleFreeAdamW(0.1), 3), 0.5), 1.0),
}
OPTIMIZERS = RULES | WRAPPED


def each(table):
    return pytest.mark.parametrize("opt", table.values(), ids=table)


def noise(seed, shape=(4, 3)):
    return np.random.default_rng(seed).standard_normal(shape)
