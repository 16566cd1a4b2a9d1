"""An adapter in place of its framework's whole module."""

import importlib
import pickle

import keras
import numpy as np
import pytest
import torch
from support import peer

import xpoptim as xo
from xpoptim.adapters import keras as optimizers
from xpoptim.adapters import optax
from xpoptim.adapters import torch as optim

HOSTS = {
    "torch": "torch.optim",
    "optax": "optax",
    "optax.contrib": "optax.contrib",
    "keras": "keras.optimizers",
}


@pytest.mark.parametrize("adapter", HOSTS)
def test_every_other_public_name_is_the_frameworks(adapter):
    ours, host = map(importlib.import_module, (f"xpoptim.adapters.{adapter}", HOSTS[adapter]))
    names = {name for name in dir(host) if not name.startswith("_")} - {*ours.__all__}
    assert names
    assert [name for name in names if getattr(ours, name) is not getattr(host, name)] == []
    with pytest.raises(AttributeError, match="has the name 'nothing'"):
        ours.nothing  # noqa: B018


@pytest.mark.parametrize(
    "path",
    [
        "torch.lr_scheduler",
        "torch.swa_utils",
        "torch.optimizer",
        "optax.schedules",
        "keras.schedules",
    ],
)
def test_submodules_are_imported(path):
    adapter, name = path.split(".")
    found = importlib.import_module(f"xpoptim.adapters.{path}")
    assert found.__file__ == importlib.import_module(f"{HOSTS[adapter]}.{name}").__file__


def test_optaxs_shortest_loop():
    w, tx = (
        np.ones(2, "float32"),
        optax.chain(optax.clip(1.0), optax.sgd(optax.constant_schedule(0.25))),
    )
    assert optax.apply_updates(w, tx.update(8 * w, tx.init(w), w)[0]).tolist() == [0.75, 0.75]
    assert optax.sgd.__module__ == "xpoptim.adapters.optax"


@pytest.mark.parametrize("name", xo.like.torch.__all__)
def test_a_torch_class_passes_for_torchs(name):
    optimizer = pickle.loads(pickle.dumps(getattr(optim, name)([torch.ones(2, 2)])))
    assert isinstance(optimizer, peer(torch.optim, name))


def test_a_mixin_after_a_torch_class_is_initialised():
    class Mixin(torch.optim.Optimizer):
        def __init__(self, params, defaults):
            super().__init__(params, defaults | {"mixed": True})

    assert type("Mine", (optim.AdamW, Mixin), {})([torch.ones(1)]).defaults["mixed"]


def test_adagrad_shares_its_memory():
    w = torch.zeros(2)
    w.grad, optimizer = torch.full((2,), 3.0), optim.Adagrad([w], initial_accumulator_value=7)
    optimizer.share_memory()
    optimizer.step()
    assert optimizer.state[w]["sum"].is_shared()
    assert optimizer.state[w]["sum"].tolist() == [16, 16]


@pytest.mark.parametrize("make", [lambda x: optim.SGD(x, 0.5, 0.9), lambda x: optim.Adam(x, 0.5)])
def test_a_wrappers_key_is_loaded_before_any_step(make):
    w = torch.ones(1)
    w.grad, optimizer = torch.ones(1), make([w])
    optimizer.state[w]["cached"] = w.clone()
    for _ in range(2):
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert [w.item(), optimizer.state[w]["cached"].item()] == pytest.approx([0.5, 1])


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Lion", "Lamb"])
def test_keras_update_step_leaves_the_decay_to_apply(name):
    found = []
    for module in (keras.optimizers, optimizers):
        w, optimizer = keras.Variable([10.0]), getattr(module, name)(0.1, weight_decay=0.5)
        optimizer.build([w])
        optimizer.update_step(keras.ops.ones(1), w, 0.1)
        found.append(10 - w.numpy())
    np.testing.assert_allclose(*found, rtol=1e-4)
