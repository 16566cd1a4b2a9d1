"""Optimizers are frozen, comparable, picklable values that check their arguments."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from support import RULES

import xpoptim as xo

COMPOSITE = xo.Clipped(
    xo.Groups({"*.bias": xo.SGD(xo.schedules.cosine(0.1, 5)), "e.*": None}, default=xo.AdamW()), 1.0
)


@pytest.mark.parametrize("opt", [*(rule(0.5) for rule in RULES), COMPOSITE], ids=repr)
def test_round_trips(opt):
    for twin in (pickle.loads(pickle.dumps(opt)), copy.deepcopy(opt)):
        assert twin == opt
        assert hash(twin) == hash(opt)
    assert eval(repr(opt), vars(xo) | vars(xo.schedules)) == opt
    assert opt.replace(lr=0.25) != opt


def test_repr_shows_only_what_differs():
    assert repr(xo.AdamW(3e-4, beta1=0.9, amsgrad=True)) == "AdamW(lr=0.0003, amsgrad=True)"
    assert repr(xo.SGD(momentum=None)) == "SGD()"


def test_equality():
    assert xo.SGD(momentum=0) == xo.SGD(momentum=None)
    assert xo.Adam(np.array(0.5)) == xo.Adam(torch.tensor(0.5))
    assert xo.Adam(weight_decay=0.01, decay_mode="decoupled") != xo.AdamW()
    assert xo.Groups({"a": None, "*": xo.SGD()}) != xo.Groups({"*": xo.SGD(), "a": None})


def test_frozen():
    with pytest.raises(AttributeError, match=r"replace\(lr="):
        xo.Adam().lr = 1.0


def test_only_lr_is_positional():
    assert str(inspect.signature(xo.Adam)).startswith("(lr=0.001, *, ")
    with pytest.raises(TypeError, match="takes lr by position"):
        xo.Adam(0.1, 0.9)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"lr": -1}, ValueError, r"lr must be in \[0, inf\), found -1"),
        ({"lr": float("nan")}, ValueError, "found nan"),
        ({"lr": torch.tensor(float("inf"))}, ValueError, "found inf"),
        ({"lr": "0.1"}, TypeError, "must be a real number"),
        ({"lr": None}, TypeError, "must be a real number"),
        ({"lr": True}, TypeError, "must be a real number"),
        ({"lr": np.ones(1)}, ValueError, "must be 0-d"),
        ({"beta2": 1}, ValueError, r"beta2 must be in \[0, 1\)"),
        ({"eps": -1e-8}, ValueError, "eps must be in"),
        ({"amsgrad": "no"}, ValueError, "amsgrad must be one of False, True"),
        ({"decay_mode": "decouple"}, ValueError, "Did you mean 'decoupled'"),
        ({"weight_decy": 0.1}, TypeError, "Did you mean 'weight_decay'"),
        ({"learning_rate": 0.1}, TypeError, "Did you mean 'lr'"),
        ({"betas": (0.9, 0.99)}, TypeError, "Pass beta1 and beta2"),
    ],
)
def test_bad_arguments(arguments, error, message):
    for make in (xo.Adam, xo.Adam().replace, xo.Clipped(xo.Adam(), 1.0).replace):
        with pytest.raises(error, match=message):
            make(**arguments)


def test_replace_reaches_every_member_that_has_the_field():
    opt = xo.Groups({"a": xo.SGD(), "b": None}, default=xo.Adam()).replace(lr=0.5, beta1=0.1)
    assert opt == xo.Groups({"a": xo.SGD(0.5), "b": None}, default=xo.Adam(0.5, beta1=0.1))


def test_an_array_is_read_on_every_step():
    lr, w = np.array(0.5), np.ones(1)
    opt = xo.SGD(lr)
    state = opt.init(w)
    opt.step(w, np.ones(1), state, inplace=True)
    lr[...] = 0.125
    assert opt.step(w, np.ones(1), state)[0] == 0.375


def test_a_whole_model_method_can_subclass_optimizer():
    class Reset(xo.Optimizer):
        lr: xo.Scalar = 1.0

        def init(self, params, **options):
            return {}

        def step(self, params, grads, state, *, inplace=False):
            return grads, state

    opt, w = xo.Clipped(Reset(), 5.0).replace(lr=2.0), np.array([6.0, 8.0])
    assert opt.inner == Reset(2.0)
    assert opt.step(w, w, opt.init(w))[0].tolist() == [3, 4]


def test_a_subclass_may_change_a_default_without_an_annotation():
    class Fast(xo.Adam):
        lr = 0.5

    class Faster(Fast):
        beta1 = 0.5

    opt, w = Faster(), np.ones(1)
    assert opt.step(w, w, opt.init(w))[0] == pytest.approx(0.5)
    assert (opt.beta1, xo.Adam().lr) == (0.5, 1e-3)
    with pytest.raises(ValueError, match="beta1"):
        Faster(beta1=1.0)


def test_static_fields_are_stored_plainly_and_checked():
    assert repr(xo.Adam(amsgrad=np.True_)) == "Adam(amsgrad=True)"
    assert xo.Muon(ns_steps=np.int64(5), ns_coefficients=[3.4445, -4.775, 2.0315]) == xo.Muon()
    for rule, key, value in [
        (xo.Adam, "amsgrad", np.ones(2)),
        (xo.Muon, "ns_coefficients", 3),
        (xo.Muon, "ns_coefficients", (1, np.nan, 2)),
        (xo.Adafactor, "min_factored_size", "128"),
    ]:
        with pytest.raises((TypeError, ValueError), match=key):
            rule(**{key: value})


def test_rmsprop_refuses_to_debias_an_average_that_never_moves():
    with pytest.raises(ValueError, match="alpha must be below 1"):
        xo.RMSprop(alpha=1, debias=True)
