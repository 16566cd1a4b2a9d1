"""The array libraries that can reach a GPU, and whether they do here."""

import importlib
from collections.abc import Callable
from typing import Any

from benchmarks.gpu.rows import Setting, SkippedError

_PROBES: dict[str, Callable[[Any, str], object]] = {
    "torch": lambda torch, device: torch.zeros(1, device=device),
    "jax": lambda jax, device: jax.devices(device),  # an array would quietly go to the CPU
    "cupy": lambda cupy, device: cupy.zeros(1),
    "numpy": lambda numpy, device: numpy.zeros(1),
}


def cupy_or_numpy(setting: Setting) -> str:
    """NumPy plays CuPy's part in a rehearsal."""
    return "cupy" if setting.on_gpu else "numpy"


def require_library(name: str, setting: Setting) -> str:
    """Return a library's name as a backend of conformance, or skip if it cannot reach the device.

    xpoptim takes no part in this, so a fault of its own is never taken for a lack of the machine.
    """
    try:
        _PROBES[name](importlib.import_module(name), setting.device)
    except Exception as error:  # a driver or a broken install may raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            raise SkippedError(f"{name} is not installed") from error
        raise SkippedError(f"{name} cannot reach {setting.device}: {error}") from error
    return f"torch:{setting.device}" if name == "torch" else name
