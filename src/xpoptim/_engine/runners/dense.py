"""The condition on which a kernel may treat a parameter's arrays as flat vectors."""

from xpoptim._engine.call import Call, Leaf


def misfit(leaf: Leaf, call: Call) -> str | None:
    """Say why the arrays of a leaf are not all dense in one memory order, if they are not."""
    orders = set()
    for position in leaf.arrays:
        layout = leaf.backend.layout(call.arrays[position])
        assert layout is not None
        if (order := layout.order()) is None:
            return f"{leaf.label(position)} is a strided view"
        if layout.shape:
            orders.add(order)
        if len(orders) > 1:
            return f"{leaf.label(position)} is in another memory order"
    return None
