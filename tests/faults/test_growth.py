"""Work and memory follow the size of a step. These count what is done, and time nothing."""

import fnmatch
import gc
import itertools
import random
import weakref

import jax
import numpy as np
import pytest
import torch
from support import host, on

import xpoptim as xo
from xpoptim._compose import patterns as _patterns
from xpoptim._engine import memory, plan
from xpoptim._state import model
from xpoptim.adapters import tensorlayer
from xpoptim.adapters import torch as optim


@pytest.fixture
def counted(monkeypatch):
    def count(owner, name):
        calls, function = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or function(*args))
        return calls

    return count


def layers(size, prefix="l"):
    return {f"{prefix}{i}.w": np.ones(3 + i % 2, "float32") for i in range(size)}


def halves(names, steps):
    chance = random.Random(0).random
    return [{name: chance() < 0.5 for name in names} for _ in range(steps)]


def driver(host_name, opt, params):
    """Return a function that takes gradients by name, and returns the parameters."""
    if host_name == "adapters.torch":
        optimizer = optim.wrap(opt, params)
    elif host_name == "apply_gradients":
        optimizer = tensorlayer.wrap(opt)
    else:
        run = [params, opt.init(params)]

    def step(grads):
        if host_name == "adapters.torch":
            for name, grad in grads.items():
                params[name].grad = grad
            optimizer.step()
        elif host_name == "apply_gradients":
            optimizer.apply_gradients(zip(grads.values(), params.values(), strict=True))
        else:
            run[:] = opt.step(run[0], grads, run[1], inplace=True)
            return run[0]
        return params

    return step


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("way", ["numpy", "torch", "jax", "adapters.torch", "apply_gradients"])
def test_new_experts_on_every_step_validate_nothing_again(way, clip, counted):
    backend = {"adapters.torch": "torch", "apply_gradients": "numpy"}.get(way, way)
    opt, start = xo.Adam(0.125, eps=0.0), layers(40)
    step = driver(way, xo.Clipped(opt, 1e6) if clip else opt, on(backend, start))
    patterns = [dict.fromkeys(start, True), *halves(start, 12)]
    for number, pattern in enumerate(patterns):
        if number == 1:
            validated = counted(plan, "checked_leaf")
        params = step(on(backend, {n: x if pattern[n] else None for n, x in start.items()}))
    assert not validated
    for name, found in host(params).items():  # under a steady gradient, Adam steps by its rate
        assert found == pytest.approx(1 - 0.125 * sum(p[name] for p in patterns), abs=1e-5)


def test_new_experts_on_every_step_compile_nothing_on_jax():
    compiled, start = [], layers(80)
    step = driver("jax", xo.Adam(), on("jax", start))

    def listen(event, *args, **kwargs):
        compiled.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for number, pattern in enumerate(halves(start, 10)):
            if number == 4:
                assert compiled
                compiled.clear()
            step(on("jax", {name: x if pattern[name] else None for name, x in start.items()}))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled == []


def test_choices_that_never_come_again_are_not_kept():
    start = layers(60)
    step = driver("numpy", xo.SGD(), layers(60))

    def kept():
        gc.collect()
        return sum(type(x) is plan.Selection for x in gc.get_objects())

    before = kept()
    for pattern in halves(start, 50):
        step({name: x if pattern[name] else None for name, x in start.items()})
    assert kept() - before <= 5


def test_a_gradient_that_changes_its_layout_is_validated_again():
    opt, params = xo.SGD(1.0), {"a": np.zeros((2, 2)), "b": np.zeros((2, 2))}
    state, grad = opt.init(params), np.array([[1.0, 2.0], [3.0, 4.0]])
    for grads in ({"a": grad, "b": grad}, {"a": None, "b": grad.T}, {"a": grad, "b": None}):
        opt.step(params, grads, state, inplace=True)
    np.testing.assert_equal(params, {"a": -2 * grad, "b": -grad - grad.T})
    with pytest.raises(ValueError, match="'a' has shape"):
        opt.step(params, {"a": grad[0], "b": None}, state, inplace=True)


def test_a_call_for_each_of_many_layers_stays_planned(counted):
    opt = xo.Adam()
    runs = [(p, layers(2, f"{i}."), opt.init(p)) for i in range(300) for p in [layers(2, f"{i}.")]]
    validated = counted(plan, "checked_leaf")
    for run in runs * 3:
        opt.step(*run, inplace=True)
    assert len(validated) <= 2 * 300


def test_a_nested_member_is_not_hashed_for_each_parameter(counted):
    inner, params = xo.Groups({name: xo.SGD(1.0) for name in layers(50)}), layers(50)
    opt = xo.Groups({"l*": xo.Clipped(inner, 1e6)})
    hashed = counted(xo.Optimizer, "__hash__")
    assert opt.step(params, params, opt.init(params))[0]["l7.w"].tolist() == [0] * 4
    assert hashed == []


@pytest.mark.parametrize("spelling", ["{}.w", "{}.*", "*{}.w"])
def test_a_pattern_is_tried_on_the_names_that_may_match(spelling, counted):
    params, tried = layers(200), counted(_patterns, "fnmatchcase")
    opt = xo.Groups({spelling.format(f"l{i}"): xo.SGD(i) for i in range(200)})
    assert opt.step(params, params, opt.init(params))[0]["l150.w"][0] == -149
    assert len(tried) <= 200


def test_patterns_match_as_fnmatch_does():
    words = ["".join(x) for n in range(4) for x in itertools.product("a*?[]!", repeat=n)]
    patterns = (*words, "[[]a]", "a[*]", "[!]]a", "[]a]a", "[a-c]a", "[?][*]", "*[!a]", "[[]*")
    expected = [[i for i, p in enumerate(patterns) if fnmatch.fnmatchcase(w, p)] for w in words]
    assert _patterns.matches(patterns, tuple(words)) == expected


def test_none_for_a_branch_looks_at_each_name_a_few_times(counted):
    params, walked = [layers(2) for _ in range(100)], counted(model, "_ancestors")
    new = xo.SGD(1.0).step(params, [None] * 99 + [layers(2)], xo.SGD().init(params))[0]
    assert [new[i]["l0.w"][0] for i in (0, 98, 99)] == [1, 1, 0]
    assert len(walked) <= 2 * 200


def test_interleaved_views_are_not_compared_in_pairs(counted):
    table, compared = np.zeros((6, 100)), counted(memory, "_ghost")
    views = [table[rows, i] for rows in (slice(3), slice(3, 6)) for i in range(100)]
    xo.SGD(1.0).step(views, [np.ones(3)] * 200, xo.SGD().init(views), inplace=True)
    assert (table == -1).all()
    assert compared == []


def test_views_are_refused_exactly_when_they_share_memory():
    rng, base, verdicts = random.Random(0), np.zeros((6, 8)), set()

    def view():
        cuts = (
            slice(rng.randrange(n), rng.randrange(n) + 1, rng.choice([1, 2, 3])) for n in (6, 8)
        )
        return rng.choice([base, base[::-1], base[:, ::-1], base.reshape(8, 6)])[tuple(cuts)]

    for _ in range(400):
        views = [view() for _ in range(4)]
        run = (views, [np.ones(x.shape) for x in views], xo.SGD().init(views))
        verdicts.add(shared := any(np.shares_memory(*x) for x in itertools.combinations(views, 2)))
        if shared:
            with pytest.raises(ValueError, match="share memory"):
                xo.SGD().step(*run, inplace=True)
        else:
            xo.SGD().step(*run, inplace=True)
    assert verdicts == {False, True}


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_no_cache_keeps_an_array_that_was_a_static_field(make):
    class Masked(xo.Rule):
        mask: object

        def update(self, xp, param, grad, t):
            return -grad * self.mask, {}

    w, references = make(3), []
    for i in range(5):
        opt = Masked(mask=make(3) * i)
        assert opt.step(w, w, opt.init(w))[0].tolist() == [1 - i] * 3
        references.append(weakref.ref(opt.mask))
    del opt
    gc.collect()
    assert [reference() for reference in references] == [None] * 5
