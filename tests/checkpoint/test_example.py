"""examples/move_torch_to_flax.py."""

import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "move_torch_to_flax.py"


def test_the_moved_run_ends_within_a_ten_thousandth():
    assert runpy.run_path(str(EXAMPLE))["main"]() < 1e-4
