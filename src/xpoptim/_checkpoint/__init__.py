"""Checkpoints: one safetensors file that resumes a run on any backend.

docs/checkpoints.md specifies the format. Every later release must read what this one writes.
"""

from xpoptim._checkpoint.loading import load
from xpoptim._checkpoint.report import describe
from xpoptim._checkpoint.saving import save

__all__ = ["describe", "load", "save"]
