"""Check xpoptim on this machine's GPU, and time it beside torch. It needs no network."""

import argparse
import os
import platform
import re
import signal
import tempfile
import time
from collections.abc import Sequence
from importlib import metadata, util
from pathlib import Path

from benchmarks.gpu import report
from benchmarks.gpu.rows import Figures, Result, Setting
from benchmarks.gpu.stages import STAGES
from benchmarks.gpu.supervisor import Supervisor

_NAMES = list(dict.fromkeys(stage.name for stage in STAGES))
_COMPILED = ("numpy", "ml_dtypes")  # xpoptim needs them, and one file cannot carry them
_PACKAGES = re.compile(
    r"torch|jax|cupy.*|numpy|ml.dtypes|llvmlite|array.api.compat|cuda.bindings|nvidia.cuda.nvrtc.*"
)
_RESERVE = 4  # seconds for starting Python, ending the last workers and tidying up
_LEAST = 45  # seconds for a stage. With less, all of them could go by in importing torch.
_INTERRUPTED = 130

_EPILOG = """The exit status is 0 if nothing failed, 1 if a row failed or too little ran in the
time, and 2 for bad arguments or if no library can reach a GPU."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, epilog=_EPILOG)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("out/gpu"),
        metavar="DIR",
        help="where results.jsonl and log.txt are made or added to (default: %(default)s)",
    )
    parser.add_argument(
        "--seconds", type=int, default=540, help="the limit on the whole run (default: %(default)s)"
    )
    parser.add_argument(
        "--only",
        action="extend",
        nargs="+",
        choices=_NAMES,
        metavar="STAGE",
        help=f"run only some of: {', '.join(_NAMES)}",
    )
    parser.add_argument(
        "--device",
        choices=("cuda", "cpu"),
        default="cuda",
        help="cpu rehearses every stage with tiny models (default: %(default)s)",
    )
    parser.add_argument(
        "--layers",
        type=int,
        default=18,
        metavar="N",
        help="those of the largest model (default: %(default)s, for 1B parameters)",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(cores or 1, 16),
        metavar="N",
        help="processes for conformance (default: one per core, at most 16)",
    )
    return parser


def _versions() -> Figures:
    """Read them without importing anything, so that they are known even if an import crashes."""
    found: Figures = {}
    for package in metadata.distributions():
        name = (package.name or "").lower()
        if _PACKAGES.fullmatch(name):
            found.setdefault(name, package.version)  # the first on the path is the one in use
    return {"Python": platform.python_version(), **dict(sorted(found.items()))}


def main(argv: Sequence[str] | None = None, began: float | None = None) -> int:
    """Run the stages and return the exit status. `began` is the time that the limit counts from."""
    began = time.monotonic() if began is None else began
    parser = _parser()
    arguments = parser.parse_args(argv)
    for name, least in (("seconds", 10), ("layers", 1), ("jobs", 1)):
        if (found := getattr(arguments, name)) < least:
            parser.error(f"--{name} must be at least {least}, found {found}")
    if lacking := [name for name in _COMPILED if util.find_spec(name) is None]:
        parser.error(f"this Python lacks {' and '.join(lacking)}, which the kit cannot carry")
    try:
        journal = report.Journal(arguments.out, arguments.device)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written: {error}")

    on_gpu = arguments.device == "cuda"
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    setting = Setting(
        arguments.device, on_gpu, is_small=not on_gpu, layers=arguments.layers, scratch=scratch.name
    )
    stages = [stage for stage in STAGES if stage.name in (arguments.only or _NAMES)]
    deadline, is_interrupted = began + arguments.seconds - _RESERVE, False
    journal.add(Result(report.VERSIONS, platform.platform(), "passed", figures=_versions()))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cluster's scheduler sends it
    try:
        for position, stage in enumerate(stages):
            left = deadline - time.monotonic()
            share = left * stage.weight / sum(later.weight for later in stages[position:])
            seconds = min(left, max(share, _LEAST))
            Supervisor(stage, setting, journal, seconds).run(arguments.jobs)
    except KeyboardInterrupt:
        is_interrupted = True
    finally:
        scratch.cleanup()

    status, verdict = report.verdict(journal.results)
    if is_interrupted:
        status, verdict = _INTERRUPTED, "Interrupted."
    ending = f"{verdict} It took {time.monotonic() - began:.0f} s."
    journal.say(f"\n{report.summary(journal.results, setting)}\n\n{ending}")
    journal.say(f"Every result is in {journal.file}, and the details are in {journal.log}.")
    return status
