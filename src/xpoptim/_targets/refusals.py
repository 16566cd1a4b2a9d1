"""The checks that several targets make before they offer a route."""

from xpoptim._ir.integers import BLOCK
from xpoptim._targets.job import NO_MEMORY, Job, Leaf, Refusal


def fusion_refusal(job: Job) -> Refusal | None:
    """Refuse where nothing may be compiled."""
    if job.fuse == "0":
        return Refusal("XPOPTIM_FUSE is 0")
    if job.fuse == NO_MEMORY:
        return Refusal("an array has no memory of its own")
    return None


def graph_refusal(leaf: Leaf, job: Job, on_device: bool = False) -> Refusal | None:
    """Refuse a leaf that no lowering of its graph can take, whatever its layout.

    Args:
        on_device: Whether the lowering can read scalars and counts where they are.
    """
    if refused := fusion_refusal(job):
        return refused
    if obstacle := leaf.backend.obstacle(leaf.take(job), job.inplace):
        return Refusal(obstacle)
    if isinstance(leaf.graph, str):
        return Refusal(leaf.graph)
    arrays = [x for x in job.formula(leaf).scalars if type(x) is not float]
    if not on_device and (arrays or not job.counts_on_cpu):
        return Refusal("a hyperparameter or the count is traced or on a device")
    if arrays and (obstacle := leaf.backend.obstacle(arrays, job.inplace)):
        return Refusal(obstacle)
    return None


def kernel_refusal(leaf: Leaf, job: Job, on_device: bool = False) -> Refusal | None:
    """Do the same for a target that only makes passes over memory."""
    if refused := graph_refusal(leaf, job, on_device):
        return refused
    if not leaf.traced.is_plain:
        return Refusal("it branches, or calls the array library")
    return None


def broadcast_refusal(leaf: Leaf, job: Job) -> Refusal | None:
    """Refuse for a target that knows only values of the parameter's shape, and 0-d ones."""
    slots = set(leaf.arrays[2:]).difference(leaf.scales)
    shapes = {tuple(job.arrays[position].shape) for position in slots}
    other_shapes = shapes - {(), tuple(job.arrays[leaf.index].shape)}
    if other_shapes or leaf.traced.broadcasts:
        return Refusal("it works along axes")
    return None


def block_refusal(leaf: Leaf, job: Job) -> Refusal | None:
    """Refuse where the loop along a kernel's fastest axis might end inside a block."""
    graph, shape = leaf.traced, job.arrays[leaf.index].shape
    if graph.has_blocks and graph.broadcasts and len(shape) > 2 and shape[-1] % BLOCK:
        return Refusal("its blocks of 8 bits run across an axis that it works along")
    return None


def layout_refusal(leaf: Leaf, job: Job) -> Refusal | None:
    """Refuse a leaf whose arrays a kernel cannot take for flat vectors."""
    if refused := block_refusal(leaf, job):
        return refused
    param_axes = None
    for position in leaf.arrays:
        layout = leaf.backend.layout(job.arrays[position])
        assert layout is not None
        if (order := layout.order()) is None:
            return Refusal(f"{leaf.label(position)} is a strided view")
        if leaf.traced.has_integers and not layout.is_row_major():
            label = leaf.label(position)
            return Refusal(f"{label} is not in row-major order, as its storage needs")
        if position in leaf.scales:
            continue
        axes = [axis - len(layout.shape) for axis in order]  # from the end: a slot may have fewer
        if param_axes is None:
            param_axes = axes
        if axes != [axis for axis in param_axes if axis in axes]:
            return Refusal(f"{leaf.label(position)} is in another memory order")
    return None
