"""All that is used of the private names of ZeRO, pipelines, FSDP1 and FSDP2."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from xpoptim._util.objects import find_instances, list_subclasses
from xpoptim._util.typing import Array

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


# ZeroRedundancyOptimizer


def find_zero() -> Any:
    """Return the `ZeroRedundancyOptimizer` that is making its local optimizer just now, or None.

    It passes on nothing but this process's parameters, so only the stack tells of it.
    """
    frame: FrameType | None = sys._getframe() if _ZERO in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == "_init_local_optimizer" and frame.f_globals["__name__"] == _ZERO:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def own_groups(zero: Any) -> list[dict[str, Any]]:
    """Return ZeRO's groups, each with only the parameters that this process steps."""
    groups: list[dict[str, Any]] = zero._partition_parameters()[zero.rank]
    return groups


def regroup(zero: Any, groups: list[dict[str, Any]]) -> None:
    """Have ZeRO divide these groups among the processes. The earlier ones stay where they were."""

    def sync_but_names(sources: Sequence[Any], targets: Sequence[Any]) -> None:
        # A local group has fewer parameters than the whole one, and in another order.
        nameless = [{k: x for k, x in group.items() if k != "param_names"} for group in sources]
        type(zero)._sync_param_groups(nameless, targets)

    zero.param_groups, zero._sync_param_groups = groups, sync_but_names
    zero._clear_cache()
    if zero.initialized:
        zero._build_param_buckets()


def broadcast_params(zero: Any) -> None:
    zero._sync_params()


# Pipelines


def list_stages(params: Sequence[Array]) -> list[set[Array]]:
    """Return the trainable parameters of this process's stages, in a pipeline that has `params`.

    There are none unless that pipeline is torch's, and spans several processes.
    """
    module, own = sys.modules.get("torch.distributed.pipelining.stage"), set(params)
    stages = find_instances(list_subclasses(module._PipelineStageBase) if module else ())
    held = {x: {p for p in x.submod.parameters() if p.requires_grad} for x in stages}
    groups = [x.group for x in stages if x.group_size > 1 and own & held[x]]
    return [held[x] for x in stages if x.group in groups and held[x]]


# FSDP1


class Piece(NamedTuple):
    """What FSDP1 has cut a flat piece from. A `FlatParameter` is of many, and has no `shape`."""

    shape: tuple[int, ...] | None
    handle: Any

    @property
    def process_group(self) -> Any:
        return self.handle.process_group


def is_flattened(param: Array) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def find_pieces(params: Sequence[Array]) -> dict[Array, Piece | None]:
    """Describe each of `params` that FSDP1 manages: with None, if it has left that one whole."""
    found: dict[Array, Piece | None] = dict.fromkeys(filter(is_flattened, params))
    if not found:
        return found
    kind = sys.modules["torch.distributed.fsdp._flat_param"].FlatParamHandle
    # Nothing leads from a parameter to its handle, and FSDP1 keeps no list of them.
    for handle in find_instances([kind], garbage_too=True):
        flat = getattr(handle, "flat_param", None)
        if flat in found:
            found[flat] = Piece(None, handle)
        elif flat is not None and flat._params is not None and handle.uses_sharded_strategy:
            pairs = zip(flat._params, flat._shapes, strict=True)
            found.update((x, Piece(tuple(shape), handle)) for x, shape in pairs if x in found)
    return found


# Gathered copies of the weights. Both FSDPs keep the root's from a forward pass to a backward one.


def free_flat_copies(pieces: Sequence[Piece]) -> None:
    for handle in {piece.handle for piece in pieces}:
        # Before the first forward pass there is no room for a copy.
        if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
            handle.reshard(True)
            handle.post_reshard()
            handle._prefetched = False


def free_fsdp2_copies(params: Sequence[Array]) -> None:
    registry = sys.modules.get("torch.distributed._composable_state")
    held = set(params)
    for reference in list(registry._module_state_mapping.values()) if registry else ():
        state = reference()
        older = [getattr(state, "__dict__", {}).get("_fsdp_param_group")]
        for group in filter(None, getattr(state, "_fsdp_param_groups", older)):
            if any(x.sharded_param in held for x in group.fsdp_params):
                group.reshard()
