"""Exports."""

from xpoptim._rules.adaptive import ADOPT, AdaBelief, Adan, AdEMAMix, Yogi
from xpoptim._rules.normalized import Fromage, NovoGrad
from xpoptim._rules.prodigy import Prodigy
from xpoptim._rules.schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from xpoptim._rules.signum import Signum
from xpoptim._rules.sm3 import SM3

__all__ = [
    "ADOPT",
    "SM3",
    "AdEMAMix",
    "AdaBelief",
    "Adan",
    "Fromage",
    "NovoGrad",
    "Prodigy",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "Signum",
    "Yogi",
]
