"""JAX fixes its number of devices when it starts, so the sharded cases get their own process."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.long
def test_on_four_devices():
    cases = Path(__file__).with_name("jax_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
