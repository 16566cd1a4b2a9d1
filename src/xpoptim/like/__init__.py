"""Dialects: each framework's names, arguments and defaults, for that framework's numbers.

A dialect function returns a plain optimizer with its switches set. It imports no framework.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xpoptim.like import (
        keras,
        mindspore,
        mindspore_nn,
        mlx,
        mxnet,
        optax,
        tensorlayer,
        torch,
        tvm,
    )

__all__ = [
    "keras",
    "mindspore",
    "mindspore_nn",
    "mlx",
    "mxnet",
    "optax",
    "tensorlayer",
    "torch",
    "tvm",
]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"there is no dialect {name!r}: choose from {', '.join(__all__)}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return __all__
