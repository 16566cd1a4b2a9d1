"""Schedules against optax and torch, on every kind of step."""

import math
import pickle

import jax
import numpy as np
import optax
import pytest
import torch
from support import host, on

import xpoptim as xo
from xpoptim import schedules as s
from xpoptim._compat.jax import enable_x64

STEPS = np.arange(45)


def by_torch(make):
    opt = torch.optim.SGD([torch.ones(1)], lr=0.5)
    scheduler, values = make(opt), []
    for _ in STEPS:
        values.append(opt.param_groups[0]["lr"])
        opt.step()
        scheduler.step()
    return values.__getitem__


CASES = [
    (s.constant(0.3), lambda n: 0.3),
    (s.linear(0.5, 0.1, 20), optax.linear_schedule(0.5, 0.1, 20)),
    (s.polynomial(0.5, 0.1, 2.5, 20), optax.polynomial_schedule(0.5, 0.1, 2.5, 20)),
    (s.cosine(0.5, 20, end=0.05), optax.cosine_decay_schedule(0.5, 20, 0.1)),
    (s.exponential(0.5, 7, 0.3), optax.exponential_decay(0.5, 7, 0.3)),
    (s.exponential(0.5, 7, 0.3, staircase=True), lambda n: 0.5 * 0.3 ** (n // 7)),
    (s.inverse_sqrt(0.5, 4), lambda n: 0.5 if n < 4 else 1 / math.sqrt(n)),
    (s.piecewise([1, 0.5, 0.1], [3, 9]), optax.piecewise_constant_schedule(1.0, {3: 0.5, 9: 0.2})),
    (s.table([0.3, 0.1, 0.2]), lambda n: [0.3, 0.1, 0.2][min(n, 2)]),
    (s.one_cycle(0.5, 40), optax.cosine_onecycle_schedule(40, 0.5)),
    (s.warmup(s.cosine(0.5, 25), 5), optax.warmup_cosine_decay_schedule(0.0, 0.5, 5, 30)),
    (s.warmup(0.5, 0), lambda n: 0.5),
    (
        s.warmup_stable_decay(0.5, 30, warmup_steps=5, decay_steps=10, end=0.1),
        lambda n: np.interp(n, [0, 5, 20, 30], [0, 0.5, 0.5, 0.1]),
    ),
    (s.join([0.1, s.linear(1, 0, 10)], [5]), lambda n: 0.1 if n < 5 else max(0, 1.5 - n / 10)),
    *(
        (
            s.cosine_restarts(0.5, 3, end=0.1, growth=k),
            by_torch(
                lambda o, k=k: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(o, 3, k, 0.1)
            ),
        )
        for k in (1, 2, 3)
    ),
]


@pytest.mark.parametrize(("schedule", "reference"), CASES, ids=[repr(case[0]) for case in CASES])
def test_values(schedule, reference):
    with enable_x64(True):
        expected = [float(reference(int(step))) for step in STEPS]
    close = {"rtol": 1e-12, "atol": 1e-15}
    np.testing.assert_allclose([schedule(int(step)) for step in STEPS], expected, **close)
    for backend in ("numpy", "torch", "strict:device1"):
        found = [host(schedule(on(backend, step, "int32"))) for step in STEPS]
        np.testing.assert_allclose(found, expected, **close)
    np.testing.assert_allclose(jax.jit(jax.vmap(schedule))(STEPS), expected, rtol=1e-5, atol=1e-7)
    assert pickle.loads(pickle.dumps(schedule)) == schedule


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.linear(1, 0, 0), "steps must be positive"),
        (lambda: s.warmup(1, -1), "must not be negative"),
        (lambda: s.cosine("1", 5), "start must be a number"),
        (lambda: s.constant(math.nan), "NaN"),
        (lambda: s.table([]), "empty"),
        (lambda: s.piecewise([1, 2], [3, 4]), "found 2"),
        (lambda: s.join([1, 2, 3], [4, 4]), "must increase"),
        (lambda: s.one_cycle(1, 5, rise=1), "rise"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax", "strict"])
def test_a_function_gets_the_completed_steps(backend):
    seen = []
    opt, w = xo.SGD(lambda step: seen.append(step) or 1 / (3 + step)), on(backend, [0.0], "float32")
    state = opt.init(w)
    seen.clear()
    for _ in range(3):
        w, state = opt.step(w, on(backend, [-1.0], "float32"), state, inplace=True)
    assert [(int(step), step.shape) for step in seen] == [(0, ()), (1, ()), (2, ())]
    assert host(w) == pytest.approx(1 / 3 + 1 / 4 + 1 / 5)


def test_a_function_written_for_one_backend():
    opt, w = xo.SGD(lambda step: torch.cos(step.float()) / 4), torch.ones(1)
    assert opt.step(w, w, opt.init(w))[0] == 0.75


def test_a_traced_peak():
    def final(peak):
        opt, w = xo.SGD(s.warmup(s.cosine(peak, 10), 0)), jax.numpy.ones(())
        return opt.step(w, w, opt.init(w))[0]

    assert jax.grad(final)(0.3) == pytest.approx(-1)


@pytest.mark.parametrize(
    "make",
    [
        s.constant,
        lambda lr: s.table([lr, 0.1]),
        lambda lr: s.piecewise([lr, 0.1], [3]),
        lambda lr: s.warmup(lr, 2, start=lr),
        lambda lr: s.join([lambda step: lr, 0.1], [3]),
    ],
)
def test_a_learned_rate_in_any_schedule(make):
    def final(lr, w):
        opt = xo.SGD(make(lr))
        return opt.step(w, w, opt.init(w))[0]

    lr = torch.tensor(0.5, requires_grad=True)
    final(lr, torch.tensor(3.0)).backward()
    assert lr.grad == -3
    assert jax.jit(jax.grad(lambda lr: final(lr, jax.numpy.float32(3))))(0.5) == -3


def test_a_joined_function_is_called_only_in_its_turn_and_does_not_overflow():
    joined = s.join([lambda step: [1, 2][step], lambda step: step * step], [2])
    assert [joined(step) for step in (0, 1, 2, 100_002)] == [1, 2, 0, 1e10]


def test_a_period_that_is_no_whole_number_of_steps():
    stairs = s.exponential(1.0, 2.5, 0.5, staircase=True)
    assert [stairs(step) for step in range(11)] == [0.5 ** (step // 2.5) for step in range(11)]
    # The cycles begin at 0, 3, 7.5 and 14.25.
    expected = (1 + math.cos(math.pi * 6.5 / 6.75)) / 2
    assert s.cosine_restarts(1.0, 3, growth=1.5)(14) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.cosine(1000, 1e-3), "at least 1"),
        (lambda: s.exponential(0.1, 0.96, 1000), "at least 1"),
        (lambda: s.piecewise({10: 0.1, 20: 0.01}, [10]), "values must be a list"),
        (lambda: s.piecewise([0.1, 0.01], 10), "boundaries must be a list"),
        (lambda: s.polynomial(1, 0, -1, 10), "power"),
        (lambda: s.cosine(1, 10)(np.arange(3)), "one number"),
    ],
)
def test_arguments_that_were_mixed_up(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_numpy_value_beside_a_step_of_another_library():
    for schedule in (s.constant(np.array(2.0)), s.table([1.0, np.array(2.0)])):
        assert schedule(torch.tensor(1)) == 2


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_a_function_may_count_tokens_past_int32(backend):
    opt, w = xo.SGD(lambda step: step * 4096 / 1e10), on(backend, [0.0], "float32")
    state = opt.init(w)
    state["step"] = state["step"] + 1_100_000
    assert host(opt.step(w, w + 1, state)[0]) == pytest.approx(-0.45056)
