"""Trees, names, dtypes, layouts and devices."""

import os
import subprocess
import sys
import tracemalloc
from collections import deque, namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from checkpoint.files import bits, small_run
from flax import nnx
from safetensors.numpy import load_file
from support import BFLOAT16, on

import xpoptim as xo

Pair = namedtuple("Pair", "left right")
BLOCK = np.arange(24.0).reshape(2, 3, 4)
LARGE = np.arange(600_000.0).reshape(2, 600, 500)  # written in several chunks


def round_trip(file, params, opt=None, **options):
    opt = opt or xo.Adam()
    xo.save(file, opt, params, opt.init(params))
    return xo.load(file, **options)


def test_like_gives_the_tree_and_is_left_alone(file):
    def model(fill):
        return {"a": [np.full(2, fill), Pair(np.full((), fill), "relu")], "n": 3, "none": None}

    like = model(0.0)
    loaded = round_trip(file, model(7.0), like=like)[1]
    assert repr(loaded) == repr(model(7.0))
    assert repr(like) == repr(model(0.0))
    assert list(xo.load(str(file))[1]) == ["a.0", "a.1.left"]


def test_a_bare_array_and_no_arrays(file):
    assert round_trip(file, np.ones(2), like=np.zeros(2))[1].tolist() == [1, 1]
    assert list(xo.load(file)[1]) == [""]
    assert bits(round_trip(file, {}, like={})[1:]) == bits(({}, xo.Adam().init({})))


def test_any_name(file):
    names = ["__metadata__", "a", "a/exp_avg", "a.b/c", "层.权重", "🙂", '"\\\n\0', "*", "", " "]
    names += ["\udc80", "\\udc80", "é", "e\u0301"]
    params = {name: np.full(2, float(i)) for i, name in enumerate(names)}
    state = xo.Adam().init(params)
    state["slots"]["a"]["exp_avg/exp_avg"] = np.full(2, -1.0)  # the key of "a/exp_avg"'s first slot
    xo.save(file, xo.Adam(), params, state)
    assert bits(xo.load(file)[1:]) == bits((params, state))
    assert len(load_file(file)) == 3 * len(names) + 1


@pytest.mark.parametrize(
    "x",
    [
        BLOCK.T,
        BLOCK[:, ::-1, ::2],
        np.broadcast_to(BLOCK[0, 0], (3, 4)),
        BLOCK.astype(">f4"),
        BLOCK.astype(BFLOAT16).T,
        np.float32(3),
        np.ones((0, 3)),
        LARGE,
        LARGE.T,
        LARGE[::-1, :, ::2],
        np.array([np.nan, -np.inf, -0.0, 5e-324]),
    ],
    ids=lambda x: f"{x.dtype.str}{x.shape}{x.strides}",
)
def test_any_layout_is_written_as_valid_safetensors(file, x):
    expected = bits(np.asarray(x, x.dtype.name))
    assert bits(round_trip(file, x, xo.SGD(), like=x)[1]) == expected
    assert bits(load_file(file)["params/"]) == expected


@pytest.mark.parametrize("source", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("target", ["numpy", "torch", "jax"])
def test_every_dtype_between_backends(file, source, target):
    dtypes = ["float32", "bfloat16", "float16", "int32", "uint8", "bool", "complex64"]
    params, like = ({d: on(b, [[1, 0, 3]], d) for d in dtypes} for b in (source, target))
    opt = xo.Groups({"*float*": xo.Adam()}, default=None)
    state = opt.init(params, state_dtype="bfloat16")
    xo.save(file, opt, params, state)
    loaded = xo.load(file, like=like)
    assert bits(loaded[1:]) == bits((params, state))
    assert {type(x) for x in jax.tree.leaves(loaded[1:])} == {type(like["bool"])}


def test_state_beyond_the_parameters_is_kept(file):
    opt, params, state = small_run()
    state |= {"epoch": np.array(4), "notes": {"seed": 1}}
    xo.save(file, opt, {"w": params["w"]}, state)
    assert bits(xo.load(file)[1:]) == bits(({"w": params["w"]}, state))


def test_torch_parameters(file):
    model, fresh = (torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last) for _ in "ab")
    fresh.bias.requires_grad_(False)
    params = dict(model.named_parameters())
    _, loaded, state = round_trip(file, params, like=dict(fresh.named_parameters()))
    assert bits(loaded) == bits(params)
    assert [(type(p), p.requires_grad) for p in loaded.values()] == [
        (torch.nn.Parameter, True),
        (torch.nn.Parameter, False),
    ]
    slot = state["slots"]["weight"]["exp_avg"]
    assert slot.stride() == loaded["weight"].stride() == fresh.weight.stride()
    assert not slot.requires_grad
    assert bits(xo.load(file, like=dict(fresh.to("meta").named_parameters()))[1]) == bits(params)


def test_a_lazily_negated_tensor(file):
    negated = torch.tensor([1j, 2j]).conj().imag
    assert round_trip(file, negated, xo.SGD())[1][""].tolist() == [-1, -2]


def test_flax_state_from_an_abstract_model(file):
    params = nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    loaded = round_trip(file, params, like=jax.eval_shape(lambda: params))[1]
    assert jax.tree.structure(loaded) == jax.tree.structure(params)
    assert bits(loaded) == bits(params)


def test_a_random_key_and_a_donated_template(file):
    params = {"w": jnp.ones(2), "key": jax.random.key(7, impl="rbg")}
    like = {"w": jnp.zeros(2), "key": jax.random.key(0, impl="rbg")}
    like["w"].delete()
    loaded = round_trip(file, params, xo.Groups({"key": None}, default=xo.SGD()), like=like)[1]
    assert loaded["key"] == params["key"]
    assert loaded["w"].tolist() == [1, 1]


SHARDED = """
import sys, jax, numpy as np, xpoptim as xo
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
rows, columns = (jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P(None, "x")))
opt, w = xo.NAdam(0.1), np.arange(8, dtype="float32").reshape(2, 4)
params = jax.device_put(w, rows)
xo.save(sys.argv[1], opt, params, opt.init(params))
for where in (columns, jax.sharding.SingleDeviceSharding(jax.devices()[1])):
    opt, loaded, state = xo.load(sys.argv[1], like=jax.device_put(w, where))
    assert loaded.sharding == state["slots"][""]["exp_avg"].sharding == where
    moved = opt.step(loaded, loaded * 1, state, inplace=True)[0]
    np.testing.assert_allclose(moved, opt.step(w, w, opt.init(w))[0], rtol=1e-6)
"""


def test_like_gives_devices_and_sharding(file):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", SHARDED, file], env=environment, check=True, timeout=120)


def test_a_dtensor(file):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def sharded(x):
        return distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None)

    opt, w = xo.NAdam(), torch.arange(8.0).reshape(4, 2)
    xo.save(file, opt, w, opt.init(w))
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (2,))
        opt, loaded, state = xo.load(file, like=sharded(torch.zeros(4, 2)))
        assert loaded.to_local().tolist() == w[2:].tolist()
        assert state["slots"][""]["exp_avg"].placements == (Shard(0),)
        moved = opt.step(loaded, sharded(w), state)[0].to_local()
        torch.testing.assert_close(moved - w[2:], (opt.step(w, w, opt.init(w))[0] - w)[2:])
        xo.save(file, opt, loaded, state)  # the fake group gathers the right shape, not the values
        assert xo.load(file)[1][""].shape == (4, 2)
    finally:
        torch.distributed.destroy_process_group()


def test_widening_loses_nothing(file):
    opt, w = xo.SGD(2.0**-12, momentum=0.5), np.ones(1, BFLOAT16)
    xo.save(file, opt, *opt.step(w, w, opt.init(w)))
    for dtype in ("float32", "float64"):
        _, wide, state = xo.load(file, like=np.ones(1, dtype))
        assert wide == 1 - 2.0**-12  # bfloat16 itself still says 1
        assert wide.dtype == state["slots"][""]["momentum_buffer"].dtype == dtype
        assert "residuals" not in state


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "backend", "like"),
    [
        ("float64", None, "numpy", "float32"),
        ("float64", None, "jax", "float32"),
        ("float32", None, "torch", "bfloat16"),
        ("float16", None, "torch", "bfloat16"),
        ("float32", None, "numpy", "int32"),
        ("float32", "float64", "jax", "float32"),
        ("float32", "bfloat16", "strict", "float32"),
    ],
)
def test_narrowing_is_refused(file, dtype, state_dtype, backend, like):
    w = np.ones(2, dtype)
    xo.save(file, xo.Adam(), w, xo.Adam().init(w, state_dtype=state_dtype))
    with pytest.raises(ValueError, match=f"{state_dtype or dtype}.*narrow"):
        xo.load(file, like=on(backend, [0, 0], like))


def test_an_abstract_float64_is_refused_where_jax_would_narrow_it(file):
    with pytest.raises(ValueError, match=r"float64.*narrow"):
        round_trip(file, np.ones(2), xo.SGD(), like=jax.ShapeDtypeStruct((2,), np.float64))


@pytest.mark.parametrize("order", ["C", "F"])
def test_saving_makes_no_copy_of_an_array(file, order):
    opt, w = xo.Adam(), np.ones((2048, 2048), "float32", order)
    state = opt.init(w)
    tracemalloc.start()
    try:
        xo.save(file, opt, w, state)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < w.nbytes / 4


@pytest.mark.parametrize(
    "box",
    [lambda x: deque([x]), lambda x: SimpleNamespace(w=[x]), make_dataclass("Layer", ["w"])],
)
def test_arrays_in_a_container_that_is_not_opened_are_not_dropped(file, box):
    opt, w = xo.SGD(), np.ones(1)
    with pytest.raises(TypeError, match="at 'layer'"):
        xo.save(file, opt, {"w": w, "layer": box(w)}, opt.init({"w": w}))
    xo.save(file, opt, {"w": w, "layer": box("relu")}, opt.init({"w": w}))
