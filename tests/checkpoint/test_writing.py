"""Whatever happens during a save, the path holds a whole checkpoint."""

import errno
import os
import random
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from checkpoint.files import small_run

import xpoptim as xo

SAVES_FOR_EVER = """
import sys, numpy as np, xpoptim as xo
opt, w, state = xo.load(sys.argv[1], like=np.zeros(1 << 20, "float32"))
while True:
    w -= 1
    state["step"] += 1
    xo.save(sys.argv[1], opt, w, state)
    print(flush=True)
"""


def leftovers(file):
    return [other for other in file.parent.iterdir() if other != file]


def test_a_process_killed_in_the_middle_of_a_save(file):
    w = np.zeros(1 << 20, "float32")
    xo.save(file, xo.Adam(), w, xo.Adam().init(w))
    delays, steps, interrupted = random.Random(0), [0], set()
    while len(interrupted) < 6:
        assert len(steps) < 60, "too few kills fell inside a save"
        command = [sys.executable, "-c", SAVES_FOR_EVER, file]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            try:
                assert child.stdout.readline(), "the child ended before it had saved"
                time.sleep(delays.uniform(0, 0.04))
            finally:
                child.kill()
        _, params, state = xo.load(file)
        steps.append(int(state["step"]))
        assert steps[-1] > steps[-2]
        assert (params[""] == -steps[-1]).all()
        written = [other for other in leftovers(file) if other.stat().st_size]
        assert len(written) <= 1  # each run cleared up after the one before
        interrupted.update(written)


FULL_DISK = """
import resource, sys, numpy as np, xpoptim as xo
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
w = np.ones(100_000)
try:
    xo.save(sys.argv[1], xo.SGD(), w, xo.SGD().init(w))
except OSError as error:
    sys.exit(error.errno)
"""


def test_running_out_of_room(saved):
    before = saved.read_bytes()
    assert subprocess.run([sys.executable, "-c", FULL_DISK, saved]).returncode == errno.EFBIG
    assert saved.read_bytes() == before
    assert not leftovers(saved)


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr)
def test_a_late_failure(saved, monkeypatch, call, error):
    def fail(*args):
        raise error

    before = saved.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        with pytest.raises(type(error)):
            xo.save(saved, *small_run(xo.SGD()))
    assert saved.read_bytes() == before
    assert not leftovers(saved)


def test_the_file_is_synced_before_it_appears_and_its_folder_after(file, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), file.exists())))
    xo.save(file, *small_run())
    assert [(found.st_ino, found.st_size, appeared) for found, appeared in synced] == [
        (file.stat().st_ino, file.stat().st_size, False),
        (file.parent.stat().st_ino, file.parent.stat().st_size, True),
    ]


def test_several_writers_and_readers_at_once(file):
    def work(number):
        w = np.full(100_000, float(number))
        xo.save(file, xo.SGD(), w, xo.SGD().init(w))
        return np.ptp(xo.load(file)[1][""])

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(24))) == {0}
    assert not leftovers(file)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_a_new_file_follows_the_umask(file, umask, mode):
    previous = os.umask(umask)
    try:
        xo.save(file, *small_run())
    finally:
        os.umask(previous)
    assert stat.S_IMODE(file.stat().st_mode) == mode


def test_a_file_keeps_its_mode_and_its_symbolic_link(saved):
    saved.chmod(0o640)
    link = saved.with_name("latest")
    link.symlink_to(saved.name)
    xo.save(link, *small_run(xo.SGD()))
    assert link.is_symlink()
    assert xo.load(saved)[0] == xo.SGD()
    assert stat.S_IMODE(saved.stat().st_mode) == 0o640


def test_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("relative", "运行 [1]", "x" * 255):
        xo.save(name, *small_run())
        assert xo.load(name)[0] == xo.Adam(0.1)
    with pytest.raises(FileNotFoundError, match="absent"):
        xo.save("absent/run", *small_run())
    with pytest.raises(ValueError, match="not a regular file"):
        xo.save(tmp_path, *small_run())


def test_one_run_gives_one_byte_string(saved):
    again = saved.with_name("again")
    xo.save(again, *xo.load(saved))
    assert again.read_bytes() == saved.read_bytes()


def deleted():
    x = jnp.ones(2)
    x.delete()
    return x


BAD_RUNS = {
    "needs an optimizer": lambda opt, p, s: (p, opt, s),
    "state must be the dict": lambda opt, p, s: (opt, p, None),
    "state has no 'step'": lambda opt, p, s: (opt, s, p),
    "params must be an array or a nest": lambda opt, p, s: (opt, p.values(), s),
    "Linear": lambda opt, p, s: (opt, p | {"head": torch.nn.Linear(1, 1)}, s),
    "Ref at 'b'": lambda opt, p, s: (opt, p | {"b": jax.new_ref(jnp.ones(2))}, s),
    "no slot 'sum'": lambda opt, p, s: (xo.Adagrad(), p, s),
    "no slots for parameter 'c'": lambda opt, p, s: (opt, p | {"c": np.ones(1)}, s),
    r"'b' has shape \(2,\), expected \(3,\)": lambda opt, p, s: (opt, p | {"b": np.ones(3)}, s),
    "cannot hold datetime64": lambda opt, p, s: (opt, p, s | {"b": np.ones(2, "datetime64[s]")}),
    "meta tensor": lambda opt, p, s: (opt, p | {"b": torch.ones(2, device="meta")}, s),
    "masked": lambda opt, p, s: (opt, p | {"b": np.ma.ones(2)}, s),
    "deleted": lambda opt, p, s: (opt, p | {"b": deleted()}, s),
    "one integer": lambda opt, p, s: (opt, p, s | {"step": np.array(1.5)}),
    "but counts": lambda opt, p, s: (opt, p, s | {"counts": np.zeros(5, "int32")}),
    "not data": lambda opt, p, s: (opt, p, s | {"hook": print}),
}


@pytest.mark.parametrize(("message", "spoil"), BAD_RUNS.items(), ids=list(BAD_RUNS))
def test_a_run_that_could_not_resume_never_replaces_one_that_can(saved, message, spoil):
    before = saved.read_bytes()
    with pytest.raises((TypeError, ValueError), match=message):
        xo.save(saved, *spoil(*small_run()))
    assert saved.read_bytes() == before
    assert not leftovers(saved)


def test_saving_inside_jit(file):
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(lambda w: xo.save(file, xo.SGD(), w, xo.SGD().init(w)))(jnp.ones(2))
