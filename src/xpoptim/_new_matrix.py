"""Exports."""

from xpoptim._rules.muon import NorMuon

__all__ = ["NorMuon"]
