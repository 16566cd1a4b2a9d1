"""What many test modules need: arrays on each backend, and a way to compare runs."""

import sys
from importlib.metadata import version

import array_api_strict
import ml_dtypes
import numpy as np
import pytest

import xpoptim as xo
from xpoptim._compat.versions import OLDEST, release

RULES = [
    rule
    for rule in map(vars(xo).get, xo.__all__)
    if isinstance(rule, type) and issubclass(rule, xo.Rule) and rule not in (xo.Rule, xo.Descent)
]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def visible_steps(rule):
    """Return the fields without which a rule's first steps are lost in a test's tolerance."""
    return {xo.Prodigy: {"d0": 0.1}, xo.LARS: {"trust_coefficient": 0.1}}.get(rule, {})


class SignMomentum(xo.Rule):
    """A rule as a user would write it."""

    lr: xo.Scalar = 1e-3
    beta: xo.Scalar = 0.9

    def slots(self, xp, param):
        return {"m": xp.zeros_like(param)}

    def update(self, xp, param, grad, t, m):
        m = self.beta * m + (1 - self.beta) * grad
        return -self.lr * xp.sign(m), {"m": m}


def on(backend, values, dtype=None):
    """Copy `values`, or a dict or list of NumPy arrays, to a backend.

    Backends are "numpy", "torch", "jax", "dask", "strict" and "strict:<device>".
    """
    if isinstance(values, dict):
        return {name: on(backend, item, dtype) for name, item in values.items()}
    if isinstance(values, list) and values and isinstance(values[0], np.ndarray):
        return [on(backend, item, dtype) for item in values]
    if values is None:
        return None
    x = np.array(values, dtype=BFLOAT16 if dtype == "bfloat16" else dtype)
    library, _, device = backend.partition(":")
    if library == "torch":
        import torch

        if x.dtype == BFLOAT16:
            return torch.from_numpy(x.astype("float32")).bfloat16()
        return torch.from_numpy(x)
    if library == "jax":
        import jax.numpy as jnp

        return jnp.array(x)
    if library == "dask":
        import dask.array

        return dask.array.from_array(x, chunks=3)
    if library == "strict":
        return array_api_strict.asarray(x, device=array_api_strict.Device(device or "CPU_DEVICE"))
    assert library == "numpy", backend
    return x


def host(x):
    """Copy an array of any backend, or a nest of them, to float64 NumPy."""
    if isinstance(x, dict):
        return {name: host(item) for name, item in x.items()}
    if isinstance(x, list | tuple):
        return [host(item) for item in x]
    if hasattr(x, "detach"):
        x = x.detach().double().numpy()
    elif type(x).__module__.startswith("array_api_strict"):
        x = np.from_dlpack(x)
    return np.array(x, dtype="float64")


def problem(shapes=None, steps=100, scale=1.0, seed=0):
    """Return starting parameters and a gradient for each step, as dicts of float64 arrays."""
    shapes = shapes or {"w": (5, 4), "b": (19,)}
    rng = np.random.default_rng(seed)
    start = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    grads = [{n: scale * rng.normal(0.3, size=s) for n, s in shapes.items()} for _ in range(steps)]
    return start, grads


def train(opt, backend, start, grads, dtype=None, inplace=False):
    """Step through `grads` and return the final parameters and state, still on the backend."""
    params = on(backend, start, dtype)
    state = opt.init(params)
    for grad in grads:
        params, state = opt.step(params, on(backend, grad, dtype), state, inplace=inplace)
    return params, state


def displacement_error(start, found, expected):
    """Return the worst error among parameters, relative to how far `expected` moved.

    A step that did nothing scores 1.
    """
    start, found, expected = host(start), host(found), host(expected)
    errors = [
        np.linalg.norm(found[name] - expected[name]) / np.linalg.norm(expected[name] - start[name])
        for name in start
    ]
    return float(np.max(errors))


def is_oldest(framework):
    return release(version(framework))[:2] == release(OLDEST[framework])[:2]


def needs_newer(framework, lack):
    """Skip on the framework's oldest supported release, which has nothing to compare with."""
    if is_oldest(framework):
        pytest.skip(f"{framework} {version(framework)} {lack}")


def peer(module, name):
    """Return what a framework has under `name`, which only its oldest release may lack."""
    if not hasattr(module, name):
        needs_newer(module.__name__.partition(".")[0], f"has no {name}")
    return getattr(module, name)


def new_ref(x):
    return peer(sys.modules["jax"], "new_ref")(x)


def update_nnx(optimizer, model, grads):
    """The Flax that goes with the oldest JAX keeps the model in the optimizer."""
    optimizer.update(*[model] * (not is_oldest("jax")), grads)
