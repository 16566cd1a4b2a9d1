"""PyTorch."""

import ctypes
import importlib
import mmap
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from operator import attrgetter
from typing import Any

import array_api_compat.torch
import numpy as np
import numpy.typing as npt
import torch

from xpoptim._backends.base import NO_DERIVATIVE, Backend, Guard, MemoryLayout, NumPyArray, Threads
from xpoptim._backends.numpy import NUMPY
from xpoptim._compat import torch as private
from xpoptim._compat.torch import is_recording
from xpoptim._util.lists import picker, same
from xpoptim._util.typing import Array, DType, Shape

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_LAZY_DEVICES = ("xla", "lazy")  # they trace operations and fuse them themselves
_GPUS = ("cuda", "xpu", "mps")
_HUGE = 1 << 22  # bytes
_LAYOUT = attrgetter("layout")
_DEVICE = attrgetter("device")
_FACTS = attrgetter("__class__", "shape", "dtype", "device", "layout", "requires_grad")


def _has_dtensor(arrays: Sequence[Array]) -> bool:
    if _PLAIN.issuperset(map(type, arrays)):
        return False
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and any(issubclass(t, kind) for t in set(map(type, arrays)))


def _parts(arrays: Sequence[Array]) -> Sequence[Array]:
    """Return the tensors that have the memory: for a DTensor, this process's part of it."""
    return list(map(_dtensor().local, arrays)) if _has_dtensor(arrays) else arrays


def _dtensor() -> Any:
    return importlib.import_module("xpoptim._backends.dtensor")  # which loads torch.distributed


@cache
def _openmp() -> Callable[[int, int, int, int], None] | None:
    """Find the entry point of torch's own thread pool.

    Its workers spin for a while after each torch operation, so a second pool would compete with
    them for cores. LLVM's and Intel's OpenMP runtimes export GNU's entry point too.
    """
    if "parallel backend: OpenMP" not in torch.__config__.parallel_info():
        return None
    prototype = ctypes.CFUNCTYPE(
        None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    )
    try:
        return prototype(("GOMP_parallel", ctypes.CDLL(private.locate_extension())))
    except (AttributeError, OSError):
        return None


def _prefer_huge_pages(address: int, size: int) -> None:
    """Ask what NumPy asks for its large arrays. Small pages' faults take longer than a step."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        span = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)


def _from_numpy(values: NumPyArray) -> Array:
    if values.dtype.name == "bfloat16":
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def _to_numpy(x: Array) -> NumPyArray:
    if x.dtype is torch.bfloat16:
        return np.asarray(x.view(torch.int16).numpy()).view(NUMPY.dtype("bfloat16"))
    return np.asarray(x.numpy())


def _sign(x: Array) -> Array:
    # torch.sign drops NaN, and array-api-compat mends that with a masked write, which reads the
    # device and fails on a DTensor.
    return torch.where(torch.isnan(x), x, torch.sign(x))


class Torch(Backend):
    defers = True

    def __init__(self) -> None:
        super().__init__("torch", array_api_compat.torch)
        self.overrides["sign"] = _sign

    def dtype(self, name: str) -> DType:
        return getattr(torch, name)

    def name_of(self, dtype: DType) -> str:
        return str(dtype).removeprefix("torch.")

    def widest_float(self, x: Array) -> DType:
        return torch.float32 if x.device.type == "mps" else torch.float64

    def describe(self, x: Array) -> Hashable:
        if type(x) not in _PLAIN and _has_dtensor([x]):
            return x.shape, x.requires_grad, _dtensor().placement(x), self.describe(*_parts([x]))
        return _FACTS(x), x.layout is torch.strided and x.stride(), x.is_neg()

    def guard(self, arrays: Sequence[Array]) -> Guard | None:
        if not _PLAIN.issuperset(map(type, arrays)):
            return None
        try:
            return _guard_with_repeats(arrays)
        except (AttributeError, RuntimeError, TypeError):  # it is private, so it may change
            return None

    def modes(self) -> Hashable:
        return (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            private.autocasts(),
            is_recording(),
        )

    def refusal(self, x: Array) -> str | None:
        return None if x.layout is torch.strided else f"a {x.layout} tensor"

    def targets(self, arrays: Sequence[Array]) -> Sequence[str]:
        if _has_dtensor(arrays):
            return "branches", "sharded"
        return "rows", "branches", "cpu" if arrays[0].is_cpu else "cuda", "foreach", "staged"

    def obstacle(self, arrays: Sequence[Array], inplace: bool) -> str | None:
        if is_recording():
            return "torch is transforming or tracing the step"
        if not inplace and torch.is_grad_enabled() and any(x.requires_grad for x in arrays):
            return "the step records an autograd graph"
        for x in (parts := _parts(arrays)):
            if type(x) not in _PLAIN:
                return f"{type(x).__name__} is a tensor subclass"
            if x.is_neg():
                return "one of its tensors is lazily negated"
        if (device := parts[0].device.type) in _LAZY_DEVICES:
            return f"the {device} device compiles its own operations"
        return None

    def any_sharded(self, arrays: Sequence[Array]) -> bool:
        return _has_dtensor(arrays)

    def by_parts(
        self, function: Callable[..., list[Array]], arrays: Sequence[Array], shapes: Sequence[Shape]
    ) -> list[Array]:
        if not _has_dtensor(arrays):
            return function(*arrays)
        found: list[Array] = _dtensor().by_parts(function, arrays, shapes)
        return found

    def layout(self, x: Array) -> MemoryLayout | None:
        x = x if type(x) in _PLAIN else _parts([x])[0]
        if type(x) not in _PLAIN or x.layout is not torch.strided or is_recording():
            return None
        if not x.is_cpu and x.device.type in ("meta", *_LAZY_DEVICES):
            return None
        size = x.element_size()
        return MemoryLayout(tuple(x.shape), tuple(size * stride for stride in x.stride()), size)

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        found = list(map(torch.Tensor.data_ptr, arrays))  # a DTensor's is 0
        return found if all(found) else list(map(torch.Tensor.data_ptr, _parts(arrays)))

    def comparable_addresses(self, arrays: Sequence[Array]) -> list[int]:
        """On a Mac's GPU, `data_ptr` is that of the buffer's object. Storages get made-up ones."""
        made_up: dict[int, int] = {}
        found = []
        for x in _parts(arrays):
            start = x.untyped_storage().data_ptr()
            if x.device.type not in ("cpu", "cuda", "xpu"):
                start = made_up.setdefault(start, (1 << 62) + (len(made_up) << 40))
            found.append(start + x.storage_offset() * x.element_size())
        return found

    def is_freed(self, x: Array) -> bool:
        x = _parts([x])[0]
        return not (x.is_meta or private.is_zero(x)) and x.untyped_storage().nbytes() == 0

    def numpy_view(self, x: Array) -> NumPyArray | None:
        if type(x) not in _PLAIN or not x.is_cpu or is_recording():
            return None
        if x.requires_grad:
            if torch.is_grad_enabled():
                return None
            x = x.detach()
        return _to_numpy(x)

    def from_numpy(self, values: NumPyArray, like: Array) -> Array:
        # CUDA stages pageable memory before it returns, so it need not wait for its queue.
        return _from_numpy(np.array(values, order="C")).to(like.device, non_blocking=like.is_cuda)

    def counter(self, values: npt.NDArray[np.int32], like: Array) -> Array:
        # On the CPU, as in torch.optim: scalars are then computed without touching the device.
        return torch.from_numpy(np.array(values))

    def beside(self, x: Array, like: Array) -> Array:
        if _has_dtensor([x]):
            x = _dtensor().gather_tensor(x)
        return x.to(like.device)

    def are_together(self, arrays: Sequence[Array]) -> bool:
        return _PLAIN.issuperset(map(type, arrays)) and len(set(map(_DEVICE, arrays))) == 1

    def threads(self) -> Threads:
        return Threads(torch.get_num_threads(), _openmp())

    def gpu(self, x: Array) -> int | str:
        if x.is_cuda and torch.version.hip is None:
            return int(x.get_device())
        return f"there is no kernel for {'ROCm' if x.is_cuda else x.device.type} devices"

    def deal(self, group: Any, count: int, turn: int) -> Any:
        from xpoptim._backends.dealing import Deal  # some builds have no torch.distributed

        return Deal([group], count, turn)

    def stream(self, gpu: int) -> int:
        return private.raw_stream(gpu)

    def is_capturing(self, x: Array) -> bool:
        cuda: Any = torch.cuda  # wherever `x` is: a replay would leave out work on the CPU
        return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())

    def scratch(self, size: int, like: Array) -> Array:
        return torch.empty(size, dtype=torch.float64, device=like.device)

    def astype(self, x: Array, dtype: DType) -> Array:
        return x.to(dtype)

    def reinterpret_bits(self, x: Array, dtype: str) -> Array:
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{NO_DERIVATIVE} with inplace=True or torch.no_grad()")
        return x.view(self.dtype(dtype))

    def as_pairs(self, x: Array) -> Array:
        return torch.view_as_real(x.resolve_conj())

    def views_pairs(self, x: Array) -> bool:
        return not x.is_conj()

    def from_pairs(self, x: Array) -> Array:
        return torch.complex(x[..., 0], x[..., 1])

    def copy(self, x: Array) -> Array:
        return x.clone()

    def empty_like(self, x: Array) -> Array:
        new = torch.empty_like(x)
        if new.nbytes >= _HUGE and new.is_cpu and type(new) is torch.Tensor:
            _prefer_huge_pages(new.data_ptr(), new.nbytes)
        return new

    def row_major(self, x: Array) -> Array:
        return x.contiguous()

    def prefers_float16(self, x: Array) -> bool:
        return x.device.type in _GPUS or super().prefers_float16(x)

    def lacks_products(self, x: Array) -> bool:
        if not x.is_cpu or self.prefers_float16(x):
            return False
        return x.dtype is torch.float16 or not private.cpu_multiplies_bfloat16()

    def add_product(self, x: Array, a: Array, b: Array, beta: Any = 1.0, alpha: Any = 1.0) -> Array:
        if a.shape[:-2] != b.shape[:-2] or {type(beta), type(alpha)} != {float}:
            return super().add_product(x, a, b, beta, alpha)
        stacks = (y.flatten(end_dim=-3) for y in (x, a, b))
        return torch.baddbmm(*stacks, beta=beta, alpha=alpha).reshape(x.shape)

    def sum_of_squares(self, arrays: Sequence[Array], scale: Array = None) -> Array:
        if _has_dtensor(arrays):
            return _dtensor().total(arrays, lambda parts: self.sum_of_squares(parts, scale))
        if scale is not None or is_recording() or not all(map(_takes_foreach_norm, arrays)):
            return super().sum_of_squares(arrays, scale)
        dtype = self.widest_float(arrays[0])
        by_kind = defaultdict(list)  # torch batches a list only if it has one device and dtype
        for x in arrays:
            by_kind[x.device, x.dtype].append(x)
        norms = (torch.stack(private.foreach_norm(xs, 2, dtype=dtype)) for xs in by_kind.values())
        return torch.cat([x.to(arrays[0].device) for x in norms]).square().sum()

    def scaled(self, arrays: Sequence[Array], factor: Array) -> list[Array]:
        alike = {(type(x) in _PLAIN, x.device, x.dtype) for x in arrays}
        if alike != {(True, factor.device, factor.dtype)} or factor.requires_grad or is_recording():
            return super().scaled(arrays, factor)
        return list(private.foreach_mul(list(arrays), factor))

    def all_finite(self, arrays: Sequence[Array]) -> Array:
        if not _has_dtensor(arrays):
            return super().all_finite(arrays)
        return _dtensor().total(arrays, lambda parts: (~self.all_finite(parts)).float()) == 0

    def version(self, x: Array) -> Hashable:
        return None if x.is_inference() else private.writes(x)

    @contextmanager
    def exact(self, x: Array) -> Iterator[None]:
        with ExitStack() as stack:
            if private.autocasts() and torch.amp.is_autocast_available(x.device.type):
                stack.enter_context(torch.autocast(x.device.type, enabled=False))
            private.multiply_exactly(stack, x.is_cuda)
            yield

    def result(self, x: Array, others: Sequence[Array]) -> Array:
        return x.clone() if private.find_base(x) is not None or any(x is y for y in others) else x

    def untracked(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def is_mutable(self, x: Array) -> bool:
        return True

    def write(self, target: Array, value: Array) -> None:
        with _writing(target):
            target.copy_(value)

    def mark_written(self, arrays: Sequence[Array]) -> None:
        private.increment_versions(arrays)

    def fetch_refusal(self, x: Array) -> str | None:
        return "a meta tensor, which has no values" if x.is_meta else self.refusal(x)

    def fetch(self, x: Array) -> NumPyArray:
        x = x.detach().full_tensor() if _has_dtensor([x]) else x.detach()
        return _to_numpy(x.cpu().resolve_conj().resolve_neg())

    def put(self, values: NumPyArray, like: Array) -> Array:
        made = _from_numpy(np.asarray(values, order="C"))
        if _has_dtensor([like]):
            return _dtensor().distribute_like(made, like)
        device = "cpu" if like.is_meta else like.device
        if made.shape != like.shape or like.is_contiguous() or 0 in like.stride():
            return made.to(device)
        return torch.empty_like(like, dtype=made.dtype, device=device).copy_(made)

    def put_parameter(self, values: NumPyArray, like: Array) -> Array:
        made = self.put(values, like)
        if isinstance(like, torch.nn.Parameter):
            return torch.nn.Parameter(made, like.requires_grad)
        return made.requires_grad_(like.requires_grad)

    def copy_beside(self, x: Array, like: Array, dtype: DType) -> Array:
        if x.shape == like.shape and {type(x), type(like)} <= _PLAIN and not is_recording():
            return torch.empty_like(like, dtype=dtype).copy_(x.detach())
        return x.detach().to(like.device, dtype, copy=True)

    def all_dense(self, arrays: Sequence[Array]) -> bool:
        return set(map(_LAYOUT, arrays)) <= {torch.strided}

    def sparse_rows(self, x: Array) -> tuple[Array, Array] | Array:
        if x.layout is torch.sparse_coo and x.sparse_dim() == 1:
            indices, values = private.sparse_parts(x)
            return indices[0], values
        return x.to_dense()

    def as_indices(self, indices: Array, values: Array) -> Array:
        if isinstance(indices, np.ndarray):
            indices = self.from_numpy(indices.astype(np.int64), values)
        return indices.as_subclass(torch.Tensor).to(values.device, torch.int64).contiguous()

    def add_rows(self, table: Array, indices: Array, values: Array) -> Array:
        return table.index_add_(0, indices, values)

    def take_rows(self, table: Array, indices: Array) -> Array:
        return table.index_select(0, indices)

    def put_rows(self, table: Array, indices: Array, values: Array) -> Array:
        with _writing(table):
            return table.index_copy_(0, indices, values)


def _guard_with_repeats(arrays: Sequence[Array]) -> Guard:
    """torch's guard fails any tensor that comes twice, as the blank of a measurement does."""
    firsts: dict[int, int] = {}
    origins = [firsts.setdefault(id(x), position) for position, x in enumerate(arrays)]
    if len(firsts) == len(arrays):
        return private.guard(arrays)
    pick_distinct, pick_origins = picker(list(firsts.values())), picker(origins)
    check = private.guard(pick_distinct(arrays))

    def fits(*new: Array) -> bool:
        repeats_alike = len(new) == len(origins) and same(new, pick_origins(new))
        return repeats_alike and check(*pick_distinct(new))

    return fits


def _takes_foreach_norm(x: Array) -> bool:
    # The CPU's norm adds in sequence and loses digits, and a norm has no derivative at zero.
    on_device = type(x) in _PLAIN and not x.is_cpu
    return on_device and x.is_floating_point() and not x.requires_grad


def _writing(target: Array) -> AbstractContextManager[Any]:
    """Allow the write that a raw kernel would make, whichever mode made the tensor."""
    return torch.inference_mode() if target.is_inference() else torch.no_grad()


TORCH = BACKEND = Torch()
