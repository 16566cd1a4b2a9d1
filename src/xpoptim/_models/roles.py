"""What a matrix is for, which shows only beside the rest of the model."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from xpoptim._compose.patterns import list_unmatched, matches
from xpoptim._models.axes import read_axes
from xpoptim._models.depth import find_block
from xpoptim._models.fused import find_splits
from xpoptim._models.walk import Listing, list_weights
from xpoptim._models.weight import Weight
from xpoptim._util.messages import parameter, suggest
from xpoptim._util.words import split_words

_HEAD_WORDS = {"head", "heads", "classifier", "logits", "score", "unembed", "readout"}
_ROUTER_WORDS = {"router", "gate", "gating", "wg", "switch"}
_DOWN = re.compile(r"down|out|wo\b|w_?2|fc2|c_proj")


def read_model(model: Any, stacked: Sequence[str] = ()) -> Listing:
    """Return a model's weights, each with its role and axes where those can be told.

    Args:
        stacked: Patterns for the parameters whose first axis counts layers.
    """
    listing = list_weights(model)
    weights = listing.weights
    _mark_stacks(weights, stacked)
    read_axes(weights)
    _read_experts(weights)
    for weight in weights:
        is_stem = "patch" in weight.words if weight.is_dense else _count_channels(weight) <= 4
        if weight.role == "hidden" and is_stem and any("embed" in x for x in weight.words):
            weight.role = "embedding"
    first = next((x for x in weights if x.role == "hidden"), None)
    _find_heads(listing)
    for weight in (x for x in weights if x.role == "hidden"):
        if _mixes_nothing(weight, is_first=weight is first):
            weight.role = "vector"
    find_splits(weights)
    return listing


def _mark_stacks(weights: list[Weight], patterns: Sequence[str]) -> None:
    names = tuple(weight.name for weight in weights)
    for pattern in list_unmatched(tuple(patterns), names):
        raise ValueError(f"stacked={pattern!r} matches no parameter.{suggest(pattern, names)}")
    found = matches(tuple(patterns), names)
    for weight in (x for x, own in zip(weights, found, strict=True) if own):
        if not weight.shape:
            raise ValueError(f"stacked matches {parameter(weight.name)}, which has no axis")
        weight.stack = 1


def _mixes_nothing(weight: Weight, is_first: bool) -> bool:
    """Tell whether it has one input or one output, or is a filter for each channel apart."""
    if min(weight.fan_in, weight.fan_out) == 1:
        return True
    if weight.is_dense:
        return False
    # In a plain tree, only the first layer is taken to read an image that has one channel.
    groups = getattr(weight.owner, "feature_group_count", 1 if is_first else weight.fan_out)
    is_grouped = getattr(weight.owner, "groups", groups) > 1
    return len(weight.outputs) > 1 or (is_grouped and _count_channels(weight) == 1)


def _count_channels(weight: Weight) -> int:
    """Count those that one filter of a convolution reads."""
    if type(weight.owner).__module__.startswith("mlx."):
        return weight.shape[-1]
    is_kernel = weight.leaf.endswith("kernel") or weight.outputs[0] == len(weight.shape) - 1
    first = len(weight.shape) - 2 if is_kernel else weight.stack
    return weight.shape[first + (weight.outputs[0] == first)]


# Mixtures of experts


def _read_experts(weights: list[Weight]) -> None:
    """Find each router, and by its shape the axes of the stacked experts beside it."""
    around: dict[tuple[str, ...], list[Weight]] = defaultdict(list)
    for weight in weights:
        for length in range(len(weight.layer)):
            around[weight.layer[:length]].append(weight)
    for router in (x for x in weights if len(x.own_shape) == 2 and x.role in ("hidden", None)):
        named = [i for i, x in enumerate(router.layer) if _names_router(x)]
        if not named:
            continue
        beside = [x for x in around[router.layer[: named[0]]] if x is not router]
        stacks = [x for x in beside if len(x.own_shape) == 3 and x.role is None]
        stacks = [x for x in stacks if x.own_shape[0] in router.own_shape]
        has_experts = any(split_words(x.path[named[0]]) & {"expert", "experts"} for x in beside)
        if stacks or has_experts or "router" in router.words:
            router.role = "router"
            _orient_experts(stacks, router.own_shape)
    # What is still left has no router of its own, or one that is not as wide as the experts.
    for weight in (x for x in weights if x.role is None and len(x.own_shape) == 3):
        if "experts" in weight.words:
            _orient_experts([x for x in around[weight.layer[:-1]] if x.role is None], ())


def _names_router(label: str) -> bool:
    words = split_words(label)
    return bool(words & _ROUTER_WORDS) and not words & {"proj", "up", "experts"}


def _orient_experts(stacks: list[Weight], router: Sequence[int]) -> None:
    """Experts read and write the model's width, which leaves one order of their axes or none."""
    if not stacks or any(len(x.own_shape) != 3 for x in stacks):
        return
    widths = list(router)
    if widths:
        widths.remove(stacks[0].own_shape[0])
    downs = [x.shape for x in stacks if _DOWN.search(x.layer[-1])]
    ups = [x.shape for x in stacks if not _DOWN.search(x.layer[-1])]
    fitting = []
    for outputs, inputs in ((-2, -1), (-1, -2)):
        ends = {shape[outputs] for shape in downs} | {shape[inputs] for shape in ups}
        # A gate that is joined to its matrix doubles the outputs.
        ratios = {up[outputs] / down[inputs] for up in ups for down in downs}
        if len(ends) == 1 and ratios and ratios <= {1, 2}:
            fitting.append((ends != set(widths), outputs))
    fitting = [x for x in fitting if x[0] == min(fitting)[0]]
    if len(fitting) == 1 or (fitting and all(x.shape[-1] == x.shape[-2] for x in stacks)):
        for weight in stacks:
            weight.role, weight.stack, weight.is_experts = "hidden", weight.stack + 1, True
            weight.outputs = (len(weight.shape) + fitting[0][1],)


# Output layers


def _find_heads(listing: Listing) -> None:
    matrices = [x for x in listing.weights if x.role == "hidden"]
    tables = [x for x in listing.weights if x.role == "embedding" and len(x.shape) == 2]
    declared = set(map(id, listing.declared_heads))
    vocabulary = max((x.shape[0] for x in tables), default=None)
    named = [x for x in matrices if _is_named_as_head(x)]
    # A head may have hidden layers of its own, which feed the next.
    inner = {a for a, b in pairwise(named) if _feeds(a, b) and not _are_adapters(a, b)}
    widths = {getattr(x, "in_features", None) for x in listing.declared_heads}
    inner |= {x for x in named if x.fan_out in widths}
    heads = [x for x in named if x not in inner]
    for weight in matrices:
        is_declared = not declared.isdisjoint(map(id, weight.owners))
        names_words = weight.fan_out == vocabulary != weight.fan_in and _is_outside_blocks(weight)
        if is_declared or (names_words and weight.is_dense and not declared):
            heads.append(weight)
    is_tied = any(len(x.owners) > 1 and not declared.isdisjoint(map(id, x.owners)) for x in tables)
    if not heads and not is_tied:
        heads = _find_last_layers(matrices, listing.is_ordered, listing.is_ordered and not tables)
    # Two towers end in projections to one space.
    ends = {x.fan_out for x in heads if "projection" in x.words}
    heads += [x for x in matrices if x.fan_out in ends and x.layer[-1].endswith("_projection")]
    for weight in heads:
        weight.role = "head"


def _is_outside_blocks(weight: Weight) -> bool:
    return not weight.stack and find_block(weight) is None


def _is_named_as_head(weight: Weight) -> bool:
    if _is_outside_blocks(weight):
        is_transform = "transform" in weight.words or "attention" in weight.words
        return bool(weight.words & _HEAD_WORDS) and not is_transform
    return weight.layer[-1] in ("head", "lm_head") and not weight.stack


def _feeds(first: Weight, second: Weight) -> bool:
    return first.fan_out == second.fan_in


def _are_adapters(*weights: Weight) -> bool:
    return any("lora" in x.words for x in weights)


def _find_last_layers(matrices: list[Weight], is_ordered: bool, reads_input: bool) -> list[Weight]:
    """Find output layers that no name gives away. They come last, or no other takes their size.

    Args:
        reads_input: Whether the first matrix takes the model's input, and so no layer's output.
    """
    matrices = [x for x in matrices if not _are_adapters(x) and not x.stack]
    taken = {x.fan_in for x in matrices[reads_input:]}
    taken |= {length for x in matrices if not x.is_dense for length in x.shape}
    kinds = {x: re.sub(r"\d+", "", x.name) for x in matrices}
    repeats = Counter((kinds[x], x.shape) for x in matrices)
    ends = [
        x
        for x in matrices
        if x.is_dense and x.fan_out not in taken and not x.words & {"qkv", "kv", "attn", "in", "up"}
        if _is_outside_blocks(x) or (x is matrices[-1] and repeats[kinds[x], x.shape] == 1)
    ]
    if ends and (not is_ordered or matrices[-1] in ends):
        return [x for x in ends if not is_ordered or x.fan_in == matrices[-1].fan_in]
    if outputs := [x for x in ends if split_words(x.layer[-1]) & {"out", "output", "final"}]:
        return outputs
    if len(matrices) < 2 or not _is_outside_blocks(matrices[-1]):
        return [x for x in ends if x.fan_in == matrices[-1].fan_out]
    if is_ordered or len(set(kinds.values())) == 1:  # numbers tell
        return matrices[-1:]
    last = split_words(matrices[-1].layer[-1]) & {"out", "output", "final"}
    return matrices[-1:] if last or re.search(r"\d", matrices[-1].layer[-1]) else []
