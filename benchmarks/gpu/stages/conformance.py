"""`xpoptim conformance` and narrow storage, for each rule on each library."""

import json
import runpy
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import xpoptim as xo
from benchmarks.gpu import storage
from benchmarks.gpu.libraries import cupy_or_numpy, require_library
from benchmarks.gpu.rows import Figures, Row, Setting, SkippedError, require
from xpoptim.conformance._backends import load
from xpoptim.conformance._subjects import built_in

MOST_USED = ("AdamW", "SGD", "Adam", "Muon", "Clipped", "Adafactor", "Lion", "RMSprop", "LAMB")

_COMPILED = ("--path", "fused", "jit")
_ADAPTER = ("--check", "adapters:torch")


def _conforms(
    rule: str, library: str, options: tuple[str, ...], setting: Setting
) -> Iterator[Figures]:
    """Run the command in this process, which has already paid for importing the library."""
    words = ["--optimizer", rule, "--backend", require_library(library, setting), *options]
    if setting.is_small:
        words += ["--dtype", "float32"]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "report.json")
        argv = ["xpoptim", "conformance", *words, "--jobs", "1", "--json", str(file)]
        with mock.patch.object(sys, "argv", argv), suppress(SystemExit):
            runpy.run_module("xpoptim", run_name="__main__")
        report = json.loads(file.read_text(encoding="utf-8"))
    counts = report["counts"]
    yield {"rules": 1, **counts}
    for case in report["results"]:
        if case["status"] == "failed":
            # The suite catches every error, so one of CUDA's may have spoilt this process.
            raise AssertionError(f"{case['check']} in {case['dtype']}: {case['message']}")
    require(not counts["failed"], f"the suite could not load {library}")
    if not counts["passed"]:
        raise SkippedError(f"the suite has no such case for {rule}")


def _stores(opt: xo.Optimizer, library: str, setting: Setting) -> Iterator[Figures]:
    modes = ["int8, stochastic"] if setting.is_small else storage.MODES
    storage.check(load(require_library(library, setting)), opt, modes)
    yield {"rules": 1, "passed": len(modes)}


def rows(setting: Setting) -> list[Row]:
    libraries = ("torch", cupy_or_numpy(setting), "jax")
    stored = {type(opt).__name__: opt for opt in storage.RULES}
    rules = list(dict.fromkeys([*MOST_USED, *built_in()]))
    found = []
    for rule in rules[:1] if setting.is_small else rules:
        runs = {name: partial(_conforms, rule, name, _COMPILED) for name in libraries}
        runs["torch's adapter"] = partial(_conforms, rule, "torch", _ADAPTER)
        if rule in stored:
            runs |= {f"{x}, narrow storage": partial(_stores, stored[rule], x) for x in libraries}
        found += [Row(f"{rule} on {line}", run, line) for line, run in runs.items()]
    return found
