"""Having each device of an Explicit mesh step its own share of some like parameters, whole."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from xpoptim._util.typing import Array

_Spec: Any = jax.sharding.PartitionSpec


def find_mesh(param: Array, count: int) -> Any:
    """Return the mesh among whose devices to deal `count` such parameters, or None.

    On Auto axes a trace cannot see where the results belong, so those are left to XLA. So are
    too few parameters to keep half of the devices busy.
    """
    mesh = getattr(getattr(getattr(param, "aval", None), "sharding", None), "mesh", None)
    is_explicit = mesh is not None and getattr(mesh, "are_all_axes_explicit", False)
    return mesh if is_explicit and 1 < mesh.size <= 2 * count else None  # type: ignore[union-attr]


def step_dealt(
    mesh: Any,
    step: Callable[[Any, Any], list[Array]],
    each: Sequence[Any],
    shared: Any,
    olds: Sequence[Array],
) -> list[list[Array]]:
    """Return `step(inputs, shared)` for each parameter's inputs, sharded as `olds` are."""
    dealt = _Spec(mesh.axis_names)
    padded = [*each, *each[:1] * (-len(each) % mesh.size)]

    def move(x: Array, spec: Any) -> Array:
        return jax.sharding.reshard(x, jax.NamedSharding(mesh, spec))  # type: ignore[no-untyped-call]

    def step_share(share: Any, shared: Any) -> Any:
        # A loop, and not a batch: a `cond` then still skips the branch that is not taken.
        return jax.lax.map(lambda inputs: step(inputs, shared), share)

    stacks = jax.tree.map(lambda *column: move(jnp.stack(column), dealt), *padded)
    specs = {"in_specs": (dealt, _Spec()), "out_specs": dealt}
    new = jax.shard_map(step_share, mesh=mesh, check_vma=False, **specs)(stacks, shared)
    back = [move(x, _Spec(None, *old.aval.sharding.spec)) for x, old in zip(new, olds, strict=True)]
    return [[x[i] for x in back] for i in range(len(each))]
