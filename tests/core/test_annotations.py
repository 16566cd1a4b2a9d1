"""A field means the same however its annotation is spelt, and a static rate is still a rate."""

import dataclasses
import sys
import types

import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch

import xpoptim as xo
from xpoptim.adapters import keras as in_keras
from xpoptim.adapters import mindspore, mxnet, tensorlayer
from xpoptim.adapters import torch as optim

PRELUDE = """
from typing import Annotated, Final, Literal, Optional, TypeVar
from typing_extensions import TypeAliasType
import xpoptim as xo

T = TypeVar("T")
Beta = TypeAliasType("Beta", Annotated[xo.Scalar, "[0, 1)"])
Kind = TypeAliasType("Kind", Literal["a", "b"])
Maybe = TypeAliasType("Maybe", T | None, type_params=(T,))

class Mine(xo.Rule):
    Inner = Annotated[xo.Scalar, "[0, 1)"]
    field: {}

    def update(self, xp, param, grad, t):
        return -self.field * grad, {{}}
"""
FUTURE = "from __future__ import annotations"


@pytest.fixture(params=["", FUTURE], ids=["evaluated", "postponed"])
def rule_with(request, monkeypatch):
    def define(annotation):
        monkeypatch.setitem(sys.modules, "mine", module := types.ModuleType("mine"))
        exec(request.param + PRELUDE.format(annotation), vars(module))
        return module.Mine

    return define


@pytest.mark.parametrize(
    "annotation",
    [
        "Beta",
        "Inner",
        "Final[Beta]",
        "Maybe[Beta]",
        'Optional["Beta"]',
        'Annotated[xo.Scalar | None, "[0, 1)"]',
        'Annotated[Maybe[xo.Scalar], "[0, 1)"]',
    ],
)
def test_a_scalar_keeps_its_interval_and_takes_a_schedule(annotation, rule_with):
    kind, w = rule_with(annotation), np.ones(1)
    with pytest.raises(ValueError, match=r"field must be in \[0, 1\), found 2"):
        kind(field=2.0)
    opt = kind(field=lambda step: 0.25)
    assert opt.step(w, w, opt.init(w))[0] == 0.75


@pytest.mark.parametrize("annotation", ["Kind", "Kind | None", "Maybe[Kind]", "Final[bool]"])
def test_a_switch_is_checked(annotation, rule_with):
    with pytest.raises(ValueError, match="field must be one of"):
        rule_with(annotation)(field="z")


def test_a_union_with_an_open_type_takes_anything(rule_with):
    assert rule_with("Kind | int")(field=3).field == 3


def postponed(source):
    """Run code whose annotations name what only a type checker has. Python 3.14 needs no import."""
    scope = {"xo": xo}
    exec(("" if sys.version_info >= (3, 14) else FUTURE) + source, scope)
    return scope


def test_an_annotation_may_name_what_is_not_imported():
    scope = postponed("""
class Mine(xo.SGD):
    mask: Tensor | None = None

def rate(step: Tensor) -> Tensor:
    return 0.25
""")
    w = np.ones(1)
    tensorlayer.wrap(scope["Mine"](0.5, mask=3)).apply_gradients([(np.ones(1), w)])
    tensorlayer.SGD(scope["rate"]).apply_gradients([(np.ones(1), w)])
    assert w == 0.25
    opt = xo.like.keras.SGD(scope["rate"])
    assert opt.step(w, np.ones(1), opt.init(w))[0] == 0


def test_a_dataclass_decorator_is_named_as_the_cause():
    @dataclasses.dataclass
    class Decorated(xo.Rule):
        lr: xo.Scalar = 0.1

    with pytest.raises(dataclasses.FrozenInstanceError, match="without @dataclass"):
        Decorated()


class Static(xo.Descent):
    lr: float = 0.25

    def descend(self, xp, param, grad, t):
        return -self.lr * grad, {}


def test_a_scheduler_of_torch_drives_a_static_rate():
    w = torch.zeros(1, requires_grad=True)
    optimizer, w.grad = optim.wrap(Static(), [w]), torch.ones(1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2):
        optimizer.step()
        scheduler.step()
    assert w.item() == -0.375


def test_keras_sets_a_static_rate():
    w, optimizer = keras.Variable(np.zeros(1, "float32")), in_keras.wrap(Static())
    optimizer.learning_rate = 0.5
    optimizer.apply([jnp.ones(1)], [w])
    assert w.numpy() == -0.5


def test_the_other_hosts_show_a_static_rate():
    assert tensorlayer.wrap(Static()).learning_rate == mxnet.wrap(Static()).learning_rate == 0.25
    assert mindspore.wrap(Static(), [np.zeros(1)]).param_groups[0]["lr"] == 0.25


def test_layer_decay_scales_a_static_rate():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(3)))
    optimizer = optim.wrap(xo.for_model(model, Static(), layer_decay=0.5), model)
    assert sorted(group["lr"] for group in optimizer.param_groups) == [0.0625, 0.125, 0.25]
