"""A stand-in for NVIDIA's driver, which runs a kernel's text on the host, built by g++.

Each thread is a fiber, so barriers, shuffles and shared memory are real, and one that some threads
miss is an error. It shows that the text computes the right numbers, and that the launcher packs its
arguments rightly. It shows nothing about a GPU.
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
#define __launch_bounds__(...)
static struct { unsigned x; } threadIdx, blockIdx;
typedef void* Context[5];  // unlike swapcontext, these built-ins make no system call
static Context scheduler, fibers[1024];
[[gnu::no_sanitize_address]] static void resume(Context context) { __builtin_longjmp(context, 1); }
static void swap(Context from, Context to) { if (!__builtin_setjmp(from)) resume(to); }
static void* waits_at[1024];  // the call at which a thread has stopped, or null once it is done
static bool is_undefined;
static void wait_at(void* call) {
    waits_at[threadIdx.x] = call;
    swap(fibers[threadIdx.x], scheduler);
}
static void __syncthreads() { wait_at(__builtin_return_address(0)); }
static void __syncwarp() { wait_at(__builtin_return_address(0)); }
static unsigned __shfl_xor_sync(unsigned mask, unsigned x, int distance) {
    static unsigned offers[1024];
    is_undefined |= mask != 0xFFFFFFFF || distance >= 32;
    offers[threadIdx.x] = x;
    wait_at(__builtin_return_address(0));
    x = offers[threadIdx.x ^ distance];
    wait_at(__builtin_return_address(0));
    return x;
}
"""
_LAUNCHER = r"""
extern "C" const int step_bytes = sizeof(Step), launch_bytes = sizeof(Launch);
static void* kernel;
static Launch argument;
static bool takes_launch;
static void thread() {
    if (takes_launch) ((void (*)(Launch)) kernel)(argument);
    else ((void (*)(Step)) kernel)(argument.step);
}
static void serve() {
    for (;; thread()) wait_at(nullptr);
}
static void start_fiber() {
    static char stacks[1024][1 << 16];
    ucontext_t fiber;
    getcontext(&fiber);
    fiber.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
    makecontext(&fiber, serve, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&fiber);
}
// Stricter than CUDA: all threads of a block must stop at the same call, even for a warp's sake.
static bool run_block(unsigned threads) {
    do {
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            swap(scheduler, fibers[threadIdx.x]);
        for (unsigned other = 1; other < threads; other++)
            if (waits_at[other] != waits_at[0]) return false;
    } while (waits_at[0]);
    return true;
}
extern "C" int run(void* function, int blocks, int threads, void* given, int bytes, bool waits) {
    kernel = function;
    takes_launch = bytes == launch_bytes;
    is_undefined = false;
    memcpy(&argument, given, bytes);
    for (threadIdx.x = 0; waits && threadIdx.x < unsigned(threads); threadIdx.x++) start_fiber();
    for (blockIdx.x = blocks; blockIdx.x--;) {  // in no order that a kernel could count on
        if (waits && !run_block(threads)) return true;
        if (!waits) for (threadIdx.x = 0; threadIdx.x < unsigned(threads); threadIdx.x++) thread();
    }
    return is_undefined;
}
"""
OK = real.CUresult.CUDA_SUCCESS
IS_SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")


@cache
def _built(text):
    # -nostdinc++ takes C's math.h, which compiles faster and has no overloads to hide behind.
    flags = ["-shared", "-fPIC", "-ffp-contract=off", "-nostdinc++", "-fno-strict-aliasing"]
    flags.append("-fcf-protection=none")  # a shadow stack would not follow the fibers
    if IS_SANITIZED:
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
        library, pattern = _built(text), rf"KERNEL\({name.decode()}, (\w+) (.*?)\n}}"
        struct, body = re.search(pattern, text, re.DOTALL).groups()
        size = ctypes.c_int.in_dll(library, f"{struct.lower()}_bytes").value
        return OK, (library, name.decode(), size, "__sync" in body or "_sharers" in body)

    def cuLaunchKernel(self, function, *sizes_and_more):
        blocks, y, z, threads, ty, tz, memory, stream, arguments, extra = sizes_and_more
        assert (y, z, ty, tz, memory, extra) == (1, 1, 1, 1, 0, 0)
        assert (stream, self.current) == (self.stream, [self.context])
        assert blocks > 0
        self.events["launches"] += 1
        library, name, size, waits = function
        assert size <= (32764 if self.version >= 12010 else 4096)
        argument = ctypes.string_at(ctypes.c_size_t.from_address(arguments).value, size)

        def run():
            failed = library.run(getattr(library, name), blocks, threads, argument, size, waits)
            assert not failed, f"threads of {name} miss a barrier or a shuffle"

        run() if self.graph is None else self.graph.append(run)
        return (OK,)


GPU = Driver()
