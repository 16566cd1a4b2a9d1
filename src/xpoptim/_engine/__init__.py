"""The driver: flatten, validate, plan (cached), run, rebuild."""

from xpoptim._engine.state import init
from xpoptim._engine.stepping import changes, overwrite, step

__all__ = ["changes", "init", "overwrite", "step"]
