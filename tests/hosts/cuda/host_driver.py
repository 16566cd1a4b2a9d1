"""A stand-in for NVIDIA's driver, which runs a kernel's text on the host, built by g++.

Each thread is a fiber, so barriers and shared memory are real. It shows that the text computes the
right numbers, and that the launcher packs its arguments rightly. It shows nothing about a GPU.
"""

import ctypes
import os
import re
import subprocess
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

from cuda.bindings import driver as real

_SHIM = r"""
#include <math.h>
#include <string.h>
#include <ucontext.h>
#define __global__
#define __device__
#define __forceinline__ static inline
#define __grid_constant__
#define __shared__ static
static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler, fibers[1024];
static void __syncthreads() { swapcontext(&fibers[threadIdx.x], &scheduler); }
"""
_LAUNCHER = r"""
static_assert(sizeof(Launch) <= 4096);
static void (*kernel)(Launch);
static Launch argument;
static bool finished[1024];
static char stacks[1024][1 << 16];
static void thread() { kernel(argument); finished[threadIdx.x] = true; }
extern "C" void run(void (*function)(Launch), int blocks, int threads, void* given, bool waits) {
    kernel = function;
    memcpy(&argument, given, sizeof argument);
    for (blockIdx.x = blocks; blockIdx.x--;) {  // in no order that a kernel could count on
        for (threadIdx.x = 0; threadIdx.x < unsigned(threads); threadIdx.x++) {
            if (!waits) { thread(); continue; }
            ucontext_t& fiber = fibers[threadIdx.x];
            getcontext(&fiber);
            fiber.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
            fiber.uc_link = &scheduler;
            makecontext(&fiber, thread, 0);
            finished[threadIdx.x] = false;
        }
        while (memchr(finished, false, threads))
            for (threadIdx.x = 0; threadIdx.x < unsigned(threads); threadIdx.x++)
                if (!finished[threadIdx.x]) swapcontext(&scheduler, &fibers[threadIdx.x]);
    }
}
"""
OK = real.CUresult.CUDA_SUCCESS


@cache
def _built(text):
    # -nostdinc++ takes C's math.h, which compiles faster and has no overloads to hide behind.
    flags = ["-shared", "-fPIC", "-ffp-contract=off", "-nostdinc++", "-fno-strict-aliasing"]
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        flags += ["-fsanitize=address,alignment", "-fno-sanitize-recover", "--param=asan-stack=0"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = ["g++", *flags, "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=_SHIM + text + _LAUNCHER, text=True, check=True)
        return ctypes.CDLL(str(library))


class Driver:
    """The functions of `cuda.bindings.driver` that the launcher calls.

    Attributes:
        texts: The source of each CUBIN or PTX, which the host cannot run.
        events: The numbers of "launches", and of "reads" by the host.
        graph: While it is a list, work is captured in it and not done.
    """

    CUdevice_attribute = real.CUdevice_attribute
    stream, context = 7, "primary"

    def __init__(self):
        self.texts, self.events, self.graph = {}, Counter(), None
        self.architecture, self.current, self.version = 80, [], 13000

    def is_capturing(self, *_):
        return self.graph is not None

    def cuInit(self, flags):
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuDeviceGet(self, gpu):
        return OK, gpu

    def cuDeviceGetAttribute(self, kind, device):
        return OK, divmod(self.architecture, 10)[kind.name.endswith("MINOR")]

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, self.context

    def cuCtxPushCurrent(self, context):
        self.current.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.current.pop()

    def cuModuleLoadData(self, binary):
        assert self.current == [self.context]
        return OK, self.texts[binary]

    def cuModuleGetFunction(self, text, name):
        body = re.search(rf"KERNEL\({name.decode()}\) .*?\n}}", text, re.DOTALL)[0]
        return OK, (_built(text), name.decode(), "__shared__" in body)

    def cuLaunchKernel(self, function, *sizes_and_more):
        blocks, y, z, threads, ty, tz, memory, stream, arguments, extra = sizes_and_more
        assert (y, z, ty, tz, memory, extra) == (1, 1, 1, 1, 0, 0)
        assert (stream, self.current) == (self.stream, [self.context])
        assert blocks > 0
        self.events["launches"] += 1
        library, name, waits = function
        argument = ctypes.string_at(ctypes.c_size_t.from_address(arguments).value, 4096)

        def run():
            library.run(getattr(library, name), blocks, threads, argument, waits)

        run() if self.graph is None else self.graph.append(run)
        return (OK,)


GPU = Driver()
