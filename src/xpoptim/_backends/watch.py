"""Quick tests that new arrays still fit the description of earlier ones.

`Backend.describe` builds and hashes several objects per array, which for thousands of small arrays
costs more than their update. A watch compares in passing and keeps nothing. It may answer no when
the answer is yes, never the other way round.
"""

import sys
from collections.abc import Callable, Sequence
from operator import attrgetter, eq
from typing import Any

import numpy as np

from xpoptim._backends import BACKENDS
from xpoptim._backends.numpy import FACTS
from xpoptim._typing import Array

Watch = Callable[[Sequence[Array]], bool]
_JAX_FACTS = tuple(map(attrgetter, ("aval", "sharding", "committed")))


def never(arrays: Sequence[Array]) -> bool:
    return False


def watch(arrays: Sequence[Array]) -> Watch:
    """Return a test that passes only for arrays with the same description as these."""
    types = set(map(type, arrays))
    libraries = {getattr(BACKENDS.get(kind), "name", None) for kind in types}
    if types == {np.ndarray}:
        return _numpy_facts(arrays)
    if libraries == {"torch"}:
        torch = sys.modules["torch"]
        return (
            _torch_guards(torch, arrays) if types <= {torch.Tensor, torch.nn.Parameter} else never
        )
    if libraries == {"JAX"} and len(types) == 1:
        jax = sys.modules["jax"]
        return never if isinstance(arrays[0], jax.core.Tracer) else _jax_avals(jax, arrays)
    return never


def _numpy_facts(arrays: Sequence[Array]) -> Watch:
    known = list(map(FACTS, arrays))

    def fits(new: Sequence[Array]) -> bool:
        try:
            return len(new) == len(known) and all(map(eq, map(FACTS, new), known))
        except AttributeError:  # another kind of thing altogether
            return False

    return fits


def _jax_avals(jax: Any, arrays: Sequence[Array]) -> Watch:
    kind, x64 = type(arrays[0]), jax.config.jax_enable_x64
    known = [list(map(fact, arrays)) for fact in _JAX_FACTS]

    def fits(new: Sequence[Array]) -> bool:
        if set(map(type, new)) != {kind} or jax.config.jax_enable_x64 != x64:
            return False
        found = [list(map(fact, new)) for fact in _JAX_FACTS]
        if found != known or any(map(kind.is_deleted, new)):
            return False
        known[:] = found  # comparing shardings is slow, unless they are the very same objects
        return True

    return fits


def _torch_guards(torch: Any, arrays: Sequence[Array]) -> Watch:
    """Use Dynamo's check, in C++, of types, dtypes, devices, shapes, strides and dispatch keys."""
    from xpoptim._backends.torch import _transforming

    try:
        sizes = [list(x.shape) for x in arrays]
        strides = [list(x.stride()) for x in arrays]
        guards = torch._C._dynamo.guards.TensorGuards(
            *arrays, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        )
    except (AttributeError, RuntimeError, TypeError):  # it is private, so it may change
        return never
    count, modes = len(arrays), (torch.is_grad_enabled(), _transforming())
    return lambda new: (
        len(new) == count
        and guards.check(*new)
        and (torch.is_grad_enabled(), _transforming()) == modes
    )
