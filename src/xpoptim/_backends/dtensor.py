"""torch's `DTensor`: a tensor of which each process holds a part.

It passes for a plain tensor, but its `data_ptr()` is null and `float(x.sum())` is the sum of this
process's part. So nothing here reads one except through its local tensor or by a collective.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from xpoptim._backends.dealing import Cuts
from xpoptim._compat import torch as private
from xpoptim._ir.integers import BLOCK, lines, scales_shape
from xpoptim._util.typing import Array, Shape

Split = tuple[Any, tuple[bool, ...]]
"""A device mesh, and whether a tensor is cut along each of its dimensions."""

_PENDING = private.pending_type()


def local(x: Array) -> Array:
    """Return this process's part of a DTensor, outside autograd, or else `x` itself."""
    if not isinstance(x, DTensor):
        return x
    part = private.read_local_part(x)
    return part.wait() if isinstance(part, _PENDING) else part


def placement(x: Array) -> tuple[Any, tuple[Any, ...]] | None:
    """Return the mesh and placements of a DTensor, or None for a plain tensor."""
    return (x.device_mesh, x.placements) if isinstance(x, DTensor) else None


def is_partial(x: Array) -> bool:
    """Tell whether the processes hold terms of `x` that are yet to be combined."""
    return isinstance(x, DTensor) and any(p.is_partial() for p in x.placements)


def split_of(x: Array) -> Split:
    return x.device_mesh, tuple(not (p.is_replicate() or p.is_partial()) for p in x.placements)


def gather_tensor(x: Array) -> Array:
    """Return a plain tensor with all of `x`. Every process of its mesh must call this."""
    if not isinstance(x, DTensor):
        return x
    full = x.full_tensor()
    return full.to(local(x).device)  # a part may be offloaded from the mesh's device


def placed_like(x: Array, like: Array) -> Array:
    """Distribute `x` as `like` is. A plain `x` must be the same in every process."""
    if not isinstance(like, DTensor):
        return x
    if not isinstance(x, DTensor):
        replicated = [Replicate()] * like.device_mesh.ndim
        x = DTensor.from_local(x, like.device_mesh, replicated, run_check=False)
    return x.redistribute(placements=like.placements)


def distribute_like(x: Array, like: Array) -> Array:
    """Do as `placed_like` does for a plain tensor of any shape that every process has read."""
    if not x.shape and like.shape:
        return x.to(like.device)  # a plain 0-d tensor mixes with any DTensor
    are_scales = x.dtype is torch.int8 and x.shape == scales_shape(like.shape)
    follows = x.shape == like.shape or (are_scales and not splits_blocks(like))
    placements = like.placements if follows else None
    return distribute_tensor(x, like.device_mesh, placements, src_data_rank=None)


def from_part(part: Array, like: Array) -> Array:
    """Return the tensor that is distributed as `like` is, and of which this process has `part`."""
    return private.wrap_local_part(part, like) if isinstance(like, DTensor) else part


def _whole(part: Array, mesh: Any, placements: Any, shape: Sequence[int]) -> Array:
    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=strides)


def _cuts(x: Array) -> list[tuple[int, int, int]]:
    """List each cut through `x`: its axis, its number of parts, and which is this process's."""
    places = zip(x.placements, x.device_mesh.shape, x.device_mesh.get_coordinate(), strict=True)
    return [(p.dim, parts, own) for p, parts, own in places if hasattr(p, "dim")]


def splits_blocks(x: Array) -> bool:
    """Tell whether the scales of a slot in 8 bits cannot be sharded as `x` is."""
    first = len(lines(x.shape)) - 1
    along = [(axis, parts) for axis, parts, _ in _cuts(x) if axis >= first]
    period = BLOCK * math.prod(parts for _, parts in along)
    return bool(along) and (first < x.ndim - 1 or x.shape[-1] % period != 0)


def by_parts(
    function: Callable[..., list[Array]], arrays: Sequence[Array], shapes: Sequence[Shape]
) -> list[Array]:
    """Implement `Backend.by_parts`. The results are placed like the first of `arrays`."""
    like = arrays[0]
    if len({*map(tuple, shapes), *(tuple(x.shape) for x in arrays)}) > 1 and splits_blocks(like):
        return [distribute_like(x, like) for x in function(*map(gather_tensor, arrays))]
    parts = function(*(local(placed_like(x, like)).detach() for x in arrays))
    return [
        _whole(x, like.device_mesh, like.placements, shape)
        for x, shape in zip(parts, shapes, strict=True)
    ]


def first_index(x: Array) -> int:
    """Return the index, in the whole of `x`, of the first element of this process's part."""
    lengths, first = list(x.shape), 0
    for axis, parts, own in _cuts(x):
        share = -(-lengths[axis] // parts)
        first += own * share * math.prod(x.shape[axis + 1 :])
        lengths[axis] = max(0, min(share, lengths[axis] - own * share))
    return first


class Shards:
    """What a runner of local parts needs to know about whole tensors, which are cut alike."""

    def __init__(self, tensors: Sequence[Array]) -> None:
        self.sizes = [x.numel() for x in tensors]
        self.firsts = list(map(first_index, tensors))
        self._split = split_of(tensors[0])

    def combine(self, table: Any, columns: Sequence[int], ops: Sequence[str]) -> None:
        """Do as `combine_totals` does to some columns of a NumPy array or a tensor."""
        totals = [torch.as_tensor(table)[:, column] for column in columns]
        private.foreach_copy(totals, self.combine_totals(totals, ops))

    def combine_totals(self, totals: Sequence[Array], ops: Sequence[str]) -> list[Array]:
        """Reduce each vector of `totals` over the parts, by "sum", "max" or "min".

        The sums share one collective for each dimension of the mesh, and so do the others.
        """
        results: dict[int, Array] = {}
        if sums := {row: totals[row] for row, op in enumerate(ops) if op == "sum"}:
            reduced = _all_reduce_parts(torch.stack([*sums.values()]), "sum", self._split)
            results.update(zip(sums, reduced, strict=True))
        if signs := {row: 1 if op == "max" else -1 for row, op in enumerate(ops) if op != "sum"}:
            peaks = torch.stack([sign * totals[row] for row, sign in signs.items()])
            # A collective's maximum may drop a NaN, so those travel as flags.
            flagged = torch.stack([peaks, peaks.isnan().to(peaks.dtype)])
            peaks, nans = _all_reduce_parts(flagged, "max", self._split)
            pairs = zip(signs.items(), peaks.where(nans == 0, torch.nan), strict=True)
            results.update((row, sign * peak) for (row, sign), peak in pairs)
        return [results[row] for row in range(len(ops))]


def find_cuts(x: Array, mesh: Any) -> Cuts | None:
    """Say which part of `x` each process has, or None unless each has one box.

    FSDP2 cuts what tensor parallelism has left, though its dimension of the mesh comes first. Its
    placement then has the number of those earlier parts as a `split_factor`.
    """
    grid, plain, late = tuple(mesh.shape), [], list[tuple[int, int]]()
    placements: Any = x.placements if isinstance(x, DTensor) else ()
    for dimension, placement in enumerate(placements):
        if type(placement) is Shard:
            plain.append((dimension, placement.dim))
        elif hasattr(placement, "split_factor"):
            later = list(zip(placements, grid, strict=True))[dimension + 1 :]
            parts = math.prod(n for p, n in later if getattr(p, "dim", None) == placement.dim)
            if parts != placement.split_factor:
                return None
            late.insert(0, (dimension, placement.dim))
        elif type(placement) not in (Replicate, Partial):
            return None
    return Cuts(tuple(x.shape), grid, (*plain, *late))


def _all_reduce_parts(x: Array, op: str, split: Split) -> Array:
    mesh, cuts = split
    placements = [Partial(op) if cut else Replicate() for cut in cuts]
    return gather_tensor(DTensor.from_local(x, mesh, placements, run_check=False)).to(x.device)


def total(arrays: Sequence[Array], measure: Callable[[list[Array]], Array]) -> Array:
    """Return the plain 0-d tensor that an additive `measure` would give for the whole `arrays`.

    Tensors that are cut alike share a collective. A replicated tensor counts once.
    """
    groups: dict[Hashable, list[Array]] = defaultdict(list)
    for x in arrays:
        if is_partial(x):
            x = x.redistribute(
                placements=[Replicate() if p.is_partial() else p for p in x.placements]
            )
        if isinstance(x, DTensor):
            groups[split_of(x)].append(x.to_local() if x.requires_grad else local(x))
        else:
            groups[None].append(x)
    totals = [
        _all_reduce_parts(measure(parts), "sum", split)
        if isinstance(split, tuple)
        else measure(parts)
        for split, parts in groups.items()
    ]
    return sum((x.to(totals[0].device) for x in totals[1:]), totals[0])
