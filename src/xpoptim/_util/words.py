"""Reading the names that people give to layers."""

import re
from collections.abc import Sequence

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_HEAD_SPLITTERS = {"query", "key", "value", "q", "k", "v"}
_HEAD_JOINERS = {"out", "output", "o"}


def split_words(*names: str) -> set[str]:
    """Return the words of some names, in lower case and without numbers.

    >>> sorted(split_words("c_attn", "SelfAttention_0"))
    ['attention', 'attn', 'c', 'self']
    """
    return {word.lower() for name in names for word in _WORD.findall(name)}


def is_for_attention(path: Sequence[str]) -> bool:
    words = split_words(*path[-2:-1])
    return bool(words & (_HEAD_SPLITTERS | _HEAD_JOINERS)) and "conv" not in words


def read_kernel_name(path: Sequence[str], rank: int) -> tuple[int, ...]:
    """Return the outputs of a kernel of Keras or Flax by its path alone, or none if in doubt."""
    words = split_words(*path[-2:-1])
    if rank == 2 or "conv" in words:
        return (-1,)
    if not is_for_attention(path):
        return (-1,) if rank > 3 else ()
    if rank > 3:
        return ()
    return (-2, -1) if words & _HEAD_SPLITTERS else (-1,)
