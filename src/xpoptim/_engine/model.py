"""From a user's trees to flat lists of parameters and gradients that line up."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from xpoptim import _sparse
from xpoptim._backends import all_arrays, backend_of
from xpoptim._messages import parameter, suggest, type_name
from xpoptim._sparse import RowSparse
from xpoptim._tree import Flat, flatten
from xpoptim._typing import Array, Tree

MISSING = object()
"""Stands for a gradient that the tree does not mention."""


class Scaled(NamedTuple):
    """A gradient that is yet to be multiplied, so that no scaled copy of it need be stored.

    Attributes:
        scale: Turns a rule into one that multiplies its gradient first.
    """

    grad: Array
    scale: Callable[[Any], Any]


class Model(NamedTuple):
    """The arrays of a tree of parameters. Its other leaves pass through a step."""

    tree: Flat
    names: tuple[str, ...]
    params: list[Array]

    @classmethod
    def of(cls, params: Tree) -> "Model":
        tree = flatten(params)
        if all_arrays(tree.leaves):
            return cls(tree, tree.names, tree.leaves)
        if tree.leaves[0] is params is not None and backend_of(params) is None:
            raise TypeError(
                "params must be an array or a nest of dicts, lists and tuples of arrays, "
                f"found {type_name(params)}"
            )
        for name, leaf in zip(tree.names, tree.leaves, strict=True):
            if isinstance(leaf, Mapping | Iterator) or hasattr(type(leaf), "named_parameters"):
                raise TypeError(
                    f"params holds a {type_name(leaf)} at {name!r}, whose arrays would be left "
                    "out: pass them in a dict or a list"
                )
        kept = [i for i, leaf in enumerate(tree.leaves) if backend_of(leaf) is not None]
        return cls(tree, tuple(tree.names[i] for i in kept), [tree.leaves[i] for i in kept])

    def gradients(self, grads: Tree) -> list[Any]:
        """Return each parameter's gradient: an array, a checked `RowSparse`, None or MISSING."""
        given = flatten(grads)
        if given.names == self.names:
            return self.lined_up(given.leaves)
        by_name = dict(zip(given.names, given.leaves, strict=True))
        self._refuse_strays(by_name)
        return [
            _gradient(name, param, by_name[name]) if name in by_name else _inherited(name, by_name)
            for name, param in zip(self.names, self.params, strict=True)
        ]

    def lined_up(self, grads: list[Any]) -> list[Any]:
        """Do the same for a list in the order of the parameters."""
        if _sparse.all_dense(grads):
            return grads
        return list(map(_gradient, self.names, self.params, grads))

    def _refuse_strays(self, grads: dict[str, Any]) -> None:
        leaves = dict(zip(self.tree.names, self.tree.leaves, strict=True))
        for name, grad in grads.items():
            if name in leaves:
                leaf = leaves[name]
                passes = grad is None or (grad is leaf and not isinstance(leaf, int | float))
                if not passes and backend_of(leaf) is None:
                    found = type_name(leaf)
                    raise TypeError(
                        f"{parameter(name)} has a gradient but is a {found}, not an array"
                    )
            elif grad is not None or not any(name in _ancestors(other) for other in leaves):
                what = f"a gradient named {name!r}" if name else f"one bare {type_name(grad)}"
                hint = suggest(name, self.names) or f" The names are {_some(self.names)}."
                raise ValueError(f"grads has {what}, but there is no such parameter.{hint}")

    def rebuild(self, new: dict[str, Array]) -> Tree:
        """Return the tree with some parameters replaced."""
        return self.tree.rebuild(list(map(new.get, self.tree.names, self.tree.leaves)))


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (", ..." if len(names) > 4 else "")


def _ancestors(name: str) -> list[str]:
    return ["", *(name[:i] for i, letter in enumerate(name) if letter == ".")]


def _inherited(name: str, grads: dict[str, Any]) -> Any:
    """A None in place of a whole branch skips every parameter on it."""
    skipped = any(grads.get(ancestor, MISSING) is None for ancestor in _ancestors(name))
    return None if skipped else MISSING


def _gradient(name: str, param: Array, grad: Any) -> Any:
    grad = _sparse.from_native(grad)
    if not isinstance(grad, RowSparse):
        return grad
    label, shape = f"the gradient of {parameter(name)}", tuple(param.shape)
    if not shape:
        raise ValueError(f"{label} is sparse, but a 0-d parameter has no rows")
    grad = _sparse.checked(grad, label, shape[0])[1]
    if (found := tuple(grad.values.shape[1:])) != shape[1:]:
        raise ValueError(f"{label} has rows of shape {found}, expected {shape[1:]}")
    return grad
