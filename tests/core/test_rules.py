"""Each rule against the live framework that it follows, over 100 float64 steps."""

import functools

import jax
import numpy as np
import optax
import pytest
import torch
from support import RULES, displacement_error, host, on, problem, train, visible_steps

import xpoptim as xo

pytestmark = pytest.mark.usefixtures("x64")

SCHEDULE = xo.schedules.cosine(0.05, 120, end=0.001)
DECAY = 0.02
SHARED_WITH_TORCH = sorted({*xo.__all__} & {*torch.optim.__all__} - {"LBFGS", "Muon", "Optimizer"})
BETAS = {"betas": (0.8, 0.99)}


def rate(step):
    return 0.001 + 0.049 * (1 + np.cos(np.pi * step / 120)) / 2


def by_torch(name, options, start, grads):
    torch.set_default_dtype(torch.float64)  # NAdam and ASGD keep scalars in the default dtype
    try:
        params = on("torch", start)
        opt = getattr(torch.optim, name)(params.values(), lr=rate(0), weight_decay=DECAY, **options)
        for step, grad in enumerate(grads):
            opt.param_groups[0]["lr"] = float(rate(step))
            for key, param in params.items():
                param.grad = torch.tensor(grad[key])
            opt.step()
    finally:
        torch.set_default_dtype(torch.float32)
    return host(params)


def by_optax(name, options, start, grads):
    schedule = optax.cosine_decay_schedule(0.05, 120, alpha=0.02)
    opt = getattr(optax, name.lower())(lambda n: schedule(n * 1.0), weight_decay=DECAY, **options)
    params, update = on("jax", start), jax.jit(opt.update)
    state = opt.init(params)
    for grad in grads:
        changes, state = update(grad, state, params)
        params = optax.apply_updates(params, changes)
    return host(params)


def by_keras(name, options, start, grads):
    import keras

    spelled = {k if k == "beta" else f"{k}_regularization_strength": v for k, v in options.items()}
    keras.config.set_floatx("float64")
    try:
        params = {key: keras.Variable(value, dtype="float64") for key, value in start.items()}
        opt = keras.optimizers.Ftrl(weight_decay=DECAY, **spelled)
        for step, grad in enumerate(grads):
            opt.learning_rate = rate(step)
            opt.apply([jax.numpy.array(grad[key]) for key in params], list(params.values()))
    finally:
        keras.config.set_floatx("float32")
    return {key: host(param.value) for key, param in params.items()}


CASES = [
    (by_torch, "SGD", {}),
    (by_torch, "SGD", {"momentum": 0.9, "dampening": 0.3}),
    (by_torch, "SGD", {"momentum": 0.9, "nesterov": True}),
    (by_torch, "Adam", BETAS),
    (by_torch, "Adam", {"amsgrad": True, "maximize": True}),
    (by_torch, "AdamW", {}),
    (by_torch, "NAdam", {}),
    (by_torch, "NAdam", {"decoupled_weight_decay": True, "momentum_decay": 0.1}),
    (by_torch, "Adamax", BETAS),
    (by_torch, "Adagrad", {"initial_accumulator_value": 0.1, "lr_decay": 0.01}),
    (by_torch, "Adadelta", {}),
    (by_torch, "RMSprop", {}),
    (by_torch, "RMSprop", {"momentum": 0.8, "centered": True}),
    (by_torch, "RAdam", {}),
    (by_torch, "ASGD", {"t0": 20}),
    (by_optax, "LAMB", {}),
    (by_optax, "LARS", {}),
    (by_optax, "LARS", {"nesterov": True, "eps": 1e-3, "trust_coefficient": 0.02}),
    (by_optax, "Lion", {}),
    (by_keras, "FTRL", {}),
    (by_keras, "FTRL", {"l1": 1e-6, "l2": 0.1, "l2_shrinkage": 0.05, "beta": 0.3}),
]


@functools.cache
def expected(case, scale):
    framework, name, options = CASES[case]
    return framework(name, options, *problem(scale=scale))


@pytest.mark.parametrize(
    ("scale", "backend"), [(1.0, "numpy"), (1e-6, "numpy"), (1e-6, "torch"), (1e-6, "jax")]
)
@pytest.mark.parametrize("case", range(len(CASES)), ids=[f"{n}{list(o)}" for _, n, o in CASES])
def test_matches_its_framework(case, scale, backend):
    _, name, options = CASES[case]
    options = dict(options)
    if "betas" in options:
        options["beta1"], options["beta2"] = options.pop("betas")
    start, grads = problem(scale=scale)
    opt = getattr(xo, name)(SCHEDULE, weight_decay=DECAY, **options)
    found, _ = train(opt, backend, start, grads)
    assert displacement_error(start, found, expected(case, scale)) < 1e-10


@pytest.mark.parametrize("name", SHARED_WITH_TORCH)
def test_defaults_and_slot_names_are_torchs(name):
    start, grads = problem(steps=10, scale=1e-4)
    params = on("torch", start)
    native = getattr(torch.optim, name)(params.values())
    for grad in grads:
        for key, param in params.items():
            param.grad = torch.tensor(grad[key])
        native.step()
    found, state = train(getattr(xo, name)(), "numpy", start, grads)
    # Under the default dtype, torch keeps some of its scalars in float32.
    assert displacement_error(start, found, params) < 1e-6
    for key, param in params.items():
        assert set(state["slots"][key]) == set(native.state[param]) - {"step"}


def test_lars_in_front_of_another_rule():
    opt = xo.LARS(inner=xo.SGD(0.5), trust_coefficient=0.1)
    w = np.array([3.0, 4.0])
    # ‖w‖ = 5 and ‖g‖ = 10, so the inner rule gets 0.05 g.
    assert opt.step(w, np.array([6.0, 8.0]), opt.init(w))[0] == pytest.approx([2.85, 3.8])
    assert opt.replace(lr=0.25).inner == xo.SGD(0.25)


@pytest.mark.parametrize("rule", RULES)
def test_cautious_decay_is_decoupled_towards_zero_and_none_away_from_it(rule):
    w, grad = np.array([[1.0, -2.0], [1.0, -2.0]]), np.array([[1.0, 1.0], [-0.5, -3.0]])
    opt = rule(**visible_steps(rule)).replace(weight_decay=0.25)
    opts = [opt.replace(decay_mode=x) for x in ("cautious", "decoupled")]
    opts.append(opts[1].replace(weight_decay=0))
    state = opts[2].step(w, grad, opts[2].init(w))[1]  # the first step of some rules is idle
    cautious, decoupled, plain = (x.step(w, grad, state)[0] for x in opts)
    is_inward = (plain - w) * w <= 0
    assert is_inward.any()
    assert (decoupled != plain).all()
    np.testing.assert_allclose(cautious, np.where(is_inward, decoupled, plain), rtol=1e-12)
