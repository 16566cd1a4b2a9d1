"""Records optax."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Iterator

import numpy as np

from ._runs import (
    HUGE,
    MATRICES,
    SMALL_WEIGHTS,
    SPREAD,
    TINY,
    TRAINING,
    ZERO_NORMS,
    Call,
    Changing,
    Problem,
    Run,
    Spelling,
    in_training,
)
from ._write import write

if TYPE_CHECKING:
    from ._runs import Arrays

RATE = {"learning_rate": 0.01}
plain = partial(Spelling("learning_rate", {}).runs, required=RATE)
decaying = partial(Spelling("learning_rate").runs, required=RATE)
ADAMAX = {"b1": 0.8, "b2": 0.9, "eps": 1e-3}
ADAM = {**ADAMAX, "eps_root": 1e-4}
NO_BIAS = {"dense.weight": True, "dense.bias": False}
AVERAGE = {"b1": 0.8, "weight_lr_power": 1.5}
TENSORS = Problem("tensors", {"kernel": (2, 3, 4), "stack": (2, 3, 2), "plain": (2, 2)})
AXES = {
    "kernel": {"reduction_axis": (0, 1), "output_axis": 2},
    "stack": {"reduction_axis": -1, "output_axis": 1},
    "plain": None,
}

FLOAT32_DECAY = "optax finds Adafactor's decay rate in float32, whatever the dtype"
ADAFACTOR = Spelling("learning_rate", {"weight_decay_rate": 0.01}).runs(
    "adafactor",
    {"min_dim_size_to_factor": 2, "decay_rate": 0.5, "clipping_threshold": 0.8, "eps": 1e-3},
    lr=0.05,
    required=RATE,
    tiny=TINY,
    unscaled={"multiply_by_parameter_scale": False, "clipping_threshold": None},
    momentum={"momentum": 0.8, "dtype_momentum": None},
)

RUNS = [
    *plain("sgd", {"momentum": 0.8}, nesterov={"momentum": 0.9, "nesterov": True}),
    *plain("adam", ADAM, nesterov={"nesterov": True}),
    *decaying("adamw", ADAM, mask={"weight_decay": 0.5, "mask": NO_BIAS}),
    *plain("amsgrad", ADAM),
    *plain("nadam", ADAM),
    *decaying("nadamw", ADAM),
    *plain("adamax", ADAMAX),
    *decaying("adamaxw", ADAMAX),
    *plain("radam", {**ADAM, "threshold": 7.0}, nesterov={"nesterov": True}),
    *plain("adagrad", {"initial_accumulator_value": 0.5, "eps": 1e-3}),
    *decaying("adadelta", {"rho": 0.8, "eps": 1e-3}, lr=0.5, required={"learning_rate": 1.0}),
    *plain(
        "rmsprop",
        {"decay": 0.8, "eps": 1e-3, "initial_scale": 0.5, "centered": True, "momentum": 0.8},
        nesterov={"momentum": 0.8, "nesterov": True, "eps": 1e-3, "eps_in_sqrt": False},
        debiased={"bias_correction": True},
    ),
    *Spelling("learning_rate", {}, schedules=False).runs(
        "rprop",
        {"eta_minus": 0.4, "eta_plus": 1.5, "min_step_size": 2e-3, "max_step_size": 0.03},
        required=RATE,
    ),
    *decaying("lion", {"b1": 0.8, "b2": 0.9}),
    *decaying("lamb", ADAM, tiny=TINY),
    Run("zero-norms", Call("lamb", **RATE), ZERO_NORMS),
    *decaying(
        "lars",
        {"trust_coefficient": 0.01, "eps": 1e-2, "momentum": 0.8, "nesterov": True},
        lr=1.0,
        required={"learning_rate": 1.0},
        tiny=TINY,
        masks={"weight_decay": 0.5, "weight_decay_mask": NO_BIAS, "trust_ratio_mask": NO_BIAS},
    ),
    Run("zero-norms", Call("lars", learning_rate=1.0), ZERO_NORMS),
    *(run.within(1e-7, FLOAT32_DECAY, "float64") for run in ADAFACTOR),
    *decaying(
        "muon",
        {"beta": 0.8, "nesterov": False, "ns_steps": 3, "adam_b1": 0.7, "adam_weight_decay": 0.2},
    ),
    Run("tall-and-wide", Call("muon", **RATE), MATRICES),
    Run("match-rms", Call("muon", learning_rate=Changing(0.01), consistent_rms=0.3), MATRICES),
    *(
        Run(name, Call("muon", **RATE, preconditioning=name, ns_coeffs="dion"), MATRICES)
        for name in ("spectral", "aol", "schatten")
    ),
    Run("adaptive", Call("muon", **RATE, adaptive=True), MATRICES),
    Run("axes", Call("muon", **RATE, muon_weight_dimension_numbers=AXES), TENSORS),
    *decaying("adabelief", {**ADAM, "nesterov": True}),
    *decaying("adan", {**ADAM, "b3": 0.7}),
    *plain("yogi", ADAMAX),
    *decaying("novograd", ADAM),
    *plain("fromage", {"min_norm": 0.15}, tiny=TINY),
    Run("zero-norms", Call("fromage", **RATE), ZERO_NORMS),
    *Spelling("learning_rate", {}, schedules=False).runs(
        "sm3", {"momentum": 0.7, "eps": 1e-2}, required=RATE
    ),
    Run("tensors", Call("sm3", **RATE), TENSORS),
    *plain("signum", {"beta": 0.5}),
    *plain("sign_sgd", {}),
    *decaying("ademamix", {**ADAM, "b3": 0.95, "alpha": Changing(2.0)}),
    *plain("adopt", {**ADAMAX, "nesterov": True}, unclipped={"use_clipping": False}),
    *Spelling("learning_rate").runs(
        "prodigy",
        {"betas": (0.8, 0.9), "beta3": 0.7, "eps": 1e-3, "estim_lr0": 1e-3, "estim_lr_coef": 0.5},
        lr=0.5,
        unit=SMALL_WEIGHTS,
        safeguard={"safeguard_warmup": True, "weight_decay": 0.5, "weight_decay_mask": NO_BIAS},
    ),
    *Spelling("learning_rate").runs("schedule_free_sgd", AVERAGE),
    *Spelling("learning_rate").runs("schedule_free_adamw", {**ADAMAX, **AVERAGE}),
    # optax warms up in float32, in which eighths are exact.
    Run("warm-up", Call("schedule_free_adamw", learning_rate=2**-6, warmup_steps=8)),
]
# By default, Adafactor factors only matrices far larger than these.
FACTORED = Run("defaults", Call("adafactor", **RATE, min_dim_size_to_factor=2))
RUNS += [
    *in_training(RUNS, TRAINING, SPREAD, HUGE, muon={"norm", "hidden", "head"}),
    *(
        replace(run, variant=f"{run.variant}-factored")
        for run in in_training(
            [FACTORED.within(1e-7, FLOAT32_DECAY, "float64")], TRAINING, SPREAD, HUGE
        )
    ),
]


def trajectory(run: Run, dtype: str) -> Iterator[Arrays]:
    import jax
    import jax.numpy as jnp
    import optax

    module = optax if hasattr(optax, run.call.function) else optax.contrib
    with jax.enable_x64(True):
        arguments = run.call.with_schedules(lambda rate: jnp.array(rate.table()).__getitem__)
        if "muon_weight_dimension_numbers" in arguments:
            arguments["muon_weight_dimension_numbers"] = {
                name: axes and optax.contrib.MuonDimensionNumbers(**axes)
                for name, axes in arguments["muon_weight_dimension_numbers"].items()
            }
        optimizer = getattr(module, run.call.function)(**arguments)
        params = jax.tree.map(jnp.array, run.problem.start(dtype))
        state = optimizer.init(params)
        for grads in run.problem.grads(dtype):
            updates, state = optimizer.update(jax.tree.map(jnp.array, grads), state, params)
            params = optax.apply_updates(params, updates)
            yield jax.tree.map(np.array, params)


if __name__ == "__main__":
    write("optax", RUNS, trajectory, framework="optax", distribution="optax", dtype="float64")
