"""Stages that go wrong in each way, for the GPU kit's workers to import."""

import os
import signal
import time
import warnings
from pathlib import Path

from benchmarks.gpu.rows import Row, SkippedError, require


def _fine(setting):
    print("said by a row")
    yield {"process": os.getpid()}


def _wrong(setting):
    yield {"process": os.getpid(), "error": float("nan")}
    require(False, "too far")


def _raises(setting):
    yield {"process": os.getpid()}
    raise RuntimeError("an illegal memory access")


def _skips(setting):
    yield {}
    raise SkippedError("no such library")


def _falls_back(setting):
    warnings.warn("Adam takes a slower path: its kernel failed", RuntimeWarning, stacklevel=1)
    yield {}


def _crashes(setting):
    yield {}
    os.kill(os.getpid(), signal.SIGSEGV)


def _hangs(setting):
    yield {}
    time.sleep(3600)


def _imports(setting):
    import torch

    yield {"file": torch.__spec__.cached, "is written": Path(torch.__spec__.cached).exists()}


def importing(setting):
    return [Row("torch", _imports)]


def faulty(setting):
    runs = [_fine, _wrong, _skips, _falls_back, _raises, _fine, _crashes, _fine]
    return [Row(f"{number}{run.__name__}", run) for number, run in enumerate(runs)]


def hanging(setting):
    return [Row("before", _fine), Row("hangs", _hangs), Row("after", _fine)]


def fine(setting):
    return [Row(str(number), _fine, line="all") for number in range(6)]


def unimportable(setting):
    import no_such_package  # noqa: F401


def dying(setting):
    os._exit(3)
