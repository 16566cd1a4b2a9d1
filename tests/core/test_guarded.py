"""`Guarded` against optax's `apply_if_finite`, and against the run without the bad batches."""

import jax
import keras
import numpy as np
import optax
import pytest
import torch
from support import displacement_error, host, on, problem, train

import xpoptim as xo
from xpoptim.adapters import keras as in_keras
from xpoptim.adapters import optax as in_optax
from xpoptim.adapters import tensorlayer
from xpoptim.adapters import torch as optim

FALLING = xo.schedules.linear(0.1, 0.01, 12)
INNER = {
    "Clipped": xo.Clipped(xo.AdamW(FALLING), 1.0),
    "Prodigy": xo.Prodigy(d0=0.01),
    "wrappers": xo.EMA(xo.Accumulate(xo.Lookahead(xo.LAMB(FALLING), 2), 2), 0.9),
    "SOAP": xo.Groups({"b": xo.SGD(0.1)}, default=xo.SOAP(eps=0.1, precondition_frequency=3)),
}
START, GOOD = problem(steps=12)


def spoiled():
    """Return the good gradients, with a NaN, an infinity and a spike among them."""
    grads = list(GOOD)
    for position, bad in ((0, np.nan), (4, -np.inf), (10, 1e4)):
        grads.insert(position, {"w": GOOD[0]["w"], "b": np.append(GOOD[0]["b"][1:], bad)})
    return grads


def without_history(state):
    slots = {
        n: {k: x for k, x in own.items() if "guard" not in k} for n, own in state["slots"].items()
    }
    return host(state | {"slots": slots})


@pytest.mark.parametrize("name", INNER)
@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_equals_the_run_without_the_bad_batches(name, backend, path, inplace):
    opt = xo.Guarded(INNER[name], window=6)
    params, state = train(opt, backend, START, spoiled(), inplace=inplace)
    expected, expected_state = train(INNER[name], backend, START, GOOD)
    assert displacement_error(START, params, expected) < 1e-12
    jax.tree.map(np.testing.assert_allclose, without_history(state), host(expected_state))
    assert xo.stats(opt, state) == {"skipped": 3}


@pytest.mark.parametrize("name", INNER)
def test_under_jit(name, x64):
    opt, params = xo.Guarded(INNER[name], window=6), on("jax", START)
    state, step = opt.init(params), jax.jit(opt.step)
    for grad in spoiled():
        params, state = step(params, grad, state)
    assert displacement_error(START, params, train(INNER[name], "numpy", START, GOOD)[0]) < 1e-9
    assert (state["step"], xo.stats(opt, state)) == (12, {"skipped": 3})


def test_gives_up_after_its_patience_as_optax_does(x64):
    theirs, opt = (
        optax.apply_if_finite(optax.sgd(1.0), 2),
        xo.Guarded(xo.SGD(1.0), spike=None, patience=2),
    )
    w = expected = np.zeros(2)
    state, their_state = opt.init(w), theirs.init(w)
    for first in [1, np.inf, np.inf, 2, np.inf, np.inf, np.inf, np.inf]:
        grad = np.array([first, 1.0])
        w, state = opt.step(w, grad, state)
        change, their_state = theirs.update(grad, their_state)
        np.testing.assert_array_equal(w, expected := expected + change)
    assert (w[1], xo.stats(opt, state)["skipped"]) == (-4, 4)


@pytest.mark.parametrize(
    ("norms", "skipped"),
    [
        ([1, 3, 1, 3, 4.9], 0),  # the mean is 2, and the deviation 1
        ([1, 3, 1, 3, 5.1], 1),
        ([1, 3, 1, 99], 0),  # the window is not full yet
        ([99, 1, 3, 1, 3, 9, 9, 4], 2),  # neither the first nor a skipped one counts
        ([0.1] * 9, 0),
        ([1e30, 3e30, 1e30, 3e30, 6e30], 1),
        ([1, 1, 1, 1, *[9] * 8], 3),  # a new level is taken after the patience, and soon is usual
    ],
)
def test_what_a_spike_is(norms, skipped):
    opt = xo.Guarded(xo.SGD(), spike=3, window=4, patience=3)
    state = train(opt, "numpy", np.zeros(1), [np.array([-float(x)]) for x in norms], "float32")[1]
    assert xo.stats(opt, state) == {"skipped": skipped}


def test_takes_one_norm_with_clipped(monkeypatch):
    from xpoptim._engine.norms import Norms

    calls, norm = [], Norms.norm
    monkeypatch.setattr(Norms, "norm", lambda *args: calls.append(1) or norm(*args))
    train(xo.Guarded(INNER["Clipped"]), "numpy", START, GOOD[:3])
    assert len(calls) == 3


def in_torch(opt, grads):
    params = on("torch", START)
    optimizer = optim.wrap(opt, params)
    for grad in grads:
        saved, optimizer = optimizer.state_dict(), optim.wrap(opt, params)
        optimizer.load_state_dict(saved)
        for name, x in params.items():
            x.grad = torch.tensor(grad[name])
        optimizer.step()
    return params, optimizer.stats()


def test_stats_of_two_torch_models_with_the_same_names():
    models = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
    groups = [{"params": model.named_parameters()} for model in models]
    optimizer = optim.wrap(xo.Guarded(xo.Monitored(xo.SGD(0.1))), groups)
    for values in ([3.0, 4.0], [np.nan, 4.0]):
        for model, value in zip(models, values, strict=True):
            model.weight.grad = torch.full((1, 1), value)
        optimizer.step()
    assert optimizer.stats()["skipped"] == 1
    assert optimizer.stats()["grad_norm"] == {"weight": 3.0, "weight (number 1)": 4.0}


def in_a_chain(opt, grads):
    chain, params = optax.chain(optax.identity(), in_optax.wrap(opt)), on("jax", START)
    state, update = chain.init(params), jax.jit(chain.update)
    for grad in grads:
        changes, state = update(on("jax", grad), state, params)
        params = optax.apply_updates(params, changes)
    return params, in_optax.stats(opt, params, state)


def by_pairs(opt, grads):
    params, optimizer = on("numpy", START), tensorlayer.wrap(opt)
    for grad in grads:
        optimizer.apply_gradients([(grad[name], x) for name, x in params.items()])
        saved, optimizer = optimizer.state_dict(params), tensorlayer.wrap(opt)
        optimizer.load_state_dict(params, saved)
    return params, optimizer.stats(params)


def by_keras(opt, grads):
    variables = [keras.Variable(x, name=name, dtype="float64") for name, x in START.items()]
    optimizer = in_keras.wrap(opt)
    for grad in grads:
        optimizer.apply([jax.numpy.array(grad[x.name]) for x in variables], variables)
    return {x.name: x.numpy() for x in variables}, optimizer.stats()


def through_files(opt, grads, folder):
    params, state = START, opt.init(START)
    for grad in grads:
        xo.save(folder / "run", opt, *opt.step(params, grad, state))
        opt, params, state = xo.load(folder / "run")
    return params, xo.stats(opt, state)


@pytest.mark.parametrize("run", [in_torch, in_a_chain, by_pairs, by_keras, through_files])
def test_every_host_keeps_the_history_and_the_statistics(run, x64, tmp_path):
    opt = xo.Guarded(xo.Monitored(INNER["Clipped"]), window=6)
    params, found = run(opt, spoiled(), *[tmp_path] * (run is through_files))
    assert (
        displacement_error(START, params, train(INNER["Clipped"], "numpy", START, GOOD)[0]) < 1e-6
    )
    assert found["skipped"] == 3
    assert found["grad_norm"] == pytest.approx({k: np.linalg.norm(x) for k, x in GOOD[-1].items()})


@pytest.mark.parametrize("wrapper", [xo.Guarded, xo.EMA, xo.Monitored])
def test_a_running_optimizer_can_be_wrapped(wrapper):
    inner, (first, later) = xo.AdamW(0.1), (GOOD[:5], GOOD[5:])
    expected, opt = train(inner, "numpy", START, GOOD)[0], wrapper(inner)
    params, state = train(inner, "torch", START, first)
    tensors = on("torch", host(params))
    old = optim.wrap(inner, tensors, state=state)
    new = optim.wrap(opt, tensors)
    new.load_state_dict(old.state_dict())
    state = opt.init(params, state=state)
    for grad in later:
        params, state = opt.step(params, on("torch", grad), state)
        for name, x in tensors.items():
            x.grad = torch.tensor(grad[name])
        new.step()
    assert max(displacement_error(START, x, expected) for x in (params, tensors)) < 1e-12


def test_a_new_window_keeps_the_latest_norms():
    opt = xo.Guarded(xo.SGD(), window=4)
    w, state = train(opt, "numpy", np.zeros(1), [np.array([x]) for x in (1.0, 2.0, np.nan, 3.0)])
    state = opt.replace(window=2).init(w, state=state)
    assert state["slots"][""]["guard-norms"].tolist() == [2, 3]
    assert xo.stats(opt, state) == {"skipped": 1}
    assert xo.SGD().init(w, state=state)["slots"] == {"": {}}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: xo.Guarded(xo.SGD(), spike=0), "spike must be positive"),
        (lambda: xo.Guarded(xo.SGD(), window=1), "window must be an integer from 2"),
        (lambda: xo.Guarded(xo.SGD(), patience=1.5), "patience must be an integer"),
        (lambda: xo.Guarded(xo.EMA(xo.Guarded(xo.SGD()))), "only one verdict"),
        (lambda: xo.Accumulate(xo.Guarded(xo.SGD())), "must be outside Accumulate"),
        (lambda: xo.Groups(default=xo.EMA(xo.Guarded(xo.SGD()))), "put it outside"),
        (lambda: xo.Guarded(xo.SGD()).step(START, START, xo.SGD().init(START)), "no history"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_accumulate_around_a_state_of_the_core_goes_on_at_the_same_step():
    rule, w = xo.SGD(xo.schedules.linear(1.0, 0.0, 10), momentum=0.5), torch.zeros(())
    state = rule.init({"w": w})
    for _ in range(6):
        _, state = rule.step({"w": w}, {"w": torch.zeros(())}, state)
    optimizer, w.grad = optim.wrap(xo.Accumulate(rule, 4), {"w": w}, state=state), torch.ones(())
    moves = [(optimizer.step(), float(w))[1] for _ in range(4)]
    assert moves == pytest.approx([0, 0, 0, -0.4])


def test_accumulate_around_a_running_optimizer_goes_on_at_the_same_step():
    rule, w = xo.SGD(xo.schedules.linear(1.0, 0.0, 10), momentum=0.5), torch.zeros(())
    running = optim.wrap(rule, [w])
    w.grad = torch.zeros(())
    for _ in range(6):
        running.step()
    optimizer, w.grad = optim.wrap(xo.Accumulate(rule, 4), [w]), torch.ones(())
    optimizer.load_state_dict(running.state_dict())
    moves = [(optimizer.step(), float(w))[1] for _ in range(4)]
    assert moves == pytest.approx([0, 0, 0, -0.4])
