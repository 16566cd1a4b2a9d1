"""Arguments in torch's style for the rules that torch lacks. The defaults are the rules' own."""

from xpoptim import FTRL, LAMB, LARS, Lion, Scalar
from xpoptim.like._options import Pair, forwarded


def lamb(
    lr: Scalar = 1e-3,
    betas: Pair = (0.9, 0.999),
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0,
    *,
    maximize: bool = False,
) -> LAMB:
    return forwarded(LAMB, locals())


def lars(
    lr: Scalar = 1e-3,
    momentum: Scalar = 0.9,
    weight_decay: Scalar = 0,
    trust_coefficient: Scalar = 1e-3,
    eps: Scalar = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> LARS:
    return forwarded(LARS, locals())


def ftrl(
    lr: Scalar = 1e-3,
    lr_power: Scalar = -0.5,
    initial_accumulator_value: Scalar = 0.1,
    l1: Scalar = 0,
    l2: Scalar = 0,
    l2_shrinkage: Scalar = 0,
    beta: Scalar = 0,
    weight_decay: Scalar = 0,
    *,
    maximize: bool = False,
) -> FTRL:
    return forwarded(FTRL, locals())


def lion(
    lr: Scalar = 1e-4,
    betas: Pair = (0.9, 0.99),
    weight_decay: Scalar = 1e-3,
    *,
    maximize: bool = False,
) -> Lion:
    return forwarded(Lion, locals())
