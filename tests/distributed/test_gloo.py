"""DDP, FSDP2, ZeRO and DTensors, in two processes on loopback. They start once for all cases."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(Path(__file__).parents[1]),
}


@pytest.mark.long
def test_in_two_processes(tmp_path, subtests):
    command = [sys.executable, Path(__file__).with_name("gloo_cases.py"), tmp_path]
    status = subprocess.run(command, env=os.environ | ENVIRONMENT, timeout=900).returncode
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    for case in first:
        with subtests.test(case):
            assert first[case] == second[case] == "passed", f"{first[case]}\n{second[case]}"
    assert first
    assert status == 0
