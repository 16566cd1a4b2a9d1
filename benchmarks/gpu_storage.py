"""8-bit state and stochastic rounding on one library's GPU arrays, against the CPU kernel."""

import sys

import numpy as np

import xpoptim as xo
from benchmarks.workloads import MODES
from xpoptim._backends import backend_of
from xpoptim._state.tree import flatten
from xpoptim._util.dtypes import in_numpy

SHAPES = {"whole blocks": (300, 128), "short blocks": (70, 67)}
RULES = [xo.AdamW(0.01), xo.LAMB(0.01), xo.CAME(0.01), xo.Muon(0.01)]


def trained(opt, put, dtype, options):
    """Return every array of a run of three steps, and the paths that it took."""
    rng = np.random.default_rng(0)
    params, *grads = (
        {name: put(rng.normal(size=x).astype(in_numpy(dtype))) for name, x in SHAPES.items()}
        for _ in range(4)
    )
    state = opt.init(params, **options)
    paths = xo.explain(opt, params, state=state)
    for grad in grads:
        params, state = opt.step(params, grad, state, inplace=True)
    return {k: backend_of(x).fetch(x) for k, x in flatten([params, state]).by_name().items()}, paths


def check(like, rules=RULES, modes=tuple(MODES)):
    """The random bits are the same, so only a float's last digit can make a code differ."""
    for opt in rules:
        for mode in modes:
            dtype, options = MODES[mode]
            found, paths = trained(
                opt, lambda x: backend_of(like).from_numpy(x, like), dtype, options
            )
            assert "eager" not in paths, paths
            for name, x in trained(opt, np.array, dtype, options)[0].items():
                same = np.isclose(found[name].astype(float), x.astype(float), rtol=1e-4, atol=1e-6)
                share = 0.8 if "residuals" in name else 0.98  # which has 16 digits above it
                assert same.mean() > share, f"{opt!r}, {mode}: {same.mean():.1%} of {name} agree"


if __name__ == "__main__":
    library = __import__(sys.argv[1].removesuffix(":cuda"))
    options = {"device": "cuda"} if library.__name__ == "torch" else {}
    check(getattr(library, "numpy", library).zeros(1, **options))
