"""The optimizer comes back as it was, and code is never stored."""

import json
import math
import sys

import numpy as np
import pytest
from checkpoint.files import bits, reseal, small_run
from safetensors import safe_open
from support import RULES, SignMomentum, on

import xpoptim as xo
from xpoptim import schedules

SCHEDULES = [
    schedules.constant(0.1),
    schedules.linear(0.1, 0.0, 10),
    schedules.polynomial(0.1, 0.01, 2.0, 10),
    schedules.cosine(0.1, 10, end=0.01),
    schedules.cosine_restarts(0.1, 10, end=0.01, growth=2.0, decay=0.5),
    schedules.exponential(0.1, 10, 0.5, staircase=True),
    schedules.exponential(0.1, 10, 0.5, end=0.08),
    schedules.inverse_time(0.1, 2, 0.5, staircase=True),
    schedules.repeat(schedules.linear(0.1, 0.0, 10), 3),
    schedules.product([0.5, schedules.cosine(0.1, 10, power=2.0)], plus=0.01),
    schedules.inverse_sqrt(0.1, 4),
    schedules.one_cycle(0.1, 10, rise=0.2),
    schedules.warmup_stable_decay(0.1, 10, warmup_steps=2, decay_steps=4, power=0.5),
    schedules.table([0.1, 1 / 3, 5e-324]),
    schedules.piecewise([0.1, 0.01], [5]),
    schedules.join([0.1, schedules.linear(0.1, 0.0, 3)], [2]),
    schedules.warmup(schedules.cosine(0.1, 10), 3, start=0.001),
]
COMPOSED = [
    xo.Groups({"w": xo.SGD(), "*": xo.Adam()}),
    xo.Groups({"*": xo.Adam(), "w": xo.SGD()}),
    xo.Groups({"w": xo.Adam()}, default=None),
    xo.Groups({"b": None, "absent": xo.SGD()}, default=xo.Lion(), require_match=False),
    xo.Groups(by_ndim={2: xo.Muon(ns_coefficients=(3.0, -4.0, 2.0)), 0: None}, default=xo.Adam()),
    xo.Clipped(xo.Groups({"w": xo.Clipped(xo.SGD(), SCHEDULES[1])}, default=xo.Adam()), math.inf),
    xo.LARS(inner=xo.Adam(SCHEDULES[3], amsgrad=True), clip_ratio=True),
    xo.SGD(1, momentum=None, clip_value=math.inf, lazy=True),
]


def test_the_table_has_every_schedule():
    assert {type(schedule).__name__ for schedule in SCHEDULES} == set(schedules.__all__)


@pytest.mark.parametrize("opt", [*map(xo.SGD, SCHEDULES), *COMPOSED], ids=repr)
def test_round_trip(file, opt):
    run = small_run(opt)
    xo.save(file, *run)
    loaded = xo.load(file)
    assert loaded[0] == opt
    assert repr(loaded[0]) == repr(opt)
    assert bits(loaded[1:]) == bits(run[1:])


@pytest.mark.parametrize("rule", RULES)
def test_defaults_are_written_out_so_that_a_later_release_cannot_change_them(file, rule):
    w = np.ones((2, 2))
    xo.save(file, rule(), w, rule().init(w))
    with safe_open(file, "numpy") as opened:
        written = json.loads(opened.metadata()["run"])["optimizer"]
    assert written["optimizer"] == rule.__name__
    assert written["fields"].keys() == rule.__signature__.parameters.keys()


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_array_hyperparameters_work_on_any_backend(file, backend):
    lr, zero = on(backend, 0.5, "float32"), on(backend, 0.0, "float32")
    opt, w = xo.SGD(schedules.linear(lr, 0.0, 10), momentum=zero), on(backend, [1.0], "float32")
    xo.save(file, opt, w, opt.init(w))
    opt, w, state = xo.load(file, like=np.ones(1, "float32"))
    w, state = opt.step(w, np.ones(1, "float32"), state)
    assert w == 0.5
    assert state["slots"][""]["momentum_buffer"] == 1  # an array's 0 does not switch the term off


class Adam(xo.Adam):
    """It has the name of a built-in rule, and is not that rule."""


@pytest.mark.parametrize(
    ("opt", "culprit"),
    [
        (SignMomentum(), "SignMomentum"),
        (Adam(), "test_optimizers.Adam"),
        (xo.SGD(lambda step: 0.1), "lambda"),
        (xo.SGD(schedules.warmup(lambda step: 0.1, 2)), "lambda"),
        (xo.Groups(lambda name, param: xo.Adam()), "lambda"),
        (xo.Clipped(xo.LARS(inner=SignMomentum()), 1.0), "SignMomentum"),
    ],
)
def test_code_must_be_supplied(file, opt, culprit):
    run = small_run(opt)
    xo.save(file, *run)
    with pytest.raises(ValueError, match=f"{culprit}.*opt="):
        xo.load(file)
    loaded = xo.load(file, opt=opt)
    assert loaded[0] is opt
    assert bits(loaded[1:]) == bits(run[1:])


@pytest.mark.parametrize("kind", ["optimizer", "schedule", "code"])
@pytest.mark.parametrize("name", ["planted.Rule", "planted", "load", "_Schedule", "dataclass"])
def test_a_name_in_a_file_is_never_imported_or_called(saved, monkeypatch, kind, name):
    (saved.parent / "planted.py").write_text("class Rule: ...")
    monkeypatch.syspath_prepend(saved.parent)
    reseal(saved, lambda header, run: run.update(optimizer={kind: name, "fields": {}}))
    with pytest.raises(ValueError, match=f"{name}.*opt="):
        xo.load(saved)
    assert "planted" not in sys.modules


def test_a_field_from_a_newer_release_is_refused_and_an_older_file_takes_the_default(saved):
    reseal(saved, lambda header, run: run["optimizer"]["fields"].pop("amsgrad"))
    assert xo.load(saved)[0] == xo.Adam(0.1)
    reseal(saved, lambda header, run: run["optimizer"]["fields"].update(cautious=True))
    with pytest.raises(ValueError, match=r"'cautious'.*upgrade"):
        xo.load(saved)


class History(xo.Optimizer):
    """A whole-model method, whose state has a layout of its own."""

    def init(self, params, **options):
        return {"step": 3, "past": [dict(params), (params["w"] * 2, None)], "note": {1: "a"}}


def test_a_state_with_another_layout(file):
    params = on("torch", {"w": np.ones(2)})
    state = History().init(params)
    xo.save(file, History(), params, state)
    loaded = xo.load(file, like=params, opt=History())[2]
    assert repr(loaded) == repr(state)
    with pytest.raises(ValueError, match="rename and permute cannot follow"):
        xo.load(file, opt=History(), rename={"w": "v"})
