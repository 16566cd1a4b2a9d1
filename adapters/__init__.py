"""One optimizer behind each framework's own interface."""

from xpoptim.adapters import _renamed  # noqa: F401
