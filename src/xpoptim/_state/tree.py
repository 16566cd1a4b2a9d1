"""Walking nests of parameters, and giving each leaf its dotted name."""

import copy
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Set
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

from xpoptim._backends import BACKENDS, backend_of
from xpoptim._compat.versions import FLAX_VARIABLES
from xpoptim._state.sparse import RowSparse
from xpoptim._util.objects import attributes, is_a
from xpoptim._util.typing import Tree

_Build = Callable[[Iterator[Any]], Tree]


class Flat(NamedTuple):
    """A tree taken apart. `None` and other things that are not arrays count as leaves."""

    names: tuple[str, ...]
    leaves: list[Any]
    build: _Build

    def rebuild(self, leaves: Sequence[Any]) -> Tree:
        """Return a tree of the same structure that holds `leaves`."""
        return self.build(iter(leaves))

    def by_name(self) -> dict[str, Any]:
        return dict(zip(self.names, self.leaves, strict=True))

    def updated(self, new: Mapping[str, Any]) -> Tree:
        """Return the tree with the leaves that `new` names replaced."""
        return self.rebuild(list(map(new.get, self.names, self.leaves)))


def all_arrays(values: Iterable[Any]) -> bool:
    """Tell quickly whether every value is of a known array type. A first meeting gives False."""
    return BACKENDS.keys() >= set(map(type, values))


def _all_leaves(values: Iterable[Any]) -> bool:
    return BACKENDS.keys() >= set(map(type, values)) - {type(None)}


def flatten(tree: Tree, is_leaf: Callable[[Any], object] = backend_of) -> Flat:
    """List the leaves of `tree` in order, with their names.

    >>> flatten({"encoder": [{"weight": 1.0}], "scale": None}).names
    ('encoder.0.weight', 'scale')
    """
    if type(tree) is list and _all_leaves(tree):
        return Flat(_positions(len(tree)), list(tree), list)
    if type(tree) is dict and _all_leaves(tree.values()) and set(map(type, tree)) <= {str}:
        keys = tuple(tree)
        return Flat(keys, list(tree.values()), lambda new: dict(zip(keys, new, strict=True)))
    names: list[str] = []
    leaves: list[Any] = []
    build = _walk(tree, None, names, leaves, is_leaf)
    if len(set(names)) < len(names):
        name = Counter(names).most_common(1)[0][0]
        raise ValueError(f"two paths in the tree give the name {name!r}: rename one of them")
    return Flat(tuple(names), leaves, build)


@lru_cache(maxsize=64)
def _positions(length: int) -> tuple[str, ...]:
    return tuple(map(str, range(length)))


def _walk(node: Any, path: str | None, names: list[str], leaves: list[Any], is_leaf: Any) -> _Build:
    opened = None if is_leaf(node) else open_node(node)
    if opened is None:
        names.append(path or "")
        leaves.append(node)
        return next
    keys, children, close = opened
    prefix = "" if path is None else f"{path}."
    builds = [
        _walk(child, path if key is _UNNAMED else f"{prefix}{key}", names, leaves, is_leaf)
        for key, child in zip(keys, children, strict=True)
    ]
    return lambda new: close([build(new) for build in builds])


_UNNAMED = object()
Opened = tuple[Sequence[Any], Sequence[Any], Callable[[list[Any]], Any]]


def open_node(node: Any) -> Opened | None:
    """Return a container's keys and children, and a function that makes one like it."""
    if isinstance(node, dict):
        keys = list(node)
        return keys, list(node.values()), lambda new: _refill(node, keys, new)
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return node._fields, node, lambda new: type(node)(*new)
    if type(node) in (list, tuple):
        return range(len(node)), node, type(node)
    if node is None or isinstance(node, RowSparse):
        return None
    opened = _open_pytree(node) if "jax" in sys.modules else None
    if opened is None and isinstance(node, list | tuple):
        return range(len(node)), node, type(node)
    return opened


def _refill(model: dict[Any, Any], keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    # A copy keeps a subclass's own attributes, such as a defaultdict's factory.
    filled = {} if type(model) is dict else copy.copy(model)
    filled.update(zip(keys, values, strict=True))
    return filled


def _open_pytree(node: Any) -> Opened | None:
    tree_util = sys.modules["jax"].tree_util
    pairs, structure = tree_util.tree_flatten_with_path(node, is_leaf=lambda x: x is not node)
    if len(pairs) == 1 and not pairs[0][0]:
        return None
    children = [child for _, child in pairs]
    # nnx hands over `kernel.value` at init and a bare `kernel` afterwards: one name for both.
    if is_a(node, *FLAX_VARIABLES):
        return [_UNNAMED], children, structure.unflatten
    keys = [tree_util.keystr(path, simple=True) for path, _ in pairs]
    return keys, children, structure.unflatten


def may_hold_weights(leaf: Any) -> bool:
    """Tell whether passing over a leaf that is no array would lose the arrays inside it."""
    is_model = hasattr(leaf, "state_dict") or hasattr(leaf, "get_weights")
    if is_model or isinstance(leaf, MappingView | Mapping | Iterator):
        return True
    level = {id(leaf): leaf}
    for _ in range(5):  # levels of containers and attributes, which also ends any cycle
        if any(map(_is_array_like, level.values())):
            return True
        level = {id(x): x for holder in level.values() for x in _inside(holder)}
    return False


def _is_array_like(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, type | ModuleType)


def _inside(holder: Any) -> Iterable[Any]:
    if isinstance(holder, list | tuple | deque | Set):
        return holder
    return (holder if isinstance(holder, Mapping) else attributes(holder)).values()
