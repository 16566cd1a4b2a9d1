"""Narrow storage behind each host, against the core on the same gradients."""

import copy
import io
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from ml_dtypes import bfloat16
from support import needs_newer

import xpoptim as xo
from xpoptim.adapters import keras as keras_adapter
from xpoptim.adapters import mxnet, tensorlayer, tvm
from xpoptim.adapters import optax as optax_adapter
from xpoptim.adapters import torch as optim

ROOT = Path(__file__).parents[2]
RANDOM = {"state_dtype": "int8", "compensate": "stochastic"}
RESIDUAL = {"state_dtype": "int8", "compensate": "int8"}
both_modes = pytest.mark.parametrize("options", [RANDOM, RESIDUAL], ids=["stochastic", "residual"])

# Each step is a tenth of bfloat16's spacing, so without these options nothing would move.
SHAPE, STEPS, OPT = (64, 80), 30, xo.Adam(2**-7 / 10)
START, GRAD = np.full(SHAPE, 1.5, bfloat16), np.ones(SHAPE, bfloat16)


def tensor(x):
    return torch.from_numpy(x.astype("float32")).bfloat16()


def in_torch(options):
    optimizer = optim.wrap(OPT, [w := tensor(START)], **options)
    for _ in range(STEPS):
        w.grad = tensor(GRAD)
        optimizer.step()
    return w.float(), list(optimizer.state[w].values())


def in_tensorlayer(options):
    optimizer, w = tensorlayer.wrap(OPT, **options), START.copy()
    for step in range(STEPS):
        optimizer.apply_gradients([(GRAD, w)])
        if step == 3:
            optimizer, w = pickle.loads(pickle.dumps((optimizer, w)))
            optimizer.load_state_dict({"w": w}, optimizer.state_dict({"w": w}))
    return w, jax.tree.leaves(optimizer.state_dict({"w": w}))


def in_mxnet(options):
    optimizer, w = mxnet.wrap(OPT, **options), START.copy()
    state = optimizer.create_state(0, w)
    for _ in range(STEPS):
        optimizer.update(0, w, GRAD, state)
    return w, jax.tree.leaves(state.core)


def in_tvm(options):
    optimizer = tvm.wrap(OPT, **options).init(params := (START,))
    step, state = optimizer.get_function(), optimizer.state
    for _ in range(STEPS):
        params, state = step(params, (GRAD,), state)
    return params[0], state


def in_keras(options):
    config = keras_adapter.wrap(OPT, **options).get_config()
    optimizer, w = (
        keras_adapter.Wrapped.from_config(config),
        keras.Variable(START, dtype="bfloat16"),
    )
    for _ in range(STEPS):
        optimizer.apply([jnp.array(GRAD)], [w])
    return w.numpy(), [x.value for x in optimizer.variables]


def in_optax(options):
    transformation, w = optax_adapter.wrap(OPT, **options), {"w": jnp.array(START)}
    state, update = transformation.init(w), jax.jit(transformation.update)
    for _ in range(STEPS):
        updates, state = update({"w": jnp.array(GRAD)}, state, w)
        w = optax.apply_updates(w, updates)
    return w["w"], jax.tree.leaves(optax.tree_map_params(transformation, jnp.copy, state))


@pytest.mark.parametrize(
    ("host", "options", "size"),
    [
        (host, options, size)
        for host in (in_torch, in_tensorlayer, in_mxnet, in_tvm, in_keras, in_optax)
        for options, size in ((RANDOM, 2.2), (RESIDUAL, 3.2))
        if (host, options) != (in_optax, RESIDUAL)
    ],
)
def test_every_wrap(host, options, size):
    w, state = host(options)
    assert 1.5 - np.asarray(w, float).mean() == pytest.approx(STEPS * OPT.lr, rel=0.05)
    assert size - 0.1 < sum(x.nbytes for x in state) / START.size <= size


def test_what_a_host_cannot_do_right_is_refused():
    with pytest.raises(ValueError, match="cannot compensate with a residual"):
        optax_adapter.wrap(OPT, **RESIDUAL)
    transformation, w = optax_adapter.wrap(OPT, **RANDOM), jnp.array(START)
    with pytest.raises(ValueError, match="rounding needs the parameters"):
        transformation.update(w, transformation.init(w))
    with pytest.raises(ValueError, match="no room for 8-bit slots: use wrap"):
        tvm.Adam(0.1, state_dtype="int8").init((START,))
    with pytest.raises(ValueError, match="cannot be differentiated"):
        optim.Adam([tensor(START)], differentiable=True, state_dtype=torch.int8)
    with pytest.raises(ValueError, match="found 'random'"):
        optim.Adam([tensor(START)], compensate="random")


# torch


def network(dtype=torch.bfloat16):
    torch.manual_seed(0)
    layers = [
        torch.nn.Linear(70, 67, bias=False),
        torch.nn.Tanh(),
        torch.nn.Linear(67, 2, bias=False),
    ]
    return torch.nn.Sequential(*layers).to(dtype)


def backward(model, step):
    x = torch.randn(8, 70, generator=torch.Generator().manual_seed(step)).to(model[0].weight.dtype)
    (model(x) - x[:, :2]).abs().mean().backward()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        backward(model, step)
        optimizer.step()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@both_modes
@pytest.mark.parametrize(
    "make",
    [optim.AdamW, partial(optim.SGD, lr=0.01, momentum=0.9), optim.SGD, optim.Muon, optim.Prodigy],
    ids=repr,
)
def test_a_resumed_torch_run_is_bit_equal(make, options):
    model = network()
    train(model, optimizer := make(model.parameters(), **options), range(3))
    twin = copy.deepcopy(model)
    resumed = make(twin.parameters(), **options)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for pair in ((model, optimizer), (twin, resumed)):
        train(*pair, range(3, 6))
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(
        *(x.state_dict()["state"] for x in (resumed, optimizer)), rtol=0, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_torchs_own_run_goes_on_in_8_bits_and_back(dtype):
    w = torch.randn(70, 67, dtype=dtype)
    w.grad, native = torch.randn_like(w), torch.optim.AdamW([w])
    native.step()
    narrow, wide, back = (
        optim.AdamW([w], state_dtype="int8"),
        optim.AdamW([w], state_dtype="float32"),
        torch.optim.AdamW([w]),
    )
    for source, target in ((native, narrow), (narrow, wide), (wide, back)):
        target.load_state_dict(source.state_dict())
    assert {x.dtype for key, x in narrow.state[w].items() if key != "step"} == {torch.int8}
    torch.testing.assert_close(back.state[w], native.state[w], rtol=1 / 16, atol=1e-4)
    narrow.step()
    back.load_state_dict(narrow.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):  # rather than take the codes for values
        back.step()
    with pytest.raises(ValueError, match="exp_avg"):
        optim.SGD([w], momentum=0.9).load_state_dict(narrow.state_dict())


@both_modes
def test_a_run_is_adopted_and_wrapped_again(options):
    model = network()
    train(model, optimizer := optim.AdamW(model.named_parameters(), **options), range(3))
    (opt, _, state), twin = optim.adopt(model, optimizer), copy.deepcopy(model)
    train(twin, optim.wrap(opt, twin.named_parameters(), state=state, **options), range(3, 6))
    train(model, optimizer, range(3, 6))
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


def from_numpy(state):
    return {
        "state": {0: {k: torch.from_numpy(x.numpy().copy()) for k, x in state["state"][0].items()}}
    }


@pytest.mark.parametrize("source", [copy.copy, through_a_file, lambda x: x | from_numpy(x)])
@pytest.mark.parametrize("writer", ["optimizer", "caller", "NumPy", "DLPack"])
def test_a_loaded_state_is_never_shared(source, writer):
    if writer == "DLPack":
        needs_newer("torch", "exports nothing that NumPy may write")
    w = torch.ones(8)
    w.grad, native, optimizer = torch.ones(8), torch.optim.Adam([w]), optim.Adam([w])
    native.step()
    saved = source(native.state_dict())
    theirs = saved["state"][0]["exp_avg"]
    view = {"NumPy": torch.Tensor.numpy, "DLPack": np.from_dlpack}.get(writer, lambda x: x)(theirs)
    optimizer.load_state_dict(saved)
    if writer != "optimizer":
        view *= 2
    optimizer.step()
    assert optimizer.state[w]["exp_avg"].tolist() == pytest.approx([0.19] * 8)
    assert theirs.tolist() == pytest.approx([0.1 if writer == "optimizer" else 0.2] * 8)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_resuming_holds_the_state_once(tmp_path):
    needs_newer("torch", "cannot count a storage's owners without CUDA")
    script = """
import sys, torch
from benchmarks.timing import resident
from xpoptim.adapters import torch as optim

params = [torch.ones(1 << 20) for _ in range(16)]
for x in params:
    x.grad = torch.ones_like(x)
source, optimizer = optim.Adam(params), optim.Adam(params)
source.step()
torch.save(source.state_dict(), sys.argv[1])
before, saved = resident(), torch.load(sys.argv[1])
optimizer.load_state_dict(saved)
del saved
optimizer.step()
print((resident("VmHWM") - before) / (16 * 8 << 20))
"""
    command = [sys.executable, "-c", script, tmp_path / "state.pt"]
    assert 0.9 < float(subprocess.check_output(command, cwd=ROOT)) < 1.25


def test_a_source_that_goes_on_training_leaves_the_copy_alone():
    w = torch.ones(1 << 17)
    w.grad, native, optimizer = (
        torch.ones_like(w),
        torch.optim.Adam([w], fused=True),
        optim.Adam([w]),
    )
    native.step()
    native.load_state_dict(through_a_file(native.state_dict()))
    optimizer.load_state_dict(native.state_dict())
    native.step()
    found = [float(x.state[w]["exp_avg"].mean()) for x in (native, optimizer)]
    assert found == pytest.approx([0.19, 0.1])


@pytest.mark.long
def test_a_transformer_learns_as_in_float32(monkeypatch):
    """The quick form of `make bench-quality`."""
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.quality import MODES, from_scratch

    expected = from_scratch("float32", torch.optim.AdamW, seed=0, steps=80)
    assert expected < 3  # from log 128
    for dtype, options in MODES.values():
        found = from_scratch(dtype, partial(optim.AdamW, **options), seed=0, steps=80)
        assert found == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("kind", [optim.AdamW, partial(optim.SGD, momentum=0.9)])
@pytest.mark.parametrize("with_float32", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"compensate": True}, {"state_dtype": "int8"}, RANDOM, RESIDUAL]
    + [{"state_dtype": "bfloat16", "compensate": x} for x in (None, True, "stochastic")],
    ids=str,
)
def test_a_state_goes_on_as_it_is_stored(options, with_float32, kind):
    def step(model, optimizer):
        for param in model.parameters():
            param.grad = param.detach().cos()
        optimizer.step()

    model = torch.nn.Sequential(torch.nn.Linear(80, 64).bfloat16(), torch.nn.Linear(8, 8))
    model[1].to(torch.float32 if with_float32 else torch.bfloat16)
    optimizer = kind(model.named_parameters(), **options)
    for _ in range(2):
        step(model, optimizer)
    opt, _, state = optim.adopt(model, optimizer)
    twin = copy.deepcopy(model)
    resumed = optim.wrap(opt, twin, state=state)
    for _ in range(3):
        step(model, optimizer)
        step(twin, resumed)
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        assert torch.equal(ours, theirs)
        found, expected = (
            {key: x for key, x in entry.items() if key != "step"}  # torch's SGD has none
            for entry in (resumed.state[ours], optimizer.state[theirs])
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_keras_stores_the_options_of_the_state_that_it_was_given():
    state = OPT.init({"w": START}, **RANDOM)
    config = keras_adapter.wrap(OPT, state=state).get_config()
    assert {key: config[key] for key in RANDOM} == RANDOM
    assert keras_adapter.wrap(OPT, state=state, compensate=True).get_config()["compensate"] is True
