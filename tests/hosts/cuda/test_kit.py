"""The GPU kit's rows as they run on a GPU, with stand-ins for the driver and for `torch.cuda`."""

import inspect
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from cuda import bindings
from test_runner import plant
from test_torch import Unread, capture
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from benchmarks.gpu.rows import Setting
from benchmarks.gpu.stages import conformance, graphs, kernel, times, training
from benchmarks.gpu.worker import attempt

SETTING = Setting("cpu", on_gpu=True, is_small=True, layers=18)


@pytest.fixture(autouse=True)
def torch_cuda(torch_on_gpu, monkeypatch):
    """Each stand-in takes only the arguments that torch's own function does."""
    gpu, modes = torch_on_gpu, []

    @contextmanager
    def graph(cuda_graph):
        with capture(gpu) as cuda_graph.replay:
            yield

    def set_sync_debug_mode(mode):
        if mode == "error":
            modes.append(Unread(gpu).__enter__())
        else:
            modes.pop().__exit__(None, None, None)

    properties = SimpleNamespace(name="Stand-in", major=8, minor=0, total_memory=2**34)
    for name, function in {
        "CUDAGraph": SimpleNamespace,
        "graph": graph,
        "set_sync_debug_mode": set_sync_debug_mode,
        "synchronize": lambda: None,
        "get_device_properties": lambda gpu: properties,
        "reset_peak_memory_stats": lambda: None,
        "memory_allocated": lambda: 1_000_000,
        "max_memory_allocated": lambda: 4_000_000,
    }.items():
        monkeypatch.setattr(torch.cuda, name, checked(getattr(torch.cuda, name), function))
    monkeypatch.setattr(bindings, "driver", gpu)


def checked(real, stand_in):
    def call(*args):
        inspect.signature(real).bind(*args)
        return stand_in(*args)

    return call


def outcome(rows, name):
    (row,) = (x for x in rows(SETTING) if x.name == name)
    return attempt(row, "stage", SETTING).result


def test_the_machine_is_described():
    assert outcome(kernel.rows, "device").figures["found"].startswith("Stand-in, sm_80, 16 GiB")
    assert (
        outcome(kernel.rows, "CUDA").figures["found"].startswith("driver for CUDA 13.0, NVRTC 13")
    )


ROWS = [
    (kernel.rows, "AdamW on torch"),
    (kernel.rows, "AdamW on cupy"),
    *((times.timed_rows, f"LoRA {name}") for name in ("AdamW 8-bit", "Clipped", "Muon")),
    (training.rows, "AdamW bfloat16 8-bit"),
    *((graphs.rows, row.name) for row in graphs.rows(SETTING)[:4]),
    (conformance.rows, "AdamW on cupy, narrow storage"),
    (conformance.rows, "AdamW on torch's adapter"),
]


@pytest.mark.parametrize(("rows", "name"), ROWS, ids=[name for _, name in ROWS])
def test_a_row_passes_on_the_cuda_kernel(rows, name, gpu):
    result = outcome(rows, name)
    assert (result.status, result.note) == ("passed", "")
    assert gpu.events["launches"]
    assert result.figures.get("peak MB") == ((3, 3) if rows is times.timed_rows else None)


@pytest.mark.parametrize("name", ["AdamW on torch", "AdamW on cupy"])
def test_a_kernel_that_fails_its_probe_fails_the_row(name, monkeypatch):
    plant(monkeypatch, "sqrtf(", "fabsf(")
    result = outcome(kernel.rows, name)
    assert result.status == "failed"
    assert "disagrees with NumPy" in result.note


def test_a_graph_that_replays_nothing_fails(monkeypatch):
    monkeypatch.setattr(graphs.device, "captured", lambda step, setting: lambda: None)
    assert "differs from torch's" in outcome(graphs.rows, "Muon in a CUDA graph").note


def test_a_scaler_that_waits_fails(monkeypatch):
    monkeypatch.setattr(graphs.optim.AdamW, "_step_supports_amp_scaling", False)
    assert "the host waits" in outcome(graphs.rows, "AdamW under GradScaler").note


def test_too_little_memory_skips_a_row(monkeypatch):
    monkeypatch.setattr(times, "model", mock.Mock(side_effect=torch.OutOfMemoryError))
    result = outcome(times.timed_rows, "1B AdamW")
    assert (result.status, "--layers" in result.note) == ("skipped", True)


def event(name, microseconds, device_type=DeviceType.CUDA, **options):
    return FunctionEvent(0, name, 0, 10, 10 + microseconds, device_type=device_type, **options)


@pytest.mark.parametrize(
    ("ours", "theirs", "status"),
    [("sweep0", ["adam"], "passed"), ("other", ["adam"], "failed"), ("sweep0", [], "skipped")],
)
def test_only_the_gpu_s_own_events_count_as_kernel_time(ours, theirs, status, monkeypatch):
    others = [
        event("cuLaunchKernel", 70, DeviceType.CPU),
        event("step", 9, is_user_annotation=True),
    ]
    profile = mock.create_autospec(torch.profiler.profile)
    profile.return_value.__enter__.return_value.events.side_effect = [
        [*others, *[event(ours, 250), event("scalars0", 50)] * 3],
        [*others, *(event(name, 600) for name in theirs * 3)],
    ]
    monkeypatch.setattr(torch.profiler, "profile", profile)
    result = outcome(times.profiled_rows, "LoRA AdamW, profiled")
    assert result.status == status
    assert result.figures.get("kernels ms") == (pytest.approx((0.3, 0.6)) if theirs else None)
    profile.assert_called_with(activities=[torch.profiler.ProfilerActivity.CUDA])
