"""Any optimizer through `wrap`."""

import copy

import numpy as np
import pytest
import torch
from support import SignMomentum, displacement_error, host, on, problem
from torch.optim import lr_scheduler
from torch_support import assert_same, drive, error, network, snapshot, weights

import xpoptim as xo
import xpoptim.adapters.torch as optim


def in_a_torch_loop(opt, start, grads, rates=None):
    params = on("torch", start)
    optimizer = optim.wrap(opt, params.items())
    scheduler = rates and lr_scheduler.LambdaLR(optimizer, rates)
    for grad in grads:
        for name, param in params.items():
            param.grad = on("torch", grad[name])
        optimizer.step()
        if scheduler:
            scheduler.step()
    return params


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RMSprop", {"learning_rate": 0.01, "momentum": 0.5, "weight_decay": 0.1}),
        ("Adam", {"learning_rate": 0.01, "global_clipnorm": 2e-4}),
    ],
)
def test_keras_numbers(name, arguments, x64):
    import keras

    start, grads = problem(steps=10, scale=1e-4)
    floatx = keras.config.floatx()
    keras.config.set_floatx("float64")
    try:
        variables = {key: keras.Variable(x, dtype="float64") for key, x in start.items()}
        native = getattr(keras.optimizers, name)(**arguments)
        for step, grad in enumerate(grads):
            native.learning_rate = arguments["learning_rate"] * 0.9**step
            native.apply(list(on("jax", grad).values()), list(variables.values()))
    finally:
        keras.config.set_floatx(floatx)
    ours = in_a_torch_loop(
        getattr(xo.like.keras, name)(**arguments), start, grads, lambda s: 0.9**s
    )
    assert displacement_error(start, ours, {k: v.numpy() for k, v in variables.items()}) < 1e-9


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("adamw", {"weight_decay": 0.1, "mask": {"w": True, "b": False}}),
        (
            "lamb",
            {"weight_decay": 0.1, "mask": lambda p: {"w": p["w"].ndim > p["b"].ndim, "b": False}},
        ),
    ],
)
def test_optax_numbers(name, arguments, x64):
    import jax
    import optax

    start, grads = problem(steps=10, scale=1e-4)

    def schedule(step):
        return 0.1 / (1.0 + step.astype("float64"))

    native, params = getattr(optax, name)(schedule, **arguments), on("jax", start)
    state, update = native.init(params), jax.jit(native.update)
    for grad in grads:
        updates, state = update(on("jax", grad), state, params)
        params = optax.apply_updates(params, updates)
    ours = in_a_torch_loop(getattr(xo.like.optax, name)(schedule, **arguments), start, grads)
    assert displacement_error(start, ours, params) < 1e-9


def test_a_users_rule_under_a_scheduler(path):
    start, grads = problem(steps=10)
    expected = {}
    for name, w in start.items():
        m = 0
        for step, grad in enumerate(grads):
            m = 0.8 * m + 0.2 * grad[name]
            w = w - 0.1 * 0.9**step * np.sign(m)
        expected[name] = w
    ours = in_a_torch_loop(SignMomentum(0.1, beta=0.8), start, grads, lambda step: 0.9**step)
    assert displacement_error(start, ours, expected) < 1e-12


class Clashing(xo.Rule):
    """A rule whose slot has the name of torch's count, and that the tracer cannot follow."""

    def slots(self, xp, param):
        return {"step": xp.zeros_like(xp.cumulative_sum(param))}

    def update(self, xp, param, grad, t, step):
        return -(step + grad) / t, {"step": step + grad}


def test_a_slot_may_be_called_step():
    param = torch.zeros(2)
    param.grad = torch.ones(2)
    optimizer = optim.wrap(Clashing(), [param])
    for _ in range(3):
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert (param.tolist(), optimizer.state[param]["step"].item()) == ([-3, -3], 3)


def compare(ours, theirs, scheduler=None):
    """Train two networks, each with the optimizers that a function makes for it."""
    models = network(), network()
    for model, make in zip(models, (ours, theirs), strict=True):
        optimizer = make(model)
        drive(optimizer, model.parameters(), 6, scheduler and scheduler(optimizer))
    assert error(*(model.parameters() for model in (*models, network()))) < 1e-9


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)


def by_kind(model, **bias):
    params = list(model.parameters())
    return [{"params": params[::2]}, {"params": params[1::2], **bias}]


@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "SGD"])
def test_one_cycle_drives_the_momentum(name):
    compare(
        lambda model: optim.wrap(getattr(xo, name)(), model.parameters()),
        lambda model: getattr(torch.optim, name)(model.parameters()),
        one_cycle,
    )


def test_a_group_sets_any_field():
    bias = {"weight_decay": 0.3, "betas": (0.5, 0.6), "amsgrad": True, "tag": "bias"}
    compare(
        lambda model: optim.wrap(xo.Adam(weight_decay=None), by_kind(model, **bias)),
        lambda model: torch.optim.Adam(by_kind(model, **bias)),
    )


@pytest.mark.parametrize(
    "opt",
    [
        xo.Groups({"*.bias": xo.AdamW(0.1, weight_decay=0)}, default=xo.AdamW()),
        xo.Groups(by_ndim={1: xo.AdamW(0.1, weight_decay=0), 2: xo.AdamW()}),
        xo.Groups(lambda name, p: xo.AdamW(0.1, weight_decay=0) if p.ndim == 1 else xo.AdamW()),
    ],
)
def test_each_rule_of_groups_keeps_its_own_rate_under_a_scheduler(opt):
    compare(
        lambda model: optim.wrap(opt, model.named_parameters()),
        lambda model: torch.optim.AdamW(by_kind(model, lr=0.1, weight_decay=0)),
        lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.7),
    )


def test_positions_name_unnamed_parameters_across_splits_and_later_groups():
    opt = xo.Groups({"[13]": xo.SGD(0.1)}, default=xo.SGD(0.01))

    def ours(model):
        params = list(model.parameters())
        optimizer = optim.wrap(opt, params[:3])
        optimizer.add_param_group({"params": params[3]})
        return optimizer

    compare(ours, lambda model: torch.optim.SGD(by_kind(model, lr=0.1), lr=0.01))


def test_clipping_spans_all_groups():
    def theirs(model):
        optimizer = torch.optim.SGD(by_kind(model, lr=0.5), 0.1)

        def clip(*_):
            total = torch.nn.utils.get_total_norm([param.grad for param in model.parameters()])
            for param in model.parameters():
                param.grad /= total

        optimizer.register_step_pre_hook(clip)
        return optimizer

    compare(lambda model: optim.wrap(xo.Clipped(xo.SGD(0.1), 1.0), by_kind(model, lr=0.5)), theirs)


def test_frozen_parameters_rest_and_a_pattern_may_match_nothing():
    model = network()
    opt = xo.Groups({"0.*": None, "absent": xo.SGD()}, default=xo.Adam(), require_match=False)
    optimizer = optim.wrap(opt, model.named_parameters())
    drive(optimizer, model.parameters(), 2, one_cycle(optimizer))
    moved = [
        not torch.equal(*pair)
        for pair in zip(model.parameters(), network().parameters(), strict=True)
    ]
    assert (moved, len(optimizer.state)) == ([False, False, True, True], 2)
    optimizer.zero_grad()
    assert all(param.grad is None for param in model.parameters())


def test_patterns_without_names_are_refused():
    with pytest.raises(ValueError, match="named_parameters"):
        optim.wrap(xo.Groups({"*.bias": None}, default=xo.SGD()), weights())


def test_a_wrapper_shows_its_inner_rate_and_decays_once():
    opt = xo.LARS(weight_decay=0.1, inner=xo.SGD(0.5))
    ours, expected = weights(), weights()
    optimizer = optim.wrap(opt, ours)
    assert (optimizer.defaults["lr"], optimizer.defaults["weight_decay"]) == (0.5, 0.1)
    optimizer.param_groups[0].update(lr=0.25, weight_decay=0.2)
    drive(optimizer, ours, 1)
    with torch.no_grad():
        for w, param in zip(expected, ours, strict=True):
            u = param.grad + 0.2 * w
            w -= 0.25 * 1e-3 * w.norm() / u.norm() * u
    assert error(ours, expected, weights()) < 1e-9


SCHEDULED = xo.Adam(xo.schedules.linear(0.1, 0.0, steps=10), beta1=xo.schedules.table([0.5, 0.7]))


def test_a_schedule_counts_calls_and_shows_its_next_value():
    params = weights()
    optimizer = optim.wrap(SCHEDULED, params)
    optimizer.step()  # without gradients
    drive(optimizer, params, 2)
    (group,) = optimizer.param_groups
    assert (group["step"], optimizer.state[params[0]]["step"]) == (3, 2)
    assert (group["lr"], group["betas"]) == (pytest.approx(0.07), (0.7, 0.999))
    loaded = optim.wrap(SCHEDULED, params)
    loaded.load_state_dict(optimizer.state_dict())
    assert_same(snapshot(loaded), snapshot(optimizer))


def test_a_schedule_goes_on_from_torchs_own_checkpoint():
    def torchs(params):
        optimizer = torch.optim.Adam(params, 0.1)
        return optimizer, lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 10)

    params, unbroken = weights(), weights()
    (source, scheduler), (reference, its_scheduler) = torchs(params), torchs(unbroken)
    drive(source, params, 3, scheduler)
    optimizer = optim.wrap(xo.Adam(SCHEDULED.lr), params)
    optimizer.load_state_dict(source.state_dict())
    drive(optimizer, params, range(3, 6))
    assert error(params, drive(reference, unbroken, 6, its_scheduler), weights()) < 1e-9


@pytest.mark.parametrize("change", [{"lr": 0.5}, {"lr": 0.0}, {"betas": (0.9, 0.999)}])
def test_changing_a_scheduled_value_raises(change):
    params = weights()
    optimizer = optim.wrap(SCHEDULED, params)
    drive(optimizer, params, 1)
    optimizer.param_groups[0].update(change)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="its own schedule"):
        drive(optimizer, params, 1)
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("opt", [SCHEDULED, xo.Adam(weight_decay=0.1, decay_mode="unscaled")])
def test_distributed_checkpoints_prime_the_state_without_a_trace(opt):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    def primed(model):
        optimizer = optim.wrap(opt, model.parameters())
        assert len(get_optimizer_state_dict(model, optimizer)["state"]) == 4
        return optimizer

    compare(primed, lambda model: optim.wrap(opt, model.parameters()))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD"])
def test_switches_stay_out_of_the_groups(name):
    (ours,) = optim.wrap(getattr(xo.like.torch, name)(), weights()).param_groups
    (theirs,) = getattr(torch.optim, name)(weights()).param_groups
    assert {"lr", "weight_decay"} < ours.keys() <= theirs.keys()


@pytest.mark.parametrize(
    ("opt", "group", "message"),
    [
        (SignMomentum(), {"weight_decay": 0.1}, "SignMomentum has none"),
        (xo.Clipped(xo.SGD(), 1.0), {"max_norm": 2.0}, "max_norm"),
        (torch.optim.SGD, {}, "xpoptim optimizer"),
    ],
)
def test_what_cannot_be_honoured_raises(opt, group, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optim.wrap(opt, [{"params": weights(), **group}])


class Normalised(xo.Optimizer):
    """A method for the whole model: the n-th step has length lr / n."""

    lr: xo.Scalar = 1.0

    def init(self, params):
        return {"n": torch.tensor(0)}

    def step(self, params, grads, state, *, inplace=False):
        n = state["n"] + 1
        size = sum(grad.square().sum() for grad in grads.values()).sqrt()
        return {k: w - self.lr / n * grads[k] / size for k, w in params.items()}, {"n": n}


def test_a_method_for_the_whole_model():
    params = [torch.zeros(1), torch.zeros(1)]
    params[0].grad, params[1].grad = torch.tensor([3.0]), torch.tensor([4.0])
    optimizer = optim.wrap(Normalised(), params)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 4.0
    loaded = optim.wrap(Normalised(), params)
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    loaded.step()
    optim.wrap(Normalised(), params, state={"n": torch.tensor(3)}).step()
    assert host(params) == [pytest.approx(-x * (1 + 4 / 2 + 1 / 4)) for x in (0.6, 0.8)]
    with pytest.raises(ValueError, match="one parameter group"):
        loaded.add_param_group({"params": weights()})
