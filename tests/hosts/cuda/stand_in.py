"""A stand-in for CuPy: NumPy arrays that say they are on a GPU, and count the host's reads."""

from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import array_api_compat.numpy
import numpy as np
from host_driver import GPU


class Device(nullcontext):
    def __init__(self, id=0):
        super().__init__()
        self.id = id

    def __eq__(self, other):
        return self.id == other.id

    def __str__(self):
        return f"<Device {self.id}>"


def _read(name):
    def method(self, *args):
        GPU.events["reads"] += 1
        return getattr(np.asarray(self), name)(*args)

    return method


class ndarray(np.ndarray):
    device = Device()
    __bool__, __float__, __int__, item, tolist = map(
        _read, ["__bool__", "__float__", "__int__", "item", "tolist"]
    )

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def get(self):
        GPU.events["reads"] += 1
        return np.array(self)

    def __getitem__(self, key):
        return _on_device(super().__getitem__(key))


def _on_device(x):
    return np.asarray(x).view(ndarray) if isinstance(x, np.ndarray | np.generic) else x


def _module(name, library, **own):
    def lookup(name):
        found = getattr(library, name)
        if not callable(found) or isinstance(found, type):
            return found
        return lambda *args, device=None, **options: _on_device(found(*args, **options))

    module = ModuleType(name)
    vars(module).update(own, __getattr__=lookup)
    return module


_stream = SimpleNamespace(ptr=GPU.stream, is_capturing=GPU.is_capturing)
_cuda = SimpleNamespace(
    Device=Device, get_current_stream=lambda gpu: _stream, runtime=SimpleNamespace(is_hip=False)
)
cupy = _module("cupy", np, ndarray=ndarray, cuda=_cuda, asnumpy=np.array)
compat = _module("array_api_compat.cupy", array_api_compat.numpy)
