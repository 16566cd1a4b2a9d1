"""The oldest release of each framework that works. Nothing is checked until it is used."""

import re
import sys

OLDEST = {"torch": "2.6", "jax": "0.5.3", "optax": "0.2.9", "keras": "3.6"}

# For `is_a`. In old releases, not every variable is of the class that has the public name.
KERAS_VARIABLE = "keras.src.backend.Variable"
PADDLE_PARAMETER = "paddle.base.framework.EagerParamBase"
FLAX_VARIABLES = ("flax.nnx.Variable", "flax.nnx.variablelib.VariableState")


def release(version: str) -> tuple[int, ...]:
    """Return the first three numbers of a version such as "2.6.0+cpu"."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def require(*names: str) -> None:
    """Raise if one of these frameworks, which have been imported, is too old."""
    for name in OLDEST.keys() & names:
        found = str(sys.modules[name].__version__)
        if release(found) < release(OLDEST[name]):
            raise ImportError(f"xpoptim needs {name} {OLDEST[name]} or later, found {found}")
