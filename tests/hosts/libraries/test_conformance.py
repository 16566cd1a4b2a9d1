"""The conformance suite on each library, and what it lists as out of the library's reach."""

import json

import mlx.core as mx
import pytest

from xpoptim._cli import main

DECOMPOSE = {"SOAP", "Shampoo"}
LACKING = {"tensorflow": DECOMPOSE, "mlx": set(), "paddle": set(), "ndonnx": DECOMPOSE}
# Sums along axes, a sum over the model, matrix products, groups and a global norm.
ONE_OF_EACH_KIND = ["CAME", "Prodigy", "NorMuon", "Groups", "Clipped"]


def passing_run(folder, *options):
    report = folder / "report.json"
    # MLX then runs a kernel's operations one by one, and needs no second of C++ for each.
    mx.disable_compile()
    try:
        assert main(["conformance", "--jobs", "1", "--json", str(report), *options]) == 0
    finally:
        mx.enable_compile()
    return json.loads(report.read_text())["results"]


@pytest.fixture(scope="module")
def of_every_rule(tmp_path_factory):
    """To a library, rules differ only in the operations that they call.

    TensorFlow and ndonnx compile slowly, so in float32 they trace every rule, and run only those
    that they cannot run in float64. `test_onnx.py` runs every rule's export in float32.
    """
    runs = [
        ["agreement", "--dtype", "float64", "--backend", *LACKING],
        ["host-read", "--dtype", "float32", "--backend", *LACKING],
        ["agreement", "--dtype", "float32", "--backend", "mlx", "paddle"],
        ["agreement", "--dtype", "float32", "--backend", "tensorflow", "--optimizer", *DECOMPOSE],
    ]
    folder = tmp_path_factory.mktemp("rules")
    return [result for run in runs for result in passing_run(folder, "--check", *run)]


@pytest.fixture(scope="module")
def of_every_check(tmp_path_factory):
    options = "--optimizer", *ONE_OF_EACH_KIND
    return passing_run(tmp_path_factory.mktemp("checks"), "--backend", *LACKING, *options)


@pytest.mark.parametrize("backend", LACKING)
def test_every_rule_agrees_with_numpy(backend, of_every_rule):
    results = [r for r in of_every_rule if r["backend"] == backend]
    lacking = {r["optimizer"] for r in results if " has no " in (r["message"] or "")}
    assert lacking == LACKING[backend]
    if backend == "tensorflow":  # only under XLA in float64
        lacking = set()
    agreeing = (r for r in results if (r["check"], r["status"]) == ("agreement", "passed"))
    assert {r["optimizer"] for r in agreeing} >= {r["optimizer"] for r in of_every_rule} - lacking


@pytest.mark.parametrize("backend", LACKING)
def test_each_kind_of_optimizer_passes_every_check(backend, of_every_check):
    passed = [r for r in of_every_check if (r["backend"], r["status"]) == (backend, "passed")]
    assert {r["optimizer"] for r in passed} == set(ONE_OF_EACH_KIND)
    assert {r["check"] for r in passed} >= {"recordings", "purity", "resume", "none", "shapes"}
    assert "float16" in {r["dtype"] for r in passed}


def test_mlxs_recordings_replay_on_mlx(tmp_path):
    results = passing_run(
        tmp_path, "--backend", "mlx", "--path", "jit", "--check", "recordings:mlx.*"
    )
    assert len({r["variant"] for r in results if r["status"] == "passed"}) == 60
