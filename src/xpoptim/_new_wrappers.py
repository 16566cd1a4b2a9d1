"""Exports."""

from xpoptim._wrappers import EMA, Accumulate, Cautious, Lookahead

__all__ = ["EMA", "Accumulate", "Cautious", "Lookahead"]
