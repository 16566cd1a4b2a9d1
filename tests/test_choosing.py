"""examples/char_transformer.py, which docs/choosing.md reports."""

import math
import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_all_five_learn_and_the_page_shows_their_settings(tmp_path, capsys):
    main = runpy.run_path(str(ROOT / "examples/char_transformer.py"))["main"]
    runs = main(["--steps", "12", "--plot", str(plot := tmp_path / "plot.png")])
    assert list(runs) == ["AdamW", "Muon", "SOAP", "Schedule-Free", "Prodigy"]
    # Guessing at random costs log 128. Prodigy spends its first steps finding a rate.
    assert all(run.losses[-1] < math.log(128) - 1 for n, run in runs.items() if n != "Prodigy")
    assert runs["Prodigy"].losses[-1] < math.log(128) + 0.5
    assert plot.read_bytes().startswith(b"\x89PNG")
    settings = re.findall(r"\| [\w-]+ \| (?:lr|d_coef) \S+ \|", capsys.readouterr().out)
    assert len(settings) == 5
    assert all(setting in (ROOT / "docs/choosing.md").read_text() for setting in settings)
