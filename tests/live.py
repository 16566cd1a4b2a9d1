"""One problem, run by the real optax and the real Keras, for their dialects and adapters."""

import jax
import keras
import numpy as np
import optax
import pytest
import torch
from support import problem

import xpoptim.adapters.optax as adapter


@pytest.fixture
def keras_float64(x64):
    # Layers take their dtype from the policy, which reads floatx only once.
    floatx, policy = keras.config.floatx(), keras.config.dtype_policy()
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    yield
    keras.config.set_floatx(floatx)
    keras.config.set_dtype_policy(policy)


def mixed_problem(steps=100):
    """Return a problem with unit and tiny gradients, since only tiny ones show where ε goes."""
    start, grads = problem({"w": (5, 4), "v": (5, 4), "b": (7,)}, steps)
    scales = {"w": 1.0, "v": 1e-6, "b": 1e-4}
    # Small weights keep the digits of a small displacement.
    start = {name: x * scales[name] ** 0.5 for name, x in start.items()}
    return start, [{name: g * scales[name] for name, g in grad.items()} for grad in grads]


def falling(step):
    """A learning rate that is the same float64 number in every library."""
    return 0.02 / (1 + step * np.float64(0.05))


class Falling(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.02 / (1 + keras.ops.cast(step, "float64") * 0.05)


def _scan(step, carry, grads):
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *grads)

    def run(carry, stacked):
        return jax.lax.scan(lambda carry, grad: (step(*carry, grad), None), carry, stacked)[0]

    # These arrays are so small that optimising the code takes longer than running it.
    return jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})(carry, stacked)


def native_optax(name):
    return getattr(optax if hasattr(optax, name) else optax.contrib, name)


def named_optax(name):
    return getattr(adapter if hasattr(optax, name) else adapter.contrib, name)


def run_optax(tx, params, grads, state=None):
    """Return the parameters and the state after `grads`."""

    def step(params, state, grad):
        updates, state = tx.update(grad, state, params)
        return optax.apply_updates(params, updates), state

    params = jax.tree.map(jax.numpy.asarray, params)
    return _scan(step, (params, tx.init(params) if state is None else state), grads)


def variables_of(start):
    return [keras.Variable(x, name=name, dtype=x.dtype.name) for name, x in start.items()]


def run_keras(optimizer, variables, grads):
    """Apply `grads` as the backend's trainer does, and return the variables' values by name."""
    if not optimizer.built:
        optimizer.build(variables)
    if keras.config.backend() == "torch":
        for grad in grads:
            with torch.no_grad():
                optimizer.apply([torch.tensor(grad[v.name]) for v in variables], variables)
        return {v.name: v.numpy().copy() for v in variables}

    def step(values, state, grad):
        return optimizer.stateless_apply(state, [grad[v.name] for v in variables], values)

    held = ([v.value for v in variables], [v.value for v in optimizer.variables])
    values, state = _scan(step, held, grads)
    for variable, value in zip(variables + optimizer.variables, values + state, strict=True):
        variable.assign(value)
    return {v.name: v.numpy() for v in variables}


MASK = {"w": True, "v": False, "b": True}
_ADAM = {"b1": 0.8, "b2": 0.95, "eps": 1e-6}
_ROOT = _ADAM | {"eps_root": 1e-12}
_DECAY = {"weight_decay": 0.1, "mask": MASK}

OPTAX_OPTIONS = {
    "sgd": {"momentum": 0.8, "nesterov": True},
    "adam": _ROOT,
    "nadam": _ROOT,
    "adamw": _ROOT | _DECAY | {"weight_decay": lambda step: 5 * falling(step)},
    "nadamw": _ROOT | _DECAY | {"mask": lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)},
    "amsgrad": _ROOT,
    "adamax": _ADAM,
    "adamaxw": _ADAM | _DECAY,
    "radam": _ROOT | {"threshold": 7.0, "nesterov": True},
    "adagrad": {"initial_accumulator_value": 0.0, "eps": 1e-9},
    "adadelta": {"rho": 0.8, "eps": 1e-8, "weight_decay": 0.1, "weight_decay_mask": MASK},
    "rmsprop": {
        "decay": 0.8,
        "eps": 1e-6,
        "initial_scale": 1e-3,
        "eps_in_sqrt": False,
        "centered": True,
        "momentum": 0.7,
        "nesterov": True,
        "bias_correction": True,
    },
    "rprop": {
        "learning_rate": 0.1,
        "eta_minus": 0.4,
        "eta_plus": 1.5,
        "min_step_size": 1e-3,
        "max_step_size": 0.05,
    },
    "lion": {"b1": 0.8, "b2": 0.9} | _DECAY,
    "lamb": _ROOT | _DECAY,
    "lars": {
        "weight_decay": 0.1,
        "weight_decay_mask": MASK,
        "trust_coefficient": 0.02,
        "eps": 1e-6,
        "momentum": 0.8,
        "nesterov": True,
        "trust_ratio_mask": {"w": True, "v": True, "b": False},
    },
    "adafactor": {
        "min_dim_size_to_factor": 4,
        "decay_rate": 0.7,
        "decay_offset": -3,
        "eps": 1e-12,
        "clipping_threshold": 0.5,
        "momentum": 0.8,
        "dtype_momentum": "float64",
        "weight_decay_rate": 0.01,
        "weight_decay_mask": MASK,
    },
    "adabelief": _ROOT | {"weight_decay": 0.1, "weight_decay_mask": MASK, "nesterov": True},
    "adan": _ROOT | _DECAY | {"b3": 0.9},
    "yogi": _ADAM,
    "novograd": _ROOT | {"weight_decay": 0.1},
    "fromage": {"min_norm": 1e-3},
    "sm3": {"learning_rate": 0.02, "momentum": 0.8, "eps": 1e-11},
    "signum": {"beta": 0.7},
    "sign_sgd": {},
    "ademamix": _ROOT | _DECAY | {"b3": lambda step: 1 - falling(step), "alpha": falling},
    "adopt": _ADAM | {"nesterov": True, "clip_value_fn": lambda step: 50 * falling(step)},
    "prodigy": {
        "betas": (0.8, 0.95),
        "beta3": 0.9,
        "eps": 1e-6,
        "estim_lr0": 1e-3,
        "estim_lr_coef": 8.0,
        "weight_decay": 0.1,
        "weight_decay_mask": MASK,
    },
    # optax warms up in float32, in which eighths are exact.
    "schedule_free_sgd": {"learning_rate": 0.25, "warmup_steps": 8, "b1": 0.8, "weight_decay": 0.1},
    "schedule_free_adamw": _ADAM
    | {
        "learning_rate": lambda step: 0.03 - falling(step),
        "weight_decay": 0.1,
        "weight_lr_power": 1.5,
    },
    "muon": {
        "ns_coeffs": (3.0, -4.0, 1.9),
        "ns_steps": 3,
        "beta": 0.8,
        "eps": 1e-6,
        "weight_decay": 0.1,
        "nesterov": False,
        "consistent_rms": 0.3,
        "adam_b1": 0.7,
        "adam_b2": 0.9,
        "adam_eps_root": 1e-12,
        "adam_weight_decay": 0.2,
        "adam_learning_rate": 0.003,
    },
}
"""Arguments that differ from the defaults, for each function of the dialect."""

_BETAS = {"beta_1": 0.8, "beta_2": 0.95, "epsilon": 1e-6}

KERAS_OPTIONS = {
    "SGD": {"momentum": 0.8, "nesterov": True, "clipvalue": 0.5},
    "Adam": _BETAS | {"amsgrad": True, "clipnorm": 2.0},
    "AdamW": _BETAS | {"global_clipnorm": 1.0, "loss_scale_factor": 4.0},
    "Adamax": _BETAS | {"loss_scale_factor": 4.0, "clipvalue": 0.2},
    "Nadam": _BETAS,
    "Adagrad": {"initial_accumulator_value": 0.0, "epsilon": 1e-9},
    "Adadelta": {"rho": 0.8, "epsilon": 1e-9},
    "RMSprop": {"rho": 0.8, "momentum": 0.7, "epsilon": 1e-9, "centered": True},
    "Ftrl": {
        "learning_rate_power": -0.4,
        "initial_accumulator_value": 0.01,
        "beta": 0.1,
        "l1_regularization_strength": 1e-5,
        "l2_regularization_strength": 0.1,
        "l2_shrinkage_regularization_strength": 0.05,
    },
    "Lamb": _BETAS,
    "Lion": {"beta_1": 0.8, "beta_2": 0.9},
    "Adafactor": {
        "beta_2_decay": -0.7,
        "epsilon_1": 1e-12,
        "epsilon_2": 0.01,
        "clip_threshold": 0.5,
        "relative_step": False,
    },
    "ScheduleFreeAdamW": _BETAS | {"warmup_steps": 7},
    "Muon": {
        "adam_beta_1": 0.7,
        "adam_beta_2": 0.9,
        "adam_weight_decay": 0.2,
        "epsilon": 1e-6,
        "exclude_layers": ["w"],
        "muon_a": 3.0,
        "muon_b": -4.0,
        "muon_c": 1.9,
        "ns_steps": 3,
        "adam_lr_ratio": 0.25,
        "momentum": 0.8,
        "nesterov": False,
        "rms_rate": None,
    },
}
"""The same for Keras. Each also gets a schedule and weight decay from `keras_options`."""


def optax_options(name):
    return {"learning_rate": falling} | OPTAX_OPTIONS[name]


def keras_options(name):
    return {"learning_rate": Falling(), "weight_decay": 0.1} | KERAS_OPTIONS[name]
