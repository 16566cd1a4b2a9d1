"""Any run comes back from a file bit for bit."""

import tempfile
from pathlib import Path

import numpy as np
from checkpoint.files import bits
from hypothesis import given
from hypothesis import strategies as st
from properties import strategies as draws
from safetensors import safe_open
from support import on

import xpoptim as xo

BACKENDS = st.sampled_from(["numpy", "torch"])
# Without dots inside a key, no two paths give one name.
KEYS = st.text(st.characters(exclude_characters="."), max_size=4)


@st.composite
def arrays(draw):
    """Draw a function that makes one array on a backend."""
    shape, dtype = draw(draws.SHAPES), draw(draws.DTYPES)
    values = np.asarray(np.random.default_rng(draw(st.integers(0, 99))).normal(size=shape))
    layout = draw(draws.layouts(len(shape)))
    return lambda backend: layout.view(backend, values, dtype)[0]


@draws.seeded(30)
@given(
    opt=draws.OPTIMIZERS,
    tree=draws.trees(arrays(), KEYS),
    source=BACKENDS,
    target=BACKENDS,
    state_dtype=st.sampled_from([None, "bfloat16", "float64"]),
    compensate=st.booleans(),
)
def test_round_trip(opt, tree, source, target, state_dtype, compensate):
    params, like = (draws.mapped(lambda make, b=b: make(b), tree) for b in (source, target))
    state = opt.init(params, state_dtype=state_dtype, compensate=compensate)
    run = opt.step(params, params, state)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "run.safetensors")
        xo.save(file, opt, *run)
        new, *loaded = xo.load(file, like=like)
        with safe_open(file, "numpy") as opened:
            assert opened.metadata()["version"] == "1"
    assert new == opt
    assert bits(loaded) == bits(run)
    assert draws.mapped(type, loaded[0]) == draws.mapped(type, like)
    assert type(loaded[1]["step"]) is type(on(target, 0))
    if source == target:
        assert bits(new.step(loaded[0], like, loaded[1])) == bits(opt.step(run[0], like, run[1]))
