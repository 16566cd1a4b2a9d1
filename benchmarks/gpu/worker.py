"""The process that runs rows. It lists its stage's, and then runs each one that it is given."""

import faulthandler
import gc
import os
import pkgutil
import signal
import sys
import time
import traceback
import warnings
from importlib import util
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.libraries import require_library
from benchmarks.gpu.rows import CheckError, Result, Row, Setting, SkippedError, Stage, require

WHOLE_STAGE = "the whole stage"


class Listing(NamedTuple):
    """The name of each row, and its line in the summary."""

    rows: list[tuple[str, str]]


class Outcome(NamedTuple):
    """A result, and whether the process is fit for another row."""

    result: Result
    is_sound: bool


def serve(pipe: Connection, stage: Stage, setting: Setting, log: Path) -> None:
    _prepare(stage, setting, log)
    try:
        if stage.needs_torch:
            require_library("torch", setting)
        rows = pkgutil.resolve_name(stage.rows)(setting)
    except Exception as error:
        result = Result(stage.name, WHOLE_STAGE, "failed")
        _blame(result, error)
        pipe.send(Outcome(result, is_sound=False))
        return
    pipe.send(Listing([(row.name, row.line) for row in rows]))
    while True:
        index, seconds = pipe.recv()
        print(f"--- {stage.name}: {rows[index].name}")
        # Just before the row is cut off, the log gets the line that it is stuck at.
        faulthandler.dump_traceback_later(max(seconds - 0.5, 0.1))
        outcome = attempt(rows[index], stage.name, setting)
        faulthandler.cancel_dump_traceback_later()
        pipe.send(outcome)
        gc.collect()  # an optimizer and its scheduler are a cycle, which holds gigabytes


def _prepare(stage: Stage, setting: Setting, log: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor decides when this ends
    with log.open("a") as file:
        for descriptor in (1, 2):  # which take what C libraries print too
            os.dup2(file.fileno(), descriptor)
    # Line by line, since this process ends by being killed.
    sys.stdout = sys.stderr = log.open("a", buffering=1, encoding="utf-8")
    faulthandler.enable()
    _share_bytecode(setting)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU
    os.environ.setdefault("TEARDOWN_CUPTI", "0")  # its teardown races with the next profile's start
    if not setting.on_gpu:
        os.environ["JAX_PLATFORMS"] = "cpu"
    if stage.is_parallel or setting.is_small:  # where threads would only wait for each other
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def _share_bytecode(setting: Setting) -> None:
    """Where torch has no bytecode, as in many images, each worker would spend seconds making it."""
    torch = util.find_spec("torch")
    if torch and torch.cached and not Path(torch.cached).exists():
        sys.pycache_prefix, sys.dont_write_bytecode = setting.scratch, False


def attempt(row: Row, stage: str, setting: Setting) -> Outcome:
    """Run a row, which fails if xpoptim warns that it has lost a kernel."""
    result = Result(stage, row.name, "passed", line=row.line)
    began, is_sound = time.monotonic(), True
    with warnings.catch_warnings(record=True) as caught:
        try:
            for figures in row.run(setting):
                result.figures |= figures
            for warning in caught:
                require("slower path" not in str(warning.message), str(warning.message))
        except Exception as error:
            # After a CUDA error or a broken capture, every later call would fail too.
            is_sound = isinstance(error, CheckError | SkippedError)
            _blame(result, error)
    for warning in caught:
        print(f"{warning.category.__name__}: {warning.message}")
    result.seconds = time.monotonic() - began
    return Outcome(result, is_sound)


def _blame(result: Result, error: Exception) -> None:
    if isinstance(error, SkippedError):
        result.status, result.note = "skipped", str(error)
        return
    traceback.print_exception(error)
    kind = "" if isinstance(error, CheckError) else f"{type(error).__name__}: "
    result.status, result.note = "failed", f"{kind}{error}"
