"""A stand-in for CuPy: NumPy arrays, and kernels that the host's C++ compiler builds.

It shows that the generated text computes the right numbers and that the runner calls it rightly.
It shows nothing about a GPU.
"""

import ctypes
import subprocess
import tempfile
from collections import Counter
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace

import array_api_compat.numpy
import numpy as np

events = Counter()
"""The numbers of "launches" and of "reads" by the host."""

_PRELUDE = """
#include <stdint.h>
#include <string.h>
#include <math.h>
typedef float float32;
typedef double float64;
typedef int64_t int64;
typedef _Float16 float16;
struct bfloat16 {
    uint16_t bits;
    explicit bfloat16(float x) {
        uint32_t wide;
        memcpy(&wide, &x, 4);
        bits = x != x ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
    }
    explicit operator float() const {
        uint32_t wide = uint32_t(bits) << 16;
        float x;
        memcpy(&x, &wide, 4);
        return x;
    }
};
"""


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
        events["reads"] += 1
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

    def __getitem__(self, key):
        return _on_device(super().__getitem__(key))


def _on_device(x):
    return np.asarray(x).view(ndarray) if isinstance(x, np.ndarray | np.generic) else x


def asnumpy(x):
    events["reads"] += 1
    return np.array(x)


@cache
def _compiled(text):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        # -nostdinc++ takes C's math.h, which compiles faster and has no overloads to hide behind.
        flags = ["-shared", "-fPIC", "-ffp-contract=off", "-nostdinc++", "-Wall", "-Werror"]
        command = ["g++", *flags, "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(str(library)).kernel


class ElementwiseKernel:
    def __init__(self, in_params, out_params, operation, name, options):
        self.operation = operation
        self.params = [
            SimpleNamespace(raw=words[0] == "raw", dtype=words[-2], name=words[-1], const=const)
            for params, const in ((in_params, "const "), (out_params, ""))
            for words in map(str.split, params.split(","))
        ]

    def __call__(self, *args, size=None):
        events["launches"] += 1
        buffers, lines, shapes = [], [], set()
        for i, (param, x) in enumerate(zip(self.params, args, strict=True)):
            pointer = f"(({param.const}{param.dtype}*) args[{i}])"
            if isinstance(x, np.ndarray):
                assert isinstance(x, ndarray), "a host array"
                assert (x.dtype.name, x.ndim, x.flags.c_contiguous) == (param.dtype, 1, True)
                shapes |= set() if param.raw else {x.size}
                value = pointer if param.raw else f"{pointer}[i]"
            else:
                x, value = np.array(x, param.dtype), f"*{pointer}"
            buffers.append(x)
            lines.append(f"[[maybe_unused]] auto&& {param.name} = {value};")
        (size,) = shapes if size is None else [size, *shapes]
        body = "\n".join([*lines, self.operation])
        loop = f"for (long long i = 0; i < size; i++) {{\n{body}\n}}"
        kernel = _compiled(
            f'{_PRELUDE}extern "C" void kernel(long long size, void** args) {{{loop}}}'
        )
        addresses = (ctypes.c_void_p * len(buffers))(*(x.ctypes.data for x in buffers))
        kernel(ctypes.c_longlong(size), addresses)


def _module(name, library, **own):
    def lookup(name):
        found = getattr(library, name)
        if not callable(found) or isinstance(found, type):
            return found
        return lambda *args, device=None, **options: _on_device(found(*args, **options))

    module = ModuleType(name)
    vars(module).update(own, __getattr__=lookup)
    return module


cupy = _module(
    "cupy",
    np,
    ndarray=ndarray,
    ElementwiseKernel=ElementwiseKernel,
    asnumpy=asnumpy,
    cuda=SimpleNamespace(Device=Device),
)
compat = _module("array_api_compat.cupy", array_api_compat.numpy)
