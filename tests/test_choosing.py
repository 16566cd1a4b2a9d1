"""examples/char_transformer.py, which docs/choosing.md reports."""

import math
import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parent.parent
EXAMPLE = runpy.run_path(str(ROOT / "examples/char_transformer.py"))
LEARNED = math.log(128) - 1  # guessing at random costs log 128


def test_prodigy_learns_once_it_has_found_its_rate():
    steps = 100  # after 40, its loss has hardly moved
    opt = EXAMPLE["optimizer_for"]("Prodigy", EXAMPLE["TUNED"]["Prodigy"], steps)
    run = EXAMPLE["train"](opt, EXAMPLE["load_text"](), steps, evaluations=1, seed=1)
    assert run.losses[-1] < LEARNED


def test_the_others_learn_at_once_and_the_page_shows_all_five_settings(tmp_path, capsys):
    runs = EXAMPLE["main"](["--steps", "12", "--plot", str(plot := tmp_path / "plot.png")])
    assert list(runs) == ["AdamW", "Muon", "SOAP", "Schedule-Free", "Prodigy"]
    assert all(run.losses[-1] < LEARNED for name, run in runs.items() if name != "Prodigy")
    assert plot.read_bytes().startswith(b"\x89PNG")
    settings = re.findall(r"\| [\w-]+ \| (?:lr|d_coef) \S+ \|", capsys.readouterr().out)
    assert len(settings) == 5
    assert all(setting in (ROOT / "docs/choosing.md").read_text() for setting in settings)
