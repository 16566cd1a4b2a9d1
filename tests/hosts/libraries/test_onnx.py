"""An exported step runs in onnxruntime as users start it, with all its rewrites on."""

import ndonnx
import numpy as np
import onnxruntime
import pytest

import xpoptim as xo
from xpoptim._state.tree import flatten

KINDS = [kind for kind in map(vars(xo).get, xo.__all__) if isinstance(kind, type)]
RULES = [x for x in KINDS if issubclass(x, xo.Rule) and x not in (xo.Rule, xo.Descent)]
OPTIMIZERS = [
    *(rule(0.125) for rule in RULES if rule not in (xo.SOAP, xo.Shampoo)),  # ONNX has no eigh
    *(wrapper(xo.Adam(0.125)) for wrapper in (xo.EMA, xo.Cautious, xo.Lookahead)),
    xo.Accumulate(xo.Clipped(xo.Adam(0.125), 1.0), every=2),
]


@pytest.mark.parametrize("opt", OPTIMIZERS, ids=repr)
def test_an_export_loads_with_default_options_and_steps_as_numpy(opt, monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", "0")
    w, grad = np.random.default_rng(0).normal(size=(2, 4, 3)).astype("float32")
    tree = flatten((w, grad, opt.init(w)))
    inputs = {
        f"in{i}": ndonnx.argument(shape=x.shape, dtype=getattr(ndonnx, x.dtype.name))
        for i, x in enumerate(tree.leaves)
    }
    made = flatten(opt.step(*tree.rebuild(list(inputs.values()))))
    model = ndonnx.build(inputs, {f"out{i}": x for i, x in enumerate(made.leaves)})
    session = onnxruntime.InferenceSession(model.SerializeToString())

    found = right = w, opt.init(w)
    for _ in range(4):
        given = flatten((found[0], grad, found[1])).leaves
        found = made.rebuild(session.run(None, dict(zip(inputs, given, strict=True))))
        right = opt.step(right[0], grad, right[1])
    assert np.linalg.norm(found[0] - right[0]) < 1e-3 * np.linalg.norm(right[0] - w)
