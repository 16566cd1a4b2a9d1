"""`xpoptim list`."""

import re

from support import RULES

import xpoptim as xo
from xpoptim._cli import main


def test_it_shows_every_optimizer_and_dialect(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    assert main(["list"]) == 0
    _, *sections = re.split(r"(?m)^\S.*\n", capsys.readouterr().out)
    rules, others, dialects = (dict(re.findall(r"  (\w+) +(.*\S)", x)) for x in sections)
    assert rules.keys() == {rule.__name__ for rule in RULES}
    assert others.keys() >= {"Clipped", "Groups", "LBFGS"}
    assert others["LBFGS"].startswith("Limited-memory BFGS")
    assert list(dialects) == xo.like.__all__
    assert set(dialects["optax"].split(", ")) >= {"adamw", "lion", "sgd"}
