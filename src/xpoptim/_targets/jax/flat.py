"""Stepping an array with short rows as a vector, where that gives XLA better loops.

On a CPU, XLA makes a loop for each axis. LLVM unrolls a short inner one, and then may fill its
vectors across rows, an element at a time. That takes up to four times as long to compile, and three
times as long to run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from xpoptim._backends.jax import JAX
from xpoptim._compat.jax import CAN_KEEP_CALLS, keep_call
from xpoptim._ir.formula import trace_formula
from xpoptim._ir.graph import Graph
from xpoptim._targets.job import Job, Leaf
from xpoptim._util.typing import Array

_SHORT_ROWS = range(2, 21)  # in elements


def is_better_flat(leaf: Leaf, job: Job) -> bool:
    """Tell whether its rows are short, and its rule would do the very same to a vector."""
    shape = job.arrays[leaf.index].shape
    if len(shape) < 2 or shape[-1] not in _SHORT_ROWS or leaf.size <= shape[-1]:
        return False
    # With more devices the array may be sharded, which a trace cannot see and a reshape would undo.
    if not CAN_KEEP_CALLS or jax.default_backend() != "cpu" or jax.device_count() > 1:
        return False
    specs = tuple(map(JAX.spec, leaf.take(job)))
    if any(own not in (shape, ()) for _, own in specs):
        return False
    flat = tuple((dtype, (leaf.size,) if own else ()) for dtype, own in specs)
    formula, is_delta = job.formula(leaf), job.mode == "delta"
    as_given, as_vector = (
        trace_formula(formula, leaf.slot_names, x, is_delta, JAX) for x in (specs, flat)
    )
    return isinstance(as_given, Graph) and as_given == as_vector  # a rule may branch on the shape


def flatten_arrays(arrays: Sequence[Array]) -> list[Array]:
    return [jax.lax.reshape(x, (x.size,)) if x.ndim else x for x in arrays]


def step_flat(
    step: Callable[..., list[Array]], scalars: Array, calls: Sequence[Any], params: Sequence[Array]
) -> list[list[Array]]:
    """Return `step(items of scalars, *arguments)` for each call, in the shape of its parameter."""

    def step_all() -> list[list[Array]]:
        items = jnp.unstack(scalars)  # outside, each would take a kernel
        return [step(items, *arguments) for arguments in calls]

    # XLA must not inline this call: it would fuse the reshapes into the loops, and copy the slots.
    # One for all, since each costs as much as a small parameter's step.
    new = jax.jit(step_all)()
    new[0][0] = keep_call(new[0][0])
    return [
        [jax.lax.reshape(x, param.shape) if x.ndim else x for x in results]
        for results, param in zip(new, params, strict=True)
    ]
