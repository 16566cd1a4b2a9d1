"""A description of the public API, from which a break can be told from an addition."""

import inspect
from pkgutil import resolve_name

import xpoptim as xo

HOSTS = ("caffe2", "keras", "mindspore", "mxnet", "optax", "tensorlayer", "torch", "tvm")
MODULES = [
    *("xpoptim", "xpoptim.schedules", "xpoptim.conformance"),
    *(f"xpoptim.like.{name}" for name in xo.like.__all__),
    *(f"xpoptim.adapters.{name}" for name in HOSTS),
    *("xpoptim.like.torch:lr_scheduler", "xpoptim.like.keras:schedules"),
    "xpoptim.like.optax:schedules",
]


def public():
    """Return every public object by its path."""
    return {
        f"{path.replace(':', '.')}.{name}": getattr(module, name)
        for path, module in zip(MODULES, map(resolve_name, MODULES), strict=True)
        for name in module.__all__
    }


def functions_and_classes():
    """Return those that a pickle refers to by name, as when a `partial` holds one."""
    return {path: x for path, x in public().items() if inspect.isfunction(x) or inspect.isclass(x)}


def _shown(default):
    """A function's `repr` has its address, which differs in each process."""
    return "<function>" if inspect.isfunction(default) else repr(default)


def arguments(value):
    """Return each argument as `name kind=default`, or None for what has no signature."""
    if not callable(value) or value is xo.Scalar:
        return None
    return [
        f"{p.name} {p.kind.name.lower()}"
        + ("" if p.default is p.empty else f"={_shown(p.default)}")
        for p in inspect.signature(value).parameters.values()
    ]


def describe():
    """Return the arguments of every public name, and of each method that the project defines."""
    found = {}
    for path, value in public().items():
        found[path] = arguments(value)
        bases = value.__mro__ if isinstance(value, type) else ()
        own = {k for base in bases if base.__module__.startswith("xpoptim") for k in vars(base)}
        for key in sorted(own):
            if not key.startswith("_") and key not in getattr(value, "_fields", ()):
                found[f"{path}.{key}"] = arguments(getattr(value, key))
    return found
