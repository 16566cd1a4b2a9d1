"""Each host's way to the weights to evaluate, and the hosts that see one array at a time."""

import pickle
from contextlib import nullcontext

import jax
import numpy as np
import optax
import pytest
from support import host, new_ref, on

import xpoptim as xo
from xpoptim.adapters import mindspore, mxnet, tensorlayer, tvm
from xpoptim.adapters import optax as optax_adapter

# From 0 with gradients of 1, the weights are -1, -2 and -3, and their averages -1, -1.25, -1.6875.
OPT = xo.EMA(xo.SGD(1.0), 0.75, debias=False)


class Logged(xo.Optimizer):
    inner: xo.Optimizer

    def init(self, params, **options):
        return self.inner.init(params, **options)

    def step(self, params, grads, state, *, inplace=False):
        return self.inner.step(params, grads, state, inplace=inplace)


each_optimizer = pytest.mark.parametrize("opt", [OPT, Logged(inner=OPT)], ids=["rule", "own step"])


@each_optimizer
@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("module", [tensorlayer, mindspore], ids=["tensorlayer", "mindspore"])
def test_variables_hold_the_average_inside_evaluating(module, backend, opt):
    w, grad = (on(backend, [x], "float32") for x in (0.0, 1.0))
    w = new_ref(w) if backend == "jax" else w.requires_grad_() if backend == "torch" else w
    optimizer = mindspore.wrap(opt, [w]) if module is mindspore else tensorlayer.wrap(opt)

    def step():
        optimizer([grad]) if module is mindspore else optimizer.apply_gradients([(grad, w)])

    with optimizer.evaluating():
        assert host(w[...]) == 0
    step(), step()
    with optimizer.evaluating():
        with optimizer.evaluating():
            assert host(w[...]) == -1.25
        assert host(w[...]) == -1.25
    with pytest.raises(RuntimeError, match="cannot step"), optimizer.evaluating():
        step()
    assert host(w[...]) == -2
    step()
    with optimizer.evaluating():
        assert host(w[...]) == -1.6875


@pytest.mark.parametrize("module", [tensorlayer, mindspore], ids=["tensorlayer", "mindspore"])
def test_a_run_that_is_loaded_inside_evaluating_stays(module):
    w, grad = np.zeros(1), np.ones(1)
    optimizer = mindspore.wrap(OPT, [w]) if module is mindspore else tensorlayer.wrap(OPT)

    def step():
        optimizer([grad]) if module is mindspore else optimizer.apply_gradients([(grad, w)])

    step(), step()
    weights, state = w.copy(), optimizer.state_dict([w])
    step(), step()
    with optimizer.evaluating():
        w[:] = weights
        optimizer.load_state_dict([w], state)
    step()
    assert optimizer.state_dict([w])["step"] == 3
    with optimizer.evaluating():
        assert w == -1.6875
        w[:] = 5  # with no state, the average starts again from there
    with optimizer.evaluating():
        assert w == 5


@pytest.mark.parametrize("module", [tensorlayer, mindspore], ids=["tensorlayer", "mindspore"])
def test_a_state_is_not_saved_without_its_training_weights(module):
    w, grad = np.zeros(1), np.ones(1)
    for opt in OPT, xo.SGD(1.0):
        optimizer = mindspore.wrap(opt, [w]) if module is mindspore else tensorlayer.wrap(opt)
        optimizer([grad]) if module is mindspore else optimizer.apply_gradients([(grad, w)])
        for save in lambda x: x.state_dict([w]), pickle.dumps:
            refusal = pytest.raises(RuntimeError, match="inside evaluating")
            with refusal if opt is OPT else nullcontext(), optimizer.evaluating():
                save(optimizer)
            assert save(optimizer)


def test_the_rate_on_show_is_that_of_the_inner_step():
    opt = xo.Accumulate(xo.SGD(xo.schedules.table([1.0, 0.5, 0.25, 0.125])), 2)
    optimizer, w, rates = tensorlayer.wrap(opt), np.zeros(1), []
    for _ in range(4):
        rates.append(optimizer.learning_rate)
        optimizer.apply_gradients([(np.ones(1), w)])
    assert (rates, w) == ([1.0, 1.0, 0.5, 0.5], -1.5)


@each_optimizer
def test_tvm(opt):
    params = (np.zeros(1),)
    optimizer = tvm.wrap(opt).init(params)
    state = optimizer.state
    for _ in range(2):
        params, state = optimizer.get_function()(params, (np.ones(1),), state)
    assert optimizer.eval_params(params, state) == (-1.25,)


def test_mxnet_with_a_multiplier_that_reaches_through_the_wrapper():
    optimizer, w = mxnet.wrap(OPT), np.zeros(1)
    optimizer.set_lr_mult({0: 2.0})
    state = optimizer.create_state(0, w)
    for _ in range(2):
        optimizer.update(0, w, np.ones(1), state)
    assert (w, optimizer.eval_weight(0, w, state)) == (-4, -2.5)


class Normalised(xo.Descent):
    def descend(self, xp, param, grad, t):
        return -self.lr * grad / xo.model_sum(xp, xp.abs(grad)), {}


@pytest.mark.parametrize("opt", [xo.Prodigy(), Normalised(), xo.EMA(xo.Prodigy())], ids=repr)
def test_mxnet_refuses_a_rule_that_needs_the_whole_model(opt):
    optimizer, w = mxnet.wrap(opt), np.ones(1)
    state = optimizer.create_state(0, w)
    with pytest.raises(ValueError, match="one array at a time"):
        optimizer.update(0, w, np.ones(1), state)
    assert (w, optimizer.num_update) == (1, 0)


def with_optax(tx, steps=2):
    params = {"w": on("jax", [0.0], "float32")}
    state = tx.init(params)
    for _ in range(steps):
        updates, state = tx.update({"w": params["w"] * 0 + 1}, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def test_optax_in_a_chain_and_under_jit():
    tx = optax_adapter.wrap(OPT)
    params, state = with_optax(optax.chain(optax.clip(5.0), tx))
    for opt in (tx, OPT):
        found = jax.jit(optax_adapter.eval_params, static_argnums=0)(opt, params, state)
        assert found["w"] == -1.25


def test_optaxs_own_schedule_free_state():
    params, state = with_optax(optax.contrib.schedule_free_adamw(0.1), 4)
    found = optax_adapter.eval_params(optax_adapter.schedule_free_adamw(0.1), params, state)
    expected = optax.contrib.schedule_free_eval_params(state, params)
    assert abs(found["w"] - expected["w"]) < 1e-4 * abs(params["w"] - expected["w"])
