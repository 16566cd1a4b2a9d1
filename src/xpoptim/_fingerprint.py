"""What a rule's static fields hold, as a key that keeps none of it alive."""

import hashlib
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from xpoptim._backends import backend_of

_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})


def is_constant(value: Any) -> bool:
    """Tell whether the fingerprint of `value` can never change."""
    return all(map(is_constant, value)) if type(value) is tuple else type(value) in _ATOMS


def fingerprint(value: Any) -> Hashable:
    """Return a key that is equal only for values with which a rule computes the same."""
    kind: Any = type(value)
    if kind in _ATOMS:
        return kind, repr(value) if kind is float else value  # 0.0 == -0.0, and 1 == 1.0 == True
    if isinstance(value, tuple | list):
        return kind, *map(fingerprint, value)
    if isinstance(value, Mapping):
        return kind, *map(fingerprint, value.items())
    if (backend := backend_of(value)) is not None:
        if (host := backend.host_view(value)) is None:
            return Same(value)
        digest = hashlib.sha256(np.ascontiguousarray(host).reshape(-1).view(np.uint8).data).digest()
        return kind, host.dtype, host.shape, digest
    return (kind, value) if isinstance(value, Hashable) else Same(value)


class Same:
    """Equals only what stands for the very same object, and only while that lives."""

    def __init__(self, value: object) -> None:
        self._id = id(value)
        try:
            self._reference: Any = weakref.ref(value)
        except TypeError:
            self._reference = lambda: value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self._reference() is other._reference() is not None

    def __hash__(self) -> int:
        return self._id
