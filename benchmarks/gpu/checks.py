"""What several stages assert, and the small model on which steps are compared."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from benchmarks.gpu.rows import Figures, Setting, SkippedError, require

# Several blocks of threads, a ragged end, two tensors to stack, and one smaller than a block.
# In a far smaller one, Muon's rounding would not average out.
_SHAPES = [(301, 233), (96, 64), (96, 64), (23, 11)]

FLOAT32 = 1e-4
"""Of the displacement. Weights near 1 are rounded by 6e-8, and move by 0.01 or more."""

BFLOAT16 = 5e-2
"""Muon iterates in bfloat16, whose last digit is 0.8%, through 15 products."""


def require_kernels(explained: str, setting: Setting) -> None:
    """Fail unless, by `xo.explain`, a kernel takes every parameter."""
    whole = "one CUDA kernel" if setting.on_gpu else "one compiled CPU kernel"
    for line in explained.splitlines():
        require(whole in line or "between kernels" in line, f"no kernel took the step: {line}")


def require_muon() -> None:
    if not hasattr(torch.optim, "Muon"):
        raise SkippedError("torch has no Muon before 2.9")


def noise(seed: int, setting: Setting) -> list[Tensor]:
    """Return the small model's first weights, for a seed of 0, or its gradients at a step."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(setting.device) for shape in _SHAPES]


def small_model(setting: Setting) -> list[Tensor]:
    params = noise(0, setting)
    for param in params:
        param.grad = torch.zeros_like(param)
    return params


def set_gradients(params: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    """Write them in place, where a CUDA graph reads them."""
    for param, grad in zip(params, grads, strict=True):
        param.grad.copy_(grad)  # type: ignore[union-attr]


def compare_moves(
    ours: Sequence[Tensor], theirs: Sequence[Tensor], tolerance: float, setting: Setting
) -> Iterator[Figures]:
    """Yield the small model's largest error, relative to how far torch moved that tensor."""
    triples = zip(ours, theirs, noise(0, setting), strict=True)
    errors = [(x - y).norm() / (y - start).norm() for x, y, start in triples]
    error = float(torch.stack(errors).max())  # which keeps a NaN, as Python's `max` may not
    yield {"error": error, "allowed": tolerance}
    require(error <= tolerance, f"it differs from torch's by {error:.1e} of the displacement")
