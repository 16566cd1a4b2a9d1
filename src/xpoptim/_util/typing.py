"""Names for what the type checker cannot see: arrays come from libraries that may be absent."""

from typing import Any, TypeAlias

import numpy.typing as npt

Array: TypeAlias = Any
DType: TypeAlias = Any
Namespace: TypeAlias = Any
NumPyArray: TypeAlias = npt.NDArray[Any]
Tree: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Spec: TypeAlias = tuple[str, Shape]  # the name of a dtype, and a shape
Slots: TypeAlias = dict[str, Array]
State: TypeAlias = dict[str, Any]
