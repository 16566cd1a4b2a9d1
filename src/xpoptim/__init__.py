"""Optimizers written once against the Array API standard, for NumPy, PyTorch, JAX and CuPy.

>>> import numpy as np, xpoptim as xo
>>> opt = xo.Adam(0.1)
>>> params = {"w": np.ones(2)}
>>> state = opt.init(params)
>>> params, state = opt.step(params, {"w": np.array([1.0, -1.0])}, state)
>>> params["w"].round(6)
array([0.9, 1.1])
"""

from xpoptim import host, like, schedules
from xpoptim._checkpoint import load, save
from xpoptim._checkpoint import old_names as _old_names
from xpoptim._compose.clipping import Clipped, all_finite, clip_by_global_norm
from xpoptim._compose.groups import Groups
from xpoptim._compose.guarded import Guarded
from xpoptim._compose.layout import Layout
from xpoptim._compose.monitored import Monitored, stats
from xpoptim._compose.wrappers import EMA, Accumulate, Cautious, Lookahead
from xpoptim._core.fields import Scalar
from xpoptim._core.language import cond, model_sum
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import Rule, bias_correction
from xpoptim._explain import explain
from xpoptim._for_model import for_model
from xpoptim._minimize.driver import minimize
from xpoptim._minimize.lbfgs import LBFGS
from xpoptim._rules.adafactor import Adafactor
from xpoptim._rules.adagrad import Adadelta, Adagrad
from xpoptim._rules.adam import Adam, Adamax, AdamW, NAdam, RAdam
from xpoptim._rules.adaptive import ADOPT, AdaBelief, Adan, AdEMAMix, Yogi
from xpoptim._rules.came import CAME
from xpoptim._rules.ftrl import FTRL
from xpoptim._rules.layerwise import LAMB, LARS
from xpoptim._rules.muon import Muon, NorMuon
from xpoptim._rules.normalized import Fromage, NovoGrad
from xpoptim._rules.prodigy import Prodigy
from xpoptim._rules.rmsprop import RMSprop
from xpoptim._rules.schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from xpoptim._rules.sgd import ASGD, SGD
from xpoptim._rules.shampoo import Shampoo
from xpoptim._rules.shared import Descent
from xpoptim._rules.sign import Lion, Rprop
from xpoptim._rules.signum import Signum
from xpoptim._rules.sm3 import SM3
from xpoptim._rules.soap import SOAP
from xpoptim._state.sparse import RowSparse

__version__ = "0.1.0"

__all__ = [
    "ADOPT",
    "ASGD",
    "CAME",
    "EMA",
    "FTRL",
    "LAMB",
    "LARS",
    "LBFGS",
    "SGD",
    "SM3",
    "SOAP",
    "Accumulate",
    "AdEMAMix",
    "AdaBelief",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "Cautious",
    "Clipped",
    "Descent",
    "Fromage",
    "Groups",
    "Guarded",
    "Layout",
    "Lion",
    "Lookahead",
    "Monitored",
    "Muon",
    "NAdam",
    "NorMuon",
    "NovoGrad",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RowSparse",
    "Rprop",
    "Rule",
    "Scalar",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "Shampoo",
    "Signum",
    "Yogi",
    "all_finite",
    "bias_correction",
    "clip_by_global_norm",
    "cond",
    "explain",
    "for_model",
    "host",
    "like",
    "load",
    "minimize",
    "model_sum",
    "save",
    "schedules",
    "stats",
]

for _public in map(globals().get, __all__):
    if callable(_public) and _public is not Scalar:
        _public.__module__ = __name__  # pickles then name no private path

_old_names.install()
