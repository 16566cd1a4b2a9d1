"""Run by `test_jax_sharding.py`, in a process where JAX has four devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices.lowerings import assert_same_moves
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import xpoptim as xo

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)

TRAINED = {
    "AdamW": xo.AdamW(0.01),
    "LAMB": xo.LAMB(0.01, weight_decay=0.1),
    "LARS": xo.LARS(1.0, weight_decay=0.1),
    "Lion": xo.Lion(0.01),
    "Clipped": xo.Clipped(xo.NAdam(0.01), 0.05),
    "Adafactor": xo.Adafactor(),
    "Muon": xo.Groups({"b": xo.AdamW()}, default=xo.Muon(0.01)),
}
SPECS = {"w": PartitionSpec("x", "y"), "v": PartitionSpec(("x", "y")), "b": PartitionSpec()}
SHAPES = {"w": (6, 8), "v": (8, 3), "b": (3,)}  # JAX allows no uneven shard of an input
START = {name: np.random.default_rng(0).normal(size=shape) for name, shape in SHAPES.items()}
COLLECTIVE = re.compile(r"all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")


def shardings(kind=AxisType.Auto):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
    return mesh, {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}


def batch(step):
    return np.random.default_rng(step).normal(size=(8, 6))


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["w"]) @ params["v"] + params["b"] - x[:, :3]) ** 2)


MESH, PLACES = shardings()
sharded_gradient = jax.jit(jax.grad(loss), out_shardings=PLACES)
whole_gradient = jax.jit(jax.grad(loss))


def train(opt, params, state, steps):
    """Give each device its own part of every batch."""
    for step in steps:
        x = jax.device_put(batch(step), NamedSharding(MESH, PartitionSpec(("x", "y"))))
        params, state = opt.step(params, sharded_gradient(params, x), state, inplace=True)
    return params, state


def moves(params):
    return {name: np.asarray(x) - START[name] for name, x in params.items()}


def assert_sharded_like(places, params, state):
    for name, param in params.items():
        for x in (param, *state["slots"][name].values()):
            assert x.shape != param.shape or x.sharding.is_equivalent_to(places[name], x.ndim)


@pytest.mark.parametrize("name", TRAINED)
def test_matches_numpy_and_resumes(name, tmp_path):
    opt, params = TRAINED[name], jax.device_put(START, PLACES)
    state = opt.init(params)
    assert_sharded_like(PLACES, params, state)
    params, state = train(opt, params, state, range(3))
    xo.save(tmp_path / "run.safetensors", opt, params, state)
    loaded = xo.load(tmp_path / "run.safetensors", like=params)
    assert_sharded_like(PLACES, *loaded[1:])
    params, state = train(opt, params, state, range(3, 6))
    assert_sharded_like(PLACES, params, state)
    assert_same_moves(moves(train(*loaded, range(3, 6))[0]), moves(params), 1e-9)

    expected, state = START, opt.init(START)
    for step in range(6):
        grads = jax.tree.map(np.asarray, whole_gradient(expected, batch(step)))
        expected, state = opt.step(expected, grads, state)
    assert_same_moves(moves(params), moves(expected), 1e-9)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("name", ["AdamW", "Lion", "LAMB"])
def test_only_a_norm_needs_a_collective(name, kind):
    opt, (_, places) = TRAINED[name], shardings(kind)
    params = jax.device_put(START, places)
    arguments = params, params, opt.init(params)
    compiled = jax.jit(opt.step).lower(*arguments).compile()
    found = set(COLLECTIVE.findall(compiled.as_text()))
    assert found == ({"all-reduce"} if name == "LAMB" else set())
    expected = opt.step(START, START, opt.init(START))[0]
    for new, state in (compiled(*arguments), opt.step(*arguments)):
        assert_sharded_like(places, new, state)
        assert_same_moves(moves(new), moves(expected), 1e-9)


def test_the_counters_are_not_tied_to_a_device():
    opt, w = xo.SGD(0.5), jnp.ones(2)
    state = opt.step(w, w, opt.init(w))[1]
    for device in jax.devices():
        moved = jax.device_put(w, device)
        new, state = opt.step(moved, moved, state)
        assert (new.tolist(), new.devices()) == ([0.5, 0.5], {device})
    assert state["step"] == 5


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_slots_in_8_bits_are_sharded(kind):
    mesh, places = shardings(kind)
    opt, start = xo.AdamW(0.01), np.random.default_rng(0).normal(size=(64, 64)).astype(jnp.bfloat16)
    options, runs = {"state_dtype": "int8", "compensate": "stochastic"}, []
    with jax.set_mesh(mesh):
        w = jax.device_put(start, places["w"])
        state = opt.init(w, **options)
        compiled = jax.jit(opt.step).lower(w, w, state).compile()
        runs.append(compiled(w, w, state))
    assert not COLLECTIVE.search(compiled.as_text())
    for slots in (state["slots"][""], runs[0][1]["slots"][""]):
        assert all(x.sharding.is_equivalent_to(places["w"], 2) for x in slots.values() if x.ndim)
    expected = opt.step(start, start, opt.init(start, **options))[0]
    assert np.mean(np.asarray(runs[0][0]) == expected) > 0.999


@pytest.mark.parametrize("spec", [(), ("x",), ("x", "y"), (("x", "y"),)], ids=str)
@pytest.mark.parametrize("opt", [xo.Muon(0.1), xo.SOAP(0.1, precondition_frequency=2)], ids=repr)
def test_each_matrix_is_computed_by_one_device_of_an_explicit_mesh(opt, spec):
    place = NamedSharding(shardings(AxisType.Explicit)[0], PartitionSpec(*spec))
    collectives, step = [], jax.jit(opt.step)
    for layers in (8, 3):  # the last is padded
        start, *grads = map(list, np.random.default_rng(0).normal(size=(5, layers, 8, 8)))
        params = jax.device_put(start, place)
        state = opt.init(params)
        for grad in grads:
            params, state = step(params, jax.device_put(grad, place), state)
        text = step.lower(params, params, state).compile().as_text()
        collectives.append(len(re.findall(rf" ({COLLECTIVE.pattern})\(", text)))
        assert layers == 3 or "f64[2,8,8]" in text  # a quarter of the stack, each matrix whole
        assert all(x.sharding.is_equivalent_to(place, 2) for x in params)
        expected, state = start, opt.init(start)
        for grad in grads:
            expected, state = opt.step(expected, grad, state)
        np.testing.assert_allclose(params, expected, rtol=0, atol=1e-9)
    assert 0 < collectives[0] <= collectives[1]
