"""An optimizer bound to a model's names: what `Optimizer.step` and every host step through."""

from xpoptim._core.stepper.base import Arrays, LossScale, PartOfModelError, StateKey, Stepper, Then
from xpoptim._core.stepper.steps import RuleStepper

__all__ = ["Arrays", "LossScale", "PartOfModelError", "RuleStepper", "StateKey", "Stepper", "Then"]
