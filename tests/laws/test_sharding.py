"""Any way of dividing a model gives one process's result. Each framework starts once."""

import subprocess
import sys
from pathlib import Path

from distributed.ranks import check_script


def test_zero_fsdp_and_pipelines_in_two_processes(tmp_path, subtests):
    check_script(Path(__file__).with_name("sharding_torch_cases.py"), tmp_path, subtests)


def test_meshes_and_flax_on_four_devices():
    cases = Path(__file__).with_name("sharding_jax_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
