"""`xpoptim diff`."""

import io
import re

import numpy as np
import pytest
import torch

import xpoptim as xo
from xpoptim._cli import main
from xpoptim.conformance import _diff
from xpoptim.conformance._trials import Problem


@pytest.fixture
def diff(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def run(*names):
        assert main(["diff", *names]) == 0
        return capsys.readouterr().out

    return run


def test_defaults_and_switches_are_told_apart_in_each_frameworks_words(diff):
    defaults, switches = (
        diff("KERAS.rmsprop", "Torch.RMSProp").split("Distance")[0].split("Switches")
    )
    assert re.search(r"learning_rate=0.001 +lr=0.01", defaults)
    assert re.search(r"rho=0.9 +alpha=0.99", defaults)
    assert re.search(r"under the root +epsilon=1e-07 +none", switches)
    assert re.search(r"Momentum holds the learning rate +yes +no", switches)


def test_the_drift_is_what_a_worked_sum_gives(diff):
    text = diff("keras.RMSprop", "torch.RMSprop")
    shown = re.search(r"with the same arguments(.*)", text)[1].split()
    assert "RMSprop(lr=0.001, alpha=0.9, eps=1e-07)" in text
    for scale, cell in zip(_diff.SCALES[1:], shown[1:], strict=True):
        v = inside = outside = 0
        for grads in Problem.random({"w": (5, 7)}, "float64", 100, scale).grads:
            v = 0.9 * v + 0.1 * grads["w"] ** 2
            inside += grads["w"] / np.sqrt(v + 1e-7)
            outside += grads["w"] / (np.sqrt(v) + 1e-7)
        expected = np.linalg.norm(inside - outside) / np.linalg.norm(outside)
        assert cell == f"{float(f'{100 * expected:.2g}'):g}%"


def test_a_momentum_that_is_on_already_is_measured_as_the_rate_falls(diff):
    text = diff("xo.SGD(momentum=0.9, lr_in_momentum=True)", "torch.SGD")
    assert re.search(r"same arguments +(0|<0.01%) ", text)
    assert re.search(r"and lr falling +\d+%", text)


def test_the_printed_line_reproduces_one_inside_the_other(diff):
    text = diff("keras.RMSprop(0.01, momentum=0.5)", "torch.RMSprop")
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    scope, start = {"model": model}, model.weight.item()
    for line in text.split("inside torch\n")[1].splitlines()[:2]:
        exec(line.strip(), scope)
    model.weight.grad = torch.full_like(model.weight, 1e-4)
    scope["opt"].step()
    assert start - model.weight.item() == pytest.approx(0.01 * 1e-4 / (0.1 * 1e-8 + 1e-7) ** 0.5)


def test_equal_optimizers_do_not_drift(diff):
    text = diff("tvm.SGD", "torch.SGD")
    assert "have the same defaults and switches" in text
    assert re.search(r"as they are( +0){4}\n", text)


@pytest.mark.parametrize(
    ("named", "meant"),
    [
        ("mindspore.nn.Adagrad", "mindspore_nn.Adagrad"),
        ("mindspore.experimental.optim.Adagrad", "mindspore.Adagrad"),
        ("torch.optim.Adam", "torch.Adam"),
        ("torch.optim.adamw.AdamW", "torch.AdamW"),
        ("keras.optimizers.Adam", "keras.Adam"),
        ("tf.keras.optimizers.Adam", "keras.Adam"),
        ("tensorflow.keras.optimizers.Adam", "keras.Adam"),
        ("xpoptim.AdamW", "xo.AdamW"),
        ("xo.soap", "xo.SOAP"),
        ("optax.contrib.muon", "optax.muon"),
        ("mxnet.optimizer.AdaGrad", "mxnet.AdaGrad"),
        ("tensorlayer.optimizers.Adam", "tensorlayer.Adam"),
        ("tvm.relax.training.optimizer.SGD", "tvm.SGD"),
    ],
)
def test_the_class_that_was_named_is_the_one_compared(named, meant):
    assert str(_diff.Side.parse(named)) == meant


def test_a_rule_is_compared_with_a_frameworks(diff):
    assert re.search(r"eps=1e-08 +epsilon=1e-07", diff("xo.Adam", "keras.Adam"))


def test_an_optimizer_may_be_an_argument(diff):
    text = diff("tensorlayer.LARS(optimizer=tensorlayer.Momentum(0.1, 0.9))", "optax.lars")
    exec(
        re.search(r"opt = wrap\((.*tensorlayer.*)\)", text)[1].join(["opt = ", ""]),
        scope := {"xo": xo},
    )
    assert scope["opt"] == xo.like.tensorlayer.LARS(xo.like.tensorlayer.Momentum(0.1, 0.9))


def test_a_console_that_is_not_utf_8(monkeypatch):
    monkeypatch.setattr("sys.stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["diff", "keras.RMSprop", "torch.RMSprop"]) == 0
    assert b"added under the root" in console.buffer.getvalue()


def test_different_rules_are_named(diff):
    assert "different rules: SGD and Lion" in diff("torch.SGD", "keras.Lion")


@pytest.mark.parametrize("dialect", xo.like.__all__)
def test_every_optimizer_of_a_dialect_can_be_compared(dialect, capsys, monkeypatch):
    monkeypatch.setattr(_diff, "STEPS", 2)
    for name in getattr(xo.like, dialect).__all__:
        for pair in ([f"{dialect}.{name}", "torch.Adam"], ["keras.SGD", f"{dialect}.{name}"]):
            status = main(["diff", *pair])
            text, error = capsys.readouterr()
            assert "as they are" in text if status == 0 else "has no default" in error
