"""DDP, FSDP2, ZeRO and DTensors, in processes on loopback. They start once for all cases."""

from pathlib import Path

import pytest
from distributed.ranks import check_script


@pytest.mark.long
def test_in_two_processes(tmp_path, subtests):
    check_script(Path(__file__).with_name("gloo_cases.py"), tmp_path, subtests)


@pytest.mark.long
def test_matrices_in_four_processes(tmp_path, subtests):
    check_script(Path(__file__).with_name("matrix_cases.py"), tmp_path, subtests)
