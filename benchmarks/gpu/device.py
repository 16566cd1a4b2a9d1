"""Every call to `torch.cuda`, each beside what a rehearsal does in its place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from benchmarks.gpu.rows import Setting

Step = Callable[[], object]


def describe(setting: Setting) -> str:
    if not setting.on_gpu:
        return f"a CPU, with {torch.get_num_threads()} threads"
    gpu = torch.cuda.get_device_properties(0)
    memory = f"{gpu.total_memory / 2**30:.0f} GiB"
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}, CUDA {torch.version.cuda}"


def wait(setting: Setting) -> None:
    if setting.on_gpu:
        torch.cuda.synchronize()


def peak_bytes(work: Step, setting: Setting) -> int | None:
    """Return the most memory that `work` adds on the GPU."""
    if not setting.on_gpu:
        work()
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def profiled(work: Step, setting: Setting, kernels: bool) -> list[Any]:
    """Return the profiler's events: the GPU's kernels and copies, or else torch's operators."""
    activity = ProfilerActivity.CUDA if kernels and setting.on_gpu else ProfilerActivity.CPU
    wait(setting)
    with torch.profiler.profile(activities=[activity]) as profile:
        work()
        wait(setting)
    place = DeviceType.CUDA if kernels else DeviceType.CPU
    # An annotation, as of `Optimizer.step`, spans other events and would count them twice.
    return [
        x for x in profile.events() or () if x.device_type == place and not x.is_user_annotation
    ]


def captured(step: Step, setting: Setting) -> Step:
    """Return what replays `step` from a CUDA graph. Capturing it takes no step."""
    if not setting.on_gpu:
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


@contextmanager
def never_waiting(setting: Setting) -> Iterator[None]:
    """Make torch raise where the host would wait for the GPU."""
    if not setting.on_gpu:
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
