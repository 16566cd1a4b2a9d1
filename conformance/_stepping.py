"""One step on a cell's path, which some libraries take by compiling all of `opt.step`."""

from collections.abc import Callable, Mapping
from typing import Any

from xpoptim import Optimizer, RowSparse
from xpoptim._backends import backend_of, describe
from xpoptim._state.tree import flatten
from xpoptim._util.cache import Cache
from xpoptim._util.typing import Array, State, Tree
from xpoptim.conformance._backends import Cell

_COMPILED = Cache(1 << 9)


def step(
    opt: Optimizer, cell: Cell, params: Tree, grads: Mapping[str, Any], state: State, inplace: bool
) -> Tree:
    """Return the new parameters and state."""
    if cell.path == "eager" or not cell.library.compiles:
        return cell.library.settle(opt.step(params, grads, state, inplace=inplace))
    opened = {n: [g.indices, g.values] if isinstance(g, RowSparse) else g for n, g in grads.items()}
    tree = flatten((params, opened, state))
    arrays = {name: x for name, x in sorted(tree.by_name().items()) if backend_of(x)}

    def traced(arrays: dict[str, Array]) -> Tree:
        params, opened, state = tree.updated(arrays)
        grads = {n: RowSparse(*g) if isinstance(g, list) else g for n, g in opened.items()}
        return opt.step(params, grads, state, inplace=inplace)

    key = (cell, opt, inplace, tuple(arrays), describe(arrays.values()))
    run: Callable[..., Tree] = _COMPILED.get(key, lambda: cell.library.compiled(traced, (arrays,)))
    return run(arrays)
