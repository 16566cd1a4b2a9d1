"""Each dialect's schedules against the framework's own, on the host, traced, and from a file."""

import inspect

import jax
import keras
import numpy as np
import optax
import pytest
import torch

import xpoptim as xo

STEPS = np.arange(60)
CYCLE = {"init_value": 0.0, "peak_value": 0.5, "warmup_steps": 4, "decay_steps": 15}
OPTAX = [
    ("constant_schedule", 0.3),
    ("polynomial_schedule", 1.0, 0.1, 2.5, 30, 7),
    ("polynomial_schedule", 1.0, 0.1, 2, 0),
    ("linear_schedule", 0.0, 0.4, 20, -3),
    ("exponential_decay", 0.5, 7, 0.6, 5, True, 0.1),
    ("exponential_decay", 0.5, 7, 1.5, 0, False, 2.0),
    ("exponential_decay", 0.5, 7, 0.5, 4, False, 0.9),
    ("exponential_decay", 0.5, 7, 0.0),
    ("cosine_decay_schedule", 0.5, 40, 0.1, 1.7),
    ("piecewise_constant_schedule", 0.5, {30: 0.1, 0: 2.0, 10: 0.5}),
    ("piecewise_constant_schedule", 0.5),
    ("piecewise_interpolate_schedule", "cosine", 0.5, {0: 2.0, 10: 0.5, 33: 3.0}),
    ("piecewise_interpolate_schedule", "linear", 0.5),
    ("linear_onecycle_schedule", 47, 0.5),
    ("linear_onecycle_schedule", 2, 0.5),
    ("cosine_onecycle_schedule", 47, 0.5, 0.2, 10.0, 100.0),
    ("warmup_constant_schedule", 0.1, 0.5, 9),
    ("warmup_cosine_decay_schedule", 0.1, 0.5, 9, 50, 0.02, 2.0),
    ("warmup_cosine_decay_schedule", 0.1, 0.5, 0, 50),
    ("warmup_exponential_decay_schedule", 0.1, 0.5, 9, 6, 0.7, 3, True, 0.1),
    ("sgdr_schedule", [CYCLE, CYCLE | {"peak_value": 0.2, "decay_steps": 25}]),
    ("join_schedules", [xo.schedules.linear(n, 0.0, 30) for n in range(4)], [20, 10, 40]),
]
KERAS = [
    ("CosineDecay", 0.5, 40, 0.1),
    ("CosineDecay", 0.1, 30, 0.1, "", 0.5, 8),
    ("CosineDecayRestarts", 0.5, 9, 2.0, 0.7, 0.1),
    ("CosineDecayRestarts", 0.5, 16, 1.0),
    ("ExponentialDecay", 0.5, 7, 0.6, True),
    ("InverseTimeDecay", 0.5, 7, 0.6),
    ("InverseTimeDecay", 0.5, 7, 0.6, True),
    ("PiecewiseConstantDecay", [10, 20.5], [0.5, 0.2, 0.1]),
    ("PolynomialDecay", 0.5, 40, 0.01, 2.0),
    ("PolynomialDecay", 0.5, 13, 0.01, 0.5, True),
]
TORCH = {
    "StepLR": lambda s, opt: s.StepLR(opt, 7, 0.5),
    "MultiStepLR": lambda s, opt: s.MultiStepLR(opt, [30, 10, 10, 0], 0.5),
    "ConstantLR": lambda s, opt: s.ConstantLR(opt),
    "LinearLR": lambda s, opt: s.LinearLR(opt, 0.2, 0.9, 20),
    "ExponentialLR": lambda s, opt: s.ExponentialLR(opt, 0.9),
    "PolynomialLR": lambda s, opt: s.PolynomialLR(opt, 40, 2.0),
    "LambdaLR": lambda s, opt: s.LambdaLR(opt, xo.schedules.inverse_sqrt(1.0, 4)),
    "CosineAnnealingLR": lambda s, opt: s.CosineAnnealingLR(opt, 17, 0.01),
    "CosineAnnealingWarmRestarts": lambda s, opt: s.CosineAnnealingWarmRestarts(opt, 6, 2, 0.01),
    "CyclicLR": lambda s, opt: s.CyclicLR(opt, 0.01, 0.2, 6),
    "CyclicLR halving": lambda s, opt: s.CyclicLR(opt, 0.01, 0.2, 6, 9, "triangular2"),
    "CyclicLR fading": lambda s, opt: s.CyclicLR(opt, 0.01, 0.2, 6, 9, "exp_range", 0.95),
    "OneCycleLR": lambda s, opt: s.OneCycleLR(opt, 0.2, 60),
    "OneCycleLR in three": lambda s, opt: s.OneCycleLR(
        opt, 0.2, None, 6, 10, 0.27, "linear", three_phase=True
    ),
    "OneCycleLR from the top": lambda s, opt: s.OneCycleLR(opt, 0.2, 60, pct_start=0.0),
    "OneCycleLR at once": lambda s, opt: s.OneCycleLR(
        opt, 0.2, 60, pct_start=0.028, three_phase=True
    ),
    "SequentialLR": lambda s, opt: s.SequentialLR(
        opt, [s.LinearLR(opt, 0.1, 1.0, 8), s.CosineAnnealingLR(opt, 52)], [8]
    ),
    "ChainedScheduler": lambda s, opt: s.ChainedScheduler(
        [s.LinearLR(opt, 0.1, 1.0, 8), s.StepLR(opt, 20)]
    ),
}
DIALECTS = [
    (xo.like.optax.schedules, optax.schedules, [case[0] for case in OPTAX]),
    (xo.like.keras.schedules, keras.optimizers.schedules, [case[0] for case in KERAS]),
    (xo.like.torch.lr_scheduler, torch.optim.lr_scheduler, [key.split()[0] for key in TORCH]),
]


def reloaded(opt, folder):
    w = np.zeros(1)
    xo.save(folder / "run", opt, w, opt.init(w))
    return xo.load(folder / "run")[0]


def assert_follows(schedule, expected, tolerance):
    np.testing.assert_allclose(list(map(schedule, STEPS)), expected, tolerance, 1e-12)
    np.testing.assert_allclose(jax.jit(jax.vmap(schedule))(STEPS), expected, tolerance, 1e-12)


@pytest.mark.parametrize("case", OPTAX, ids=lambda case: case[0])
def test_optax(case, x64, tmp_path):
    name, *arguments = case
    expected = jax.jit(jax.vmap(getattr(optax, name)(*arguments)))(STEPS)
    opt = xo.like.optax.sgd(getattr(xo.like.optax, name)(*arguments))
    assert_follows(reloaded(opt, tmp_path).lr, expected, 1e-9)


@pytest.mark.parametrize("case", KERAS, ids=lambda case: case[0])
def test_keras(case, tmp_path):
    name, *arguments = case
    expected = list(map(jax.jit(getattr(keras.optimizers.schedules, name)(*arguments)), STEPS))
    opt = xo.like.keras.SGD(getattr(xo.like.keras.schedules, name)(*arguments))
    found = list(map(reloaded(opt, tmp_path).lr, STEPS))
    np.testing.assert_allclose(found, expected, 2e-6, 2e-7)  # Keras computes in float32


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("name", TORCH)
def test_torch(name, x64, tmp_path):
    native = torch.optim.Adam([torch.zeros(1, requires_grad=True)], 0.3)
    scheduler, shown = TORCH[name](torch.optim.lr_scheduler, native), []
    for _ in STEPS:
        shown.append((native.param_groups[0]["lr"], native.param_groups[0]["betas"][0]))
        scheduler.step()
    opt = reloaded(TORCH[name](xo.like.torch.lr_scheduler, xo.like.torch.Adam(0.3)), tmp_path)
    rates, momenta = np.transpose(shown)
    assert_follows(opt.lr, rates, 1e-9)
    assert_follows(xo.schedules.product([opt.beta1]), momenta, 1e-9)


def test_torch_s_schedulers_keep_each_group_s_rate_and_take_a_bare_one():
    s, opt = xo.like.torch.lr_scheduler, xo.Groups({"a": xo.SGD(1.0)}, default=xo.Adam(4.0))
    opt = s.SequentialLR(opt, [s.ConstantLR(opt, 0.5), s.ExponentialLR(opt, 0.25)], [2])
    assert [opt.members["a"].lr(step) for step in range(4)] == [0.5, 0.5, 1.0, 0.25]
    assert [opt.default.lr(step) for step in range(4)] == [2.0, 2.0, 4.0, 1.0]
    assert s.StepLR(2.0, 3, 0.5)(3) == 1.0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s: s.OneCycleLR(xo.Adagrad(), 0.1, 10), "cycle_momentum=False"),
        (lambda s: s.OneCycleLR(xo.SGD(), 0.1), "total_steps"),
        (lambda s: s.CyclicLR(xo.SGD(), 0.1, 0.2, mode="square"), "mode must be"),
        (lambda s: s.ChainedScheduler([s.CosineAnnealingLR(0.1, 5)]), "multiply the rate"),
        (lambda s: s.SequentialLR(xo.SGD(), [s.OneCycleLR(xo.SGD(), 0.1, 9)], []), "only its rate"),
    ],
)
def test_what_a_torch_scheduler_cannot_do_raises(make, message):
    with pytest.raises(ValueError, match=message):
        make(xo.like.torch.lr_scheduler)


@pytest.mark.parametrize(("ours", "theirs", "tested"), DIALECTS, ids=["optax", "keras", "torch"])
def test_every_schedule_is_tested_and_has_the_framework_s_defaults(ours, theirs, tested):
    assert set(tested) == set(ours.__all__)
    for name in ours.__all__:
        found, expected = (inspect.signature(getattr(x, name)).parameters for x in (ours, theirs))
        assert list(found) == [key for key in expected if key in found], name
        assert all(found[key].default == expected[key].default for key in found), name
