"""Runs a script's table of cases in gloo processes on loopback, which start once for all."""

import gc
import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

WORLD = 2
CASES = {}
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3])),
}


def case(**axes):
    """Register a function once for each value of its one argument, or once if it has none."""

    def register(function):
        for key, values in axes.items():
            for value in values:
                CASES[f"{function.__name__}-{value}"] = partial(function, **{key: value})
        CASES.update({} if axes else {function.__name__: function})

    return register


def folder():
    return Path(sys.argv[1])


def run_cases(rank, world):
    store = dist.FileStore(str(folder() / "store"), world)
    patience = timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=patience)
    cases = {label: x for label, x in CASES.items() if label.startswith((*sys.argv[2:],) or "")}
    outcomes = dict.fromkeys(cases, "did not finish")
    for label, function in cases.items():
        try:
            function()
            outcomes[label] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[label] = traceback.format_exc()
        (folder() / f"{rank}.json").write_text(json.dumps(outcomes))
        # Through the store: after a failure, the other process may still be in a collective.
        store.set(f"{label}/{rank}", "done")
        store.wait([f"{label}/{other}" for other in range(world)], patience)
    dist.destroy_process_group()


def main(world=WORLD):
    """Serve `python SCRIPT FOLDER [START OF A CASE'S NAME ...]`."""
    # Forking shares the imports, which take about as long as the cases.
    gc.freeze()  # or each process's collector would walk them, and so copy their pages
    gc.set_threshold(20_000)
    torch.multiprocessing.start_processes(run_cases, (world,), world, start_method="fork")


def check_script(script, tmp_path, subtests):
    command = [sys.executable, script, tmp_path]
    status = subprocess.run(command, env=os.environ | ENVIRONMENT, timeout=900).returncode
    first, *others = (json.loads(path.read_text()) for path in tmp_path.glob("?.json"))
    for case in first:
        with subtests.test(case):
            outcomes = {outcome[case] for outcome in (first, *others)}
            assert outcomes == {"passed"}, "\n".join(outcomes)
    assert first
    assert others
    assert status == 0
