"""Threads, child processes and Ctrl-C."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import host, on

import xpoptim as xo

SCENARIOS = Path(__file__).with_name("scenarios.py")


@pytest.mark.parametrize(("size", "steps"), [(37, 100), (600_001, 4)])
def test_two_threads_step_two_models(backend, size, steps):
    """The models have one shape, so the threads race to make one plan, and then share it."""
    barrier = threading.Barrier(2, timeout=60)

    def train(lr):
        opt, (p, g) = xo.LAMB(lr), (on(backend, np.ones(size), "float32") for _ in "pg")
        state = opt.init(p)
        barrier.wait()
        for _ in range(steps):
            p, state = opt.step(p, g, state, inplace=True)
        return host(p)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(train, (0.01, 0.02)))
    finally:
        sys.setswitchinterval(interval)
    for lr, p in zip((0.01, 0.02), results, strict=True):
        np.testing.assert_allclose(p, (1 - lr) ** steps, rtol=1e-5)


@pytest.mark.parametrize(
    ("scenario", "library"),
    [
        ("fork", "numpy"),
        ("fork", "torch"),
        ("spawn", "numpy"),
        ("interrupt", "numpy"),
        ("interrupt", "torch"),
        ("at_exit", "numpy"),
    ],
)
def test_in_a_process_of_its_own(scenario, library):
    command = [sys.executable, SCENARIOS, scenario, library]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr
