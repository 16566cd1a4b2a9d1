"""Copies of a loaded state that take no memory of their own until one side is written.

A checkpoint is usually dropped before the next step, and is then never held twice.
"""

from typing import Any, cast

import torch
from torch import Tensor

from xpoptim._compat.torch import has_one_owner, lazy_clone
from xpoptim.host import arrays


def copied(value: Any, device: torch.device | None = None, lazily: bool = False) -> Any:
    """Copy a nest of containers and tensors. Anything else in it is kept as it is."""
    if isinstance(value, Tensor):
        if lazily and device in (None, value.device):
            return copy_on_write(value)
        return value.detach().to(device or value.device, copy=True)
    if isinstance(value, dict):
        return {key: copied(item, device, lazily) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(copied(item, device, lazily) for item in value)
    return value


def copy_on_write(x: Tensor) -> Tensor:
    """Return a copy of `x`. No CUDA graph may hold its address, which can change."""
    if arrays.is_sharded(x):
        return cast(Tensor, arrays.map_local(copy_on_write, x))
    if not _is_alone(x):
        return x.detach().clone()
    try:
        copy = lazy_clone(x)
    except RuntimeError:  # the memory is NumPy's, or a file's
        return x.clone()
    if x.untyped_storage().resizable():
        return copy
    # What `torch.load` makes has no allocator to copy with, and would crash. So `x` moves house.
    del copy
    copy = x.clone()
    x.data = lazy_clone(copy)
    return copy


def _is_alone(x: Tensor) -> bool:
    """Tell whether `x` is all of its storage, and the only way to reach it."""
    is_plain = type(x) is Tensor and x.layout is torch.strided and not x.requires_grad
    if not (is_plain and x.ndim and x.device.type in ("cpu", "cuda")) or x.is_inference():
        return False
    return has_one_owner(x) and x.untyped_storage().nbytes() == x.nbytes
