"""What `make gpu` does around its measurements."""

from functools import partial
from pathlib import Path

import pytest
import torch

from xpoptim.adapters import torch as optim


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks import gpu

    return gpu


@pytest.mark.parametrize(
    ("working", "conforms", "status", "expected"),
    [
        (None, True, 2, "can reach a CUDA GPU, so nothing was run"),
        ("jax", True, 0, "conformance on jax: passed"),
        ("cupy", False, 1, "conformance on cupy: FAILED"),
    ],
)
def test_says_what_ran(working, conforms, status, expected, gpu, monkeypatch, capsys):
    probes = {name: "" if name == working else "raise OSError('no driver')" for name in gpu.PROBES}
    monkeypatch.setattr(gpu, "PROBES", probes)
    monkeypatch.setattr(gpu, "conforms", lambda backend: conforms)
    assert gpu.main([]) == status
    printed = capsys.readouterr().out
    assert expected in printed
    assert "conformance on torch:cuda: not run (OSError: no driver)" in printed


def test_benchmark_runs_on_the_cpu(gpu, capsys):
    gpu.benchmark([(3, 2), (4,)], "cpu", rounds=2)
    header, peer, ours = capsys.readouterr().out.splitlines()
    assert header == "10 float32 parameters in 2 tensors"
    assert peer.endswith("1.00×")
    assert ours.startswith("xo.AdamW on torch")


def test_the_race_against_foreach_runs_on_the_cpu(gpu, capsys):
    gpu.against_foreach([(3, 2), (4,)], "cpu", rounds=2)
    assert capsys.readouterr().out.count("adapters.torch.") == 3


def test_the_batched_path_moves_little_more_than_torch_s(gpu):
    from benchmarks.traffic import bytes_per_parameter

    makers = (partial(torch.optim.AdamW, foreach=True), optim.AdamW)
    theirs, ours = (bytes_per_parameter(make, torch.float32, [(8, 4), (3,)]) for make in makers)
    assert theirs == 80
    assert ours <= 88
