"""The private paths that released pickles name, kept loading. Nothing else may use them."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

from xpoptim._storage import Storage

_MOVED = {
    "_keras_wrap": "keras._wrap",
    "_optax_transform": "optax._transform",
    "_settings": "_shared.settings",
    "_store": "_shared.store",
    "_torch_state": "torch._entries",
    "_torch_wrap": "torch._wrap",
    "_variables": "_shared.variables",
    "_whole": "_shared.store",
}


class _Storage:
    def __new__(cls, *fields: Any) -> Any:
        return Storage(*fields[:3])  # torch's had a fourth, which its optimizer's class now tells


class _Member:
    def __new__(cls, variable: Any, access: Any) -> Any:
        return variable


class _WholeStore:
    def __setstate__(self: Any, saved: dict[str, Any]) -> None:
        self.__class__ = _lookup("_store", "Store")
        held = [(key, key.rpartition("#")[0], x) for key, x in saved["_model"].items()]
        storage, state = Storage(**saved["_options"]), saved["_state"] or None
        self.__setstate__({"precision": storage, "state": state, "variables": held, "whole": True})


class _Whole:
    def __setstate__(self: Any, saved: dict[str, Any]) -> None:
        self.__class__ = _lookup("_torch_wrap", "WholeModel")
        self.__setstate__({"_storage": Storage(**saved.pop("_options"))} | saved)


_REPLACED = {
    "Precision": _Storage,
    "Storage": _Storage,
    "Whole": _Whole,
    "WholeStore": _WholeStore,
    "_Member": _Member,
}


def _lookup(module: str, name: str) -> Any:
    if name.startswith("__"):  # tools that look through all modules must not import a framework
        raise AttributeError(name)
    new = f"{__package__}.{_MOVED[module]}"
    return _REPLACED.get(name) or getattr(importlib.import_module(new), name)


for _old in _MOVED:
    _alias = sys.modules[f"{__package__}.{_old}"] = ModuleType(f"{__package__}.{_old}")
    vars(_alias)["__getattr__"] = partial(_lookup, _old)
