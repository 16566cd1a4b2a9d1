"""8-bit state and stochastic rounding on one library's GPU arrays, against the CPU kernel."""

from collections.abc import Iterable, Iterator
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy the name "bfloat16")
import numpy as np

import xpoptim as xo
from benchmarks.gpu.rows import require
from benchmarks.workloads import MODES
from xpoptim.conformance._backends import Library, load

SHAPES = {"whole blocks": (300, 128), "short blocks": (70, 67)}
RULES = [xo.AdamW(0.01), xo.LAMB(0.01), xo.CAME(0.01), xo.Muon(0.01)]


def _arrays(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict):
        for key, branch in tree.items():
            yield from _arrays(branch, f"{name}/{key}")
    else:
        yield name, tree


def trained(
    opt: xo.Optimizer, library: Library, dtype: str, options: dict[str, Any]
) -> tuple[dict[str, Any], str]:
    """Return every array of a run of three steps, and the paths that it took."""
    rng = np.random.default_rng(0)
    params, *grads = (
        {name: library.put(rng.normal(size=x).astype(dtype)) for name, x in SHAPES.items()}
        for _ in range(4)
    )
    state = opt.init(params, **options)
    paths = xo.explain(opt, params, state=state)
    for grad in grads:
        params, state = opt.step(params, grad, state, inplace=True)
    return {name: library.get(x) for name, x in _arrays({"params": params, **state})}, paths


def check(library: Library, opt: xo.Optimizer, modes: Iterable[str]) -> None:
    """The random bits are the same, so only a float's last digit can make a code differ."""
    for mode in modes:
        found, paths = trained(opt, library, *MODES[mode])
        require("eager" not in paths, f"{mode}: no kernel took the step: {paths}")
        for name, x in trained(opt, load("numpy"), *MODES[mode])[0].items():
            same = np.isclose(found[name].astype(float), x.astype(float), rtol=1e-4, atol=1e-6)
            share = 0.8 if "residuals" in name else 0.98  # which has 16 digits above it
            require(same.mean() > share, f"{mode}: {same.mean():.1%} of {name} agree")
