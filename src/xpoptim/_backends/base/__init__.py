"""The backend for any library that follows the standard, and the base of the others.

Its members are in a file for each subject. A library's backend overrides them in one class.

| File | Subject |
|---|---|
| `dtypes` | the namespace, dtypes by name, casts, complex numbers as pairs |
| `devices` | where an array is, NVIDIA GPUs, sharding |
| `memory` | strides and addresses, allocating, writing in place |
| `planning` | describing arrays for a plan's guard, and which targets may take them |
| `running` | running a rule's own code on the arrays |
| `arithmetic` | norms and scaling over many arrays, and a fused matrix product |
| `transfer` | to and from NumPy, for counters and checkpoints |
| `rows` | sparse gradients |
"""

from xpoptim._backends.base.arithmetic import ArithmeticMethods
from xpoptim._backends.base.devices import Threads
from xpoptim._backends.base.memory import MemoryLayout
from xpoptim._backends.base.planning import Guard
from xpoptim._backends.base.rows import RowMethods
from xpoptim._backends.base.running import RunningMethods
from xpoptim._util.typing import NumPyArray

__all__ = ["NO_DERIVATIVE", "Backend", "Guard", "MemoryLayout", "NumPyArray", "Threads"]

NO_DERIVATIVE = (
    "a step cannot be differentiated through 8-bit storage or stochastic rounding: use float slots "
    "and compensate=True or False, or keep the step out of the derivative"
)


class Backend(RowMethods, RunningMethods, ArithmeticMethods):
    """One array library. The defaults use nothing but the standard.

    Each subject's class derives from those whose members it calls, so these three bring in all.
    """
