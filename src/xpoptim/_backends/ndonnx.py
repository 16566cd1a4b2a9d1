"""ndonnx, whose arrays either have values or stand for the inputs of an ONNX model."""

from collections.abc import Hashable

import ndonnx
from spox.opset.ai.onnx import v21 as operators

from xpoptim._backends.base import Backend, NumPyArray
from xpoptim._util.typing import Array


def _matmul(a: Array, b: Array) -> Array:
    """Multiply with one operator. ndonnx's own guards against empty operands with hundreds."""
    if a.dtype != b.dtype or not all((*a.shape, *b.shape)):
        return a @ b
    return ndonnx.asarray(operators.matmul(a.unwrap_spox(), b.unwrap_spox()))


def _divide(a: Array, b: Array) -> Array:
    """Divide, but never a constant 1.

    onnxruntime rewrites x * (1 / y) as x / y, and breaks the model if another operator reads x.
    """
    is_scalar = a.shape == () and a.dtype == b.dtype and b.dtype in (ndonnx.float32, ndonnx.float64)
    if is_scalar and BACKEND.numpy_view(a) == 1:
        return ndonnx.asarray(operators.reciprocal(b.unwrap_spox()))
    return a / b


class Ndonnx(Backend):
    def __init__(self) -> None:
        super().__init__("ndonnx", ndonnx)
        # onnxruntime has a sine in float64, but no cosine.
        self.overrides["cos"] = lambda x: ndonnx.sin(ndonnx.pi / 2 - x)
        self.overrides["divide"] = _divide
        self.overrides["reciprocal"] = lambda x: _divide(ndonnx.ones((), dtype=x.dtype), x)
        self.overrides["matmul"] = _matmul

    def describe(self, x: Array) -> Hashable:
        return super().describe(x), self.numpy_view(x) is None

    def numpy_view(self, x: Array) -> NumPyArray | None:
        try:
            return x.unwrap_numpy()  # type: ignore[no-any-return]
        except ValueError:
            return None

    def from_numpy(self, values: NumPyArray, like: Array) -> Array:
        return ndonnx.asarray(values.copy())

    def is_mutable(self, x: Array) -> bool:
        return False

    def fetch_refusal(self, x: Array) -> str | None:
        return "a model's input, which has no values" if self.numpy_view(x) is None else None

    def fetch(self, x: Array) -> NumPyArray:
        return x.unwrap_numpy()  # type: ignore[no-any-return]


BACKEND = Ndonnx()
