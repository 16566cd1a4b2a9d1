"""Takes jobs, and plans, checks and counts them. It knows no optimizer, and no tree."""

from xpoptim._engine.coupling import Coupling
from xpoptim._engine.plan import Plan, forget, plan_for
from xpoptim._engine.selection import Selection
from xpoptim._util import process  # noqa: F401  (it has to see the process before any fork)

__all__ = ["Coupling", "Plan", "Selection", "forget", "plan_for"]
