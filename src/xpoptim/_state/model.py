"""From a user's trees to flat lists of parameters and gradients that line up."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from xpoptim._backends import backend_of
from xpoptim._state.tree import Flat, all_arrays, flatten, may_hold_weights
from xpoptim._util.messages import parameter, some, suggest, type_name
from xpoptim._util.typing import Array, Tree

MISSING = object()
"""Stands for a gradient that the tree does not mention."""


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
        kept = [i for i, leaf in enumerate(tree.leaves) if backend_of(leaf) is not None]
        for name, leaf in zip(tree.names, tree.leaves, strict=True):
            is_nest = isinstance(leaf, Mapping | Iterator) or hasattr(
                type(leaf), "named_parameters"
            )
            if is_nest or (not kept and may_hold_weights(leaf)):
                raise TypeError(
                    f"params holds a {type_name(leaf)} at {name!r}, whose arrays would be left "
                    "out: pass Array API arrays, in a dict or a list"
                )
        return cls(tree, tuple(tree.names[i] for i in kept), [tree.leaves[i] for i in kept])

    def gradients(self, grads: Tree) -> list[Any]:
        """Return each parameter's gradient: what the tree has for it, or MISSING."""
        given = flatten(grads)
        if given.names == self.names:
            return given.leaves
        by_name = given.by_name()
        self._refuse_strays(by_name)
        return [by_name[n] if n in by_name else _inherit_none(n, by_name) for n in self.names]

    def _refuse_strays(self, grads: dict[str, Any]) -> None:
        leaves = self.tree.by_name()
        branches = {ancestor for name in leaves for ancestor in _ancestors(name)}
        for name, grad in grads.items():
            if name in leaves:
                leaf = leaves[name]
                is_setting = grad is leaf and not isinstance(leaf, int | float)
                passes = grad is None or (is_setting and not hasattr(leaf, "shape"))
                if not passes and backend_of(leaf) is None:
                    found = type_name(leaf)
                    raise TypeError(
                        f"{parameter(name)} has a gradient but is a {found}, not an array"
                    )
            elif grad is not None or name not in branches:
                what = f"a gradient named {name!r}" if name else f"one bare {type_name(grad)}"
                hint = suggest(name, self.names) or f" The names are {some(self.names)}."
                raise ValueError(f"grads has {what}, but there is no such parameter.{hint}")

    def rebuild(self, params: Sequence[Array]) -> Tree:
        """Return the tree with other arrays."""
        if len(params) == len(self.tree.leaves):
            return self.tree.rebuild(params)
        return self.tree.updated(dict(zip(self.names, params, strict=True)))

    def by_name(self) -> dict[str, Array]:
        return dict(zip(self.names, self.params, strict=True))


def _ancestors(name: str) -> list[str]:
    return ["", *accumulate(name.split(".")[:-1], "{}.{}".format)]


def _inherit_none(name: str, grads: dict[str, Any]) -> Any:
    """A None in place of a whole branch skips every parameter on it."""
    skipped = any(grads.get(ancestor, MISSING) is None for ancestor in _ancestors(name))
    return None if skipped else MISSING
