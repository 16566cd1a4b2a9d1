"""What each rule keeps in the slots whose names it has in common with others."""

from xpoptim._core.fingerprint import is_ours
from xpoptim._core.rule import Rule
from xpoptim._rules.adafactor import Adafactor
from xpoptim._rules.adam import Adam
from xpoptim._rules.adaptive import ADOPT
from xpoptim._rules.came import CAME
from xpoptim._rules.layerwise import LARS
from xpoptim._rules.muon import Muon
from xpoptim._rules.normalized import NovoGrad
from xpoptim._rules.prodigy import Prodigy
from xpoptim._rules.rmsprop import RMSprop
from xpoptim._rules.sgd import SGD
from xpoptim._rules.shampoo import Shampoo
from xpoptim._rules.sm3 import SM3


def meaning_of(rule: Rule, slot: str) -> str | None:
    """Describe a slot in words that are equal where it can pass between rules. None is unknown."""
    match slot, rule:
        case "exp_avg", ADOPT() | NovoGrad() | CAME() | Adafactor() | SM3() | Prodigy():
            return f"an average of gradients that {_find_family(rule)} has scaled"
        case "exp_avg", _ if is_ours(type(rule)):
            return "an average of gradients"
        case "exp_avg_sq", ADOPT():
            return "an average of squares that starts at the first"
        case "exp_avg_sq", _ if is_ours(type(rule)):
            return "an average of squares that starts at zero"
        case "momentum_buffer", SGD() | RMSprop() | LARS() if rule.lr_in_momentum:
            return "a sum of steps, with their learning rate"
        case "momentum_buffer", SGD():
            return "a sum of gradients"
        case "momentum_buffer", Muon():
            return "an average of gradients"
        case "momentum_buffer", RMSprop() | Shampoo() | LARS():
            return f"a sum of gradients that {_find_family(rule)} has scaled"
        case "max_exp_avg_sq", Adam():
            return f"a maximum {'after' if rule.debiased_max else 'before'} bias correction"
    return None


def _find_family(rule: Rule) -> str:
    """Return the name of the built-in rule that `rule` is, or derives from."""
    return next(filter(is_ours, type(rule).__mro__)).__name__
