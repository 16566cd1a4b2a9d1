"""State is never lost, and never misread: in torch's `state` and `state_dict`."""

import io
from collections import UserList

import numpy as np
import pytest
import torch
from laws.tables import RULES, each, noise

import xpoptim as xo
import xpoptim.adapters.torch as optim
from xpoptim.adapters import tensorlayer

LARGE = (64, 64)


@pytest.fixture(autouse=True)
def eagerly(monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", "0")


def stepped(make, shape=(4, 3), steps=2):
    w = torch.nn.Parameter(torch.tensor(noise(0, shape), dtype=torch.float32))
    optimizer = make([w])
    for step in range(steps):
        w.grad = torch.tensor(noise(step + 1, shape), dtype=torch.float32)
        optimizer.step()
    return w, optimizer


@each(RULES)
@pytest.mark.parametrize("taker", ["AdamW", "LAMB", "Lion"])
def test_a_state_with_more_slots_than_a_rule_has_is_refused(opt, taker):
    w, giver = stepped(lambda params: optim.wrap(opt, params))
    v, optimizer = stepped(getattr(optim, taker))
    if giver.state[w].keys() != optimizer.state[v].keys():
        saved = giver.state_dict() | {"param_groups": optimizer.state_dict()["param_groups"]}
        with pytest.raises(ValueError, match="another optimizer"):
            optimizer.load_state_dict(saved)


def test_moments_assigned_over_8_bit_ones_are_taken():
    w, optimizer = stepped(lambda params: optim.Adam(params, state_dtype="int8"), LARGE)
    keys, before = set(optimizer.state[w]), w.detach().clone()
    optimizer.state[w].update(exp_avg=torch.zeros(LARGE), exp_avg_sq=torch.zeros(LARGE))
    w.grad.zero_()
    optimizer.step()
    assert torch.equal(w, before)
    assert set(optimizer.state[w]) == keys


def test_the_core_refuses_a_slot_that_is_there_twice():
    w = np.ones(LARGE, "float32")
    state = xo.Adam().init(w, state_dtype="int8")
    state["slots"][""]["exp_avg"] = 0 * w
    with pytest.raises(ValueError, match=r"'exp_avg' of the parameter twice"):
        xo.Adam().step(w, w, state)


def by_wrap(state, **options):
    w = torch.nn.Parameter(torch.ones(LARGE))
    return optim.wrap(xo.Adam(), {"w": w}, state=state, **options).state[w]


def by_tensorlayer(state, **options):
    optimizer, variables = tensorlayer.wrap(xo.Adam(), **options), {"w": np.ones(LARGE, "float32")}
    optimizer.load_state_dict(variables, state)
    return optimizer.state_dict(variables)["slots"]["w"]


@pytest.mark.parametrize("take", [by_wrap, by_tensorlayer])
@pytest.mark.parametrize(("options", "size"), [({}, 2.125), ({"state_dtype": "float32"}, 8)])
def test_8_bit_state_stays_as_stored_unless_an_option_says_otherwise(take, options, size):
    params = {"w": np.ones(LARGE, "float32")}
    state = xo.Adam().step(params, params, xo.Adam().init(params, state_dtype="int8"))[1]
    held = take(state, **options)
    assert sum(x.nbytes for x in held.values() if x.ndim) == size * 64 * 64


@pytest.mark.parametrize("where", ["argument", "group"])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.Lion])
def test_a_config_librarys_list_does_not_reach_the_checkpoint(kind, where):
    betas = {"betas": UserList([0.8, 0.9])}
    if where == "group":
        optimizer = stepped(lambda params: kind([{"params": params} | betas]))[1]
    else:
        optimizer = stepped(lambda params: kind(params, **betas))[1]
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    assert torch.load(file)["param_groups"][0]["betas"] == (0.8, 0.9)
