"""The manual's examples run, its links resolve, and the main example trains."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
RUNNABLE = [
    "README.md",
    "docs/guide.md",
    "docs/wrappers.md",
    "docs/optimizers.md",
    "docs/writing-a-rule.md",
]
RUNNABLE += ["docs/minimize.md", "docs/memory.md", "docs/schedules.md"]


@pytest.mark.parametrize("page", RUNNABLE)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"(?s)```.*?```", "", page.read_text())
    )
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_digits_reach_95_percent_on_three_backends(tmp_path):
    plot = tmp_path / "digits.png"
    command = [sys.executable, ROOT / "examples/digits.py", "--epochs", "10", "--plot", plot]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"(\w+) +│ (\w+) +│ [\d.]+ +│ ([\d.]+)% +│ \d+ µs +│ (\S+)", done.stdout)
    assert [row[:2] for row in rows] == [("NumPy", "fused"), ("PyTorch", "fused"), ("JAX", "jit")]
    assert all(float(accuracy) >= 95 and float(gap) < 1e-4 for *_, accuracy, gap in rows)
    assert plot.read_bytes().startswith(b"\x89PNG")
