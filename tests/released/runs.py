"""Runs that a user might have stored, by the names of their files.

A run that a release has recorded stays as it is. Its file names this module's classes and
functions, so those stay too.
"""

from functools import partial

import keras
import numpy as np
import optax
from released import loops
from released.loops import (
    LARGE,
    by_call,
    by_function,
    by_index,
    by_pairs,
    checkpoint,
    core,
    keras_model,
    optax_state,
    torch_pickle,
    torch_state_dict,
)
from support import BFLOAT16

import xpoptim as xo
from xpoptim import like, schedules
from xpoptim.adapters import keras as in_keras
from xpoptim.adapters import mindspore, mxnet, tensorlayer, tvm
from xpoptim.adapters import optax as in_optax
from xpoptim.adapters import torch as in_torch

NEAREST = {"compensate": False}  # the upgrade step for the classes that now round at random
RANDOM = {"state_dtype": "int8", "compensate": "stochastic"}
RESIDUAL = {"state_dtype": "int8", "compensate": "int8"}

# A user's own code


class Shared(xo.Optimizer):
    """A user's method for the whole model, with a state of its own layout."""

    lr: xo.Scalar = 0.1

    def init(self, params, **options):
        named = params if isinstance(params, dict) else dict(enumerate(params))
        return {"sums": {str(k): x * 0 for k, x in named.items()}, "step": np.zeros((), "int32")}

    def step(self, params, grads, state, *, inplace=False):
        keys = params if isinstance(params, dict) else range(len(params))
        sums = state["sums"] | {
            str(k): state["sums"][str(k)] + grads[k] for k in keys if grads[k] is not None
        }
        new = {k: params[k] - self.lr * sums[str(k)] for k in keys}
        new = new if isinstance(params, dict) else list(new.values())
        return new, {"sums": sums, "step": state["step"] + 1}


class Halving:
    """A scheduler in MXNet's style."""

    base_lr = 0.3

    def __call__(self, number):
        return self.base_lr / 2 ** (number // 2)


def choose(name, param):
    return xo.Adam() if param.ndim == 2 else xo.SGD(momentum=0.9)


def choose_rate(step):
    return 0.1 / (1 + step)


def fixed_rate():
    return 0.05


def only_matrices(params):
    return {name: x.ndim == 2 for name, x in params.items()}


def axes_of_matrices(params):
    axes = {"reduction_axis": 1, "output_axis": 0}
    return {name: axes if x.ndim == 2 else None for name, x in params.items()}


def is_matrix(param):
    return param.ndim == 2


# Optimizers


def mixed():
    rate = schedules.warmup(schedules.cosine(0.1, 20), 2, start=0.01)
    return xo.Clipped(xo.Groups(by_ndim={1: xo.NAdam(0.1), 2: xo.AdamW(rate)}), 2.0)


def nests():
    """Every wrapper, inside `Groups`. `Accumulate` is stored between two of its steps."""
    scheduled = xo.AdamW(schedules.linear(0.2, 0.01, 4))
    members = {
        "w": xo.Accumulate(xo.Clipped(scheduled, 0.5), every=2),
        "b": xo.Cautious(xo.EMA(xo.SGD(0.1, momentum=0.9), decay=0.8, debias=False)),
        "a": xo.Lookahead(xo.Adam(0.1), every=2, rate=0.6),
    }
    return xo.Groups(members).replace(clock="parameter")


def around_groups():
    groups = xo.Groups(by_ndim={1: xo.SGD(0.1, momentum=0.9), 2: xo.AdamW(0.2)})
    averaged = xo.EMA(xo.Clipped(groups, 2.0), decay=0.8, debias=False)
    return xo.Accumulate(averaged, every=2).replace(clock="parameter")


def looking_ahead():
    inner = xo.Accumulate(xo.AdamW(schedules.linear(0.2, 0.01, 4)), every=2)
    return xo.Lookahead(inner, every=4).replace(clock="parameter")


def first_rules():
    names = "SGD Adam AdamW NAdam Adamax RAdam Adagrad Adadelta RMSprop Rprop ASGD Adafactor FTRL"
    rules = [getattr(xo, name)(0.1) for name in f"{names} LAMB LARS Lion".split()]
    opt = xo.Groups(dict(zip("abcdefghijklmnop", rules, strict=True)), by_ndim={2: xo.Muon(0.1)})
    return loops.one_matrix_each(opt, "abcdefghijklmnopq")


def later_rules(as_checkpoint):
    names = "ADOPT AdaBelief Adan AdEMAMix CAME Fromage NorMuon NovoGrad Shampoo Signum SM3 SOAP"
    names += " ScheduleFreeAdamW ScheduleFreeSGD Yogi"
    rules = {name: getattr(xo, name)(0.1) for name in names.split()}
    rules["Prodigy"] = xo.Prodigy(d0=0.1)
    return loops.one_matrix_each(xo.Groups(rules), rules, as_checkpoint)


def every_schedule(as_checkpoint):
    falling = schedules.linear(0.2, 0.01, 4)
    rates = [
        schedules.constant(0.1),
        schedules.cosine_restarts(0.1, 2, growth=2.0),
        schedules.exponential(0.1, 2, 0.5, staircase=True),
        schedules.inverse_sqrt(0.1),
        schedules.inverse_time(0.1, 2, 0.5),
        schedules.join([0.3, falling], [4]),
        schedules.one_cycle(0.1, 10),
        schedules.piecewise([0.1, 0.2], [4]),
        schedules.polynomial(0.1, 0.01, 2.0, 4, cycle=True),
        schedules.product([0.5, falling], plus=0.01),
        schedules.repeat(falling, 4),
        schedules.table([0.1, 0.2, 0.3, 0.4, 0.5]),
    ]
    rules = {type(rate).__name__: xo.SGD(rate) for rate in rates}
    return loops.one_matrix_each(xo.Groups(rules), rules, as_checkpoint)


def dialect_schedules():
    members = {
        "keras function": like.keras.SGD(fixed_rate),
        "mxnet": like.mxnet.AdaGrad(lr_scheduler=Halving(), begin_num_update=1),
        "optax without a rate": like.optax.sgd(None),
        "optax schedule-free": like.optax.contrib.schedule_free_sgd(choose_rate),
        "optax adopt": like.optax.contrib.adopt(0.1),
    }
    return loops.one_matrix_each(xo.Groups(members), members)


def keras_muon():
    return like.keras.Muon(choose_rate, adam_lr_ratio=0.5, exclude_layers=["^a$"])


def optax_muon():
    return like.optax.contrib.muon(0.1, muon_weight_dimension_numbers=axes_of_matrices)


def mindspore_lars():
    return like.mindspore_nn.LARS(xo.Groups(choose), coefficient=0.5, lars_filter=is_matrix)


def two_groups(params):
    return [{"params": params[:1], "lr": 0.2}, {"params": params[1:]}]


def lars_around_momentum():
    inner = tensorlayer.Momentum(0.1, 0.9, weight_decay=0.1)
    return tensorlayer.LARS(inner, coefficient=0.5, lars_filter=is_matrix)


def scheduled_adagrad():
    names = {0: "w_weight", 1: "b_bias", 2: "a_weight"}
    return mxnet.AdaGrad(lr_scheduler=Halving(), wd=0.1, param_idx2name=names, clip_gradient=1.0)


def decaying():
    return keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)


# Edits. Step 1 comes before a run is stored, and step 4 after it is loaded.


def edit_groups(**changes):
    """Set keys of the first group at step 1, and halve the last group's rate at step 4."""

    def edit(optimizer, step):
        if step == 1:
            optimizer.param_groups[0].update(changes)
        if step == 4:
            optimizer.param_groups[-1]["lr"] /= 2

    return edit


def edit_attributes(early, late):
    def edit(optimizer, step):
        for key, value in {1: early, 4: late}.get(step, {}).items():
            setattr(optimizer, key, value)

    return edit


edit_rate = edit_attributes({"learning_rate": 0.3}, {"learning_rate": 0.02})
edit_rate_early = edit_attributes({"learning_rate": 0.3}, {})


def edit_multipliers(optimizer, step):
    if step == 1:
        optimizer.set_lr_mult({0: 2.0})
        optimizer.set_wd_mult({2: 0.5})
    if step == 4:
        optimizer.set_lr_mult({1: 3.0})


def edit_multipliers_and_rate(optimizer, step):
    edit_multipliers(optimizer, step)
    edit_rate_early(optimizer, step)


FIRST = {
    "core-rules.pickle": first_rules,
    "core-mixed.pickle": lambda: core(mixed(), dtype=BFLOAT16),
    "core-selector.pickle": lambda: core(xo.Groups(choose).replace(lr=0.1), "torch"),
    "core-mask.pickle": lambda: core(like.optax.adamw(0.1, mask={"": True}), "jax"),
    "core-lars.pickle": lambda: core(like.tensorlayer.LARS(xo.SGD(0.1, momentum=0.9))),
    "torch-adamw.pickle": lambda: torch_pickle(
        lambda p: in_torch.AdamW(p, 0.1, **NEAREST), "bfloat16"
    ),
    "torch-sgd.pickle": lambda: torch_pickle(lambda p: in_torch.SGD(two_groups(p), momentum=0.9)),
    "torch-wrap.pickle": lambda: torch_pickle(lambda p: in_torch.wrap(mixed(), p), "bfloat16"),
    "torch-whole.pickle": lambda: torch_pickle(lambda p: in_torch.wrap(Shared(), p)),
    "torch-nadam.pt": lambda: torch_state_dict(lambda p: in_torch.NAdam(two_groups(p))),
    "torch-wrap.pt": lambda: torch_state_dict(lambda p: in_torch.wrap(mixed(), p), "bfloat16"),
    "optax-adamw.pickle": lambda: optax_state(lambda: in_optax.adamw(0.1)),
    "optax-state.pickle": lambda: optax_state(lambda: in_optax.wrap(mixed())),
    "optax-wrap.pickle": lambda: optax_state(lambda: in_optax.wrap(mixed()), whole=True),
    "tensorlayer-adam.pickle": lambda: by_pairs(tensorlayer.Adam(choose_rate)),
    "tensorlayer-lars.pickle": lambda: by_pairs(tensorlayer.LARS(tensorlayer.Momentum(0.1, 0.9))),
    "tensorlayer-wrap.pickle": lambda: by_pairs(tensorlayer.wrap(mixed()), BFLOAT16),
    "tensorlayer-whole.pickle": lambda: by_pairs(tensorlayer.wrap(Shared())),
    "mindspore-nadam.pickle": lambda: by_call(lambda p: mindspore.NAdam(two_groups(p))),
    "mindspore-wrap.pickle": lambda: by_call(lambda p: mindspore.wrap(xo.Adam(), two_groups(p))),
    "mxnet-adagrad.pickle": lambda: by_index(mxnet.AdaGrad(learning_rate=0.1)),
    "mxnet-wrap.pickle": lambda: by_index(mxnet.wrap(mixed().inner), BFLOAT16),
    "tvm-adam.pickle": lambda: by_function(lambda: tvm.Adam(0.1)),
    "tvm-wrap.pickle": lambda: by_function(lambda: tvm.wrap(mixed()), BFLOAT16),
    "tvm-state.pickle": lambda: by_function(lambda: tvm.wrap(mixed()), BFLOAT16, whole=False),
    "tvm-whole.pickle": lambda: by_function(lambda: tvm.wrap(Shared())),
    "keras-adamw.keras": lambda: keras_model(in_keras.AdamW(0.1, 0.5)),
    "keras-wrap.keras": lambda: keras_model(in_keras.wrap(mixed())),
    "keras-wrap.pickle": lambda: keras_model(in_keras.wrap(xo.AdamW(0.1))),
}

CORE = {
    "core-later-rules.pickle": lambda: later_rules(as_checkpoint=False),
    "core-later-rules.safetensors": lambda: later_rules(as_checkpoint=True),
    "core-schedules.pickle": lambda: every_schedule(as_checkpoint=False),
    "core-schedules.safetensors": lambda: every_schedule(as_checkpoint=True),
    "core-nests.pickle": lambda: core(nests()),
    "core-nests.safetensors": lambda: checkpoint(nests()),
    "core-around.pickle": lambda: core(around_groups()),
    "core-around.safetensors": lambda: checkpoint(around_groups(), "torch"),
    "core-mixed.safetensors": lambda: checkpoint(mixed(), dtype=BFLOAT16),
    "core-random.safetensors": lambda: checkpoint(
        xo.AdamW(0.1), "torch", BFLOAT16, LARGE, **RANDOM
    ),
    "core-residual.safetensors": lambda: checkpoint(
        xo.AdamW(0.1), "numpy", BFLOAT16, LARGE, **RESIDUAL
    ),
    "core-int8.pickle": lambda: core(xo.Lion(0.1), shapes=LARGE, state_dtype="int8"),
    "core-lbfgs.safetensors": lambda: checkpoint(xo.LBFGS(0.1)),
    "core-whole.safetensors": lambda: checkpoint(Shared(), holds_code=True),
    "core-sparse.pickle": lambda: loops.sparse_gradient(lazy=True),
    "core-minimum.pickle": loops.minimum,
    "like-schedules.pickle": dialect_schedules,
    "like-no-rate.safetensors": lambda: checkpoint(like.optax.sgd(None)),
    "like-keras-muon.pickle": lambda: core(keras_muon()),
    "like-optax-muon.pickle": lambda: core(optax_muon()),
    "like-optax-mask.pickle": lambda: core(like.optax.adamw(0.1, mask=only_matrices)),
    "like-optax-mask.safetensors": lambda: checkpoint(
        like.optax.adamw(0.1, mask=only_matrices), holds_code=True
    ),
    "like-mindspore-lars.pickle": lambda: core(mindspore_lars()),
}


def both_ways(name, make, **options):
    """Return a torch optimizer's run twice: pickled whole, and as a `state_dict`."""
    return {
        f"torch-{name}.pickle": partial(torch_pickle, make, **options),
        f"torch-{name}.pt": partial(torch_state_dict, make, **options),
    }


def both_ways_in(loop, name, make):
    return {
        f"torch-{name}.pickle": partial(loop, make, whole=True),
        f"torch-{name}.pt": partial(loop, make, whole=False),
    }


def extra_class(name, **changes):
    """One of the classes that torch lacks, on 16-bit weights, for which it has its own defaults."""
    kind = getattr(in_torch, name)
    return both_ways(
        name.lower(),
        lambda params: kind(two_groups(params), 0.1, weight_decay=0.05, **NEAREST),
        dtype="bfloat16",
        edit=edit_groups(**changes),
    )


def rule_and_momentum(params):
    """OneCycleLR cycles `betas` in one of its groups and `momentum` in the other."""
    return in_torch.wrap(xo.Groups(by_ndim={1: xo.SGD(momentum=0.9), 2: xo.AdamW()}), params)


TORCH = {
    **extra_class("LAMB", betas=(0.5, 0.9), eps=0.1, maximize=True),
    **extra_class("LARS", momentum=0.5, trust_coefficient=0.5, nesterov=True),
    **extra_class("Lion", betas=(0.5, 0.6), weight_decay=0.5),
    **extra_class("FTRL", l1=0.1, l2=0.2, l2_shrinkage=0.1, beta=0.5, lr_power=-0.4),
    **both_ways("nests", partial(in_torch.wrap, nests()), edit=edit_groups(weight_decay=0.3)),
    **both_ways("around", partial(in_torch.wrap, around_groups()), edit=edit_groups(decay=0.5)),
    **both_ways("lookahead", partial(in_torch.wrap, looking_ahead())),
    **both_ways("as-class", partial(in_torch.as_class(nests()), eps=0.1), edit=edit_groups()),
    **both_ways("prodigy", lambda p: in_torch.Prodigy(two_groups(p), d0=0.1), edit=edit_groups()),
    **both_ways("lbfgs", partial(in_torch.wrap, xo.LBFGS(0.1)), edit=edit_groups(lr=0.3)),
    **both_ways(
        "random", partial(in_torch.AdamW, lr=0.1, **RANDOM), dtype="bfloat16", shapes=LARGE
    ),
    **both_ways_in(loops.torch_in_eval_mode, "eval", partial(in_torch.ScheduleFreeAdamW, lr=0.1)),
    **both_ways_in(loops.torch_in_eval_mode, "eval-ema", partial(in_torch.wrap, around_groups())),
    **both_ways_in(loops.torch_scheduled, "scheduler", in_torch.AdamW),
    **both_ways_in(loops.torch_scheduled, "scheduler-wrap", rule_and_momentum),
    "torch-residual.pt": lambda: torch_state_dict(
        partial(in_torch.wrap, xo.AdamW(0.1), **RESIDUAL), "bfloat16", LARGE
    ),
    "torch-whole-class.pickle": lambda: torch_pickle(in_torch.as_class(Shared())),
    "torch-class.pickle": lambda: loops.torch_class(in_torch.as_class(around_groups())),
    # Stable-Baselines3 saves its optimizer's class this way.
    "torch-class.cloudpickle": lambda: loops.torch_class(in_torch.as_class(xo.AdamW())),
    "torch-prodigy-class.pickle": lambda: loops.torch_class(in_torch.Prodigy, d0=0.1),
}


def masked_adamw():
    return in_optax.adamw(schedules.linear(0.2, 0.01, 4), weight_decay=0.5, mask=only_matrices)


OPTAX = {
    "optax-masked.pickle": lambda: optax_state(masked_adamw),
    "optax-injected.pickle": lambda: optax_state(
        lambda: optax.inject_hyperparams(in_optax.adam)(choose_rate)
    ),
    # A named one holds closures of optax, which only cloudpickle can store.
    "optax-masked.cloudpickle": lambda: optax_state(masked_adamw, whole=True),
    "optax-negative.cloudpickle": lambda: optax_state(lambda: in_optax.sgd(-0.1, 0.9), whole=True),
    "optax-factory.pickle": lambda: loops.optax_factory(in_optax.adamw),
    "optax-contrib-factory.pickle": lambda: loops.optax_factory(in_optax.contrib.adopt),
    "optax-nests.pickle": lambda: optax_state(lambda: in_optax.wrap(nests()), whole=True),
    "optax-whole.pickle": lambda: optax_state(lambda: in_optax.wrap(Shared()), whole=True),
    "optax-random.pickle": lambda: optax_state(
        lambda: in_optax.wrap(xo.Lion(0.1), **RANDOM), True, BFLOAT16, LARGE
    ),
}

OTHERS = {
    "tensorlayer-rate.pickle": lambda: by_pairs(
        tensorlayer.Adam(0.1), edit=edit_attributes({"learning_rate": 0.3}, {"beta_1": 0.5})
    ),
    "tensorlayer-argument.pickle": lambda: by_pairs(
        tensorlayer.RMSprop(0.1), edit=edit_attributes({"momentum": 0.5}, {"lr": 0.02})
    ),
    "tensorlayer-function.pickle": lambda: by_pairs(tensorlayer.SGD(fixed_rate)),
    "tensorlayer-filter.pickle": lambda: by_pairs(lars_around_momentum(), edit=edit_rate),
    "tensorlayer-around.pickle": lambda: by_pairs(
        tensorlayer.wrap(around_groups()), edit=edit_rate
    ),
    "tensorlayer-residual.pickle": lambda: by_pairs(
        tensorlayer.Adam(0.1, **RESIDUAL), BFLOAT16, LARGE
    ),
    "mindspore-groups.pickle": lambda: by_call(
        lambda p: mindspore.AdamW(two_groups(p), 0.1), edit=edit_groups(weight_decay=0.5)
    ),
    "mindspore-around.pickle": lambda: by_call(
        lambda p: mindspore.wrap(
            xo.Cautious(xo.EMA(xo.Adam(0.1), debias=False, clock="parameter")), two_groups(p)
        ),
        edit=edit_groups(betas=(0.5, 0.9)),
    ),
    "mindspore-whole.pickle": lambda: by_call(partial(mindspore.wrap, Shared())),
    "mindspore-random.pickle": lambda: by_call(
        partial(mindspore.wrap, xo.AdamW(0.1), **RANDOM), BFLOAT16, LARGE
    ),
    "mxnet-scheduler.pickle": lambda: by_index(scheduled_adagrad(), edit=edit_multipliers),
    "mxnet-multi-precision.pickle": lambda: by_index(
        mxnet.AdaGrad(multi_precision=True), "float16", edit=edit_rate
    ),
    "mxnet-multipliers.pickle": lambda: by_index(
        mxnet.wrap(xo.AdamW(0.1, weight_decay=0.5)), edit=edit_multipliers_and_rate
    ),
    "mxnet-lookahead.pickle": lambda: by_index(mxnet.wrap(looking_ahead())),
    "mxnet-random.pickle": lambda: by_index(
        mxnet.wrap(xo.AdamW(0.1), **RANDOM), BFLOAT16, LARGE, seed=4068885
    ),
    "tvm-momentum.pickle": lambda: by_function(lambda: tvm.MomentumSGD(choose_rate, 0.9)),
    "tvm-around.pickle": lambda: by_function(lambda: tvm.wrap(around_groups())),
    "tvm-random.pickle": lambda: by_function(
        lambda: tvm.wrap(xo.AdamW(0.1), **RANDOM), BFLOAT16, False, LARGE
    ),
}

KERAS = {
    "keras-rate.keras": lambda: keras_model(in_keras.AdamW(0.1, 0.5), edit_rate_early),
    "keras-schedule.pickle": lambda: keras_model(in_keras.AdamW(decaying(), 0.5)),
    "keras-wrap-rate.keras": lambda: keras_model(in_keras.wrap(around_groups()), edit_rate),
    "keras-wrap-schedule.keras": lambda: keras_model(in_keras.wrap(xo.AdamW(decaying()))),
    "keras-wrap-code.keras": lambda: loops.keras_with_code(in_keras.wrap, xo.AdamW(choose_rate)),
    "keras-wrap.weights.h5": lambda: loops.keras_weights(lambda: in_keras.wrap(looking_ahead())),
    "keras-residual.keras": lambda: keras_model(
        in_keras.wrap(xo.Lion(0.01), **RESIDUAL), inputs=64, units=64, dtype="bfloat16"
    ),
}

RUNS = FIRST | CORE | TORCH | OPTAX | OTHERS | KERAS
