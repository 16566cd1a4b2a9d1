"""Trees of booleans or of axes, or functions that return one, which choose among optimizers."""

import glob
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from xpoptim._compose.groups import Groups
from xpoptim._core.rule import PerArray, Rule
from xpoptim._state.tree import flatten
from xpoptim._util.messages import parameter
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array, Tree

_Axes: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]
_AXIS = re.compile(r"(?s)(?:(.*)\.)?(?:(reduction)|output)_axis(?:\.\d+)?")


def is_function(mask: Any) -> bool:
    """Tell a function from a tree that happens to be callable, such as an Equinox module."""
    return callable(mask) and flatten(mask).names == ("",)


def masked(mask: Any, on: PerArray, off: PerArray) -> PerArray:
    """Return `on` where `mask` is true or is None, and `off` elsewhere."""
    if mask is None:
        return on
    if is_function(mask):
        return MaskFunction(mask=mask, on=on, off=off)
    return _by_branch({name: on if flag else off for name, flag in _flags(mask).items()})


def by_axes(numbers: Any, matrices: PerArray, rest: PerArray) -> PerArray:
    """Return `matrices` with the axes that a tree gives each parameter, and `rest` at its Nones.

    Axes are anything with a `reduction_axis` and an `output_axis`, as fields or as keys.
    """
    if is_function(numbers):
        return AxesFunction(numbers=numbers, matrices=matrices, rest=rest)
    found = _axes(numbers)
    members = {axes: _along(matrices, axes) if axes else rest for axes in set(found.values())}
    return _by_branch({name: members[axes] for name, axes in found.items()})


def _by_branch(entries: Mapping[str, PerArray]) -> PerArray:
    if "" in entries:
        return entries[""]
    # An entry may stand for a whole branch, and the deepest comes first. With no default, a
    # parameter left out is an error.
    members = {
        glob.escape(name) + below: member
        for below in ("", ".*")
        for name, member in sorted(entries.items(), key=lambda item: -item[0].count("."))
    }
    return Groups(members, require_match=False)


@stored("MaskFunction")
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


@stored("AxesFunction")
class AxesFunction(PerArray):
    """Calls `numbers` on the parameters, as `MaskFunction` calls its mask."""

    numbers: Callable[[Tree], Tree]
    matrices: PerArray
    rest: PerArray

    def _assign(
        self, names: Sequence[str], params: Sequence[Array], clipping: bool = False
    ) -> list[Rule | None]:
        tree = self.numbers(_nested(names, params))
        return by_axes(tree, self.matrices, self.rest)._assign(names, params, clipping)


def _along(opt: PerArray, axes: _Axes) -> PerArray:
    return opt.replace(row_axes=axes[0], column_axes=axes[1])


def _axes(numbers: Tree) -> dict[str, _Axes | None]:
    found: dict[str, _Axes | None] = {}
    for name, leaf in flatten(numbers).by_name().items():
        if leaf is None:
            found[name] = None
        elif match := _AXIS.fullmatch(name):
            branch = match[1] or ""
            rows, columns = found.get(branch) or ((), ())
            found[branch] = ((*rows, leaf), columns) if match[2] else (rows, (*columns, leaf))
        else:
            raise ValueError(
                "dimension numbers must be None or have a reduction_axis and an output_axis, "
                f"found {leaf!r} at {name!r}"
            )
    return found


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
