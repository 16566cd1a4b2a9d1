"""Optimizers written once against the Array API standard, for NumPy, PyTorch, JAX and CuPy.

>>> import numpy as np, xpoptim as xo
>>> opt = xo.Adam(0.1)
>>> params = {"w": np.ones(2)}
>>> state = opt.init(params)
>>> params, state = opt.step(params, {"w": np.array([1.0, -1.0])}, state)
>>> params["w"].round(6)
array([0.9, 1.1])
"""

from xpoptim import like, schedules
from xpoptim._checkpoint import load, save
from xpoptim._explain import explain
from xpoptim._fields import Scalar
from xpoptim._gradients import Clipped, all_finite, clip_by_global_norm
from xpoptim._groups import Groups
from xpoptim._language import cond, model_sum
from xpoptim._optimizer import Optimizer
from xpoptim._rule import Rule, bias_correction
from xpoptim._rules.adafactor import Adafactor
from xpoptim._rules.adagrad import Adadelta, Adagrad
from xpoptim._rules.adam import Adam, Adamax, AdamW, NAdam, RAdam
from xpoptim._rules.ftrl import FTRL
from xpoptim._rules.layerwise import LAMB, LARS
from xpoptim._rules.muon import Muon
from xpoptim._rules.rmsprop import RMSprop
from xpoptim._rules.sgd import ASGD, SGD
from xpoptim._rules.shared import Descent
from xpoptim._rules.sign import Lion, Rprop
from xpoptim._sparse import RowSparse

__version__ = "0.1.0"

__all__ = [
    "ASGD",
    "FTRL",
    "LAMB",
    "LARS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Clipped",
    "Descent",
    "Groups",
    "Lion",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "RowSparse",
    "Rprop",
    "Rule",
    "Scalar",
    "all_finite",
    "bias_correction",
    "clip_by_global_norm",
    "cond",
    "explain",
    "like",
    "load",
    "model_sum",
    "save",
    "schedules",
]

for _part in ("rules", "matrix", "wrappers", "lbfgs"):
    _new = __import__(f"xpoptim._new_{_part}", fromlist=["__all__"])
    globals().update({_name: getattr(_new, _name) for _name in _new.__all__})
    __all__ += _new.__all__

for _public in map(globals().get, __all__):
    if isinstance(_public, type):
        _public.__module__ = __name__  # pickles then name no private path
