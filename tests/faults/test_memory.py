"""Kernels work on raw addresses, so a cached plan must never outlive or mismatch its arrays."""

import gc
import os
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from support import host, on

import xpoptim as xo

OPT = xo.SGD(0.5, momentum=0.5)


def warm(backend):
    """Return p = 0.5, g = 1 and a state with a buffer of 1. The next step takes p to -0.25."""
    p, g = (on(backend, np.ones((4, 6)), "float32") for _ in "pg")
    p, state = OPT.step(p, g, OPT.init(p), inplace=True)
    return p, g, state


@pytest.mark.parametrize(
    "new",
    [
        lambda: torch.full((4, 6), 0.5),
        lambda: torch.full((6, 4), 0.5).T,
        lambda: torch.full((4, 12), 0.5)[:, ::2],
        lambda: torch.full((4, 6), 0.5, dtype=torch.float64),
        lambda: torch.full((4, 6), 0.5, dtype=torch.bfloat16),
    ],
    ids=["storage", "order", "strides", "wider", "narrower"],
)
def test_a_tensor_whose_data_is_swapped(path, new):
    p, g, state = warm("torch")
    old, p.data = p.data, new()
    OPT.step(p, g, state, inplace=True)
    assert (p == -0.25).all()
    assert (old == 0.5).all()


def test_a_tensor_whose_storage_moves(path):
    p, g = torch.ones(4, 6), torch.ones(4, 6)
    state = OPT.step(p, g, OPT.init(p), inplace=True)[1]
    address = p.data_ptr()
    p.untyped_storage().resize_(1 << 20)
    assert p.data_ptr() != address
    OPT.step(p, g, state, inplace=True)
    assert (p == -0.25).all()


@pytest.mark.parametrize(
    ("backend", "change"),
    [
        ("torch", lambda p: p.resize_(2, 6)),
        ("torch", lambda p: p.t_()),
        ("torch", lambda p: setattr(p, "data", torch.ones(3))),
        ("torch", lambda p: setattr(p, "data", torch.ones(4, 6, dtype=torch.int32))),
        ("numpy", lambda p: p.resize((2, 6), refcheck=False)),
        ("numpy", lambda p: setattr(p, "dtype", "float64")),
        ("numpy", lambda p: setattr(p, "dtype", "int32")),
    ],
)
def test_the_same_object_with_another_shape_or_dtype(path, inplace, backend, change):
    p, g, state = warm(backend)
    OPT.step(p, g, state, inplace=inplace)
    change(p)
    before = host([p, state])
    with pytest.raises((ValueError, TypeError), match=r"shape|int32"):
        OPT.step(p, g, state, inplace=inplace)
    np.testing.assert_equal(host([p, state]), before)


@pytest.mark.parametrize("which", ["parameter", "gradient", "slot"])
@pytest.mark.parametrize("offset", [0, 24])
def test_a_tensor_whose_storage_was_freed(path, inplace, which, offset):
    """Sharded training frees a tensor's storage and keeps its shape."""
    p, g, slot = (torch.ones(48)[offset : offset + 24] for _ in range(3))
    state = OPT.init(p)
    state["slots"][""]["momentum_buffer"] = slot
    OPT.step(p, g, state, inplace=inplace)
    steps = int(state["step"])
    {"parameter": p, "gradient": g, "slot": slot}[which].untyped_storage().resize_(0)
    with pytest.raises((ValueError, TypeError), match=which):
        OPT.step(p, g, state, inplace=inplace)
    assert state["step"] == steps


def test_a_gradient_that_is_zero_without_memory(path):
    p, _, state = warm("torch")
    OPT.step(p, torch._efficientzerotensor((4, 6)), state, inplace=True)
    assert (p == 0.25).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_a_slot_that_the_user_replaces(mutable, dtype):
    p, g, state = warm(mutable)
    old, new = state["slots"][""]["momentum_buffer"], on(mutable, np.full((4, 6), 4), dtype)
    state["slots"][""]["momentum_buffer"] = new
    OPT.step(p, g, state, inplace=True)
    assert [set(host(x).flat) for x in (old, new, p)] == [{1}, {3}, {-1}]


def test_slots_in_another_order(backend):
    opt, (p, g) = xo.Adam(0.1), (on(backend, [1.0] * 19, "float32") for _ in "pg")
    p, state = opt.step(p, g, opt.init(p), inplace=True)
    state["slots"][""] = dict(reversed(state["slots"][""].items()))
    np.testing.assert_allclose(host(opt.step(p, g, state, inplace=True)[0]), 0.8, rtol=1e-6)


def test_a_freed_gradient_is_not_read_again(mutable):
    p, g, state = warm(mutable)
    del g
    squatters = [on(mutable, np.full((4, 6), np.nan), "float32") for _ in range(20)]
    OPT.step(p, on(mutable, np.ones((4, 6)), "float32"), state, inplace=True)
    assert (host(p) == -0.25).all()
    assert np.isnan(host(squatters)).all()


def test_two_models_that_share_a_plan(mutable):
    first, second = warm(mutable), warm(mutable)
    OPT.step(*first, inplace=True)
    assert (host(first[0]) == -0.25).all()
    assert (host(second[0]) == 0.5).all()


def test_no_cache_keeps_an_array_alive(backend, inplace):
    opt, (p, g) = xo.Adam(0.1), (on(backend, [1.0] * 23, "float32") for _ in "pg")
    state = opt.init(p)
    new = opt.step(p, g, state, inplace=inplace)[0]
    alive = [weakref.ref(x) for x in (p, g, new, *state["slots"][""].values())]
    del p, g, new, state
    assert [ref() is None for ref in alive] == [True] * 5


def usage():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array([sys.getallocatedblocks(), pages * os.sysconf("SC_PAGE_SIZE")])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("backend", "fuse"), [("numpy", "0"), ("numpy", "1"), ("torch", "1"), ("jax", "1")]
)
@pytest.mark.long
def test_memory_is_flat_over_ten_thousand_steps(backend, fuse, monkeypatch):
    """A leak of one object a step, or of one array in twenty, would fail."""
    monkeypatch.setenv("XPOPTIM_FUSE", fuse)
    opt, p = xo.SGD(momentum=0.5), on(backend, np.ones(4096), "float32")
    state, values = opt.init(p), np.ones(4096, "float32")
    for step in range(10_200):
        if step == 200:
            before = usage()
        new = opt.replace(lr=1 / (step + 1))
        p, state = new.step(p, on(backend, values), state, inplace=step % 2 == 0)
    assert host(state["step"]) == 10_200
    objects, resident = usage() - before
    assert objects < 2000
    assert resident < 8 << 20
