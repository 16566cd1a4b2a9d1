"""Each host's training loop as a run of `files.py`, written against the public API alone.

`edit(optimizer, step)` is called before each step. It changes settings as a user would, both
before the run is stored and after it is loaded.
"""

import jax.numpy as jnp
import keras
import numpy as np
import optax
import torch
from released.files import Writer
from support import host, on

import xpoptim as xo
from xpoptim.adapters.optax import eval_params

BEFORE, AFTER = range(3), range(3, 6)
SHAPES = {"w": (3, 2), "b": (2,), "a": (2, 2)}  # not in sorted order
LARGE = SHAPES | {"w": (64, 64)}  # the least that is stored in 8 bits


def values(step, backend="numpy", dtype="float32", shapes=SHAPES):
    rng = np.random.default_rng(step + 1)
    return on(backend, {name: rng.normal(size=shape) for name, shape in shapes.items()}, dtype)


def gradients(step, backend="numpy", dtype="float32", shapes=SHAPES):
    """One is missing at first, so that the counts differ."""
    return values(step, backend, dtype, shapes) | ({"b": None} if step == 0 else {})


def no_edit(optimizer, step):
    pass


def with_averages(trained, evaluated):
    """Return the weights, and those to evaluate where they differ: no step reads an average."""
    trained, evaluated = host(trained), host(evaluated)
    averages = {key: x for key, x in evaluated.items() if not np.array_equal(x, trained[key])}
    return trained | {f"eval {key}": x for key, x in averages.items()}


def drive_core(opt, params, state, steps, *kind):
    for step in steps:
        params, state = opt.step(params, gradients(step, *kind), state)
    return opt, params, state


def core(opt, backend="numpy", dtype="float32", shapes=SHAPES, **storage):
    kind = backend, dtype, shapes
    params = values(-1, *kind)
    loaded = yield drive_core(opt, params, opt.init(params, **storage), BEFORE, *kind)
    yield core_weights(*drive_core(*loaded, AFTER, *kind))


def checkpoint(opt, backend="numpy", dtype="float32", shapes=SHAPES, holds_code=False, **storage):
    kind = backend, dtype, shapes
    params = values(-1, *kind)
    reached = drive_core(opt, params, opt.init(params, **storage), BEFORE, *kind)
    path = yield Writer(lambda path: xo.save(path, *reached))
    loaded = xo.load(path, like=params, opt=opt if holds_code else None)
    yield core_weights(*drive_core(*loaded, AFTER, *kind))


def core_weights(opt, params, state):
    return with_averages(params, opt.eval_params(params, state))


def one_matrix_each(opt, names, as_checkpoint=False):
    params = dict.fromkeys(names, values(-1)["w"])
    state = opt.init(params)
    for step in (*BEFORE, *AFTER):
        if step == AFTER[0] and as_checkpoint:
            path = yield Writer(lambda path, run=(opt, params, state): xo.save(path, *run))
            opt, params, state = xo.load(path)
        elif step == AFTER[0]:
            opt, params, state = yield opt, params, state
        params, state = opt.step(params, dict.fromkeys(params, values(step)["w"]), state)
    yield host(params)


def sparse_gradient(lazy):
    opt, params = xo.Adam(0.1), {"w": values(-1)["w"]}
    params, state = opt.step(params, {"w": values(0)["w"]}, opt.init(params))
    grad = yield xo.RowSparse(np.array([2, 0]), values(1)["a"], lazy=lazy)
    yield host(opt.step(params, {"w": grad}, state)[0])


def minimum():
    def quartic(params):
        value = sum((x**4).sum() for x in params.values())
        return value, {key: 4 * x**3 for key, x in params.items()}

    opt = xo.LBFGS()
    found = xo.minimize(quartic, values(-1, dtype="float64"), opt, max_steps=len(BEFORE))
    opt, found = yield opt, found
    further = xo.minimize(quartic, found.params, opt, max_steps=len(AFTER), state=found.state)
    yield further.params | {"report": np.array([found.value, found.steps, found.converged])}


def drive_torch(params, optimizer, steps, edit=no_edit, scheduler=None):
    shapes = {name: x.shape for name, x in params.items()}
    for step in steps:
        edit(optimizer, step)
        for name, grad in gradients(step, "torch", shapes=shapes).items():
            params[name].grad = None if grad is None else grad.to(params[name].dtype)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return params, optimizer


def torch_weights(params, optimizer):
    trained = host(params)
    optimizer.eval()
    return with_averages(trained, params)


def torch_pickle(make, dtype="float32", shapes=SHAPES, edit=no_edit):
    params = values(-1, "torch", dtype, shapes)
    loaded = yield drive_torch(params, make(list(params.items())), BEFORE, edit)
    yield torch_weights(*drive_torch(*loaded, AFTER, edit))


def torch_state_dict(make, dtype="float32", shapes=SHAPES, edit=no_edit):
    params = values(-1, "torch", dtype, shapes)
    optimizer = drive_torch(params, make(list(params.items())), BEFORE, edit)[1]
    params, saved = yield params, optimizer.state_dict()
    optimizer = make(list(params.items()))
    optimizer.load_state_dict(saved)
    yield torch_weights(*drive_torch(params, optimizer, AFTER, edit))


def torch_class(kind, **options):
    """The class itself is stored, as by a host that makes the optimizer."""
    kind = yield kind
    params = values(-1, "torch")
    optimizer = kind(list(params.items()), lr=0.05, betas=(0.8, 0.9), **options)
    yield torch_weights(*drive_torch(params, optimizer, AFTER))


def torch_in_eval_mode(make, whole):
    params = values(-1, "torch")
    optimizer = drive_torch(params, make(list(params.items())), BEFORE)[1]
    optimizer.eval()
    if whole:
        params, optimizer = yield params, optimizer
    else:
        params, saved = yield params, optimizer.state_dict()
        optimizer = make(list(params.items()))
        optimizer.load_state_dict(saved)
    optimizer.train()
    yield torch_weights(*drive_torch(params, optimizer, AFTER))


def torch_scheduled(make, whole):
    def start(params):
        optimizer = make(list(params.items()))
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=10)

    params = values(-1, "torch")
    optimizer, scheduler = start(params)
    drive_torch(params, optimizer, BEFORE, scheduler=scheduler)
    if whole:
        params, optimizer, scheduler = yield params, optimizer, scheduler
    else:
        params, *saved = yield params, optimizer.state_dict(), scheduler.state_dict()
        optimizer, scheduler = start(params)
        optimizer.load_state_dict(saved[0])
        scheduler.load_state_dict(saved[1])
    yield host(drive_torch(params, optimizer, AFTER, scheduler=scheduler)[0])


def drive_optax(tx, params, state, steps, *kind):
    for step in steps:
        updates, state = tx.update(values(step, "jax", *kind), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def optax_state(make, whole=False, dtype="float32", shapes=SHAPES):
    tx, params = make(), values(-1, "jax", dtype, shapes)
    reached = drive_optax(tx, params, tx.init(params), BEFORE, dtype, shapes)
    tx, params, state = yield (tx if whole else None), *reached
    tx = tx or make()
    params, state = drive_optax(tx, params, state, AFTER, dtype, shapes)
    yield with_averages(params, eval_params(tx, params, state) if whole else params)


def optax_factory(factory):
    """The function itself is stored, as in a configuration."""
    factory = yield factory
    tx, params = factory(0.1), values(-1, "jax")
    yield host(drive_optax(tx, params, tx.init(params), BEFORE)[0])


def variables_weights(params, optimizer):
    trained = host(params)
    with optimizer.evaluating():
        return with_averages(trained, params)


def by_pairs(optimizer, dtype="float32", shapes=SHAPES, edit=no_edit):
    def advance(params, optimizer, steps):
        for step in steps:
            edit(optimizer, step)
            grads = gradients(step, shapes=shapes)
            optimizer.apply_gradients(zip(grads.values(), params.values(), strict=True))
        return params, optimizer

    loaded = yield advance(values(-1, dtype=dtype, shapes=shapes), optimizer, BEFORE)
    yield variables_weights(*advance(*loaded, AFTER))


def by_call(make, dtype="float32", shapes=SHAPES, edit=no_edit):
    def advance(params, optimizer, steps):
        for step in steps:
            edit(optimizer, step)
            optimizer(tuple(gradients(step, shapes=shapes).values()))
        return params, optimizer

    params = values(-1, dtype=dtype, shapes=shapes)
    loaded = yield advance(params, make(list(params.values())), BEFORE)
    yield variables_weights(*advance(*loaded, AFTER))


def by_index(optimizer, dtype="float32", shapes=SHAPES, edit=no_edit, seed=None):
    def advance(params, optimizer, states, steps):
        for step in steps:
            edit(optimizer, step)
            grads = gradients(step, shapes=shapes)
            for index, name in enumerate(params):
                optimizer.update_multi_precision(index, params[name], grads[name], states[index])
        return params, optimizer, states

    params = values(-1, dtype=dtype, shapes=shapes)
    states = [optimizer.create_state_multi_precision(*pair) for pair in enumerate(params.values())]
    if seed is not None:  # the upgrade step for a run in which all weights had one
        for state in states:
            state.core["slots"][""]["rounding-seed"][...] = seed
    loaded = yield advance(params, optimizer, states, BEFORE)
    yield host(advance(*loaded, AFTER)[0])


def by_function(make, dtype="float32", whole=True, shapes=SHAPES):
    def advance(optimizer, params, state, steps):
        for step in steps:
            grads = [*values(step, shapes=shapes).values()]
            params, state = optimizer.get_function()(params, grads, state)
        return (optimizer if whole else None), params, state

    params = [*values(-1, dtype=dtype, shapes=shapes).values()]
    optimizer = make().init(params)
    optimizer, params, state = yield advance(optimizer, params, optimizer.state, BEFORE)
    optimizer = optimizer or make().init(params)
    _, params, state = advance(optimizer, params, state, AFTER)
    both = params, optimizer.eval_params(params, state)
    yield with_averages(*(dict(zip(shapes, weights, strict=True)) for weights in both))


def drive_keras(model, steps, edit=no_edit):
    for step in steps:
        edit(model.optimizer, step)
        variables = model.trainable_variables
        grads = [jnp.sin(jnp.arange(step, step + np.prod(v.shape))) for v in variables]
        grads = [g.reshape(v.shape) for g, v in zip(grads, variables, strict=True)]
        skipped = step == 0
        model.optimizer.apply(grads[skipped:], variables[skipped:])
    return model


def compiled(optimizer, inputs=3, units=2, dtype=None):
    layers = [
        keras.layers.Dense(size, name=name, kernel_initializer="ones", dtype=dtype)
        for name, size in {"z": units, "a": 2}.items()
    ]
    model = keras.Sequential([keras.Input((inputs,)), *layers], name="model")
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, "mse")
    optimizer.build(model.trainable_variables)
    return model


def weights_of(model):
    def read():
        return {str(i): v.numpy() for i, v in enumerate(model.trainable_variables)}

    trained = read()
    if hasattr(model.optimizer, "eval"):  # only what `wrap` returns has it
        model.optimizer.eval()
    return with_averages(trained, read())


def keras_model(optimizer, edit=no_edit, **layers):
    loaded = yield drive_keras(compiled(optimizer, **layers), BEFORE, edit)
    yield weights_of(drive_keras(loaded, AFTER, edit))


def keras_with_code(wrap, opt):
    path = yield Writer(drive_keras(compiled(wrap(opt)), BEFORE).save)
    loaded = keras.saving.load_model(path, custom_objects={"xpoptim": opt})
    yield weights_of(drive_keras(loaded, AFTER))


def keras_weights(make):
    path = yield Writer(drive_keras(compiled(make()), BEFORE).save_weights)
    model = compiled(make())
    model.load_weights(path)
    yield weights_of(drive_keras(model, AFTER))
