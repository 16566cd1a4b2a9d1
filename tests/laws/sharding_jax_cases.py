"""Run by `test_sharding.py`, in a process where JAX has four devices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import xpoptim as xo
from xpoptim.adapters.optax import wrap

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)

KINDS = (getattr(xo, name) for name in xo.__all__)
RULES = {
    kind.__name__: kind(0.01)
    for kind in KINDS
    if isinstance(kind, type) and issubclass(kind, xo.Rule) and kind not in (xo.Rule, xo.Descent)
}
RULES["wrappers"] = xo.EMA(xo.Accumulate(xo.Clipped(xo.Lookahead(xo.Muon()), 0.1), every=2))
EXPLICIT, AUTO = (jax.make_mesh((4,), ("m",), (x,)) for x in (AxisType.Explicit, AxisType.Auto))
ROWS, COLUMNS = PartitionSpec("m", None), PartitionSpec(None, "m")
NARROW = {"state_dtype": "int8", "compensate": "stochastic"}


@pytest.mark.parametrize("name", RULES)
def test_every_rule_keeps_its_explicit_sharding(name):
    def step(w):
        return RULES[name].step(w, w, RULES[name].init(w))[0]

    w = jax.ShapeDtypeStruct((8, 12), "float32", sharding=NamedSharding(EXPLICIT, COLUMNS))
    with jax.set_mesh(EXPLICIT):
        assert jax.eval_shape(step, w).sharding.spec == COLUMNS


@pytest.mark.parametrize(
    ("opt", "shape", "spec", "options", "fuse"),
    [
        (xo.Muon(0.01), (8, 12), ROWS, {}, "1"),
        (xo.Muon(0.01), (8, 12), ROWS, {}, "0"),
        (xo.SOAP(0.01, precondition_frequency=2), (8, 8), COLUMNS, {}, "1"),
        (xo.AdamW(0.01), (48, 88), COLUMNS, {"state_dtype": "int8"}, "1"),
    ],
    ids=["Muon", "eager", "SOAP", "int8"],
)
def test_an_explicit_mesh_gives_numpys_result(opt, shape, spec, options, fuse, monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", fuse)
    start, *grads = np.random.default_rng(0).normal(size=(4, *shape))

    def run(put):
        w = put(start)
        state = opt.init(w, **options)
        for grad in grads:
            w, state = opt.step(w, put(grad), state)
        return w

    found, expected = run(lambda x: jax.device_put(x, NamedSharding(EXPLICIT, spec))), run(np.array)
    assert found.sharding.spec == spec
    assert np.linalg.norm(np.asarray(found) - expected) < 1e-7 * np.linalg.norm(expected - start)


@pytest.mark.parametrize("name", RULES)
def test_a_flax_box_fits_its_slot(name):
    def make(w):
        return wrap(RULES[name], **NARROW).init({"w": nn.Partitioned(w, (None, "m"))})

    state = jax.eval_shape(make, jax.ShapeDtypeStruct((48, 88), "bfloat16"))
    boxes = jax.tree.leaves(state.slots, is_leaf=lambda x: isinstance(x, nn.Partitioned))
    boxes = [box for box in boxes if not isinstance(box.value, optax.MaskedNode)]
    assert boxes
    for box in boxes:
        NamedSharding(AUTO, box.get_partition_spec()).shard_shape(box.value.shape)  # or it raises
        assert len(box.names) == box.value.ndim
        assert box.value.shape != (48, 88) or box.names == (None, "m")


@pytest.mark.parametrize("opt", [xo.Prodigy(d0=0.01), xo.Adafactor(0.01)], ids=repr)
def test_a_sharded_nnx_model_trains_as_a_plain_array_does(opt):
    ones = nnx.with_partitioning(nnx.initializers.ones, (None, "m"))
    grad = np.random.default_rng(0).normal(size=(4, 8))
    with jax.set_mesh(AUTO):
        options = {"use_bias": False, "param_dtype": "float64", "kernel_init": ones}
        model = nnx.Linear(4, 8, rngs=nnx.Rngs(0), **options)
        optimizer = nnx.Optimizer(model, wrap(opt), wrt=nnx.Param)
        update = nnx.jit(lambda optimizer, model, grads: optimizer.update(model, grads))
        for _ in range(2):
            update(optimizer, model, jax.tree.map(lambda _: grad, nnx.state(model, nnx.Param)))
    w = np.ones((4, 8))
    state = opt.init(w)
    for _ in range(2):
        w, state = opt.step(w, grad, state)
    np.testing.assert_allclose(np.asarray(model.kernel[...]) - 1, w - 1, rtol=1e-9)


def test_linens_boxes_come_back_from_a_step():
    params, tx = {"w": nn.Partitioned(jnp.ones((4, 8)), (None, "m"))}, wrap(xo.NAdam(0.5))
    updates, state = tx.update(params, first := tx.init(params), params)
    assert jax.tree.structure(state) == jax.tree.structure(first)
    assert (optax.apply_updates(params, updates)["w"].value < 1).all()
