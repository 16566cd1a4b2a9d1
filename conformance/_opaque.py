"""NumPy arrays in a wrapper that refuses to show its values.

It stands in for an accelerator, so that a host read is caught where only NumPy is installed.
"""

import operator
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import array_api_compat.numpy
import numpy as np

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_PLAIN = ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem")
_ATTRIBUTES = ("shape", "dtype", "ndim", "size", "T")


class OpaqueArray:
    __array_ufunc__ = None

    def __init__(self, values: Any) -> None:
        self._values = np.array(values)

    def __array_namespace__(self, api_version: str | None = None) -> ModuleType:
        return _NAMESPACE

    def __getattr__(self, name: str) -> Any:
        if name not in _ATTRIBUTES:
            raise AttributeError(f"arrays have no attribute {name!r} in the Array API standard")
        return _wrap(getattr(self._values, name))

    @property
    def device(self) -> None:
        return None

    @property
    def mT(self) -> "OpaqueArray":
        return OpaqueArray(np.swapaxes(self._values, -1, -2))

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise RuntimeError("an array's value was read on the host")

    __array__ = __bool__ = __float__ = __int__ = __index__ = _refuse


class _Namespace(ModuleType):
    def __init__(self, module: ModuleType) -> None:
        super().__init__("opaque")
        self._module = module

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        if isinstance(found, ModuleType):
            return _Namespace(found)
        return partial(_call, found) if callable(found) and not isinstance(found, type) else found


def _wrap(x: Any) -> Any:
    if isinstance(x, tuple | list):
        return type(x)(*map(_wrap, x)) if hasattr(x, "_fields") else type(x)(map(_wrap, x))
    return OpaqueArray(x) if isinstance(x, np.ndarray | np.generic) else x


def _unwrap(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(_unwrap, x))
    return x._values if isinstance(x, OpaqueArray) else x


def _call(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    return _wrap(function(*_unwrap(args), **{key: _unwrap(x) for key, x in options.items()}))


def _method(name: str, reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")
    return lambda *operands: _call(function, *(operands[::-1] if reflected else operands))


for _name in _BINARY + _PLAIN:
    setattr(OpaqueArray, f"__{_name}__", _method(_name))
for _name in _BINARY:
    setattr(OpaqueArray, f"__r{_name}__", _method(_name, reflected=True))

_NAMESPACE = _Namespace(array_api_compat.numpy)
