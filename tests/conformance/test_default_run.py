"""The whole suite, once, as `xpoptim conformance` runs it."""

import json
import subprocess
import sys

import pytest
from support import RULES

from xpoptim.conformance._cases import load_cases
from xpoptim.conformance._runner import DESCRIPTIONS

FRAMEWORKS = {"PyTorch", "optax", "Keras", "MindSpore", "TensorLayer", "MXNet", "TVM", "Caffe2"}
ADAPTERS = {"tensorlayer", "mindspore", "mxnet", "tvm", "torch", "optax", "keras"}
COLUMNS = {
    *((backend, "eager") for backend in ("numpy", "torch", "jax", "array_api_strict")),
    *(("numpy", "fused"), ("torch", "fused"), ("jax", "jit")),
}


@pytest.mark.long
def test_the_default_run_passes_and_covers_everything(tmp_path, monkeypatch):
    # XLA makes the code that users get, though on one thread.
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS", raising=False)
    command = [sys.executable, "-m", "xpoptim", "conformance", "--json", "report.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    passed = [result for result in results if result["status"] == "passed"]

    def found(key, **where):
        return {result[key] for result in passed if where.items() <= result.items()}

    assert {(result["backend"], result["path"]) for result in passed} >= COLUMNS
    assert found("dtype") == {"float64", "float32", "bfloat16", "float16"}
    assert found("check") == DESCRIPTIONS.keys()
    assert found("variant", check="adapters") == ADAPTERS
    assert found("optimizer", check="recordings") == {rule.__name__ for rule in RULES}
    assert found("variant", check="recordings") == {case.name for case in load_cases()}
    for backend, _ in COLUMNS:
        assert {
            source.partition(" ")[0] for source in found("source", backend=backend)
        } >= FRAMEWORKS
    # A rule that stopped tracing would only be "not run" there, or "part", which fails nothing.
    assert [(r["optimizer"], r["path"]) for r in passed if r["eager"]] == []
    for backend, path in COLUMNS:
        assert found("optimizer", backend=backend, path=path) == found("optimizer")
