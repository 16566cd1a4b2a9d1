"""Exports."""

from xpoptim._rules.came import CAME
from xpoptim._rules.muon import NorMuon
from xpoptim._rules.shampoo import Shampoo
from xpoptim._rules.soap import SOAP

__all__ = ["CAME", "SOAP", "NorMuon", "Shampoo"]
