"""How many layers lie above each weight."""

import re
from collections.abc import Sequence

from xpoptim._models.weight import Weight

_NUMBERED = re.compile(r"(.*[_-])?\d+|(block|layer|stage)\d+", re.I)
_INNER_LISTS = ("blocks", "layers")  # in a stage. A block's own list of sublayers is not


def find_block(weight: Weight) -> tuple[str, ...] | None:
    """Return the path of the numbered module, made of several layers, that a weight is in."""
    path = weight.layer
    for end, label in enumerate(path[:-1], 1):
        if not _NUMBERED.fullmatch(label) or all(map(str.isdigit, path[end:])):
            continue
        is_stage = path[end].isdigit() or (path[end] in _INNER_LISTS and len(path) > end + 2)
        if not is_stage:
            return path[:end]
    return None


def count_layers_above(weights: Sequence[Weight], is_ordered: bool) -> list[int]:
    """Give the head 0, the last block 1, and the embeddings one more than the first block."""
    blocks = list(map(find_block, weights))
    if not any(blocks):  # each hidden matrix is a layer, and takes its bias along
        layers = {x.layer for x in weights if x.role == "hidden"}
        blocks = [x.layer if x.layer in layers else None for x in weights]
    blocks = [None if x.role == "head" else own for x, own in zip(weights, blocks, strict=True)]
    depths = {block: i for i, block in enumerate(filter(None, dict.fromkeys(blocks)), 1)}
    last = max((i for i, block in enumerate(blocks) if block), default=-1)
    top, current, found = len(depths) + 1, 0, []
    for position, (weight, block) in enumerate(zip(weights, blocks, strict=True)):
        is_input = any("embed" in word or word == "stem" for word in weight.words)
        if block is not None:
            current = depths[block]
            found.append(current)
        elif weight.role != "head" and (weight.role == "embedding" or is_input):
            found.append(0)
        else:  # what lies between two blocks goes with the first
            is_between = is_ordered and position < last and weight.role != "head"
            found.append(current if is_between else top)
    return [top - depth for depth in found]
