"""Runs that a user might have stored, written against the public API alone.

Each is a generator. It yields what there is to store after some steps, is sent back what was
loaded, and yields the weights that the run then reaches.
"""

import itertools
import pickle
from pathlib import Path

import jax.numpy as jnp
import keras
import numpy as np
import optax
import torch
from support import BFLOAT16, host, on

import xpoptim as xo
from xpoptim import schedules
from xpoptim.adapters import keras as in_keras
from xpoptim.adapters import mindspore, mxnet, tensorlayer, tvm
from xpoptim.adapters import optax as in_optax
from xpoptim.adapters import torch as in_torch

BEFORE, AFTER = range(3), range(3, 6)
SHAPES = {"w": (3, 2), "b": (2,), "a": (2, 2)}  # not in sorted order


def values(step, backend="numpy", dtype="float32"):
    rng = np.random.default_rng(step + 1)
    return on(backend, {name: rng.normal(size=shape) for name, shape in SHAPES.items()}, dtype)


def gradients(step, backend="numpy", dtype="float32"):
    """One is missing at first, so that the counts differ."""
    return values(step, backend, dtype) | ({"b": None} if step == 0 else {})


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


def mixed():
    rate = schedules.warmup(schedules.cosine(0.1, 20), 2, start=0.01)
    return xo.Clipped(xo.Groups(by_ndim={1: xo.NAdam(0.1), 2: xo.AdamW(rate)}), 2.0)


def choose(name, param):
    return xo.Adam() if param.ndim == 2 else xo.SGD(momentum=0.9)


def core(opt, backend="numpy", dtype="float32"):
    def advance(opt, params, state, steps):
        for step in steps:
            params, state = opt.step(params, gradients(step, backend, dtype), state)
        return opt, params, state

    params = values(-1, backend, dtype)
    loaded = yield advance(opt, params, opt.init(params), BEFORE)
    yield advance(*loaded, AFTER)[1]


def drive_torch(params, optimizer, steps):
    for step in steps:
        for name, grad in gradients(step, "torch").items():
            params[name].grad = None if grad is None else grad.to(params[name].dtype)
        optimizer.step()
    return params, optimizer


def torch_pickle(make, dtype="float32"):
    params = values(-1, "torch", dtype)
    loaded = yield drive_torch(params, make(list(params.items())), BEFORE)
    yield drive_torch(*loaded, AFTER)[0]


def torch_state_dict(make, dtype="float32"):
    params = values(-1, "torch", dtype)
    optimizer = drive_torch(params, make(list(params.items())), BEFORE)[1]
    params, saved = yield params, optimizer.state_dict()
    optimizer = make(list(params.items()))
    optimizer.load_state_dict(saved)
    yield drive_torch(params, optimizer, AFTER)[0]


def optax_state(make, whole=False):
    def advance(tx, params, state, steps):
        for step in steps:
            updates, state = tx.update(values(step, "jax"), state, params)
            params = optax.apply_updates(params, updates)
        return (tx if whole else None), params, state

    params = values(-1, "jax")
    tx, params, state = yield advance(make(), params, make().init(params), BEFORE)
    yield advance(tx or make(), params, state, AFTER)[1]


def by_pairs(optimizer, dtype="float32"):
    def advance(params, optimizer, steps):
        for step in steps:
            optimizer.apply_gradients(zip(gradients(step).values(), params.values(), strict=True))
        return params, optimizer

    loaded = yield advance(values(-1, dtype=dtype), optimizer, BEFORE)
    yield advance(*loaded, AFTER)[0]


def by_call(make):
    def advance(params, optimizer, steps):
        for step in steps:
            optimizer(tuple(gradients(step).values()))
        return params, optimizer

    params = values(-1)
    loaded = yield advance(params, make(list(params.values())), BEFORE)
    yield advance(*loaded, AFTER)[0]


def by_index(optimizer, dtype="float32"):
    def advance(params, optimizer, states, steps):
        for step, (index, name) in itertools.product(steps, enumerate(params)):
            optimizer.update(index, params[name], gradients(step)[name], states[index])
        return params, optimizer, states

    params = values(-1, dtype=dtype)
    states = [optimizer.create_state(*pair) for pair in enumerate(params.values())]
    loaded = yield advance(params, optimizer, states, BEFORE)
    yield advance(*loaded, AFTER)[0]


def by_function(make, dtype="float32", whole=True):
    def advance(optimizer, params, state, steps):
        for step in steps:
            params, state = optimizer.get_function()(params, [*values(step).values()], state)
        return (optimizer if whole else None), params, state

    params = [*values(-1, dtype=dtype).values()]
    optimizer = make().init(params)
    optimizer, params, state = yield advance(optimizer, params, optimizer.state, BEFORE)
    params = advance(optimizer or make().init(params), params, state, AFTER)[1]
    yield dict(zip(SHAPES, params, strict=True))


def keras_model(optimizer):
    def advance(model, steps):
        for step in steps:
            variables = model.trainable_variables
            grads = [jnp.sin(jnp.arange(step, step + np.prod(v.shape))) for v in variables]
            grads = [g.reshape(v.shape) for g, v in zip(grads, variables, strict=True)]
            skipped = step == 0
            model.optimizer.apply(grads[skipped:], variables[skipped:])
        return model

    layers = [keras.layers.Dense(2, name=name, kernel_initializer="ones") for name in "za"]
    model = keras.Sequential([keras.Input((3,)), *layers], name="model")
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, "mse")
    optimizer.build(model.trainable_variables)
    loaded = yield advance(model, BEFORE)
    yield {str(i): v.numpy() for i, v in enumerate(advance(loaded, AFTER).trainable_variables)}


def every_rule():
    names = "SGD Adam AdamW NAdam Adamax RAdam Adagrad Adadelta RMSprop Rprop ASGD Adafactor FTRL"
    rules = [getattr(xo, name)(0.1) for name in f"{names} LAMB LARS Lion".split()]
    opt = xo.Groups(dict(zip("abcdefghijklmnop", rules, strict=True)), by_ndim={2: xo.Muon(0.1)})
    params = dict.fromkeys("abcdefghijklmnopq", values(-1)["w"])
    state = opt.init(params)
    for step in (*BEFORE, *AFTER):
        if step == AFTER[0]:
            opt, params, state = yield opt, params, state
        params, state = opt.step(params, dict.fromkeys(params, values(step)["w"]), state)
    yield params


def two_groups(params):
    return [{"params": params[:1], "lr": 0.2}, {"params": params[1:]}]


RUNS = {
    "core-rules.pickle": every_rule,
    "core-mixed.pickle": lambda: core(mixed(), dtype=BFLOAT16),
    "core-selector.pickle": lambda: core(xo.Groups(choose).replace(lr=0.1), "torch"),
    "core-mask.pickle": lambda: core(xo.like.optax.adamw(0.1, mask={"": True}), "jax"),
    "core-lars.pickle": lambda: core(xo.like.tensorlayer.LARS(xo.SGD(0.1, momentum=0.9))),
    "torch-adamw.pickle": lambda: torch_pickle(lambda p: in_torch.AdamW(p, 0.1), "bfloat16"),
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


def choose_rate(step):
    return 0.1 / (1 + step)


def store(value, path: Path):
    if path.suffix == ".keras":
        value.save(path)
    elif path.suffix == ".pt":
        torch.save(value, path)
    else:
        path.write_bytes(pickle.dumps(value, protocol=4))


def load(path: Path):
    if path.suffix == ".keras":
        return keras.saving.load_model(path)
    return torch.load(path) if path.suffix == ".pt" else pickle.loads(path.read_bytes())


def outcome(name, folder: Path, write=False):
    """Return the weights that a run reaches from its file in `folder`."""
    run = RUNS[name]()
    reached = next(run)
    if write:
        store(reached, folder / name)
    return {key: x.tolist() for key, x in host(run.send(load(folder / name))).items()}
