"""How a vector of several blocks holds a value that is the same throughout each block.

Four such values lie as `aabbccdd aabbccdd`, because a shuffle within each half of a register is
several times as quick as one across them. The value of a lone block has one lane.
"""

from itertools import product

from xpoptim._ir.integers import BLOCK
from xpoptim._targets.cpu.writer import Value, Writer

WIDE = 4 * BLOCK
"""So many elements are encoded side by side, since each block is one long chain of operations."""

_HALF = 8  # lanes
_PAIR = range(2)


def arrange(w: Writer, x: Value) -> Value:
    """Take a lane for each block, and return them as they are held."""
    return x if x.lanes == 1 else w.pick_lanes(x, (k % _HALF // 2 for k in range(2 * _HALF)))


def collect(w: Writer, x: Value) -> Value:
    """Undo `arrange`."""
    return x if x.lanes == 1 else w.pick_lanes(x, range(0, _HALF, 2))


def spread(w: Writer, x: Value, lanes: int) -> Value:
    """Give each of so many elements its block's value, unless `x` has a lane for each already."""
    if x.lanes in (1, lanes):
        return w.splat(x, lanes)
    places = product(range(4), _PAIR, range(_HALF))
    return w.pick_lanes(x, (half * _HALF + 2 * block + k % 2 for block, half, k in places))


def fold(w: Writer, op: str, x: Value) -> Value:
    """Combine the elements of each block."""
    if x.lanes == BLOCK:
        return w.fold(op, x)
    # Two registers become one, whose halves have a run of lanes from each: `aaaabbbb aaaabbbb`.
    for run in (4, 2):
        places = list(product(range(0, x.lanes, 2 * BLOCK), _PAIR, _PAIR, range(4)))
        left = [
            first + register * BLOCK + half * _HALF + k // run * 2 * run + k % run
            for first, half, register, k in places
        ]
        x = w.apply(op, w.pick_lanes(x, left), w.pick_lanes(x, (lane + run for lane in left)))
    for distance in (_HALF, 1):
        x = w.apply(op, x, w.pick_lanes(x, (lane ^ distance for lane in range(x.lanes))))
    return x
