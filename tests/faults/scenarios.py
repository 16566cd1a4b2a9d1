"""What test_concurrency.py runs in a fresh process: `python scenarios.py SCENARIO LIBRARY`."""

import atexit
import importlib
import multiprocessing
import os
import random
import signal
import sys
import threading
import time

import numpy as np

import xpoptim as xo

SIZE = 1 << 20  # enough for a kernel to use threads
OPT = xo.SGD(1.0)


def step_once(opt, p, g):
    before = np.asarray(p).copy()
    opt.step(p, g, opt.init(p), inplace=True)
    assert (np.asarray(p) == before - 1).all()


def in_child(method, *args):
    child = multiprocessing.get_context(method).Process(target=step_once, args=args)
    child.start()
    child.join(30)
    status = child.exitcode
    child.kill()
    assert status == 0, "the child hung" if status is None else f"the child ended with {status}"


def fork(xp):
    p, g = xp.zeros(SIZE), xp.ones(SIZE)  # this starts torch's thread pool
    in_child("fork", OPT, p, g)  # the parent has not stepped yet
    step_once(OPT, p, g)
    in_child("fork", OPT, p, g)
    in_child("fork", xo.SGD(1.0, clip_value=1.0), p, g)  # the child has to compile
    step_once(OPT, p, g)
    print("passed")


def spawn(xp):
    p, g = xp.zeros(SIZE), xp.ones(SIZE)
    step_once(OPT, p, g)
    in_child("spawn", xo.SGD(xo.schedules.linear(1.0, 0.0, 5)), p, g)
    print("passed")


def interrupt(xp):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    delays = random.Random(0)
    for fuse, inplace in [("1", True), ("1", False), ("0", True)] * 5:
        os.environ["XPOPTIM_FUSE"] = fuse
        # Three kernels, so that there is a moment between them.
        shapes = [(SIZE, xp.float32), (SIZE, xp.float64), (9, xp.float16)]
        params = [xp.zeros(size, dtype=dtype) for size, dtype in shapes]
        grads = [xp.ones_like(p) for p in params]
        run = OPT.step(params, grads, OPT.init(params), inplace=inplace)
        timer = threading.Timer(delays.uniform(0, 0.02), signal.raise_signal, [signal.SIGINT])
        try:
            timer.start()
            for _ in range(2000):
                run = OPT.step(run[0], grads, run[1], inplace=inplace)
            raise AssertionError("the interrupt was lost")
        except KeyboardInterrupt:
            timer.join()
        steps = int(run[1]["step"])
        assert all((p == -steps).all() for p in run[0]), "part of a step was applied"
        assert (run[1]["counts"] == steps).all()
        del params, grads, run
        # These take the freed memory. A kernel that was still running would write to them.
        canaries = [xp.ones(size, dtype=dtype) for size, dtype in shapes * 3]
        time.sleep(0.002)
        assert all((canary == 1).all() for canary in canaries)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    print("passed")


def at_exit(xp):
    @atexit.register
    def last_step():
        step_once(OPT, xp.zeros(SIZE), xp.ones(SIZE))
        print("passed")


if __name__ == "__main__":
    globals()[sys.argv[1]](importlib.import_module(sys.argv[2]))
