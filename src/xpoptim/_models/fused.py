"""Matrices that are stored side by side, as Q, K and V often are."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from xpoptim._models.weight import Weight

# Megatron's "query_key_value" is not among these. It goes head by head, and is stepped whole.
_QKV = re.compile(r"(to_|w_?)?qkv(_proj|_layer|_linear)?|c_attn|in_proj_weight|w_pack", re.I)
_PAIR = re.compile(r"(to_)?(kv|qk)(_proj)?|gate_(and_)?up(_proj)?|w1[23]", re.I)
_GATES = re.compile(r"weight_[ih]h.*|(recurrent_)?kernel|W[xh]")
_KV_HEADS = re.compile(r"(num|n)_(key_value|kv)_heads|kv_(n_)?heads")


def find_splits(weights: Sequence[Weight]) -> None:
    """Set `split` wherever the pieces are known to follow each other, and their sizes add up."""
    hidden = [x for x in weights if x.role == "hidden" and x.outputs and "lora" not in x.words]
    siblings: dict[tuple[str, ...], list[Weight]] = defaultdict(list)
    for weight in hidden:
        siblings[weight.layer[:-1]].append(weight)
    by_path = {weight.path: weight for weight in weights}
    for weight in (x for x in hidden if len(x.outputs) == 1):
        others = [x for x in siblings[weight.layer[:-1]] if x is not weight]
        sizes = _find_sizes(weight, others)
        if len(sizes) > 1 and min(sizes) > 1 and sum(sizes) == weight.fan_out:
            weight.split = sizes
            # Where the pieces are layers of their own, each has its bias.
            bias = by_path.get((*weight.path[:-1], weight.leaf.replace("weight", "bias")))
            if bias is not None and bias.role == "vector" and bias.own_shape == (sum(sizes),):
                bias.split = sizes


def _find_sizes(weight: Weight, others: list[Weight]) -> tuple[int, ...]:
    label, total = weight.layer[-1], weight.fan_out
    if _QKV.fullmatch(label):
        return _find_attention_sizes(weight, others)
    if _PAIR.fullmatch(label):
        return (total // 2,) * 2 if getattr(weight.owner, "is_concatenated", True) else ()
    if _GATES.fullmatch(weight.leaf) and re.search("LSTM|GRU", type(weight.owner).__name__):
        width = getattr(weight.owner, "hidden_size", None) or getattr(weight.owner, "units", total)
        return (width,) * (total // width)
    # A layer that makes twice what the next one takes has a gate.
    is_gated = len(others) == 1 and total == 2 * others[0].fan_in and weight.is_dense
    is_gated = (
        is_gated and label in ("input_linear", "fc1", "Wi") and weight.fan_in == others[0].fan_out
    )
    return (total // 2,) * 2 if is_gated else ()


def _find_attention_sizes(weight: Weight, others: list[Weight]) -> tuple[int, ...]:
    """The layer that follows the attention takes as much as the queries have."""
    total, widths = weight.fan_out, {x.fan_in for x in others if x.fan_out == weight.fan_in}
    if any(x.layer[-1].startswith("q_") for x in others):  # the queries are apart
        return (total // 2,) * 2
    if _interleaves(weight.parent):
        return ()
    queries = widths.pop() if len(widths) == 1 else weight.fan_in
    keys = (total - queries) // 2
    shares_keys = any(keys % heads == 0 for heads in _find_kv_heads(weight.parent))
    return (queries, keys, keys) if keys == queries or (keys < queries and shares_keys) else ()


def _find_kv_heads(attention: Any) -> list[int]:
    holders = (attention, getattr(attention, "config", None))
    held = (item for holder in holders for item in getattr(holder, "__dict__", {}).items())
    return [x for key, x in held if _KV_HEADS.fullmatch(key) and type(x) is int and x > 0]


def _interleaves(attention: Any) -> bool:
    """Tell whether a module shows that it goes head by head, or by model-parallel shards."""
    return bool(getattr(attention, "head_first", False)) or hasattr(attention, "mp_num")
