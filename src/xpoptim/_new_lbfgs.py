"""Exports."""

from xpoptim._lbfgs import LBFGS
from xpoptim._minimize import minimize

__all__ = ["LBFGS", "minimize"]
