"""What a weight is on its own: a vector, a table, or a matrix with inputs and outputs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from xpoptim._models.weight import Weight
from xpoptim._rules.matrices import Axes
from xpoptim._util.objects import is_a
from xpoptim._util.typing import Shape
from xpoptim._util.words import is_for_attention, read_kernel_name, split_words

_VECTOR_WORDS = {"bias", "biases", "scale", "gamma", "beta", "gain", "log", "time", "decay"}
_VECTOR_WORDS |= {"alpha"}
_TABLE_WORDS = {"emb", "embed", "embeds", "embedding", "embeddings", "wte", "wpe", "table"}
_TABLE_WORDS |= {"pos", "position", "positions", "positional", "token", "tokens", "latents"}
_TABLE_WORDS |= {"codebook", "codevectors", "prompt", "queries"}


def read_axes(weights: Sequence[Weight]) -> None:
    """Give each weight the role that it has by itself. Any matrix is "hidden" for now."""
    by_path = {weight.path: weight for weight in weights}
    for weight in weights:
        weight.stack = weight.stack or _count_scanned_axes(weight, by_path)
    for weight in weights:
        _read_weight(weight, by_path)


def is_of_kind(module: Any, pattern: str) -> bool:
    """Match the names of a module's classes, on which all frameworks agree."""
    return any(re.fullmatch(pattern, kind.__name__) for kind in type(module).__mro__)


def _count_scanned_axes(weight: Weight, by_path: Mapping[tuple[str, ...], Weight]) -> int:
    """Count the axes that `nnx.vmap` or `nnx.scan` has put before those that a module made."""
    owner = weight.owner
    if not type(owner).__module__.startswith("flax."):
        return 0
    kernel = by_path.get((*weight.path[:-1], "kernel"))
    if kernel is None:
        return len(weight.shape) - 1 if hasattr(owner, "num_features") else 0
    made = getattr(owner, "kernel_shape", None)
    if made is None and hasattr(owner, "in_features"):
        made = _as_shape(owner.in_features) + _as_shape(owner.out_features)
    return 0 if made is None else len(kernel.shape) - len(made)


def _as_shape(sizes: Any) -> Shape:
    return tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)


def _read_weight(weight: Weight, by_path: Mapping[tuple[str, ...], Weight]) -> None:
    own_words, shape = split_words(weight.leaf), weight.own_shape
    is_layer = is_of_kind(weight.owner, r"Linear|Conv\dd|Embedding")
    if weight.leaf == "_flat_param" or (is_layer and weight.leaf == "weight" and len(shape) < 2):
        return  # a sharded or quantised form, which no longer shows what it was
    if len(shape) < 2 or is_of_kind(weight.owner, r".*Norm(alization|\dd)?"):
        weight.role = "vector"
    elif any(is_of_kind(x, "Embed|Embedding|EmbeddingBag") for x in weight.owners):
        weight.role = "embedding"
    elif (own_words & _VECTOR_WORDS and not own_words & _TABLE_WORDS) or (
        "experts" in weight.words and re.fullmatch(r"b_?\d", weight.leaf)
    ):
        weight.role = "vector"
    elif any(x.startswith("lora_embedding_") for x in weight.path):
        weight.role = "embedding"
    elif outputs := _find_outputs(weight, by_path.get((*weight.path[:-1], _bias_for(weight)))):
        weight.role, weight.outputs = "hidden", tuple(x % len(weight.shape) for x in outputs)
    elif split_words(weight.layer[-1]) & _TABLE_WORDS or is_of_kind(weight.owner, ".*Embed.*"):
        weight.role = "embedding"
    elif sum(length > 1 for length in shape) < 2:
        weight.role = "vector"


def _bias_for(weight: Weight) -> str:
    return "b" if weight.leaf == "w" else "bias"


def _find_outputs(weight: Weight, bias: Weight | None) -> Axes:
    """Return the axes that count a weight's outputs, or none unless it is known to multiply."""
    owner, first, shape = weight.owner, weight.stack, weight.own_shape
    if len(shape) == 2 and "lora" in weight.words and weight.layer[-1][-2:].lower() in ("_a", "_b"):
        narrow = shape.index(min(shape))  # the rank, which A has for outputs and B for inputs
        if not weight.words & _TABLE_WORDS and (shape[0] != shape[1] or weight.leaf != "weight"):
            return (first + (narrow if weight.layer[-1][-1] in "aA" else 1 - narrow),)
    if is_of_kind(owner, r".*Conv(Transpose)?(\dd|\dD(Transpose)?)?") and len(shape) > 2:
        weight.is_dense = False
        return _find_kernel_outputs(weight)
    if weight.leaf.endswith("kernel"):
        return _find_dense_outputs(weight)
    if owner is None:
        return _find_outputs_in_tree(weight, bias)
    if len(shape) == 2 and is_of_kind(owner, "Linear|MultiheadAttention|(RNN|LSTM|GRU).*"):
        return (first,)
    if weight.leaf == "weight" and len(shape) == 2:  # a layer of the user's own
        sizes = [getattr(owner, key, None) for key in ("out_features", "nf")]
        if any(size in shape for size in sizes):
            return (first,) if sizes[0] == shape[0] else (-1,)
    return ()


def _find_kernel_outputs(weight: Weight) -> Axes:
    owner = weight.owner
    is_transposed = is_of_kind(owner, ".*Transpose.*")
    if not weight.leaf.endswith("kernel"):
        has_inputs_first = is_transposed and is_a(owner, "torch.nn.Module")
        return (weight.stack + has_inputs_first,)
    if weight.leaf == "depthwise_kernel" or is_of_kind(owner, "Depthwise.*"):
        return (-2, -1)
    return (-2,) if is_transposed and getattr(owner, "transpose_kernel", True) else (-1,)


def _find_dense_outputs(weight: Weight) -> Axes:
    """Keras and Flax have the outputs of a kernel last. There may be several such axes."""
    owner, rank = weight.owner, len(weight.own_shape)
    if equation := getattr(owner, "equation", None) or getattr(owner, "einsum_str", None):
        given, own, made = re.split(",|->", equation.replace(" ", ""))
        kept = [i - len(own) for i, letter in enumerate(own) if letter in made]
        shared = [axis for axis in kept if own[axis] in given]  # as experts are
        if shared != list(range(-len(own), len(shared) - len(own))):
            return ()
        weight.stack, weight.is_experts = weight.stack + len(shared), bool(shared)
        return tuple(kept[len(shared) :])
    if hasattr(owner, "out_features"):
        return tuple(range(-len(_as_shape(owner.out_features)), 0))
    outputs = read_kernel_name(weight.path, rank)
    weight.is_dense = rank == 2 or not outputs or is_for_attention(weight.path)
    return outputs


def _find_outputs_in_tree(weight: Weight, bias: Weight | None) -> Axes:
    """A "weight" is (out, in, ...), unless its bias shows otherwise. Other names tell nothing."""
    shape, first = weight.own_shape, weight.stack
    is_table = len(shape) == 2 and bias is None and split_words(weight.layer[-1]) & _TABLE_WORDS
    is_conv = len(shape) > 3 or "conv" in weight.words
    if is_table or not (len(shape) == 2 or is_conv):
        return ()
    weight.is_dense = len(shape) == 2
    width = bias and max(bias.own_shape, default=1)
    if weight.leaf == "w":
        return (-1,) if width == shape[-1] else (first,) if width == shape[0] else ()
    if weight.leaf.endswith("weight"):
        return (-1,) if width == shape[-1] != shape[0] else (first,)
    return ()
