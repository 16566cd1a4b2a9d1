"""Compiling with NVRTC and launching with the driver. Only this module imports their bindings."""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

from cuda.bindings import driver, nvrtc

# Without contraction the rounding is that of the other paths. Memory bounds these kernels.
_OPTIONS = ("--fmad=false", "--std=c++17")
_OLDEST = 70  # the first architecture that has `__grid_constant__`


def _ok(status: Any, *results: Any) -> Any:
    if status != 0:
        raise RuntimeError(status.name)
    return results[0] if results else None


def _nearest(architecture: int) -> int | None:
    """Return the newest architecture that NVRTC knows, and whose code this one can run."""
    known = _ok(*nvrtc.nvrtcGetSupportedArchs())
    return max((x for x in known if _OLDEST <= x <= architecture), default=None)


def compiled(text: str, architecture: int) -> bytes:
    """Return a CUBIN or, for a GPU that is newer than NVRTC, PTX for the driver to finish.

    PTX would not do for all: a driver refuses that of an NVRTC which is newer than itself.
    """
    nearest = _nearest(architecture)
    if nearest == architecture:
        target, size_of, read = f"sm_{nearest}", nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
    else:
        target, size_of, read = f"compute_{nearest}", nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
    options = [x.encode() for x in (*_OPTIONS, f"--gpu-architecture={target}")]
    program = _ok(*nvrtc.nvrtcCreateProgram(text.encode(), b"xpoptim.cu", 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != 0:
            log = bytes(_ok(*nvrtc.nvrtcGetProgramLogSize(program)))
            _ok(*nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(log.decode(errors="replace").strip("\0\n"))
        binary = bytes(_ok(*size_of(program)))
        _ok(*read(program, binary))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _opened(gpu: int) -> tuple[Any, int]:
    """Return the context that torch and CuPy use on a GPU, and its architecture, as in 80."""
    _ok(*driver.cuInit(0))
    device, kinds = _ok(*driver.cuDeviceGet(gpu)), driver.CUdevice_attribute
    major = kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    minor = kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
    tens, ones = (_ok(*driver.cuDeviceGetAttribute(kind, device)) for kind in (major, minor))
    return _ok(*driver.cuDevicePrimaryCtxRetain(device)), 10 * tens + ones


def too_old_or_new(gpu: int) -> str | None:
    """Say why a GPU is too old for the kernel, or NVRTC is absent or too new for it, if so."""
    architecture = _opened(gpu)[1]
    if architecture < _OLDEST:
        return f"the CUDA kernel needs sm_{_OLDEST} or later, and this GPU is sm_{architecture}"
    try:
        nearest = _nearest(architecture)
    except (OSError, RuntimeError):  # the bindings look for the library on their first call
        # A driver cannot load the code of a later major release, and CUDA 13 starts at sm_75.
        major = _ok(*driver.cuDriverGetVersion()) // 1000
        package = "nvidia-cuda-nvrtc-cu12"
        if major >= 13 and architecture >= 75:
            package = '"nvidia-cuda-nvrtc==13.*"'
        return f"the CUDA kernel needs NVRTC, which was not found. Run: pip install {package}"
    if nearest is None:
        return (
            f"the installed NVRTC is too new for sm_{architecture}. Use torch or CuPy for CUDA 12, "
            "and run: pip uninstall nvidia-cuda-nvrtc && pip install nvidia-cuda-nvrtc-cu12"
        )
    return None


def argument_bytes() -> int:
    """Return the size of the largest argument. From CUDA 12.1 it is larger, on sm_70 and later."""
    major, minor = nvrtc.nvrtcVersion()[1:]
    oldest = min(_ok(*driver.cuDriverGetVersion()), 1000 * major + 10 * minor)
    return 32764 if oldest >= 12010 else 4096


@lru_cache(maxsize=256)
def loaded(text: str, names: tuple[str, ...], gpu: int) -> dict[str, Any]:
    """Return the functions of a text. They are never unloaded: a CUDA graph may hold them."""
    context, architecture = _opened(gpu)
    binary = compiled(text, architecture)
    _ok(*driver.cuCtxPushCurrent(context))
    try:
        module = _ok(*driver.cuModuleLoadData(binary))
        return {name: _ok(*driver.cuModuleGetFunction(module, name.encode())) for name in names}
    finally:
        driver.cuCtxPopCurrent()


def launch(gpu: int, stream: int, calls: Iterable[tuple[Any, int, int, int]]) -> None:
    """Queue functions, each with its blocks, threads and the address of its list of arguments."""
    _ok(*driver.cuCtxPushCurrent(_opened(gpu)[0]))  # this thread may have another, or none
    try:
        for function, blocks, threads, arguments in calls:
            _ok(
                *driver.cuLaunchKernel(
                    function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, 0
                )
            )
    finally:
        driver.cuCtxPopCurrent()
