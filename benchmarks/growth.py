"""Suites in which the structure of a model grows or changes, and not the size of its arrays."""

import random
import subprocess
import sys
from itertools import count

import jax
import numpy as np
import torch

import xpoptim as xo
from benchmarks.contenders import arrays, ours
from benchmarks.timing import Contender, Result, Timing, once, race, resident, summary
from benchmarks.workloads import WORKLOADS
from xpoptim.adapters import torch as optim

MANY = WORKLOADS["many"]


def _stepping(way, share):
    """Step AdamW with a new random `share` of the gradients each time."""
    chance = random.Random(way).random

    def some(grads):
        return [grad if chance() < share else None for grad in grads]

    if way != "adapters.torch":
        full = ours(xo.AdamW(), way.lower(), MANY)
        return Contender(full.run, lambda: some(full.feed()))
    params = [torch.nn.Parameter(x) for x in arrays("torch", MANY)]
    optimizer = optim.AdamW(params)

    def feed():
        for param, grad in zip(params, some(arrays("torch", MANY)), strict=True):
            param.grad = grad

    return Contender(lambda _: optimizer.step(), feed)


def experts():
    """1,000 parameters, of which a new random half is skipped on each step."""
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(1) if "backend_compile" in event else None
    )
    work = "a new random half skipped"
    for way in ("NumPy", "torch", "adapters.torch", "JAX"):
        contenders = {way: _stepping(way, 0.5), "a full step": _stepping(way, 1)}
        race(contenders, 20)  # until every parameter has had a gradient
        compilations.clear()
        yield Result(work, (way,), "a full step", 1.2, race(contenders, 61))
        if sys.platform == "linux":
            before = resident()
            for _ in range(100):
                once(contenders[way])
            grown = {way: Timing.exactly(max(0, resident() - before)), "1 MB": Timing.exactly(1e6)}
            yield Result(f"{work}, memory gained in 100 steps", (way,), "1 MB", 10, grown)
    counted = {"JAX": Timing.exactly(len(compilations)), "one": Timing.exactly(1)}
    yield Result(f"{work}, new XLA compilations", ("JAX",), "one", 0, counted)


def _layers(size, prefix="l"):
    return {f"{prefix}{i}.w": np.ones(4, "float32") for i in range(size)}


def _in_place(opt, params, feed=None):
    state, feed = opt.init(params), feed or (lambda: jax.tree.map(np.ones_like, params))
    return Contender(lambda grads: opt.step(params, grads, state, inplace=True), feed)


def nesting():
    """`Groups` and `Clipped` inside `Groups`, against the same alone, on 500 small parameters."""
    inners = {
        "Clipped": xo.Clipped(xo.AdamW(), 1.0),
        "Groups of patterns": xo.Groups({"l1*": xo.Adam(), "l2*": xo.SGD()}, default=xo.AdamW()),
        "Groups of exact names": xo.Groups({name: xo.Adam() for name in _layers(500)}),
    }
    for label, inner in inners.items():
        forms = {"NumPy": xo.Groups({"l*": inner}), "the flat form": inner}
        timings = race({name: _in_place(opt, _layers(500)) for name, opt in forms.items()}, 101)
        yield Result(f"nested {label}", ("NumPy",), "the flat form", 1.5, timings)


_NEW_SHAPES = """
import sys, time, numpy as np, xpoptim as xo

def time_first_step(opt, shapes, **options):
    params = [np.random.default_rng(0).standard_normal(shape, "float32") for shape in shapes]
    state, began = opt.init(params, **options), time.perf_counter()
    opt.step(params, params, state)
    return time.perf_counter() - began

time_first_step(xo.SGD(), [3])  # which loads the compiler
shapes = [(rows, columns) for rows in range(8, 28) for columns in range(30, 40)]
print(time_first_step(getattr(xo, sys.argv[1])(), shapes, state_dtype=sys.argv[2] or None))
"""


def new_shapes():
    """The first step of a new process, on 200 small matrices of which no two have one shape."""
    ways = {"Adafactor": ("Adafactor", ""), "SOAP": ("SOAP", ""), "8-bit Adam": ("Adam", "int8")}
    samples = {name: [] for name in ways}
    for name in [*ways] * 3:
        command = [sys.executable, "-c", _NEW_SHAPES, *ways[name]]
        samples[name].append(float(subprocess.check_output(command)))
    yield Result(
        "200 shapes, first step", ("Adafactor", "SOAP"), "8-bit Adam", 3.0, summary(samples)
    )


def _names(size):
    runs = count()

    def feed():  # new names, so that no cache has met them
        params = _layers(size, f"model{next(runs)}.")
        return xo.Groups(dict.fromkeys(params, xo.Adam())), params

    return Contender(lambda run: run[0].init(run[1]), feed)


def _branches(size):
    params = [_layers(2) for _ in range(size)]
    grads = [None if i % 8 else _layers(2) for i in range(size)]
    return _in_place(xo.Adam(), params, lambda: grads)


def _views(size):
    params = list(np.ones((8, size), "float32").T)
    turns = [[np.ones(8, "float32") for _ in params] for _ in range(2)]
    return _in_place(xo.SGD(), params, lambda: turns.reverse() or turns[0])


def structure():
    """Ten times the exact names in `Groups`, the branches that are `None`, or the column views."""
    for what, make, size in (
        ("names", _names, 300),
        ("branches", _branches, 200),
        ("views", _views, 50),
    ):
        timings = race({"NumPy": make(10 * size), "a tenth": make(size)}, 21)
        yield Result(f"ten times the {what}", ("NumPy",), "a tenth", 12.0, timings)
