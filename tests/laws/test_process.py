"""A step leaves its process as it was, and `minimize` reports truthfully."""

import _signal
import ctypes
import faulthandler
import itertools
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from support import needs_newer

import xpoptim as xo
from xpoptim._compat import torch as private


def step_in_place(opt, w):
    opt.step(w, w * 1, opt.init(w), inplace=True)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="only Linux lists the threads")
@pytest.mark.parametrize("opt", [xo.SGD(), xo.Clipped(xo.SGD(), 1.0)], ids=repr)
def test_a_step_ends_none_of_torch_s_threads(opt):
    before, work, seen = torch.get_num_threads(), torch.ones(1 << 19), []
    torch.set_num_threads(8)
    try:
        for _ in range(6):
            step_in_place(opt, torch.ones(70_000))  # which would keep two threads busy
            work.add_(1)
            seen.append({path.name for path in Path("/proc/self/task").iterdir()})
    finally:
        torch.set_num_threads(before)
    assert set().union(*seen[2:]) <= seen[1]


@pytest.fixture
def caught():
    """The signals that reach a handler of Python's."""
    numbers = []
    old = signal.signal(signal.SIGUSR1, lambda number, _: numbers.append(number))
    yield numbers
    signal.signal(signal.SIGUSR1, old)


@pytest.mark.parametrize("during", [False, True])
def test_a_native_signal_handler_stays(caught, tmp_path, during):
    binding, w = xo.host.Binding(xo.SGD(), [np.ones(2)]), np.ones(2)
    held = binding.borrow(binding.init([w]))

    def send(*_):
        signal.raise_signal(signal.SIGUSR1)
        assert len(caught) == (not during)  # Python's own handler waits for the step's end

    with (tmp_path / "dump").open("wb") as dump:
        faulthandler.register(signal.SIGUSR1, file=dump, chain=True)
        try:
            binding.step_flat([w], [w.copy()], held, send if during else None)
            if not during:
                send()
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert b"in send" in (tmp_path / "dump").read_bytes()
    assert caught == [signal.SIGUSR1]


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="it reads Linux's struct sigaction")
def test_a_signal_that_restarts_system_calls_still_does(caught):
    def restarts():
        action = (ctypes.c_int * 64)()
        ctypes.CDLL(None).sigaction(signal.SIGUSR1, None, action)
        return bool(action[34] & 0x10000000)

    for interrupts in (True, False, True):
        signal.siginterrupt(signal.SIGUSR1, interrupts)
        for _ in range(2):
            step_in_place(xo.SGD(), np.ones(2))
            assert restarts() != interrupts


def test_a_handler_that_raises_just_before_the_writes_leaves_the_others(caught, monkeypatch):
    before, install = signal.getsignal(signal.SIGINT), _signal.signal

    def interrupted(number, handler):  # Python runs pending handlers when one is set
        if number == signal.SIGUSR1:
            monkeypatch.undo()
            raise TimeoutError
        return install(number, handler)

    monkeypatch.setattr(_signal, "signal", interrupted)
    with pytest.raises(TimeoutError):
        step_in_place(xo.SGD(), np.ones(2))
    assert signal.getsignal(signal.SIGINT) is before


@pytest.mark.parametrize("backend", ["mkldnn", "cuda"])
def test_every_level_of_torch_s_precision_stays_set_or_inherited(backend):
    if not hasattr(torch.backends, "fp32_precision"):
        needs_newer("torch", "has one precision for all")
    read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    levels = [("generic", "all"), (backend, "all"), (backend, "matmul")]
    original = [read(*level) for level in levels]

    def step():
        if backend == "mkldnn":
            step_in_place(xo.Muon(), torch.eye(2))
        with private.ExitStack() as undo:  # all that a GPU's step does about it
            private.multiply_exactly(undo, on_cuda=backend == "cuda")
            assert read(backend, "matmul") != "tf32"

    def observe(settings, action):
        """List what is in effect after `action`, and as the upper levels are then changed."""
        for level, value in zip(levels, settings, strict=True):
            write(*level, value)
        action()
        seen = [read(*level) for level in levels]
        for level, value in itertools.product(levels[:2], ["ieee", "tf32"]):
            write(*level, value)
            seen += [read(*level) for level in levels]
        return seen

    try:
        for settings in itertools.product(["none", "ieee", "tf32"], repeat=3):
            assert observe(settings, step) == observe(settings, lambda: None), settings
    finally:
        observe(original, lambda: None)
        for level, value in zip(levels, original, strict=True):
            write(*level, value)


@pytest.mark.parametrize(("size", "time"), [(1e3, 1e3), (1e5, 1), (1, 1e5), (1e4, 1e4)])
def test_a_fit_whose_parameters_differ_in_scale_reaches_its_minimum(size, time):
    t = np.linspace(0, 3 * time, 50, dtype="float32")
    measured = size * np.exp(-t / time)

    def value_and_grad(p):
        decay = np.exp(-p[1] * t)
        error = p[0] * decay - measured
        return error @ error / 50, np.array([error @ decay, -p[0] * error @ (t * decay)]) / 25

    with np.errstate(all="ignore"):
        result = xo.minimize(value_and_grad, np.array([size / 2, 0.5 / time], "float32"))
    assert result.converged
    np.testing.assert_allclose(result.params, [size, 1 / time], rtol=1e-4)


@pytest.mark.filterwarnings("ignore:minimize stopped")
@pytest.mark.parametrize("seed", range(12))
def test_minimize_claims_no_convergence_away_from_the_minimum(seed):
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-4, 4, 3)
    inputs = (rng.normal(size=(20, 3)) / scales).astype("float32")
    targets = (inputs @ scales + rng.normal(size=20) * (seed % 3 > 0)).astype("float32")
    least = np.linalg.lstsq(inputs * scales, targets.astype("float64"), rcond=None)[1][0]

    def value_and_grad(p):
        error = inputs @ p - targets
        return error @ error, 2 * error @ inputs

    start = (scales / 2 * (seed % 2)).astype("float32")
    result = xo.minimize(value_and_grad, start, max_steps=150)
    assert not result.converged or result.value < least + 1e-3
