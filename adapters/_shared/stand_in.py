"""Letting an adapter take the place of its framework's whole module."""

import sys
from types import ModuleType
from typing import Any


def stand_in(name: str, host: ModuleType) -> None:
    """Give the module `name` every public name of `host` that it lacks, submodules included."""
    module, public = sys.modules[name], {key for key in dir(host) if not key.startswith("_")}
    for key in public - vars(module).keys():
        value = vars(module)[key] = getattr(host, key)
        if isinstance(value, ModuleType):  # for `from adapter.submodule import ...`
            sys.modules[f"{name}.{key}"] = value

    def later(key: str) -> Any:
        if key.startswith("_") or not hasattr(host, key):
            raise AttributeError(f"neither {name} nor {host.__name__} has the name {key!r}")
        return getattr(host, key)

    vars(module)["__getattr__"] = later
