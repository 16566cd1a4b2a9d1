"""`xpoptim.host`, as the author of a host meets it."""

import numpy as np
import pytest

import xpoptim as xo
from xpoptim import host

W = np.ones(2)


def rate_of_a_step(binding, state):
    w = np.zeros(1)
    binding.step([w], [np.ones(1)], state)
    return -w.item()


@pytest.mark.parametrize(
    "make",
    [lambda: host.Group(xo.SGD(0.5)), lambda: host.Group(xo.like.torch.SGD, {"lr": 0.5})],
    ids=["an optimizer", "a dialect's function"],
)
def test_a_changed_rate_is_only_written_down(make, monkeypatch):
    binding = host.Binding(group := make(), [np.zeros(1)])
    state, before = binding.init([np.zeros(1)]), group.opt
    group.update(lr=0.25)
    assert rate_of_a_step(binding, state) == 0.25
    monkeypatch.setattr(xo.SGD, "__post_init__", None)  # which every new rule would call
    for rate in (0.125, 0.0, 2.0):
        group.update(lr=rate)
        assert rate_of_a_step(binding, state) == rate
    assert before.lr == 0.5


def test_a_term_that_goes_on_gets_its_slot():
    binding = host.Binding(group := host.Group(xo.SGD(1.0)), [w := np.zeros(1)])
    state = binding.init([w])
    group.update(momentum=0.5)
    for _ in range(2):
        _, state = binding.step([w], [np.ones(1)], state)
    assert w.tolist() == [-2.5]


def test_a_bad_value_sets_nothing():
    group = host.Group(xo.Adam(0.1))
    with pytest.raises(ValueError, match="beta2 must be in"):
        group.update(lr=0.5, betas=(0.5, 2.0))
    assert group.opt == xo.Adam(0.1)


def test_a_whole_model_method_describes_and_explains_itself():
    binding = host.Binding(xo.LBFGS(0.5), [W])
    assert binding.to_optimizer([W]) == xo.LBFGS(0.5)
    assert "step of its own" in xo.explain(binding, [W])


def with_its_own_norm():
    group = host.Group(opt := xo.Clipped(xo.SGD(), 1.0))
    group.follow({"max_norm": 100.0})
    host.Binding(opt, [W], groups=[group]).init([W])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: host.Binding(xo.SGD(), [W], mode="in_place"), "mode must be one of"),
        (lambda: host.Binding(xo.SGD(), [W], storage="int8"), "must be a host.Storage"),
        (lambda: host.Binding(xo.SGD(), [W], groups=[xo.SGD()]), "expected a host.Group"),
        (lambda: host.Binding(xo.SGD(), [W], factors=[{"learning_rate": 0}]), "mean 'lr'"),
        (lambda: host.Binding(xo.SGD(), {"w": W}).init({"w": W}), "params is a list"),
        (
            lambda: host.Binding(xo.Groups({"v": None}, default=None), [W]).init([W]),
            "'v' matches no",
        ),
        (lambda: host.Group(xo.SGD()).refuse_typos(["name", "weight_decy"]), "'weight_decay'"),
        (with_its_own_norm, "a group cannot set it"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
