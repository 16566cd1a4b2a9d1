"""How many layers lie above each weight."""

import re

from xpoptim._models.walk import Listing
from xpoptim._models.weight import Weight
from xpoptim._util.words import split_words

_NUMBERED = re.compile(r"(.*[_-])?\d+|(block|layer|stage|down|up|enc|dec)\d+", re.I)
_INNER_LISTS = ("blocks", "layers")  # in a stage. A block's own list of sublayers is not
_PARTS = ("scale", "gamma", "beta", "embedding", "embeddings", "recurrent_kernel")
_TOWERS = {"text", "vision", "visual", "image", "audio", "actor", "critic", "policy", "value"}
_EARLY = {"enc", "encoder", "encoders", "down", "downs"}
_LATE = {"dec", "decoder", "decoders", "up", "ups"}


def find_block(weight: Weight) -> tuple[str, ...] | None:
    """Return the path of the numbered module, made of several layers, that a weight is in."""
    # A norm's "scale" is a name of its own, but not a layer inside the norm.
    path = weight.path[:-1] if weight.leaf in _PARTS else weight.layer
    for end, label in enumerate(path[:-1], 1):
        if not _NUMBERED.fullmatch(label) or all(map(str.isdigit, path[end:])):
            continue
        is_stage = path[end].isdigit() or (path[end] in _INNER_LISTS and len(path) > end + 2)
        if not is_stage:
            return path[:end]
    return None


def count_layers_above(listing: Listing) -> list[int]:
    """Give the head 0, the last block 1, and the embeddings one more than the first block."""
    towers: dict[str | None, list[Weight]] = {}
    for weight in listing.weights:
        top = next((x for x in weight.path[:-1] if x not in ("params", "model")), "")
        towers.setdefault(min(split_words(top) & _TOWERS, default=None), []).append(weight)
    deep = [x for name, x in towers.items() if name and sum(y.role == "hidden" for y in x) > 1]
    if len(deep) < 2:  # one such part feeds the rest
        towers = {None: listing.weights}
    found: dict[Weight, int] = {}
    for weights in towers.values():
        if not listing.is_ordered:
            weights = sorted(weights, key=lambda x: _guess_stage(x.layer[:2]))
        found.update(zip(weights, _count_in_chain(weights, listing.is_ordered), strict=True))
    return [found[weight] for weight in listing.weights]


def _guess_stage(labels: tuple[str, ...]) -> int:
    words = split_words(*(x for x in labels if not x.endswith("proj")))
    return bool(words & _LATE) - bool(words & _EARLY)


def _find_layers(weights: list[Weight]) -> list[tuple[str, ...] | None]:
    """Return each weight's block. If there are none, each hidden matrix with its bias is one."""
    blocks = list(map(find_block, weights))
    real = {own for x, own in zip(weights, blocks, strict=True) if x.role == "hidden"} - {None}
    if not real:
        blocks = [_find_own_layer(x) for x in weights]
        real = {own for x, own in zip(weights, blocks, strict=True) if x.role == "hidden"}
    return [
        own if own in real and x.role != "head" else None
        for x, own in zip(weights, blocks, strict=True)
    ]


def _find_own_layer(weight: Weight) -> tuple[str, ...]:
    if level := re.fullmatch(r"(weight|bias)_[ih][hr]_(l\d+)(_reverse)?", weight.leaf):
        return (*weight.path[:-1], level[2])
    return weight.path[:-1] if weight.leaf == "recurrent_kernel" else weight.layer


def _count_in_chain(weights: list[Weight], is_ordered: bool) -> list[int]:
    blocks = _find_layers(weights)
    depths = {block: i for i, block in enumerate(filter(None, dict.fromkeys(blocks)), 1)}
    last = max((i for i, block in enumerate(blocks) if block), default=-1)
    if is_ordered and last >= 0:
        last = _extend_last_block(weights, blocks, last)
    top, current, found = len(depths) + 1, 0, []
    for position, (weight, block) in enumerate(zip(weights, blocks, strict=True)):
        is_input = any("embed" in word or word in ("stem", "input") for word in weight.words)
        if block is not None:
            current = depths[block]
            found.append(current)
        elif weight.role != "head" and (weight.role == "embedding" or is_input):
            found.append(0)
        else:  # what lies between two blocks goes with the first
            is_between = is_ordered and position <= last and weight.role != "head"
            found.append(current if is_between else top)
    return [top - depth for depth in found]


def _extend_last_block(
    weights: list[Weight], blocks: list[tuple[str, ...] | None], last: int
) -> int:
    """In a flat model, the layers that follow one block follow the last too. Return their end."""
    start = blocks.index(blocks[last])
    before = max((i for i in range(start) if blocks[i]), default=start)
    between, after = weights[before + 1 : start], weights[last + 1 :]
    is_repeated = [x.shape for x in between] == [x.shape for x in after[: len(between)]]
    return last + len(between) * is_repeated
