"""Dtypes, which the library knows by their names."""

import numpy as np

from xpoptim._util.typing import DType, NumPyArray, Shape

FLOATS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
"""The dtypes that a parameter may have, with their sizes in bytes."""

COMPLEX = {"float32": "complex64", "float64": "complex128"}
"""The complex dtype that a pair of reals makes."""


def working(dtype: str) -> str:
    """Name the dtype in which a parameter of `dtype` is computed."""
    return "float64" if dtype == "float64" else "float32"


def has_16_bits(dtype: str) -> bool:
    return FLOATS.get(dtype) == 2


def in_numpy(name: str) -> DType:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # takes longer to load than all the rest, and few programs need it

    return np.dtype(ml_dtypes.bfloat16)


def make_blank(shape: Shape, dtype: str = "float32") -> NumPyArray:
    """Return zeros that take no memory, for a rule to be chosen or traced by."""
    return np.broadcast_to(np.zeros((), in_numpy(dtype)), shape)
