"""A description of the public API, from which a break can be told from an addition."""

import importlib
import inspect

import xpoptim as xo

HOSTS = ("caffe2", "keras", "mindspore", "mxnet", "optax", "tensorlayer", "torch", "tvm")
MODULES = [
    *("xpoptim", "xpoptim.schedules", "xpoptim.conformance"),
    *(f"xpoptim.like.{name}" for name in xo.like.__all__),
    *(f"xpoptim.adapters.{name}" for name in HOSTS),
]


def arguments(value):
    """Return each argument as `name kind=default`, or None for what has no signature."""
    if not callable(value) or value is xo.Scalar:
        return None
    return [
        f"{p.name} {p.kind.name.lower()}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(value).parameters.values()
    ]


def describe():
    """Return the arguments of every public name, and of each method that the project defines."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = arguments(value)
            bases = value.__mro__ if isinstance(value, type) else ()
            own = {k for base in bases if base.__module__.startswith("xpoptim") for k in vars(base)}
            for key in sorted(own):
                if not key.startswith("_") and key not in getattr(value, "_fields", ()):
                    found[f"{path}.{key}"] = arguments(getattr(value, key))
    return found
