"""The whole suite on each library, and what it lists as out of the library's reach."""

import json
import subprocess
import sys

import pytest

DECOMPOSE = {"SOAP", "Shampoo"}
LACKING = {"tensorflow": DECOMPOSE, "mlx": set(), "paddle": set(), "ndonnx": DECOMPOSE}


@pytest.mark.parametrize("backend", LACKING)
def test_the_suite_passes(backend, tmp_path):
    command = ["-m", "xpoptim", "conformance", "--backend", backend, "--json", "report.json"]
    done = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    lacking = {r["optimizer"] for r in results if " has no " in (r["message"] or "")}
    assert lacking == LACKING[backend]
    if backend == "tensorflow":  # only under XLA in float64
        lacking = set()
    agreeing = (r for r in results if (r["check"], r["status"]) == ("agreement", "passed"))
    assert {r["optimizer"] for r in agreeing} >= {r["optimizer"] for r in results} - lacking
