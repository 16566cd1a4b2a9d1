"""Keeping a step from torch.compile and AutoGraph, which cannot follow the planner or a kernel."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_disabled: list[Callable[..., Any]] = []  # Dynamo would trace through a cache decorator


def _call(function: Callable[..., T], *args: Any) -> T:
    return function(*args)


def untraced(function: Callable[..., T], *args: Any) -> T:
    """Call `function`. Under torch.compile, it runs between two graphs."""
    if "torch._dynamo" not in sys.modules:
        return function(*args)
    # Asking whether Dynamo is compiling is not enough: it may skip this frame and enter the next.
    # And asking for its frame callback corrupts a reference count in torch 2.6.
    if not _disabled:
        _disabled.append(sys.modules["torch._dynamo"].disable(_call))
    result: T = _disabled[0](function, *args)
    return result


def unconverted(function: T) -> T:
    """Mark a function as `tf.autograph.experimental.do_not_convert` does, without TensorFlow."""
    vars(function)["autograph_info__"] = None
    return function
