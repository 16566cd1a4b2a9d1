"""What an optimizer accepts takes effect, and so does all that a rule's code reads."""

import argparse
import dataclasses
import functools
import itertools
import logging
import math
import os
import random
import types
from math import sqrt
from typing import NamedTuple, cast

import jax
import numpy as np
import pytest
from support import RULES, host, on

import xpoptim as xo
from xpoptim._core import reads
from xpoptim._engine import plan

OFF = [0, 0.0, None, np.float32(0)]


@pytest.mark.parametrize("off", OFF, ids=repr)
@pytest.mark.parametrize("backend", ["numpy", "strict"])
def test_a_max_norm_of_zero_is_off(off, backend, monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", "0" if backend == "strict" else "1")
    w, grad = on(backend, [0.0, 0.0]), on(backend, [3.0, 4.0])
    clipped, norm = xo.clip_by_global_norm(grad, off)
    assert (host(clipped).tolist(), float(norm)) == ([3, 4], 5)
    for opt, right in [
        (xo.Clipped(xo.SGD(1.0), off), [-3, -4]),
        (xo.Clipped(xo.SGD(1.0), 1.0).replace(max_norm=off), [-3, -4]),
        (xo.Accumulate(xo.Clipped(xo.SGD(1.0), off), every=1), [-3, -4]),
        (xo.Clipped(xo.LBFGS(), off), [-0.6, -0.8]),
    ]:
        np.testing.assert_allclose(host(opt.step(w, grad, opt.init(w))[0]), right)
    opt = xo.Clipped(xo.SGD(), off, keep_norm=True)
    assert float(opt.step(w, grad, opt.init(w))[1]["grad_norm"]) == 5


def test_a_host_switches_clipping_off_and_on():
    group, w = xo.host.Group(xo.Clipped(xo.SGD(1.0), 1.0)), np.zeros(1)
    binding = xo.host.Binding(group, [w], mode="delta")
    state = binding.init([w])
    for max_norm, right in [(2.0, -2), (0, -5), (3.0, -3), (0.0, -5)]:
        group.update(max_norm=max_norm)
        assert binding.step([w], [w + 5], state)[0][0] == pytest.approx(right)


@pytest.mark.parametrize("zero", [np.zeros(()), xo.schedules.constant(0)], ids=repr)
def test_an_array_or_a_schedule_at_zero_is_a_limit_as_for_clip_norm(zero):
    w = np.ones(2)
    for opt in (xo.SGD(clip_norm=zero), xo.Clipped(xo.SGD(), zero), xo.Clipped(xo.LBFGS(), zero)):
        assert opt.step(w, w, opt.init(w))[0].tolist() == [1, 1]


@pytest.mark.parametrize("rule", RULES)
def test_optimizers_that_differ_in_any_switch_are_unequal(rule):
    opt, tried = rule(), set()
    for key, field in rule._fields.items():
        for choice in (x for x in field.choices if x != getattr(opt, key)):
            tried.add(key)
            assert opt.replace(**{key: choice}) != opt, key
    assert "complex_mode" in tried


def test_a_field_cannot_opt_out_of_equality():
    class Hidden(xo.Rule):
        k: float = dataclasses.field(default=1.0, compare=False)

    assert Hidden(k=2.0) != Hidden()


class Settings:
    k = 1.0

    def get(self):
        return self.k


args, settings, module = argparse.Namespace(k=1.0), Settings(), types.ModuleType("config")
CONFIG, LIST, ARRAY, KEY = {"k": 1.0, "deep": {"args": args}}, [1.0], np.ones(1), "k"


def set_everywhere(k, monkeypatch):
    args.k = Settings.k = module.k = CONFIG["k"] = LIST[0] = ARRAY[0] = k
    monkeypatch.setenv("A_FACTOR", str(k))


def make_closure():
    config = CONFIG
    return lambda: config["k"]


def decorated():
    return args.k


class Holder:
    read = functools.partialmethod(lambda self: args.k)


class Descriptor:
    def __get__(self, instance, owner):
        return args.k


class Built:
    def __init__(self):
        self.k = args.k


@dataclasses.dataclass
class Derived:
    def __post_init__(self):
        self.k = args.k


@dataclasses.dataclass
class Defaulted:
    k: float = dataclasses.field(default_factory=decorated)


dispatched = functools.singledispatch(lambda _: 0.0)
dispatched.register(str, lambda _: args.k)
HOLDER, DESCRIBED = Holder(), type("Described", (), {"k": Descriptor()})()
VECTORIZED, UFUNC = np.vectorize(lambda _: args.k), np.frompyfunc(lambda _: args.k, 1, 1)
MAPPED = jax.vmap(lambda x: x * args.k)

READERS = {
    "attribute": lambda: args.k,
    "key": lambda: CONFIG["k"],
    "key in a variable": lambda: CONFIG[KEY],
    "get": lambda: CONFIG.get("k"),
    "nest": lambda: CONFIG["deep"]["args"].k,
    "getattr": lambda: getattr(args, KEY),
    "list": lambda: LIST[0],
    "array": lambda: float(ARRAY.sum()),
    "module": lambda: module.k,
    "class": lambda: Settings.k,
    "method": lambda: settings.get(),
    "default": lambda config=CONFIG: config["k"],
    "closure": make_closure(),
    "comprehension": lambda: sum(args.k for _ in range(1)),
    "environ": lambda: float(os.environ["A_FACTOR"]),
    "getenv": lambda: float(os.getenv("A_FACTOR")),
    "partial": functools.partial(decorated),
    "singledispatch": lambda: dispatched("text"),
    "partialmethod": lambda: HOLDER.read(),
    "descriptor": lambda: DESCRIBED.k,
    "constructor": lambda: Built().k,
    "__post_init__": lambda: Derived().k,
    "default_factory": lambda: Defaulted().k,
    "np.vectorize": lambda: float(VECTORIZED(0)),
    "np.frompyfunc": lambda: UFUNC(0),
    "jax.vmap": lambda: float(MAPPED(np.ones(1))[0]),
    "jax's Partial": jax.tree_util.Partial(decorated),
    "globals": lambda: globals()["args"].k,
    "eval": lambda: eval("args.k"),
}


def scaled_by(read):
    class Scaled(xo.Rule):
        def update(self, xp, param, grad, t):
            return read() * grad, {}

    return Scaled()


def change(opt, backend="numpy"):
    w = on(backend, [0], "float32")
    return host(opt.step(w, w + 1, opt.init(w))[0]).item()


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "numpy") for name in READERS), ("key", "jax"), ("key", "torch")]
)
def test_a_rule_sees_the_present_value_of_what_it_reads(name, backend, monkeypatch):
    opt = scaled_by(READERS[name])
    for k in (2.0, 3.0):
        set_everywhere(k, monkeypatch)
        assert change(opt, backend) == k


def test_so_does_a_wrapped_rule_a_class_attribute_and_an_installed_rule(monkeypatch):
    class Own(xo.Rule):
        table = CONFIG

        def update(self, xp, param, grad, t):
            return self.table["k"] * grad, {}

    monkeypatch.setattr(reads, "_is_installed_file", lambda path: True)
    for k in (2.0, 3.0):
        args.k = Own.table["k"] = k
        assert change(Own()) == change(xo.Clipped(scaled_by(decorated), 9.0)) == k


def imports_inside():
    import random as inside

    return inside.random()


def through_an_alias():
    library = np
    return library.random.rand()


GENERATOR, COUNTER = np.random.default_rng(0), itertools.count()
SOURCES = {
    "random": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "generator": lambda: GENERATOR.normal(),
    "new generator": lambda: np.random.default_rng().normal(),
    "iterator": lambda: next(COUNTER),
    "import": imports_inside,
    "alias": through_an_alias,
    "rare branch": lambda: random.choice([0.0] * 3 + [1.0]),
}


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("name", SOURCES)
def test_each_parameter_draws_anew_at_each_step(name, backend):
    random.seed(0)
    opt = xo.Cautious(xo.LARS(inner=scaled_by(SOURCES[name])))
    assert "eager" in xo.explain(opt, on(backend, [0], "float32"))
    opt, zero = scaled_by(SOURCES[name]), on(backend, [0], "float32")
    params, grads = {"a": zero, "b": zero}, {"a": zero + 1, "b": zero + 1}
    steps = [host(opt.step(params, grads, opt.init(params))[0]) for _ in range(6)]
    assert len({step["a"].item() for step in steps}) > 1
    assert any(step["a"] != step["b"] for step in steps)


def test_a_generator_in_a_field_gives_its_numbers_in_order():
    class Noisy(xo.Rule):
        rng: object

        def update(self, xp, param, grad, t):
            return self.rng.normal() * grad, {}

    opt = Noisy(rng=np.random.default_rng(1))
    right = np.random.default_rng(1).normal(size=3)
    np.testing.assert_allclose([change(opt) for _ in range(3)], right, rtol=1e-6)


def test_a_rule_that_logs_does_so_at_every_step(caplog):
    log = logging.getLogger("rule")
    opt = scaled_by(lambda: log.warning("step") or 1.0)
    assert [change(opt) for _ in range(3)] == [1, 1, 1]
    assert len(caplog.records) == 3


def test_annotations_cost_a_rule_no_kernel():
    class Annotated(xo.Descent):
        sizes: tuple[int, ...] = ()
        source: random.Random | None = None

        def descend(self, xp, param, grad, t):
            def direction() -> Pair:
                return -grad, {}

            return cast(Pair, direction())

    Pair = tuple[object, dict]
    assert "fused" in xo.explain(Annotated(0.1), np.zeros(1, "float32"))


def test_a_named_tuple_costs_a_rule_no_kernel():
    class Factors(NamedTuple):
        k: float

    assert "fused" in xo.explain(scaled_by(lambda: Factors(2.0).k), np.zeros(1, "float32"))


def test_what_a_rule_does_not_read_costs_it_no_kernel(monkeypatch):
    calls, adam, exp = [], xo.Adam(2.0), functools.cache(lambda x: np.exp(x))
    opt = scaled_by(lambda: calls.append(1) or args.k * adam.lr * math.cos(0) * sqrt(exp(0)))
    args.k = 1.0
    assert "fused" in xo.explain(opt, np.zeros(1, "float32"))
    change(opt)
    monkeypatch.setattr(plan, "checked_leaf", None)
    monkeypatch.setattr(args, "epoch", 7, raising=False)
    assert change(opt) == 2
