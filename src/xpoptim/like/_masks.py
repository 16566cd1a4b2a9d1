"""Masks: trees of booleans, or functions that return one, which choose between two optimizers."""

import glob
from collections.abc import Callable, Sequence
from typing import Any

from xpoptim._groups import Groups
from xpoptim._messages import parameter
from xpoptim._rule import PerArray, Rule
from xpoptim._tree import flatten
from xpoptim._typing import Array, Tree


def is_function(mask: Any) -> bool:
    """Tell a function from a tree that happens to be callable, such as an Equinox module."""
    return callable(mask) and flatten(mask).names == ("",)


def masked(mask: Any, on: PerArray, off: PerArray) -> PerArray:
    """Return `on` where `mask` is true or is None, and `off` elsewhere."""
    if mask is None:
        return on
    if is_function(mask):
        return MaskFunction(mask=mask, on=on, off=off)
    flags = _flags(mask)
    if "" in flags:
        return on if flags[""] else off
    # A flag may stand for a whole branch, and the deepest comes first. With no default, a parameter
    # left out is an error.
    members = {
        glob.escape(name) + below: on if flag else off
        for below in ("", ".*")
        for name, flag in sorted(flags.items(), key=lambda item: -item[0].count("."))
    }
    return Groups(members, require_match=False)


class MaskFunction(PerArray):
    """Calls `mask` on the parameters, as the nested dicts that their dotted names spell out."""

    mask: Callable[[Tree], Tree]
    on: PerArray
    off: PerArray

    def _assign(
        self, names: Sequence[str], params: Sequence[Array], clipping: bool = False
    ) -> list[Rule | None]:
        flags = _flags(self.mask(_nested(names, params)))
        pairs = zip(*(x._assign(names, params, clipping) for x in (self.on, self.off)), strict=True)
        return [
            on if _flag(flags, name) else off for name, (on, off) in zip(names, pairs, strict=True)
        ]


def _flags(mask: Tree) -> dict[str, bool]:
    tree = flatten(mask)
    pairs = zip(tree.names, tree.leaves, strict=True)
    return {name: bool(leaf) for name, leaf in pairs if leaf is not None}


def _flag(flags: dict[str, bool], name: str) -> bool:
    branch = name
    while branch not in flags:
        if not branch:
            raise ValueError(f"the mask has no entry for {parameter(name)}")
        branch = branch.rpartition(".")[0]
    return flags[branch]


def _nested(names: Sequence[str], params: Sequence[Array]) -> Tree:
    if tuple(names) == ("",):
        return params[0]
    tree: dict[str, Any] = {}
    for name, param in zip(names, params, strict=True):
        *path, last = name.split(".")
        branch = tree
        for key in path:
            branch = branch.setdefault(key, {})
        branch[last] = param
    return tree
