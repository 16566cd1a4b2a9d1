"""Arguments in torch's style for the rules that torch lacks. The defaults are the rules' own."""

from xpoptim._fields import Scalar
from xpoptim._rules.ftrl import FTRL
from xpoptim._rules.layerwise import LAMB, LARS
from xpoptim._rules.sign import Lion
from xpoptim.like.torch import _Pair, _split


def lamb(
    lr: Scalar = 1e-3,
    betas: _Pair = (0.9, 0.999),
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0,
    *,
    maximize: bool = False,
) -> LAMB:
    halves = _split("LAMB: betas", betas, "beta1", "beta2")
    return LAMB(lr, **halves, eps=eps, weight_decay=weight_decay, maximize=maximize)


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
    return LARS(
        lr,
        momentum=momentum,
        weight_decay=weight_decay,
        trust_coefficient=trust_coefficient,
        eps=eps,
        nesterov=nesterov,
        maximize=maximize,
    )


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
    return FTRL(
        lr,
        lr_power=lr_power,
        initial_accumulator_value=initial_accumulator_value,
        l1=l1,
        l2=l2,
        l2_shrinkage=l2_shrinkage,
        beta=beta,
        weight_decay=weight_decay,
        maximize=maximize,
    )


def lion(
    lr: Scalar = 1e-4,
    betas: _Pair = (0.9, 0.99),
    weight_decay: Scalar = 1e-3,
    *,
    maximize: bool = False,
) -> Lion:
    halves = _split("Lion: betas", betas, "beta1", "beta2")
    return Lion(lr, **halves, weight_decay=weight_decay, maximize=maximize)
