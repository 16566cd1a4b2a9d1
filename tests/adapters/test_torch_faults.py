"""Hard input through the torch adapter: the right value, or a clear error and no change."""

import copy
import signal
from functools import partial

import numpy as np
import pytest
import torch
from torch_support import assert_same, drive, give_gradients, snapshot, weights

import xpoptim as xo
import xpoptim.adapters.torch as optim
from xpoptim import _engine

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


def named(name, **arguments):
    return lambda params: getattr(optim, name)(params, **arguments)


def wrapped(opt):
    return lambda params: optim.wrap(opt, params)


@pytest.mark.parametrize(
    ("make", "dtype", "grads", "expected", "tolerance"),
    [
        (named("Adam", lr=0.1), HALF, [0.0], 1.0, 0),
        (named("Adam", lr=0.01), HALF, [1e-3] * 20, 0.8, 20 * 2**-12),  # each step is rounded
        (named("Adam", lr=0.1), HALF, [1e4] * 3, 0.7, 3 * 2**-12),
        (named("Adam", lr=0.5), BRAIN, [1.0], 0.5, 0),
        (wrapped(xo.SGD(1e-3)), BRAIN, [1.0] * 100, 0.9, 2**-9),
        (named("SGD", compensate=True), BRAIN, [1.0] * 100, 0.9, 2**-9),
        (wrapped(xo.AdamW(1e-2, weight_decay=0.1)), BRAIN, [0.0] * 100, 0.999**100, 2**-9),
        (named("Adam", lr=0.1, betas=(0.9, 0.999999)), SINGLE, [1.0], 0.9, 1e-6),
        (named("Adam", lr=0.1), SINGLE, [None] * 10 + [1.0], 0.9, 1e-6),
        (named("Adam", lr=np.float64(0.1)), SINGLE, [1.0], 0.9, 1e-6),
        (named("LAMB", lr=0.1), SINGLE, [0.0], 1.0, 0),
        (named("LARS", lr=0.1), SINGLE, [0.0], 1.0, 0),
        (named("FTRL", lr=0.0), SINGLE, [1.0], 1.0, 0),
    ],
)
def test_right_value(make, dtype, grads, expected, tolerance, path):
    param = torch.ones(3, dtype=dtype, requires_grad=True)
    optimizer = make([param])
    for grad in grads:
        param.grad = None if grad is None else torch.full_like(param, grad)
        optimizer.step()
    assert param.dtype is dtype
    assert param.tolist() == pytest.approx([expected] * 3, abs=tolerance)


def test_layouts_and_odd_sizes(path):
    base = torch.ones(6)
    params = [
        torch.ones(0),
        torch.ones(()),
        torch.ones(2, 3).T,
        torch.ones(1, 2, 2, 2).contiguous(memory_format=torch.channels_last),
        base[::2],
        torch.ones(2, 0),
    ]
    for param in params:
        param.grad = torch.ones(()).expand(param.shape)
    optim.Adam(params, lr=0.1).step()
    assert torch.cat([param.flatten() for param in params]).tolist() == pytest.approx([0.9] * 18)
    assert base[1::2].tolist() == [1, 1, 1]


def test_gradients_are_only_read_and_may_have_another_dtype(path):
    param = torch.ones(2)
    param.grad = torch.ones(2)
    param.grad.data = torch.ones(2, dtype=HALF)
    optim.SGD([param], 0.1, 0.5, nesterov=True).step()
    assert_same([param, param.grad], [torch.full((2,), 0.85), torch.ones(2, dtype=HALF)])


@pytest.mark.parametrize(("lazy", "expected"), [(False, 0.81), (True, 0.9)])
def test_a_sparse_row_that_is_listed_once(lazy, expected):
    param = torch.ones(2, 1)
    optimizer = optim.wrap(xo.SGD(0.1, momentum=0.9, lazy=lazy), [param])
    for row in torch.eye(2):
        param.grad = row[:, None].to_sparse(1)
        optimizer.step()
    assert param.flatten().tolist() == pytest.approx([expected, 0.9])


def set_data(x, data):
    x.data = data


def sparse_row(param, row):
    values = torch.ones(1, 5, dtype=param.dtype)
    param.grad = torch.sparse_coo_tensor([[row]], values, param.shape, check_invariants=False)


def set_key(key, value):
    return lambda o, p: o.param_groups[-1].update({key: value})


SPOILERS = {
    "broadcast gradient": (lambda o, p: set_data(p.grad, p.grad[0]), "shape"),
    "complex gradient": (lambda o, p: set_data(p.grad, p.grad * 1j), "complex"),
    "stride 0": (lambda o, p: set_data(p, p.data[:1].expand(2, 5)), "share memory"),
    "gradient on its parameter": (lambda o, p: set_data(p.grad, p.data), "share memory"),
    "listed twice": (lambda o, p: o.param_groups[-1]["params"].append(p), "share memory"),
    "row out of range": (lambda o, p: sparse_row(p, 2), "row|ind"),
    "NaN rate": (set_key("lr", float("nan")), "lr"),
    "infinite rate": (set_key("lr", torch.tensor(float("inf"))), "lr"),
    "schedule in a group": (set_key("lr", lambda step: 0.1), "lr must be a number"),
    "beta of 1": (set_key("betas", (0.9, 1.0)), "beta2"),
    "one beta": (set_key("betas", 0.9), "pair"),
    "negative eps": (set_key("eps", -1.0), "eps"),
}
STATE_SPOILERS = {
    "slot of another shape": (lambda e: e.update(exp_avg=e["exp_avg"][0]), "another model"),
    "slot that is no tensor": (lambda e: e.update(exp_avg=0.0), "must be an array"),
    "missing slot": (lambda e: e.pop("exp_avg_sq"), "exp_avg_sq"),
    "missing count": (lambda e: e.pop("step"), "step"),
    "negative count": (lambda e: e["step"].fill_(-1), "count"),
    "fractional count": (lambda e: e.update(step=1.5), "count"),
}
BOTH = pytest.mark.parametrize("make", [optim.Adam, wrapped(xo.Adam())], ids=["named", "wrap"])


def two_groups(make, steps):
    params = weights()
    optimizer = make([{"params": [param]} for param in params])
    drive(optimizer, params, steps)
    give_gradients(params, steps)
    return optimizer, params


@BOTH
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("fault", SPOILERS)
def test_a_bad_last_item_changes_nothing(fault, steps, make, path):
    optimizer, params = two_groups(make, steps)
    spoil, message = SPOILERS[fault]
    spoil(optimizer, params[-1])
    before = copy.deepcopy([params[0], params[1].detach().clone(), list(optimizer.state.values())])
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    assert_same([*params, list(optimizer.state.values())], before)


@BOTH
@pytest.mark.parametrize("fault", STATE_SPOILERS)
def test_a_spoilt_state_is_refused_by_step_and_by_load(fault, make):
    optimizer, params = two_groups(make, 2)
    spoil, message = STATE_SPOILERS[fault]
    before, saved = snapshot(optimizer), copy.deepcopy(optimizer.state_dict())
    spoil(saved["state"][1])
    saved["param_groups"][0]["lr"] = 0.5
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)

    spoil(optimizer.state[params[1]])
    before = snapshot(optimizer)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("saver", "loader", "message"),
    [
        (lambda p: torch.optim.SGD(p, momentum=0.9), optim.Adam, "another optimizer"),
        (torch.optim.Adam, named("SGD", momentum=0.9), "another optimizer"),
        (torch.optim.Adamax, optim.Adam, "exp_avg_sq"),
        (wrapped(xo.SGD()), optim.Adam, "exp_avg"),
        (lambda p: torch.optim.Adam(p[:1]), optim.Adam, r"\[1\] parameters, expected \[2\]"),
    ],
)
def test_the_state_of_another_optimizer_is_refused(saver, loader, message):
    params = weights()
    source, target = saver(params), loader(params)
    drive(source, params, 1)
    before = snapshot(target)
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(source.state_dict())
    assert_same(snapshot(target), before)


@BOTH
def test_a_step_works_again_once_the_fault_is_mended(make):
    (optimizer, params), (reference, _) = two_groups(make, 2), two_groups(make, 3)
    set_data(params[1].grad, params[1].grad[0])
    with pytest.raises(ValueError, match="shape"):
        optimizer.step()
    drive(optimizer, params, [2])
    assert_same(snapshot(optimizer), snapshot(reference))


@BOTH
def test_an_integer_parameter_with_a_gradient(make):
    params = [torch.ones(2), torch.ones(2, dtype=torch.int32)]
    for param in params:
        param.grad = torch.ones_like(param)
    with pytest.raises(TypeError, match="'1' is int32"):
        make(params).step()
    assert params[0].tolist() == [1, 1]


@BOTH
def test_an_exhausted_iterator(make):
    with pytest.raises(ValueError, match="empty"):
        make(iter([]))


@BOTH
def test_a_bad_group_is_not_added(make):
    first, second = weights()
    optimizer = make([first])
    with pytest.raises(ValueError, match="lr"):
        optimizer.add_param_group({"params": [second], "lr": float("nan")})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Adam", {"wieght_decay": 0.1}, "Did you mean 'weight_decay'"),
        ("Adam", {"lr": float("nan")}, "lr"),
        ("Adam", {"lr": torch.ones(2)}, "0-d"),
        ("Adam", {"lr": xo.schedules.constant(0.1)}, "wrap"),
        ("Adam", {"state_dtype": torch.int32}, "state_dtype"),
        ("SGD", {"nesterov": True}, "nesterov"),
        ("Muon", {}, "only matrices"),
    ],
)
def test_bad_arguments(name, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(optim, name)([torch.ones(2)], **arguments)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("completes", [False, True])
def test_the_state_agrees_with_the_weights_after_ctrl_c(steps, completes, monkeypatch):
    make = wrapped(xo.Adam(xo.schedules.linear(0.1, 0.0, steps=5)))
    (optimizer, _), (reference, _) = two_groups(make, steps), two_groups(make, steps + completes)
    prepare, interrupt = _engine.Selection.prepare, partial(signal.raise_signal, signal.SIGINT)

    def interrupted(*args):
        return [*prepare(*args), interrupt] if completes else interrupt()

    monkeypatch.setattr(_engine.Selection, "prepare", interrupted)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert_same(snapshot(optimizer), snapshot(reference))
