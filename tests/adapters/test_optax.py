"""The named transformations and `wrap`, inside optax, Flax and Equinox."""

import inspect
import os
import subprocess
import sys

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState
from live import mixed_problem, named_optax, run_optax
from support import SignMomentum, displacement_error, needs_newer, update_nnx

import xpoptim as xo
import xpoptim.adapters.optax as ours

START, GRADS = mixed_problem(12)


def wrapped(learning_rate, b1=0.9):
    return ours.wrap(xo.like.optax.adamw(learning_rate, b1))


either = pytest.mark.parametrize("adamw", [ours.adamw, wrapped], ids=["named", "wrap"])


def assert_same(found, expected, rtol=1e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol)


def stepped(tx, params, *grads):
    state = tx.init(params)
    for grad in grads:
        updates, state = tx.update(grad, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


HOSTS = {
    "chain": lambda f: optax.chain(optax.clip_by_global_norm(1.0), f(0.1), optax.ema(0.5)),
    "inject": lambda f: optax.inject_hyperparams(f)(
        optax.linear_schedule(0.125, 0.0, 16), b1=optax.linear_schedule(0.75, 0.5, 16)
    ),
    "multi_transform": lambda f: optax.multi_transform(
        {"fast": f(0.1), "slow": f(0.01), "empty": f(1.0)}, {"w": "fast", "v": "slow", "b": "fast"}
    ),
    "MultiSteps": lambda f: optax.MultiSteps(f(0.1), 3, accumulator_dtype="float64"),
    "apply_if_finite": lambda f: optax.apply_if_finite(f(0.1), 5),
}


@pytest.mark.parametrize("host", HOSTS)
def test_inside_optaxs_combinators(host, x64):
    grads = list(GRADS)
    if host == "apply_if_finite":
        grads[3] = {name: g * np.inf for name, g in grads[3].items()}
    expected = run_optax(HOSTS[host](optax.adamw), START, grads)[0]
    for adamw in (ours.adamw, wrapped):
        found = run_optax(HOSTS[host](adamw), START, grads)[0]
        # optax's schedules are float32, and it then corrects the bias in float32 too.
        assert displacement_error(START, found, expected) < (1e-6 if host == "inject" else 1e-9)


def test_a_foreign_dialect_matches_its_own_framework(x64):
    arguments = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}
    expected = {name: torch.tensor(x) for name, x in START.items()}
    native = torch.optim.RMSprop(expected.values(), **arguments)
    for grad in GRADS:
        for name, param in expected.items():
            param.grad = torch.tensor(grad[name])
        native.step()
    found = run_optax(ours.wrap(xo.like.torch.RMSprop(**arguments)), START, GRADS)[0]
    assert displacement_error(START, found, expected) < 1e-9


def test_a_users_rule_in_groups_behind_clipping():
    opt = xo.Groups({"a": SignMomentum(0.25), "b": None}, default=xo.SGD(1.0))
    params = dict.fromkeys("abc", jnp.ones(()))
    grads = {"a": jnp.array(-3.0), "b": jnp.array(0.0), "c": jnp.array(4.0)}
    found = stepped(ours.wrap(xo.Clipped(opt, 1.0)), params, grads, grads)[0]
    assert_same(found, {"a": 1.5, "b": 1.0, "c": -0.6})


class Normalized(xo.Optimizer):
    """A whole-model method, with a state of its own design."""

    lr: xo.Scalar = 1.0

    def init(self, params, **options):
        return {"calls": jnp.zeros(())}

    def step(self, params, grads, state, *, inplace=False):
        calls = state["calls"] + 1
        scale = self.lr / calls / optax.tree.norm(grads)
        return jax.tree.map(lambda p, g: p - scale * g, params, grads), {"calls": calls}


def test_a_whole_model_method():
    found = stepped(ours.wrap(Normalized()), [0.0, 0.0], [3.0, 4.0], [3.0, 4.0])[0]
    assert_same(found, [-0.9, -1.2])


@either
def test_nnx(adamw):
    def trained(tx):
        model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            update_nnx(optimizer, model, nnx.grad(lambda m: (m(jnp.eye(3)) ** 2).sum())(model))

        for _ in range(3):
            step(model, optimizer)
        return nnx.state(model)

    assert_same(trained(adamw(0.1)), trained(optax.adamw(0.1)), 1e-3)


@either
def test_equinox(adamw):
    def trained(tx):
        model = eqx.nn.MLP(2, 1, 3, 1, jnp.tanh, key=jax.random.key(0))
        state = tx.init(eqx.filter(model, eqx.is_array))

        @eqx.filter_jit
        def step(model, state):
            grads = eqx.filter_grad(lambda m: m(jnp.ones(2))[0])(model)
            updates, state = tx.update(grads, state, model)
            return eqx.apply_updates(model, updates), state

        return eqx.filter(step(*step(model, state))[0], eqx.is_array)

    assert_same(trained(adamw(0.1)), trained(optax.adamw(0.1)), 1e-3)


def test_a_mask_function_sees_the_callers_own_tree():
    model = eqx.nn.Linear(1, 1, key=jax.random.key(0))

    def mask(tree):
        return eqx.tree_at(lambda m: (m.weight, m.bias), tree, (True, False))

    tx = ours.adamw(1.0, weight_decay=0.5, mask=mask)
    found = stepped(tx, model, optax.tree.zeros_like(model))[0]
    assert_same(found, [model.weight / 2, model.bias])


@pytest.mark.parametrize(
    ("first", "second"), [(optax.adamw, ours.adamw), (ours.adamw, optax.adamw), (wrapped, wrapped)]
)
def test_a_train_state_resumes_from_msgpack(first, second, x64):
    def fresh(adamw):
        return TrainState.create(apply_fn=None, params=START, tx=adamw(0.1))

    saved = fresh(first).apply_gradients(grads=GRADS[0])
    # What comes back holds NumPy arrays.
    restored = flax.serialization.from_bytes(fresh(second), flax.serialization.to_bytes(saved))
    found = restored.apply_gradients(grads=GRADS[1]).params
    assert displacement_error(START, found, run_optax(optax.adamw(0.1), START, GRADS[:2])[0]) < 1e-9


@either
def test_vmap_and_grad_over_the_learning_rate(adamw):
    def loss(lr, adamw):
        return stepped(adamw(lr), jnp.ones(()), jnp.array(2.0), jnp.array(-1.0))[0] ** 2

    sweep = jax.jit(jax.vmap(jax.value_and_grad(loss), (0, None)), static_argnums=1)
    rates = jnp.array([0.1, 0.2])
    assert_same(sweep(rates, adamw), sweep(rates, optax.adamw), 1e-4)


def test_eps_root_keeps_the_derivative_finite_at_a_zero_gradient():
    tx = ours.adam(0.1, eps=0.0, eps_root=1e-4)
    assert_same(jax.grad(lambda g: tx.update(g, tx.init(g))[0])(0.0), -0.1 / 1e-2)


@either
def test_donation_eval_shape_and_extra_arguments(adamw):
    tx, params = adamw(0.5), jnp.ones(3)
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    state, shapes = tx.init(params), jax.eval_shape(tx.init, params)
    updates, state = jax.jit(tx.update, donate_argnums=1)(params, state, params, value=1.0)
    assert_same(updates, np.full(3, -0.50005))
    assert jax.tree.map(lambda x, s: x.dtype == s.dtype, state, shapes) == jax.tree.map(
        lambda s: True, shapes
    )


@pytest.mark.parametrize(
    ("tx", "arrays"),
    [(ours.adam(0.1), 4), (wrapped(0.1), 4), (ours.wrap(xo.like.optax.muon(0.1)), 3)],
)
def test_tree_map_params(tx, arrays):
    state = tx.init({"w": jnp.ones((2, 2)), "b": jnp.ones(2)})
    marked = optax.tree_map_params(tx, lambda x: "slot", state, transform_non_params=lambda x: None)
    assert jax.tree.leaves(marked) == ["slot"] * arrays


@pytest.mark.parametrize("tx", [ours.adam(0.5), ours.wrap(SignMomentum(0.5))])
def test_params_may_be_left_out(tx):
    assert_same(tx.update(jnp.ones(1), tx.init(jnp.ones(1)))[0], np.full(1, -0.5))


@pytest.mark.parametrize("tx", [ours.adamw(0.1), ours.lamb(0.1), ours.wrap(xo.FTRL())])
def test_but_not_where_the_rule_reads_them(tx):
    with pytest.raises(ValueError, match="reads the value"):
        tx.update(jnp.ones(1), tx.init(jnp.ones(1)))


@pytest.mark.parametrize("name", xo.like.optax.__all__)
def test_every_factory_can_be_injected(name):
    factory, params = named_optax(name), {"w": jnp.ones((2, 2))}
    dialect = inspect.signature(getattr(xo.like.optax, name))
    assert inspect.signature(factory).parameters == dialect.parameters
    tx = optax.inject_hyperparams(factory)(learning_rate=0.1)
    state = jax.eval_shape(tx.init, params)
    assert "learning_rate" in state.hyperparams
    assert jax.tree.structure(
        jax.eval_shape(tx.update, params, state, params)
    ) == jax.tree.structure((params, state))


def test_a_traced_shape_argument_names_static_args():
    tx = optax.inject_hyperparams(ours.adafactor)(0.1, min_dim_size_to_factor=2)
    with pytest.raises(TypeError, match="static_args"):
        jax.eval_shape(tx.init, jnp.ones(2))


@pytest.mark.parametrize(
    ("tx", "dtype", "slots", "grad", "steps", "expected"),
    [
        (ours.adam(0.1), "float16", "float32", 0.0, 1, 1.0),
        (ours.adam(0.01), "float16", "float32", 1e-3, 20, 0.8),
        (ours.adam(0.1), "float16", "float32", 1e4, 3, 0.7),
        (ours.adam(0.5), "bfloat16", "bfloat16", 1.0, 1, 0.5),
        (ours.wrap(xo.Adam(0.5)), "bfloat16", "float32", 1.0, 1, 0.5),
        (ours.wrap(xo.Adam(0.5), state_dtype="bfloat16"), "bfloat16", "bfloat16", 1.0, 1, 0.5),
        (optax.inject_hyperparams(ours.adam)(0.5), "bfloat16", "bfloat16", 1.0, 1, 0.5),
    ],
)
def test_16_bit_parameters(tx, dtype, slots, grad, steps, expected):
    params, grad = jnp.ones(2, dtype), jnp.full(2, grad, "float32")
    found, state = stepped(tx, params, *[grad] * steps)
    np.testing.assert_allclose(found.astype("float32"), expected, atol=5e-3)
    assert tx.update(grad, state, params)[0].dtype == dtype
    assert {x.dtype.name for x in jax.tree.leaves(state) if x.shape == (2,)} == {slots}


def test_a_beta_that_injection_rounded_to_one_is_refused():
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        optax.inject_hyperparams(ours.adam)(0.5, b2=0.999).init(jnp.ones(2, "bfloat16"))


def test_mu_dtype():
    state = stepped(ours.adam(0.1, mu_dtype="bfloat16"), jnp.ones(2), jnp.ones(2))[1]
    assert (state[0].mu.dtype, state[0].nu.dtype) == ("bfloat16", "float32")


@pytest.mark.parametrize(
    "tx", [ours.adam(1e-6, b2=0.999999), ours.wrap(xo.Adam(1e-6, beta2=0.999999))]
)
def test_a_small_update_keeps_its_digits(tx):
    one = jnp.ones(1)
    assert_same(tx.update(one, tx.init(one), one)[0], np.full(1, -1e-6), 1e-6)


def test_a_late_gradient():
    params = {"a": jnp.ones(1), "late": jnp.ones(1)}
    early = params | {"late": None}
    assert_same(stepped(ours.wrap(xo.Adam(0.1)), params, *[early] * 10, params)[0]["late"], 0.9)
    named = ours.adam(0.1)
    updates, state = named.update(early, named.init(params))
    assert updates["late"] is None
    with pytest.raises(ValueError, match=r"'late'.*one count for all"):
        named.update(params, state)


def test_counts_stick_at_the_top():
    tx, one = ours.adam(0.1), jnp.ones(1)
    state = optax.tree.set(tx.init(one), count=jnp.array(2**31 - 1))
    assert tx.update(one, state)[1][0].count == 2**31 - 1


@either
@pytest.mark.parametrize(
    ("grads", "model", "message"),
    [
        ({"w": np.ones(3)}, {"w": (2, 3)}, "has shape"),
        ({}, {"w": (2, 3)}, "no entry for"),
        ({"w": np.ones((2, 3)), "ww": np.ones(1)}, {"w": (2, 3)}, "no such parameter"),
        ({"w": np.ones((2, 3))}, {"w": (3, 2)}, "another model"),
        ({"w": np.ones((2, 3))}, {"v": (2, 3)}, "no slot"),
    ],
)
def test_bad_input(adamw, grads, model, message):
    tx = adamw(0.1)
    state = tx.init({name: jnp.ones(shape) for name, shape in model.items()})
    with pytest.raises(ValueError, match=message):
        tx.update(grads, state, {"w": jnp.ones((2, 3))})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ours.adam(float("nan")), ValueError, "lr"),
        (lambda: ours.adam(0.1, b2=1.0), ValueError, "beta2"),
        (lambda: ours.adam(0.1, epz=1.0), TypeError, "'eps'"),
        (lambda: ours.wrap(optax.adam(0.1)), TypeError, "xpoptim optimizer"),
        (lambda: ours.wrap(xo.Adam(), compensate=True), ValueError, "cannot compensate"),
        (lambda: ours.wrap(xo.Adam()).init(jnp.ones(1, int)), TypeError, "int32"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


SHARDED = """
import jax, jax.numpy as jnp, numpy as np, xpoptim as xo
import xpoptim.adapters.optax as ours

for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("x",), (kind,))
    rows = jax.NamedSharding(mesh, jax.P("x", None))
    with jax.set_mesh(mesh):
        w = jax.device_put(np.ones((4, 3), "float32"), rows)
        for tx in (ours.lamb(0.5), ours.wrap(xo.LAMB(0.5))):
            state = tx.init(w)
            updates, new = jax.jit(tx.update)(w, state, w)
            np.testing.assert_allclose(updates, -0.5, rtol=1e-5)
            arrays = [x for x in jax.tree.leaves((updates, state, new)) if x.ndim == 2]
            assert len(arrays) == 5 and all(x.sharding.is_equivalent_to(rows, 2) for x in arrays)

# A bare step keeps its scalars on the device, which must not tie it to the mesh of that moment.
opt, (w, grad) = xo.SGD(0.5), jnp.ones((2, 3))
state = opt.init(w)
for size in (2, 1):
    with jax.set_mesh(jax.make_mesh((size,), ("x",), (jax.sharding.AxisType.Auto,))):
        assert all(opt.step(w, grad, state)[0].tolist() == [0.5] * 3 for _ in range(3))
"""


def test_sharding_on_two_devices():
    needs_newer("jax", "has no set_mesh")
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-c", SHARDED]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
