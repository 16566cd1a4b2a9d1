"""All that is used of torch's private names, and of those that differ between its releases.

`tracers` has the one name that must also work with a torch that is too old for this module.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad, profiler
from torch.nn.utils import clip_grad
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from xpoptim._compat import versions

versions.require("torch")

autocasts = torch._C._is_any_autocast_enabled
increment_versions = torch._C._increment_version
lazy_clone = torch._lazy_clone
foreach_copy = torch._foreach_copy_
foreach_mul = torch._foreach_mul
foreach_norm = torch._foreach_norm

_TAKES_TAGS = versions.release(torch.__version__) >= (2, 8)
NO_CUDA_GRAPH: dict[str, Any] = {"tags": [torch.Tag.cudagraph_unsafe]} if _TAKES_TAGS else {}
"""The options of a custom operation that no CUDA graph may replay."""


def find_foreach(op: str, inplace: bool) -> Any:
    """Return the function that applies an operation to lists of tensors."""
    return getattr(torch, f"_foreach_{op}_" if inplace else f"_foreach_{op}")


def locate_extension() -> str:
    """Return the path of the shared library that links to all of torch's others."""
    return torch._C.__file__


# Every step asks these, and finding a name in `torch._C` takes as long as calling it.
_are_transforms_active = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_find_dispatch_mode, _PROXY = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.PROXY


def is_recording() -> bool:
    """Tell whether something is recording operations, and so would miss a raw kernel's."""
    return (
        _are_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
        or (_count_dispatch_modes() > 0 and _find_dispatch_mode(_PROXY) is not None)
    )


def is_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether a hook or the profiler wants to know of a step."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or profiler._is_profiler_enabled
    )


class ScalerAware:
    """Answers `GradScaler`'s question whether a step takes `grad_scale` and `found_inf`."""

    def _takes_loss_scale(self) -> bool:
        raise NotImplementedError

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self._takes_loss_scale()


def wants_one_graph() -> bool:
    """Tell whether the `torch.compile` that is tracing was given `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return Dynamo's C++ check of types, dtypes, devices, shapes, strides and dispatch keys."""
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    guards: Any = torch._C._dynamo.guards
    check: Callable[..., bool] = guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check
    return check


def raw_stream(gpu: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(gpu))  # as Inductor does, for speed


def cpu_multiplies_bfloat16() -> bool:
    """Tell whether oneDNN has instructions for such products. On x86 it may only emulate them."""
    backends: Any = torch.backends
    if not (backends.mkldnn.is_available() and backends.mkldnn.enabled):
        return False
    is_x86 = backends.cpu.get_cpu_capability().startswith("AVX")
    if is_x86 and not torch.cpu._is_avx512_bf16_supported():
        return False
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def multiply_exactly(undo: ExitStack, on_cuda: bool) -> None:
    """Make products of float32 matrices keep all their bits, until `undo` closes."""
    if _HAS_FP32_PRECISION:
        backend = "cuda" if on_cuda else "mkldnn"
        matmul = getattr(torch.backends, backend).matmul
        if matmul.fp32_precision in ("tf32", "bf16"):
            undo.callback(setattr, matmul, "fp32_precision", _read_own_precision(backend))
            matmul.fp32_precision = "ieee"
    elif (precision := torch.get_float32_matmul_precision()) != "highest":
        undo.callback(torch.set_float32_matmul_precision, precision)
        torch.set_float32_matmul_precision("highest")


_HAS_FP32_PRECISION = hasattr(torch.backends.mkldnn, "matmul")


def _read_own_precision(backend: str) -> str:
    """Return the narrow precision that a backend's products have, or "none" if they inherit it.

    torch shows only the value in effect. So the levels above are changed for a moment, from the
    top: one that still shows the value then has it as its own.
    """
    core: Any = torch._C
    read, write = core._get_fp32_precision_getter, core._set_fp32_precision_setter
    precision: str = read(backend, "matmul")
    with ExitStack() as undo:
        for level in ("generic", backend):
            if read(level, "all") == precision:
                undo.callback(write, level, "all", precision)
                write(level, "all", "ieee")
        return precision if read(backend, "matmul") == precision else "none"


def is_fake(x: Any) -> bool:
    return isinstance(x, FakeTensor)


def is_zero(x: Tensor) -> bool:
    """Tell whether `x` is of the kind that is all zeros and has no memory."""
    return x._is_zerotensor()


def find_base(x: Tensor) -> Tensor | None:
    """Return the tensor of which `x` is a view."""
    return x._base


def writes(x: Tensor) -> int:
    return x._version


def has_one_owner(x: Tensor) -> bool:
    """Tell whether `x` is known to be the only way to reach its storage."""
    if not hasattr(torch._C, "_storage_Use_Count"):  # old builds have it only with CUDA
        return False
    storage = x.untyped_storage()
    holders: int = torch._C._storage_Use_Count(storage._cdata)  # `storage` is one of them
    owners: int = x._use_count()  # type: ignore[attr-defined]  # DLPack is another
    return holders == 2 and owners == 1


def sparse_parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices and values of a COO tensor, which need not be coalesced."""
    return x._indices(), x._values()


def read_local_part(dtensor: Any) -> Any:
    """Return this process's part of a DTensor. `to_local` would go through autograd."""
    return dtensor._local_tensor


def wrap_local_part(part: Tensor, like: Any) -> Any:
    """Return the DTensor that is distributed as `like` is."""
    from torch.distributed.tensor import DTensor

    return DTensor(part, like._spec, requires_grad=False)


def pending_type() -> Any:
    """Return the class of a tensor that a collective is still filling."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return AsyncCollectiveTensor


def after_backward(action: Callable[[], None]) -> None:
    """From inside a backward pass, have `action` called when that ends."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def has_scaled(scaler: Any) -> bool:
    return bool(scaler.is_enabled()) and scaler._scale is not None


def runs_backward_again(node: Any) -> bool:
    """Tell whether a node of a graph is a reentrant checkpoint's, torch's or a copy of that."""
    return "run_function" in vars(node) or "Checkpoint" in type(node).__name__


def before_clipping(check: Callable[[list[Tensor], float], None]) -> None:
    """Show `check` the parameters and the limit of every `clip_grad_norm_`, which has no hook."""
    clip = clip_grad._clip_grads_with_norm_

    @wraps(clip)
    def checked(parameters: Any, max_norm: float, *args: Any, **keywords: Any) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        check(parameters, max_norm)
        clip(parameters, max_norm, *args, **keywords)

    clip_grad._clip_grads_with_norm_ = checked
