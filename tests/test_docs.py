"""The manual's examples run, its links resolve, and the main example trains."""

import re
import subprocess
import sys

import pytest
from released import pages
from released.pages import ROOT

PAGES = pages.pages_in(ROOT)
SCRIPTS = pages.scripts_for(None)


@pytest.mark.parametrize("page", SCRIPTS)
def test_examples_run(page, tmp_path):
    """Those of today and of each release. `tests/hosts` runs the pages that need its libraries."""
    pages.run(SCRIPTS[page], tmp_path)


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
