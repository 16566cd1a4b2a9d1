"""What a host accepts of its own optimizers, it may ask of ours."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from live import mixed_problem, named_optax, native_optax, run_optax
from support import displacement_error
from torch_support import assert_as_torch, drive

import xpoptim as xo
import xpoptim.adapters.keras as optimizers
import xpoptim.adapters.optax as transformations
import xpoptim.adapters.torch as optim

START, GRADS = mixed_problem(6)
NEEDS_A_RATE = "adafactor fromage prodigy rprop sm3 schedule_free_adamw schedule_free_sgd"


def assert_as_optax(name, make, tolerance=1e-9):
    expected, found = (
        run_optax(make(x(name)), START, GRADS)[0] for x in (native_optax, named_optax)
    )
    assert displacement_error(START, found, expected) < tolerance


@pytest.mark.parametrize("rate", [-0.01, torch.tensor(-0.01, dtype=torch.float64)], ids=type)
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_torch_group_takes_a_rate_below_zero(rate, wrapped):
    def script(module, params):
        kind = optim.as_class(xo.AdamW()) if wrapped and module is optim else module.AdamW
        drive(optimizer := kind(params, lr=0.1), params, 2)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.load_state_dict(optimizer.state_dict())
        drive(optimizer, params, [2, 3])

    assert_as_torch(script)


def test_a_constructor_and_the_core_still_refuse_one():
    w = torch.ones(1, requires_grad=True)
    for make in lambda: optim.SGD([w], -0.1), lambda: optim.SOAP([w], -0.1), lambda: xo.SGD(-0.1):
        with pytest.raises(ValueError, match=r"lr must be in \[0, inf\)"):
            make()


@pytest.mark.parametrize("rate", [-0.25, lambda step: -0.25], ids=["number", "schedule"])
def test_optax_takes_a_rate_below_zero_outside_jit(rate):
    tx, w = transformations.sgd(rate), jnp.ones(())
    assert tx.update(w, tx.init(w))[0] == 0.25


@pytest.mark.parametrize("make", [lambda: optimizers.SGD(), lambda: optimizers.wrap(xo.SGD())])
def test_keras_takes_a_rate_below_zero(make):
    optimizer, w = make(), keras.Variable(np.ones(1, "float32"))
    optimizer.learning_rate = -0.25
    optimizer.apply([np.ones(1, "float32")], [w])
    assert w.numpy() == 1.25


@pytest.mark.parametrize("name", sorted({*xo.like.optax.__all__} - {*NEEDS_A_RATE.split()}))
def test_optax_takes_no_rate(name, x64):
    assert_as_optax(name, lambda factory: factory(None))


def test_no_rate_goes_with_decay_and_into_a_file(x64, tmp_path):
    assert_as_optax("adadelta", lambda factory: factory(weight_decay=0.5))
    opt, w = xo.like.optax.sgd(None), np.ones(())
    xo.save(tmp_path / "run", opt, w, opt.init(w))
    opt, params, state = xo.load(tmp_path / "run", like=w)
    assert opt.step(params, w, state)[0] == 2


@pytest.mark.parametrize("off", ["bias_correction_mu", "bias_correction_nu"])
def test_amsgrad_without_a_correction(off, x64):
    assert_as_optax("amsgrad", lambda factory: factory(0.01, **{off: False}))


@pytest.mark.parametrize("name", xo.like.optax.__all__)
def test_every_optax_optimizer_can_be_injected(name, x64):
    def make(factory):
        # optax's own cannot take these traced, so they are static there alone.
        static = {"adafactor": "min_dim_size_to_factor", "muon": "ns_steps"}.get(name, ())
        is_ours = factory.__module__.startswith("xpoptim")
        code = ("clip_value_fn",) if name == "adopt" else ()
        return optax.inject_hyperparams(factory, code or (() if is_ours else static))(0.01)

    assert_as_optax(name, make, 1e-7 if name == "adafactor" else 1e-9)
    tx = optax.inject_hyperparams(named_optax(name))(0.01)
    assert jax.eval_shape(tx.update, GRADS[0], tx.init(START), START)[0]["w"].shape == (5, 4)
